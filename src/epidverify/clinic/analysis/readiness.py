"""Whether a plan is ready for an analysis, and with which files and machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from epidverify.clinic.machines.constancy import constancy_check, fields_for_drift
from epidverify.clinic.machines.installed import InstalledMachine
from epidverify.clinic.review.actions import DOSE_KINDS
from epidverify.clinic.store.case_files import files_of, other_plans
from epidverify.clinic.store.fraction_files import leaves_no_room, strays_of
from epidverify.clinic.store.records import Input, Request, Statements
from epidverify.clinic.store.tables import APPROVED, CHECK, WAITING, WITHDRAWN, Case, Decision, File, Result
from epidverify.match.fractions import in_sessions
from epidverify.match.matching import NO_IMAGE
from epidverify.verify.result import PlanResult


@dataclass(frozen=True)
class Hold:
    """Why a plan has no verdict. `in_question` are the files that may be fractions."""

    reason: str
    status: str = WAITING
    in_question: tuple[int, ...] = ()


def request_for(session: Session, case: Case, machines: Sequence[InstalledMachine]) -> Request | Hold:
    statements, files = Statements.model_validate(case.statements), files_of(session, case)
    given = counting(case, files)
    plans, images = [file for file in given if file.is_plan], [file for file in given if file.kind == "image"]
    if hold := lack_of_plan(given):
        return hold
    if strays := strays_of(session, case):
        return _question(strays, "while the patient was under treatment with another plan")
    paired = {(image.uid, image.taken_at) for image in images if image.uid and image.paired_case_id}
    for image in images:
        is_settled = image.paired_case_id or (image.uid, image.taken_at) in paired
        if image.plan_uid not in ("", case.plan_uid) and not is_settled:
            return Hold(
                f"{image.title} references the same plan as an image that was matched by hand: "
                "match it too, or set it aside"
            )
    machine = machine_for(plans, statements, machines)
    if isinstance(machine, Hold):
        return machine
    case.machine = machine.key
    if awaits_images(case, files) and len(images) < len(plans[-1].beams):
        return Hold(f"{len(images)} of {len(plans[-1].beams)} images are in")
    times = [image.taken_at for image in images if image.taken_at]
    open_fields = fields_for_drift(session, machine.key, times) if statements.correct_drift else []
    if statements.correct_drift and not open_fields:
        return Hold(
            "no open field was measured within 24 hours of it: add one, or switch off “Correct drift”"
        )
    references = _references(session, case) if statements.reference else []
    if statements.reference and not references:
        return Hold("its patient has no dose to compare with: send the doses, or compare with the prediction")
    constancy = constancy_check(
        session, machine, max(times, default=datetime.fromtimestamp(case.last_file_at))
    )
    # A dose that was given to one beam is that beam's reference, and says nothing of the patient.
    given = [
        file for file in given if not (file.kind == "text dose" or (file.kind == "dose" and file.paired_by))
    ]
    given = without_replaced_slices(given)
    if any(not file.plan_uid for file in given if file.kind in ("image", "log", "record")):
        given += other_plans(session, case)
    # Of two copies of an image, the first is kept: it must be the one that was paired.
    given.sort(key=lambda file: file.paired_beam is None)
    return Request(
        plan_uid=case.plan_uid,
        machine=machine.key,
        inputs=tuple(map(Input.of, given)),
        statements=statements,
        remarks=tuple(remarks_on(case, files, statements)),
        references=tuple(references),
        open_fields=tuple(open_fields),
        checks=(constancy,) if constancy else (),
    )


def lack_of_plan(given: Sequence[File]) -> Hold | None:
    if not any(file.is_plan for file in given):
        return Hold("its plan file was set aside, or is that of a routine open field", WITHDRAWN)
    for file in given:
        if file.kind == "plan" and file.problem:
            return Hold(f"{file.title} may be a change to this plan, and cannot be read: {file.problem}")
    return None


def without_replaced_slices(files: Sequence[File]) -> list[File]:
    whole = {file.uid for file in files if file.kind == "ct" and file.uid and not file.problem}
    return [file for file in files if not (file.kind == "ct" and file.problem and file.uid in whole)]


def _question(files: Sequence[File], when: str) -> Hold:
    reason = f"a delivery of {files[0].moment:%Y-%m-%d %H:%M} came {when}: say whether it was a fraction"
    return Hold(reason, in_question=tuple(file.id for file in files))


def question_of_late_files(session: Session, case: Case, session_hours: float) -> Hold | None:
    """Asks about new deliveries that would change the check, and may have gone through the patient.

    Those were made since the treatment began or, if the plan was ever approved, after its first approval or
    in a later session than the check's. An image that cannot be read yet is among them.
    """
    latest = session.get(Result, case.result_id) if case.result_id else None
    inputs = Request.model_validate_json(case.result_request or latest.request).inputs if latest else ()
    known = {each.sha256 for each in inputs}
    files = [
        file
        for file in counting(case, files_of(session, case))
        if file.kind == "image" or (file.taken_at and not file.problem)
    ]
    approvals = select(func.min(Decision.at)).join(Result)
    approvals = approvals.where(Result.case_id == case.id, Decision.decision == APPROVED)
    ends = [datetime.fromtimestamp(at) for at in session.scalars(approvals) if at]
    judged = latest.hashes if latest and case.ever_approved else set()
    times = [file.taken_at for file in files if file.sha256 in judged and file.taken_at]
    ends += [max(times) + timedelta(hours=session_hours)] if times else []
    end = min(filter(None, [*ends, case.treated_from]), default=datetime.max)
    doubtful = []
    for group in in_sessions(files, lambda file: file.moment, session_hours):
        images = [file for file in group if file.kind == "image" and (file.said_to_be or not file.problem)]
        if not images or not all(image.said_to_be == CHECK or leaves_no_room(image) for image in images):
            late = (file for file in group if file.sha256 not in known and file.moment > end)
            doubtful += [file for file in late if not (file.said_to_be or leaves_no_room(file))]
    if not doubtful:
        return None
    is_treated = case.has_begun(doubtful[0].moment)
    return _question(doubtful, "after its treatment began" if is_treated else "after its approval")


def _references(session: Session, case: Case) -> list[Input]:
    """The patient's doses, with the other plans that they may have been calculated for, as on a phantom."""
    patients = (File.patient_key == case.patient_key) & File.paired_case_id.is_(None)
    query = select(File).where(File.kind.in_(DOSE_KINDS), File.aside == "", File.problem == "")
    own = File.paired_case_id == case.id
    doses = session.scalars(query.where(own | patients if case.patient_key else own).order_by(File.id)).all()
    return list(map(Input.of, [*doses, *other_plans(session, case)])) if doses else []


