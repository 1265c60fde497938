"""What a physicist says of a plan or a file. Each action and its line in the log are one transaction.

`seen` is the revision of what the user was looking at. The action is refused if that has changed.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import update
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, check_seen, revision_of
from epidverify.clinic.machines.constancy import plans_affected, take_as_open_field
from epidverify.clinic.machines.installed import installed_machines, machine_by_key
from epidverify.clinic.review.decisions import version_of
from epidverify.clinic.store.case_files import cases_of, files_of, requeue, requeue_courses
from epidverify.clinic.store.database import Store, found
from epidverify.clinic.store.fraction_files import fraction_files_of, reopen
from epidverify.clinic.store.records import StatedBody, StatedReading, StatedReference, Statements
from epidverify.clinic.store.tables import UNUSED_KINDS, Case, File, Job, LogEntry
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import InputError
from epidverify.match.belonging import same_patient

DOSE_KINDS = ("dose", "text dose")
PAIRED_KINDS = ("image", "log", "record", *DOSE_KINDS)
_FORMS = {
    "machine": ["machine"],
    "reading": ["reading"],
    "comparison": ["reference", "correct_drift"],
    "patient": ["patient"],
}


def statement_revisions(case: Case) -> dict[str, str]:
    """One for each form, so that saving one does not make the others stale."""
    said = Statements.model_validate(case.statements)
    return {form: revision_of(*(getattr(said, name) for name in names)) for form, names in _FORMS.items()}


def try_criteria(store: Store, case_id: int, version: int, gamma: GammaCriteria, by: str) -> int:
    """Queue a trial, and return its number."""
    with store.writing() as session:
        result = version_of(session, found(session, Case, case_id), version)
        job = Job(
            kind="trial", user=by, result_id=result.id, folder=uuid.uuid4().hex, options=gamma.model_dump()
        )
        detail = f"version {version}: {gamma}"
        session.add_all([job, LogEntry(user=by, action="tried criteria", case_id=case_id, detail=detail)])
    return job.id


def analyse_again(store: Store, case_id: int, by: str) -> None:
    """With the machine as it is now, and without waiting for missing images."""
    with store.writing() as session:
        case = found(session, Case, case_id)
        times = Statements.model_validate(case.statements).times_asked + 1
        _state(session, case, LogEntry(user=by, action="asked for an analysis"), times_asked=times)


def choose_machine(store: Store, case_id: int, key: str | None, by: str, seen: str | None = None) -> None:
    """None goes back to choosing by name. An image that names another machine's linac is never covered."""
    with store.writing() as session:
        case, known = _case_as_seen(session, case_id, "machine", seen), installed_machines(store, session)
        machine = machine_by_key(known, key) if key else None
        if machine and machine.retired:
            raise InputError(f"the machine {machine.title} is retired")
        files = [*files_of(session, case), *fraction_files_of(session, case)]
        named = {name for file in files if file.kind == "image" for name in file.linacs}
        covered = sorted(name for name in named if key and not any(m.is_called(name) for m in known))
        entry = LogEntry(
            user=by, action="chose the machine", detail=machine.title if machine else "by its linac's name"
        )
        _state(session, case, entry, machine=key, machine_chosen_by=by if key else "", image_linacs=covered)


def state_reading(
    store: Store, case_id: int, reading: StatedReading, by: str, seen: str | None = None
) -> None:
    reading.options()  # refuses a quality that is none
    with store.writing() as session:
        entry = LogEntry(user=by, action="stated what the files lack", detail=str(reading))
        _state(session, _case_as_seen(session, case_id, "reading", seen), entry, reading=reading)


def choose_comparison(
    store: Store,
    case_id: int,
    reference: StatedReference | None,
    correct_drift: bool,
    by: str,
    seen: str | None = None,
) -> None:
    """What `verify` offers with --reference and --reference-image."""
    detail = (
        f"with {reference or 'the prediction'}, {'with' if correct_drift else 'without'} correction of drift"
    )
    with store.writing() as session:
        entry = LogEntry(user=by, action="chose the comparison", detail=detail)
        case = _case_as_seen(session, case_id, "comparison", seen)
        _state(session, case, entry, reference=reference, correct_drift=correct_drift)


def state_body(store: Store, case_id: int, body: StatedBody, by: str, seen: str | None = None) -> None:
    body.options()  # refuses a density that is none
    with store.writing() as session:
        entry = LogEntry(user=by, action="described the patient", detail=str(body))
        _state(session, _case_as_seen(session, case_id, "patient", seen), entry, patient=body)


def _case_as_seen(session: Session, case_id: int, form: str, seen: str | None) -> Case:
    check_seen(seen, statement_revisions(case := found(session, Case, case_id))[form], f"this plan's {form}")
    return case


