"""Taking a file in. When `take` returns, the file and its effect on every plan are on disk."""

import hashlib
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.intake.identify import identified, kind_by, why_ignored
from epidverify.clinic.logs import log
from epidverify.clinic.machines.constancy import machine_for_routine, take_as_open_field
from epidverify.clinic.machines.installed import installed_machines
from epidverify.clinic.machines.slabs import keep_apart_if_of_slabs
from epidverify.clinic.store.case_files import IS_JUDGED, describe, retry_logs, retry_waiting
from epidverify.clinic.store.database import Store, count
from epidverify.clinic.store.folder import move_flushed, write_flushed
from epidverify.clinic.store.fraction_files import LOG_NEAR_IMAGE, patients, reopen
from epidverify.clinic.store.refusals import name_of
from epidverify.clinic.store.remedies import for_pages
from epidverify.clinic.store.tables import ESSENTIAL_KINDS, Case, File, LogEntry
from epidverify.core.errors import InputError
from epidverify.formats import limits
from epidverify.formats.archives import SUFFIXES
from epidverify.formats.discovery import failed_export
from epidverify.formats.files import HEAD_BYTES, InputFile, Opener, drop_unpacked_copies

LARGEST_BYTES = limits.FILE_BYTES["image"]
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Receipt:
    """`problem` says why a file was ignored, or why a stored one cannot be used."""

    name: str
    outcome: Literal["stored", "duplicate", "ignored"]
    file_id: int | None = None
    problem: str = ""


@dataclass(frozen=True)
class Origin:
    """Where a file comes from.

    `open_field_of` is the machine whose routine open field `user` says it is. `uid` is the SOP instance
    that a DICOM sender calls it, which holds even if the file cannot be read.
    """

    source: str
    user: str = ""
    open_field_of: str = ""
    uid: str = ""


def take(store: Store, content: bytes, name: str, origin: Origin) -> Receipt:
    """Keep a file, whatever it is. Raises DISK_ERRORS."""
    # An export that failed is known only by its name, which the scratch file lacks.
    archive = next((ending for ending in SUFFIXES if name.lower().endswith(ending)), "")
    is_export = not name or failed_export(Path(name).name, content[:HEAD_BYTES]) is not None
    scratch = store.folder.scratch(archive or (".dcm" if is_export else ".other"))
    try:
        write_flushed(scratch, content)
        return _keep(store, scratch, content, identified(scratch, content, Path(name).name), name, origin)
    finally:
        scratch.unlink(missing_ok=True)


def take_path(store: Store, path: Path, name: str, origin: Origin) -> Iterator[Receipt]:
    """A file, or each member of an archive. Raises InputError if it cannot even be copied."""
    try:
        yield from _take_members(store, path, name, origin)
    finally:
        drop_unpacked_copies()


def _take_members(store: Store, path: Path, name: str, origin: Origin) -> Iterator[Receipt]:
    damage, ignored = [], []

    def cause(error: InputError, file: InputFile) -> str:
        return for_pages(str(error).removeprefix(f"{file.name}: ").replace(str(path), name))

    for member, head in list(Opener().heads(path)):
        own_name = member.unpacked_name(name)
        if isinstance(head, InputError):
            damage.append(cause(head, InputFile(path)))
        elif (kind := kind_by(own_name, head)) is None:
            ignored.append(Receipt(own_name, "ignored", problem=why_ignored(own_name, head)))
        else:
            try:
                content = member.read(LARGEST_BYTES)
            except InputError as error:
                if kind in ESSENTIAL_KINDS:
                    damage.append(cause(error, InputFile(path)))
                else:
                    ignored.append(Receipt(own_name, "ignored", problem=cause(error, member)))
            else:
                yield take(store, content, own_name, origin)
    _list_ignored(store, ignored, origin)
    yield from ignored
    if damage:
        # What cannot be unpacked may hold a plan's latest delivery.
        content, scratch = InputFile(path).read(LARGEST_BYTES), store.folder.scratch()
        try:
            write_flushed(scratch, content)
            yield _keep(store, scratch, content, File(kind="unknown", problem=damage[0]), name, origin)
        finally:
            scratch.unlink(missing_ok=True)


def _list_ignored(store: Store, receipts: Sequence[Receipt], origin: Origin) -> None:
    """One row for each name and cause, however often it is sent."""
    if not receipts:
        return
    with store.writing() as session:
        for receipt in receipts:
            name = _storable(receipt.name)
            key = f"ignored {hashlib.sha256(repr((name, receipt.problem)).encode()).hexdigest()}"
            file = session.scalar(select(File).filter_by(sha256=key)) or File(sha256=key, kind="ignored")
            file.name, file.problem, file.source, file.received_at = (
                name,
                receipt.problem,
                origin.source,
                time.time(),
            )
            session.add(file)
        session.flush()
        detail = f"from {origin.source}" + f", with {len(receipts) - 1} more" * (len(receipts) > 1)
        session.add(LogEntry(user=origin.user, action="ignored", file_id=file.id, detail=detail))


