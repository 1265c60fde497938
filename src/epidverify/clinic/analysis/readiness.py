"""Whether a plan is ready for an analysis, and with which files and machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from epidverify.clinic.machines.installed import InstalledMachine
from epidverify.clinic.store.case_files import files_of, other_plans
from epidverify.clinic.store.records import Input, Request, Statements
from epidverify.clinic.store.tables import WAITING, WITHDRAWN, Case, File
from epidverify.match.matching import NO_IMAGE
from epidverify.verify.result import PlanResult


@dataclass(frozen=True)
class Hold:
    """Why a plan has no verdict."""

    reason: str
    status: str = WAITING


def request_for(session: Session, case: Case, machines: Sequence[InstalledMachine]) -> Request | Hold:
    statements, files = Statements.model_validate(case.statements), files_of(session, case)
    given = _counting(case, files)
    plans, images = [file for file in given if file.is_plan], [file for file in given if file.kind == "image"]
    if not plans:
        return Hold("its plan file was set aside", WITHDRAWN)
    for file in given:
        if file.is_nameless:
            return Hold(f"{file.title} names no patient, and may be a delivery of this plan: see Files")
        if file.kind == "plan" and file.problem:
            return Hold(f"{file.title} may be a change to this plan, and cannot be read: {file.problem}")
    paired = {(image.uid, image.taken_at) for image in images if image.uid and image.paired_case_id}
    for image in images:
        is_settled = image.paired_case_id or (image.uid, image.taken_at) in paired
        if image.plan_uid not in ("", case.plan_uid) and not is_settled:
            return Hold(
                f"{image.title} references the same plan as an image that was matched by hand: "
                "match it too, or set it aside"
            )
    machine = _machine_for(plans, statements, machines)
    if isinstance(machine, Hold):
        return machine
    if awaits_images(case) and len(images) < len(plans[-1].beams):
        return Hold(f"{len(images)} of {len(plans[-1].beams)} images are in")
    if any(not image.plan_uid for image in images):
        given += other_plans(session, case)
    # Of two copies of an image, the first is kept: it must be the one that was paired.
    given.sort(key=lambda file: file.paired_beam is None)
    inputs = [
        Input(sha256=f.sha256, title=f.title, beam=f.paired_beam, scale_factor=f.scale_factor) for f in given
    ]
    return Request(
        plan_uid=case.plan_uid,
        machine=machine.key,
        inputs=tuple(inputs),
        statements=statements,
        remarks=tuple(_remarks(case, files, statements)),
    )


def _counting(case: Case, files: list[File]) -> list[File]:
    """An image that was matched to another plan takes its other exports with it."""
    elsewhere = {(f.uid, f.taken_at) for f in files if f.uid and f.paired_case_id not in (None, case.id)}

    def is_here(file: File) -> bool:
        if file.paired_case_id:
            return file.paired_case_id == case.id
        return (file.uid, file.taken_at) not in elsewhere

    return [file for file in files if not file.aside and is_here(file)]


def awaits_images(case: Case) -> bool:
    """Once a plan has had a verdict, or one was asked for, a missing image is part of the verdict."""
    return case.result_id is None and not case.statements.get("times_asked")


def _machine_for(
    plans: list[File], statements: Statements, machines: Sequence[InstalledMachine]
) -> InstalledMachine | Hold:
    names = sorted({name for plan in plans for name in plan.linacs})
    if statements.machine:
        fitting = [machine for machine in machines if machine.key == statements.machine]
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
        return Hold(
            f"the machines {' and '.join(m.key for m in fitting)} are both for {names[0]}: choose one"
        )
    return Hold(f"no machine is set up for the linac {' and '.join(names)}: add one, or choose one")


def _remarks(case: Case, files: list[File], statements: Statements) -> Iterator[str]:
    if statements.machine:
        yield f"the machine {statements.machine} was chosen by {statements.machine_chosen_by}"
    for file in files:
        if file.aside:
            yield f"{file.title} was set aside {file.aside}"
        elif file.paired_case_id == case.id:
            yield f"{file.title} was matched to beam {file.paired_beam} by {file.paired_by}"
        elif file.paired_case_id:
            yield f"{file.title} was matched to another plan by {file.paired_by}"


def hold_after(case: Case, request: Request, result: PlanResult, machine: InstalledMachine) -> Hold | None:
    """What only the matching could show: images from another linac, or beams that have none yet."""
    named = {image.machine_name for beam in result.beams for image in beam.images} - {""}
    if others := sorted(n for n in named - {*request.statements.image_linacs} if not machine.is_called(n)):
        return Hold(
            f"its images were taken on {' and '.join(others)}, which is not a name of the machine "
            f"{machine.key}: choose the machine, or give it that name"
        )
    lacking = [str(b.number) for b in result.beams if any(check.code == NO_IMAGE for check in b.checks)]
    if lacking and awaits_images(case):
        return Hold(f"there is no image yet of beam {', '.join(lacking)}")
    return None