def counting(case: Case, files: list[File]) -> list[File]:
    """The plan's own. An image that was matched to another plan takes its other exports with it."""
    elsewhere = {(f.uid, f.taken_at) for f in files if f.uid and f.paired_case_id not in (None, case.id)}

    def is_here(file: File) -> bool:
        if file.paired_case_id:
            return file.paired_case_id == case.id
        return (file.uid, file.taken_at) not in elsewhere

    return [file for file in files if not file.aside and is_here(file)]


def awaits_images(case: Case, files: Sequence[File]) -> bool:
    """A missing image is part of the verdict once there was or should be one, or if it was set aside."""
    images = [file for file in files if file.kind == "image" and file.plan_uid == case.plan_uid]
    # Else the other beams' deliveries would be trended only if they were analysed before it was set aside.
    was_there = {bool(image.aside) for image in images} == {True, False}
    return case.result_id is None and not case.statements.get("times_asked") and not was_there


def machine_for(
    plans: list[File], statements: Statements, machines: Sequence[InstalledMachine]
) -> InstalledMachine | Hold:
    names = sorted({name for plan in plans for name in plan.linacs})
    if statements.machine:
        fitting = [
            machine for machine in machines if machine.key == statements.machine and not machine.retired
        ]
        names = [statements.machine]
    elif not plans[-1].beams:
        return Hold("the plan has no beam that can be evaluated: choose its machine to see why")
    elif not names:
        return Hold("the plan names no linac: choose its machine")
    else:
        fitting = [machine for machine in machines if all(map(machine.is_called, names))]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        both = " and ".join(machine.title for machine in fitting)
        return Hold(f"the machines {both} are both for {names[0]}: choose one, or retire one")
    return Hold(f"no machine is set up for the linac {' and '.join(names)}: add one, or choose one")


def remarks_on(case: Case, files: list[File], statements: Statements) -> Iterator[str]:
    if statements.machine:
        yield f"the machine {statements.machine} was chosen by {statements.machine_chosen_by}"
    for file in (file for file in files if not file.part_of):
        if file.aside:
            yield f"{file.title} was set aside {file.aside}"
        elif file.paired_case_id == case.id:
            to = "this plan" if file.paired_beam is None else f"beam {file.paired_beam}"
            yield f"{file.title} was matched to {to} by {file.paired_by}"
        elif file.paired_case_id:
            yield f"{file.title} was matched to another plan by {file.paired_by}"


def hold_after(
    session: Session, case: Case, request: Request, result: PlanResult, machine: InstalledMachine
) -> Hold | None:
    """What only the matching could show: images from another linac, or beams that have none yet."""
    named = {image.machine_name for beam in result.beams for image in beam.images} - {""}
    if others := sorted(n for n in named - {*request.statements.image_linacs} if not machine.is_called(n)):
        return Hold(
            f"its images were taken on {' and '.join(others)}, which is not a name of the machine "
            f"{machine.title}: choose the machine, or give it that name"
        )
    lacking = [str(b.number) for b in result.beams if any(check.code == NO_IMAGE for check in b.checks)]
    if lacking and awaits_images(case, files_of(session, case)):
        return Hold(f"there is no image yet of beam {', '.join(lacking)}")
    return None