def _storable(name: str) -> str:
    """A name from an archive or a disk may hold bytes that are no text."""
    return re.sub("[\ud800-\udfff]", "\ufffd", name[-_LONGEST_NAME:])


def _keep(store: Store, scratch: Path, content: bytes, file: File, name: str, origin: Origin) -> Receipt:
    file.sha256, file.source = hashlib.sha256(content).hexdigest(), origin.source
    file.name, refusal = _storable(name) or file.label or file.kind, name_of(origin.uid or file.uid or "")
    was_refused = store.refusals.has(refusal)
    with store.writing() as session:
        earlier = session.scalar(select(File).filter_by(sha256=file.sha256))
        # Even for a second copy, which then mends a first that the disk has lost.
        if not store.folder.is_intact(file.sha256):
            move_flushed(scratch, store.folder.file(file.sha256))
            if earlier:
                retry_waiting(session)
        is_new = not earlier or (
            file.is_nameless
            and not earlier.paired_case_id
            and bool(earlier.aside or earlier.kind != file.kind)
        )
        if earlier and is_new:
            # Two failed exports can be the same empty file.
            earlier.kind, earlier.problem = file.kind, file.problem
            earlier.aside, earlier.name, earlier.source, earlier.received_at = (
                "",
                file.name,
                file.source,
                time.time(),
            )
        elif earlier and _is_other_bank(earlier, file):
            earlier.facts = {"twin": [file.name]}
            retry_logs(session)
            reopen(session, earlier)
        name, file = file.name, earlier or file
        if is_new:
            session.add(file)
            session.flush()
            _record_arrival(store, session, file, origin)
        if was_refused:
            session.add(LogEntry(user=origin.user, action="received a refused file", file_id=file.id))
    if was_refused:
        store.refusals.remove([refusal])
    if is_new:
        log.info("stored file %d (%s)", file.id, file.kind)
    return Receipt(name, "stored" if is_new else "duplicate", file.id, file.problem)


def _is_other_bank(earlier: File, copy: File) -> bool:
    """The two files of a symmetric field's Dynalog can be the same to the byte."""
    letters = {earlier.name[:1].upper(), copy.name[:1].upper()}
    return earlier.kind == "log" and letters == {"A", "B"} and not earlier.facts


def _record_arrival(store: Store, session: Session, file: File, origin: Origin) -> None:
    keep_apart_if_of_slabs(session, file)
    # A repeat of a plan that has been judged is a delivery, whatever its sender calls it. So is a fraction.
    is_treated = patients(file) & Case.treated_from.is_not(None) & Case.treated_until.is_(None)
    claimed = ((Case.plan_uid == file.plan_uid) & IS_JUDGED) | is_treated
    if file.kind in ("plan", "image") and not count(session, Case, claimed):
        if key := origin.open_field_of or machine_for_routine(file, installed_machines(store, session)):
            take_as_open_field(session, file, key)
    elif file.kind == "ct" and not file.problem:
        _join_series(session, file)
    identity = {"plan_uid": file.plan_uid, "patient_key": file.patient_key}
    case = None if file.open_field_of else session.scalar(select(Case).filter_by(**identity))
    if file.is_plan and not file.open_field_of:
        case = case or Case(**identity)
        describe(case, file)
        session.add(case)
        session.flush()
    if file.is_plan or file.name.lower().endswith(".dlg"):
        retry_logs(session)
    if case and not file.problem:
        file.placed_case_id = case.id
    entry = LogEntry(
        user=origin.user,
        action="received",
        case_id=case.id if case else None,
        file_id=file.id,
        machine=file.open_field_of,
        detail=f"from {origin.source}" + ", as a routine open field" * bool(file.open_field_of),
    )
    reopen(session, file, None if file.part_of else entry, new_file=True)
    if file.is_fraction:
        # Its log may have come first, while the plan was not among the recent ones.
        retry_logs(session, File.taken_at.between(file.moment - LOG_NEAR_IMAGE, file.moment + LOG_NEAR_IMAGE))


def _join_series(session: Session, ct: File) -> None:
    """A series is listed, logged and set aside as one, by its first slice. A damaged slice stands alone."""
    firsts = select(File).filter_by(
        patient_key=ct.patient_key, plan_uid="", kind="ct", part_of=None, problem=""
    )
    for first in session.scalars(firsts.where(File.id != ct.id)):
        if first.facts == ct.facts and ct.facts.get("series_uid"):
            ct.part_of, ct.aside = first.id, first.aside
