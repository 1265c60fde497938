"""What a physicist does to a plan or a file. Each action and its line in the log are one transaction."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotFound
from epidverify.clinic.machines.installed import installed_machines, machine_by_key
from epidverify.clinic.store.case_files import cases_of, files_of, requeue
from epidverify.clinic.store.database import Store, found
from epidverify.clinic.store.records import StatedReading, Statements
from epidverify.clinic.store.tables import Case, Decision, File, Job, LogEntry, Result
from epidverify.core.criteria import GammaCriteria, Verdict
from epidverify.core.errors import InputError
from epidverify.match.belonging import same_patient
from epidverify.verify.result import PlanResult

Choice = Literal["approved", "rejected"]


def version_of(session: Session, case: Case, version: int) -> Result:
    query = select(Result).filter_by(case_id=case.id, version=version)
    result = session.scalar(query) if 0 < version < 2**63 else None
    if result is None:
        raise NotFound(f"this plan has no version {version}")
    return result


def stands(case: Case, result: Result) -> bool:
    """Whether this version is the plan's verdict now."""
    return case.result_id == result.id and case.status == result.verdict


def decide(store: Store, case_id: int, version: int, choice: Choice, comment: str, by: str) -> None:
    comment = comment.strip()
    with store.writing() as session:
        case = found(session, Case, case_id)
        result = version_of(session, case, version)
        if not stands(case, result):
            raise Conflict(
                f"version {version} no longer stands, as the plan's files have changed: reload the page"
            )
        if choice == "approved" and not PlanResult.model_validate_json(result.document).checks:
            raise Conflict(
                f"version {version} was judged by an older epidverify, with fewer checks: "
                "analyse the plan again, and decide on the new version"
            )
        if not comment and not (
            choice == "approved" and result.verdict == Verdict.PASS and not case.decision
        ):
            raise InputError("write a comment: only the first approval of a pass needs none")
        session.add(Decision(result_id=result.id, user=by, decision=choice, comment=comment))
        case.decision, case.ever_approved = choice, case.ever_approved or choice == "approved"
        detail = f"version {version} ({result.verdict})" + f": {comment}" * bool(comment)
        session.add(LogEntry(user=by, action=choice, case_id=case.id, detail=detail))


def try_criteria(store: Store, case_id: int, version: int, gamma: GammaCriteria, by: str) -> int:
    """Queue a trial, and return its number."""
    with store.writing() as session:
        result = version_of(session, found(session, Case, case_id), version)
        job = Job(
            kind="trial", user=by, result_id=result.id, folder=uuid.uuid4().hex, options=gamma.model_dump()
        )
        session.add(job)
        session.add(
            LogEntry(user=by, action="tried criteria", case_id=case_id, detail=f"version {version}: {gamma}")
        )
    return job.id


def analyse_again(store: Store, case_id: int, by: str) -> None:
    """With the machine as it is now, and without waiting for missing images."""
    with store.writing() as session:
        case = found(session, Case, case_id)
        _state(session, case, times_asked=Statements.model_validate(case.statements).times_asked + 1)
        session.add(LogEntry(user=by, action="asked for an analysis", case_id=case_id))


def choose_machine(store: Store, case_id: int, key: str | None, by: str) -> None:
    """None goes back to choosing by name. An image that names another machine's linac is never covered."""
    with store.writing() as session:
        case, known = found(session, Case, case_id), installed_machines(store, session)
        if key:
            machine_by_key(known, key)
        named = {name for file in files_of(session, case) if file.kind == "image" for name in file.linacs}
        covered = sorted(name for name in named if key and not any(m.is_called(name) for m in known))
        _state(session, case, machine=key, machine_chosen_by=by if key else "", image_linacs=covered)
        session.add(LogEntry(user=by, action="chose the machine", case_id=case_id, detail=key or "by name"))


def state_reading(store: Store, case_id: int, reading: StatedReading, by: str) -> None:
    reading.options()  # refuses a quality that is none
    with store.writing() as session:
        _state(session, found(session, Case, case_id), reading=reading.model_dump())
        detail = "; ".join(
            f"{key} {value}" for key, value in reading.model_dump(exclude_defaults=True).items()
        )
        session.add(LogEntry(user=by, action="stated what the files lack", case_id=case_id, detail=detail))


def _state(session: Session, case: Case, **changes: object) -> None:
    case.statements = Statements.model_validate(case.statements | changes).model_dump(mode="json")
    requeue(session, Case.id == case.id)


def pair(store: Store, file_id: int, case_id: int, beam: int, by: str) -> None:
    with _changing(store, file_id, by, "matched by hand", f"to beam {beam} of plan {case_id}") as (
        session,
        file,
    ):
        case = found(session, Case, case_id)
        if file.kind != "image":
            raise InputError(f"{file.title} is not an image")
        if not same_patient(file.patient_key, case.patient_key):
            raise InputError(f"{file.title} is of another patient: correct its patient ID, and send it again")
        if not any(beam in plan.beams for plan in files_of(session, case) if plan.is_plan and not plan.aside):
            raise InputError(f"the plan has no beam {beam} that can be evaluated")
        file.paired_case_id, file.paired_beam, file.paired_by, file.aside = case.id, beam, by, ""


def set_aside(store: Store, file_id: int, reason: str, by: str) -> None:
    """The file is kept, and each result that it could have changed says that it was left out."""
    if not reason.strip():
        raise InputError("say why the file does not count")
    with _changing(store, file_id, by, "set aside", reason.strip()) as (_, file):
        file.aside = f"by {by}: {reason.strip()}"


def give_scale_factor(store: Store, file_id: int, factor: float, by: str) -> None:
    with _changing(store, file_id, by, "gave a scale factor", f"{factor:g}") as (_, file):
        if file.kind != "image":
            raise InputError(f"{file.title} is not an image")
        file.scale_factor = factor


def reset_file(store: Store, file_id: int, by: str) -> None:
    with _changing(store, file_id, by, "reset a file", "it counts again as it was received") as (_, file):
        file.aside, file.paired_by = "", ""
        file.paired_case_id = file.paired_beam = file.scale_factor = None


@contextmanager
def _changing(
    store: Store, file_id: int, by: str, action: str, detail: str
) -> Iterator[tuple[Session, File]]:
    """Requeues the plans that the file bore on before the change, and those that it bears on after."""
    with store.writing() as session:
        file = found(session, File, file_id)
        before, case_id = cases_of(file), file.placed_case_id
        yield session, file
        file.placed_case_id = case_id if file.is_plan else None
        requeue(session, before | cases_of(file))
        detail = f"file {file.id}: {detail}"
        session.add(LogEntry(user=by, action=action, case_id=file.paired_case_id or case_id, detail=detail))
