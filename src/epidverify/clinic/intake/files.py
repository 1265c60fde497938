"""Taking a file in. When `take` returns, the file and its effect on every plan are on disk."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.logs import log
from epidverify.clinic.store.case_files import cases_of, describe, requeue
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.folder import move_flushed, write_flushed
from epidverify.clinic.store.tables import WAITING, Case, File, LogEntry
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient
from epidverify.formats import limits
from epidverify.formats.archives import SUFFIXES
from epidverify.formats.dicom import kind_of, looks_like_dicom, reading
from epidverify.formats.discovery import Inventory, discover, failed_export
from epidverify.formats.files import HEAD_BYTES, InputFile, Opener, drop_unpacked_copies
from epidverify.match.belonging import patient_key

LARGEST_BYTES = limits.FILE_BYTES["image"]


@dataclass(frozen=True)
class Receipt:
    name: str
    outcome: Literal["stored", "duplicate", "ignored"]
    file_id: int | None = None
    problem: str = ""


def take(store: Store, content: bytes, name: str, source: str, keep_any: bool = False) -> Receipt:
    """Unless `keep_any`, what is neither a plan, an image nor damaged is ignored. Raises DISK_ERRORS."""
    # An export that failed is known only by its name, which the scratch file lacks.
    archive = next((ending for ending in SUFFIXES if name.lower().endswith(ending)), "")
    is_export = failed_export(Path(name).name, content[:HEAD_BYTES]) is not None
    scratch = store.folder.scratch(".dcm" if keep_any else archive or (".dcm" if is_export else ".other"))
    try:
        write_flushed(scratch, content)
        file = _identified(discover([scratch]))
        if file.kind == "other" and not keep_any and not file.problem:
            return Receipt(name, "ignored")
        return _keep(store, scratch, content, file, name, source)
    finally:
        scratch.unlink(missing_ok=True)


def take_path(store: Store, path: Path, name: str, source: str) -> Iterator[Receipt]:
    """A file, or each member of an archive. Raises InputError if it cannot even be copied."""
    try:
        yield from _take_members(store, path, name, source)
    finally:
        drop_unpacked_copies()


def _take_members(store: Store, path: Path, name: str, source: str) -> Iterator[Receipt]:
    members, damage = _members(path)
    for member, head in members:
        own_name = member.unpacked_name(name)
        try:
            content = member.read(LARGEST_BYTES) if _may_matter(own_name, head) else None
        except InputError as error:
            damage.append(str(error))
        else:
            yield Receipt(own_name, "ignored") if content is None else take(store, content, own_name, source)
    if damage:
        # What cannot be unpacked may hold a plan's latest delivery.
        content, scratch = InputFile(path).read(LARGEST_BYTES), store.folder.scratch()
        file = File(kind="unknown", problem=damage[0].replace(str(path), name).removeprefix(f"{name}: "))
        try:
            write_flushed(scratch, content)
            yield _keep(store, scratch, content, file, name, source)
        finally:
            scratch.unlink(missing_ok=True)


def _members(path: Path) -> tuple[list[tuple[InputFile, bytes]], list[str]]:
    members, damage = [], []
    for member, head in Opener().heads(path):
        if isinstance(head, InputError):
            damage.append(str(head))
        else:
            members.append((member, head))
    return members, damage


def _may_matter(name: str, head: bytes) -> bool:
    """Passes over CT slices, doses and documents unread, whatever their size."""
    if not looks_like_dicom(head):
        return failed_export(name, head) is not None
    with suppress(InputError), reading(name):
        return kind_of(head) not in (None, "dose")
    return True


def _identified(inventory: Inventory) -> File:
    for plan in inventory.plans:
        return File(
            kind="plan",
            uid=plan.uid,
            plan_uid=plan.uid,
            label=plan.label,
            linacs=sorted({beam.machine_name for beam in plan.beams} - {""}),
            beams=[beam.number for beam in plan.beams],
            **_patient(plan.patient),
        )
    for image in inventory.images:
        facts = image.acquisition
        return File(
            kind="image",
            uid=facts.uid,
            plan_uid=facts.plan_uid or "",
            label=facts.label,
            linacs=[facts.machine_name] if facts.machine_name else [],
            beams=[] if facts.beam_number is None else [facts.beam_number],
            taken_at=facts.taken_at,
            **_patient(facts.patient),
        )
    for problem in inventory.problems:
        return File(
            kind=problem.kind if problem.may_be_delivery or problem.kind == "plan" else "other",
            problem=problem.reason,
            plan_uid=problem.plan_uid or "",
            taken_at=problem.taken_at,
            **_patient(Patient(problem.patient_id or "")),
        )
    return File(kind="other")


def _patient(patient: Patient) -> dict[str, str]:
    return {"patient_id": patient.id, "patient_key": patient_key(patient.id), "patient_name": patient.name}


def _keep(store: Store, scratch: Path, content: bytes, file: File, name: str, source: str) -> Receipt:
    file.sha256, file.source = hashlib.sha256(content).hexdigest(), source
    file.name = name[-200:] or file.label or file.kind
    with store.writing() as session:
        earlier = session.scalar(select(File).filter_by(sha256=file.sha256))
        # Even for a second copy, which then mends a first that the disk has lost.
        if not store.folder.is_intact(file.sha256):
            move_flushed(scratch, store.folder.file(file.sha256))
            if earlier:
                requeue(session, Case.status == WAITING)
        if earlier and not (earlier.is_nameless and earlier.aside):
            return Receipt(file.name, "duplicate", earlier.id, earlier.problem)
        if earlier:
            # Two failed exports can be the same empty file.
            earlier.aside, earlier.name, earlier.source = "", file.name, source
            earlier.received_at, file = time.time(), earlier
        session.add(file)
        session.flush()
        _record_arrival(session, file, source)
    log.info("stored file %d (%s)", file.id, file.kind)
    return Receipt(file.name, "stored", file.id, file.problem)


def _record_arrival(session: Session, file: File, source: str) -> None:
    identity = {"plan_uid": file.plan_uid, "patient_key": file.patient_key}
    case = session.scalar(select(Case).filter_by(**identity))
    if file.is_plan:
        case = case or Case(**identity)
        describe(case, file)
        session.add(case)
        session.flush()
    if case and not file.problem:
        file.placed_case_id = case.id
    requeue(session, cases_of(file), new_file=not file.is_nameless)
    detail = f"file {file.id} ({file.kind}) from {source}"
    session.add(LogEntry(action="received", case_id=case.id if case else None, detail=detail))
