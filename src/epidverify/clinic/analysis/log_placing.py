"""Finding whose a linac's log is. Most name no patient, so their leaves and jaws must tell.

A log is given to a patient here. `verify` then finds its plan, its beam and its image.
"""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.store.case_files import RECENT_S, WAITING_LOGS
from epidverify.clinic.store.folder import DataFolder
from epidverify.clinic.store.fraction_files import reopen
from epidverify.clinic.store.records import Input
from epidverify.clinic.store.remedies import for_pages
from epidverify.clinic.store.tables import Case, Course, File, LogEntry
from epidverify.core.criteria import Criteria
from epidverify.formats.logs.marks import name_hints
from epidverify.match.belonging import patient_key

MOST_AT_ONCE, _MOST_PLANS = 200, 40
_OF_NO_PLAN = "its leaves and jaws are those of no recent plan: send its plan, or match it by hand"
_OF_SEVERAL = "it fits the plans of several patients: match it by hand"


@dataclass(frozen=True)
class LogOwner:
    """`patient_id` is empty where it is not known, and `why_not` then says why."""

    patient_id: str = ""
    started_at: datetime | None = None
    why_not: str = _OF_NO_PLAN


def untried_logs(session: Session) -> Sequence[File]:
    """The two files of a Dynalog differ in their first letter only, and so come together."""
    untried = session.scalars(select(File).where(WAITING_LOGS, File.unplaced_reason == "")).all()
    return sorted(untried, key=lambda file: file.name[1:])[:MOST_AT_ONCE]


def _ids_in(name: str) -> list[str]:
    """A linac's name for a log begins with the patient's ID, which may itself hold a _."""
    return [patient_key(each) for each in accumulate(name_hints(name)[0].split("_"), "{}_{}".format) if each]


def plans_for(session: Session, logs: Sequence[File]) -> list[Input]:
    """Those of the patients that the logs are named for, and those that had a file or a fraction lately."""
    named = select(Case).where(Case.patient_key.in_({key for log in logs for key in _ids_in(log.name)}))
    recent = select(Case).where(Case.last_file_at > time.time() - RECENT_S)
    treated = select(Case).join(Course).where(Course.last_file_at > time.time() - RECENT_S)
    queries = [query.order_by(Case.last_file_at.desc()) for query in (named, recent)]
    queries.append(treated.order_by(Course.last_file_at.desc()))
    cases = [case for query in queries for case in session.scalars(query.limit(_MOST_PLANS))]
    plans = (
        select(File).filter_by(kind="plan", problem="").where(File.plan_uid.in_({c.plan_uid for c in cases}))
    )
    return list(map(Input.of, session.scalars(plans)))


def named_copies(folder: DataFolder, given: Input, scratch: Path) -> list[Path]:
    """The file under the names that it came with, where they matter: a log's holds its time and its bank."""
    copies = [scratch / given.sha256[:16] / name for name in given.names]
    for copy in copies:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder.file(given.sha256), copy)
    return copies or [folder.file(given.sha256)]


def owners_of(
    folder: DataFolder, logs: Sequence[Input], plans: Sequence[Input], scratch: Path
) -> dict[str, LogOwner]:
    """In the worker: for each log, by its hash."""
    from epidverify.formats.discovery import discover
    from epidverify.match.logged import givings_of, is_named_for
    from epidverify.match.logs import equal_candidates

    present = [each for each in (*logs, *plans) if folder.file(each.sha256).is_file()]
    paths = {path: each.sha256 for each in present for path in named_copies(folder, each, scratch)}
    hashes, inventory = {str(path): sha256 for path, sha256 in paths.items()}, discover(list(paths))

    def named_in(name: str) -> str:
        return next((p.patient.id for p in inventory.plans if is_named_for(name_hints(name)[0], p)), "")

    owners = {
        hashes[p.name]: LogOwner(named_in(p.name), None, for_pages(p.reason)) for p in inventory.problems
    }
    by_content: dict[str, set[str]] = {}
    for giving in givings_of(inventory.logs, inventory.plans, timedelta(hours=Criteria().session_hours)):
        for found in (each for each in equal_candidates(giving) if each.is_same and each.logged.beam):
            # An open field looks alike in every plan, and does not outweigh the name that a linac gave.
            if not giving.log.facts.named_for or (found.logged.beam and found.logged.beam.is_modulated):
                for part in found.logged.parts:
                    by_content.setdefault(part.log.facts.name, set()).add(found.plan.patient.id)
    for facts in (log.facts for log in inventory.logs):
        fitting = by_content.get(facts.name, set())
        patient_id = facts.patient_id or (min(fitting) if len(fitting) == 1 else named_in(facts.name))
        for source in facts.sources:
            owners[hashes[source.name]] = LogOwner(
                patient_id, facts.started_at, _OF_SEVERAL if fitting else _OF_NO_PLAN
            )
    return owners


def record_owner(session: Session, log: File, owner: LogOwner) -> None:
    log.taken_at, log.unplaced_reason = owner.started_at, "" if owner.patient_id else owner.why_not
    if owner.patient_id:
        log.patient_id, log.patient_key = owner.patient_id, patient_key(owner.patient_id)
        entry = LogEntry(action="placed a log", file_id=log.id, detail=f"it is of patient {owner.patient_id}")
        reopen(session, log, entry, new_file=True)
