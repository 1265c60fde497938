"""The `recalculate` command: each plan's dose in the patient, against the planning system's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from epidverify.core.checks import CheckKind, Outcome
from epidverify.core.criteria import Criteria, Verdict
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import Progress, silent
from epidverify.core.structures import BodyOptions
from epidverify.core.volumes import DoseVolume
from epidverify.formats.discovery import discover
from epidverify.formats.doses.write import write_dose_volume
from epidverify.formats.inputs import no_plan_error
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.beam import BeamModel
from epidverify.machine.folder import StoredMachine, load_machine
from epidverify.predict.choice import model_for
from epidverify.predict.generic import generic_model
from epidverify.report.text import UniqueNames, file_stem, fingerprint
from epidverify.report.verification import pages_of, patient_picture_of
from epidverify.storage import staged_folder
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import quality_of
from epidverify.verify.patient.files import PatientFiles, PatientSearch
from epidverify.verify.patient.maps import PatientMaps
from epidverify.verify.patient.stage import patient_outcome
from epidverify.verify.plan import plan_file
from epidverify.verify.result import MachineUsed, PlanResult, UnusedFile
from epidverify.verify.verdict import decide

_DELIVERY = CheckKind("delivery").not_checked(
    "no_images", "the delivery was not checked: `verify` does that, from portal images"
)
_SUFFIXES = (".html", ".pdf", ".json", ".dcm")


@dataclass(frozen=True, eq=False)
class RecalculatedPlan:
    """`dose` is ours for the whole course, never scaled. It and the `maps` are None if there is none."""

    result: PlanResult
    dose: DoseVolume | None = None
    maps: PatientMaps | None = None


def recalculate(
    paths: Sequence[Path],
    machine: Path | StoredMachine | None = None,
    out: Path | None = None,
    body: BodyOptions | None = None,
    read: ReadOptions = NO_OPTIONS,
    progress: Progress = silent,
    keeps_doses: bool = False,
) -> list[RecalculatedPlan]:
    """One for each plan under the paths, readable or not. `out` takes its reports and its RT Dose."""
    stored = load_machine(machine) if isinstance(machine, Path) else machine
    inventory = discover(paths, read, progress)
    unreadable = [problem for problem in inventory.problems if problem.kind == "plan"]
    if not inventory.plans and not unreadable:
        raise no_plan_error(paths, inventory)
    search, names, done = PatientSearch(inventory), UniqueNames(), []
    damaged = [
        UnusedFile(file=p.name, reason=p.reason) for p in inventory.problems if p.kind in ("dose", "unknown")
    ]
    for plan in inventory.plans:
        files = search.files_of(plan)
        each = _recalculated(plan, files, stored, body or BodyOptions(), read, damaged, progress)
        if out:
            stem = file_stem(
                "recalculated", plan.patient.id, plan.label, fingerprint(plan.patient.id, plan.uid)
            )
            each = _written(each, plan, files.frame_of_reference, out, names.take(stem))
        done.append(each if keeps_doses else RecalculatedPlan(each.result))
    return done + [RecalculatedPlan(PlanResult.unverified("unreadable_plan", str(p))) for p in unreadable]


def _model_of(beam: Beam, config: Configuration | None) -> BeamModel:
    if config is None:
        return generic_model(beam.quality, beam.layers)
    return model_for(config.machine, quality_of(beam, (), config), beam)


def _recalculated(
    plan: Plan,
    files: PatientFiles,
    stored: StoredMachine | None,
    body: BodyOptions,
    read: ReadOptions,
    damaged: Sequence[UnusedFile],
    progress: Progress,
) -> RecalculatedPlan:
    config = Configuration(stored.machine, read) if stored else None
    criteria, model_of = config.criteria if config else Criteria(), partial(_model_of, config=config)
    outcome = patient_outcome(plan, files, model_of, body, criteria.patient, progress=progress)
    checks, planning = (*outcome.checks, _DELIVERY), outcome.checks[0]
    verdict, reasons = decide(checks)
    if planning.outcome == Outcome.NOT_CHECKED:
        # That is the one question of this command, so without it there is no verdict.
        objections = tuple(check.reason for check in checks if check.is_objection)
        verdict, reasons = Verdict.NOT_EVALUATED, (planning.reason, *objections)
    patient = outcome.dose
    if patient:
        models = [f"the beam model rests on {model_of(beam).rests_on}" for beam in plan.beams]
        if not config and any(beam.quality.fff is None for beam in plan.beams):
            models.append(
                "the plan does not say whether its beams are flattened: if in doubt, give --quality"
            )
        if stored and (
            names := {b.machine_name for b in plan.beams}
            - {"", stored.machine.name, *stored.machine.other_names}
        ):
            models.append(
                f"the plan is for {', '.join(sorted(names))}, and the machine used is {stored.machine.name}"
            )
        patient = patient.model_copy(update={"notes": (*patient.notes, *dict.fromkeys(models))})
    result = PlanResult(
        verdict=verdict,
        reasons=reasons,
        checks=checks,
        patient=patient,
        unused_files=(*damaged, *(UnusedFile(file=name, reason=reason) for name, reason in files.unused)),
        plan=plan_file(plan),
        machine=MachineUsed(name=stored.machine.name, folder=stored.source.name, sha256=stored.source.sha256)
        if stored
        else None,
        criteria=criteria,
        compared_with="planning_system",
        stated_by_user=(f"beam quality {read.quality}",) if read.quality else (),
        dose_is_nominal=bool(patient and patient.dose_is_nominal),
    )
    if not (patient and outcome.maps):
        return RecalculatedPlan(result)
    return RecalculatedPlan(
        result, outcome.maps.doses["recalculated"].scaled(1 / patient.scale), outcome.maps
    )


def _written(done: RecalculatedPlan, plan: Plan, frame: str, out: Path, stem: str) -> RecalculatedPlan:
    """The files of an earlier run of the plan are replaced, and its dose does not outlive its report."""
    # The file's tags would call the dose of one fraction that of the course.
    course = done.dose if done.result.patient and done.result.patient.fractions else None
    suffixes = _SUFFIXES if course else _SUFFIXES[:-1]
    result = done.result.model_copy(update={"reports": tuple(str(out / f"{stem}{end}") for end in suffixes)})
    picture = patient_picture_of(result.patient, done.maps) if result.patient and done.maps else None
    pages = pages_of(result, {}, patient_picture=picture)
    with staged_folder(out) as stage:
        html, pdf, record, dose = (stage / f"{stem}{end}" for end in _SUFFIXES)
        html.write_bytes(pages.html)
        pdf.write_bytes(pages.pdf)
        record.write_bytes((json.dumps(result.model_dump(mode="json"), indent=1) + "\n").encode())
        if course:
            unit = "nominal Gy" if result.dose_is_nominal else "Gy"
            comment = f"Recalculated, {unit}, {'commissioned' if result.machine else 'generic'} model"
            write_dose_volume(dose, course, plan, frame, comment)
        else:
            (out / dose.name).unlink(missing_ok=True)
    return replace(done, result=result)