def _state(session: Session, case: Case, entry: LogEntry, **changes: object) -> None:
    case.statements = Statements.model_validate(case.statements | changes).model_dump(mode="json")
    entry.case_id = case.id
    requeue(session, Case.id == case.id, entry)
    requeue_courses(session, Case.id == case.id)


def pair(
    store: Store, file_id: int, case_id: int, beam: int | None, by: str, seen: str | None = None
) -> None:
    with _changing(store, file_id, by, "matched by hand", seen) as (session, file, entry):
        case = found(session, Case, case_id)
        _check_counts(file)
        if file.kind not in PAIRED_KINDS:
            raise InputError(f"{file.title} is not an image, a log or a dose")
        if not same_patient(file.patient_key, case.patient_key):
            raise InputError(f"{file.title} is of another patient: correct its patient ID, and send it again")
        if file.kind in ("log", "record"):
            beam = None  # Its leaves and jaws tell.
        elif not any(
            beam in plan.beams for plan in files_of(session, case) if plan.is_plan and not plan.aside
        ):
            raise InputError(f"the plan has no beam {beam} that can be evaluated")
        file.paired_case_id, file.paired_beam, file.paired_by, file.open_field_of = case.id, beam, by, ""
        entry.detail = f"to {'' if beam is None else f'beam {beam} of '}{case.title}"


def use_as_open_field(store: Store, file_id: int, key: str, by: str, seen: str | None = None) -> None:
    """It then measures the machine's constancy. An image stops being a delivery of any plan."""
    with _changing(store, file_id, by, "took as a routine open field", seen) as (session, file, entry):
        machine = machine_by_key(installed_machines(store, session), key)
        _check_counts(file)
        if file.kind not in ("plan", "image") or file.paired_case_id:
            raise InputError(f"{file.title} is not an open field's image or plan")
        if file.is_fraction or (
            file.kind == "image"
            and file.placed_case_id
            and session.get_one(Case, file.placed_case_id).result_id
        ):
            raise InputError(
                f"{file.title} has been judged as a delivery of a plan, so it cannot be an open field"
            )
        take_as_open_field(session, file, key)
        entry.machine, entry.detail = key, f"of the machine {machine.title}"


def _check_counts(file: File) -> None:
    if file.aside:
        raise Conflict(f"{file.title} was set aside {file.aside}. Count it again first")


def set_aside(store: Store, file_id: int, reason: str, by: str, seen: str | None = None) -> None:
    """The file is kept, and each result that it could have changed says that it was left out."""
    if not reason.strip():
        raise InputError("say why the file does not count")
    with _changing(store, file_id, by, "set aside", seen) as (_, file, entry):
        file.aside, entry.detail = f"by {by or 'the service'}: {reason.strip()}", f"because: {reason.strip()}"


def give_scale_factor(store: Store, file_id: int, factor: float, by: str, seen: str | None = None) -> None:
    with _changing(store, file_id, by, "gave a scale factor", seen) as (session, file, entry):
        if file.kind != "image":
            raise InputError(f"{file.title} is not an image")
        file.scale_factor, entry.detail = factor, f"the factor is {factor:g}"
        if file.open_field_of:
            take_as_open_field(session, file, file.open_field_of)


def reset_file(store: Store, file_id: int, by: str, seen: str | None = None) -> None:
    with _changing(store, file_id, by, "reset a file", seen) as (session, file, entry):
        if not file.aside and (file.kind == "image" or file.placed_case_id):
            file.open_field_of = ""
        file.aside, file.paired_by, entry.detail = "", "", "it counts again as it was received"
        file.paired_case_id = file.paired_beam = file.scale_factor = None
        if file.open_field_of:
            take_as_open_field(session, file, file.open_field_of)


@contextmanager
def _changing(
    store: Store, file_id: int, by: str, action: str, seen: str | None
) -> Iterator[tuple[Session, File, LogEntry]]:
    """Requeues the plans that the file bore on before the change, and those that it bears on after."""
    with store.writing() as session:
        file = found(session, File, file_id)
        if file.kind in UNUSED_KINDS:
            raise InputError(f"{file.title} is not used for any plan")
        file = session.get_one(File, file.part_of or file.id)
        check_seen(seen, file.revision, file.title)
        before, case_id, routine_of = cases_of(file), file.placed_case_id, file.open_field_of
        entry = LogEntry(user=by, action=action, file_id=file.id)
        yield session, file, entry
        session.execute(update(File).filter_by(part_of=file.id).values(aside=file.aside))
        file.placed_case_id, entry.case_id = case_id if file.is_plan else None, file.paired_case_id or case_id
        if routine_of:
            before |= Case.id.in_(plans_affected(routine_of, file.taken_at))
        requeue_courses(session, Case.id == (case_id or 0))
        reopen(session, file, entry, also=before)
