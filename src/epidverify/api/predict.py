"""The `predict` command."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.formats.discovery import discover
from epidverify.formats.doses.write import write_dose
from epidverify.formats.inputs import no_plan_error
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.beam import BeamModel
from epidverify.machine.folder import load_machine
from epidverify.predict.choice import model_for
from epidverify.predict.dose import MARGIN_MM, field_grid, predict_dose
from epidverify.predict.fluence import field_box
from epidverify.predict.generic import generic_model
from epidverify.predict.heads import HALCYON, head_of
from epidverify.report.text import UniqueNames, file_stem, fingerprint
from epidverify.report.written import Written
from epidverify.storage import staged_folder
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import quality_of
from epidverify.verify.panel_coverage import PanelArea, overhang_warning


@dataclass(frozen=True, eq=False)
class Prediction:
    dose: Dose
    quality: BeamQuality
    model: BeamModel


def predict_beam(
    beam: Beam, config: Configuration | None, spacing_mm: float = 1.0, grid: Grid | None = None
) -> Prediction:
    """With the machine's model or, without one, a generic model. A `grid` is widened to hold the field."""
    quality = quality_of(beam, (), config) if config else _assumed_quality(beam)
    model = model_for(config.machine, quality, beam) if config else generic_model(quality, beam.layers)
    points = grid.extended_to(field_box(beam).grown(MARGIN_MM))[0] if grid else field_grid(beam, spacing_mm)
    return Prediction(predict_dose(beam, model, points), quality, model)


def _assumed_quality(beam: Beam) -> BeamQuality:
    if beam.quality.fff is not None:
        return beam.quality
    return replace(beam.quality, fff=head_of(beam.layers) is HALCYON)


def predict(
    path: Path,
    out: Path,
    machine: Path | None = None,
    options: ReadOptions = NO_OPTIONS,
    progress: Progress = silent,
) -> list[Written]:
    """Write one RT Dose for each beam of each plan under `path`. One bad beam does not stop the others."""
    config = Configuration(load_machine(machine).machine, options) if machine else None
    inventory = discover([path], options, progress)
    if not inventory.plans:
        raise no_plan_error([path], inventory)
    outcomes, names = list[Written](), UniqueNames()
    with staged_folder(out) as stage:
        for plan in inventory.plans:
            identity = fingerprint(plan.patient.id, plan.uid)
            for done, beam in enumerate(plan.beams):
                progress("Predicting beams", done, len(plan.beams))
                stem = file_stem("predicted", plan.patient.id, plan.label, identity, f"beam-{beam.number}")
                outcomes.append(_written(plan, beam, config, stage / f"{names.take(stem)}.dcm"))
            outcomes += _left_out(plan)
    unreadable = [problem for problem in inventory.problems if problem.kind in ("plan", "unknown")]
    outcomes += [Written(problem.name, cause=problem.reason) for problem in unreadable]
    return [replace(outcome, file=outcome.file and out / outcome.file.name) for outcome in outcomes]


def _subject(plan: Plan, number: int, name: str) -> str:
    return f"plan {plan.label or plan.uid}, beam {number}" + (f" ({name})" if name else "")


def _left_out(plan: Plan) -> Iterator[Written]:
    for beam in plan.excluded:
        yield Written(_subject(plan, beam.number, beam.name), cause=beam.reason, skipped=beam.skipped)
    if not plan.beams and all(beam.skipped for beam in plan.excluded):
        yield Written(plan.source.name, cause="the plan has no treatment beam")


def _written(plan: Plan, beam: Beam, config: Configuration | None, file: Path) -> Written:
    subject = _subject(plan, beam.number, beam.name)
    try:
        prediction = predict_beam(beam, config)
        if not prediction.dose.gy.any():
            raise InputError("its field is closed, so it gives no dose")
    except EpidVerifyError as error:
        return Written(subject, cause=str(error))
    quality, model = prediction.quality, prediction.model
    unit = "nominal Gy" if model.dose_is_nominal else "Gy"
    write_dose(
        file,
        prediction.dose,
        patient=plan.patient,
        study_uid=plan.study_uid,
        plan_uid=plan.uid,
        beam_number=beam.number,
        fraction_group=beam.fraction_group,
        comment=f"Predicted, {unit}, {'commissioned' if config else 'generic'} model, 50 mm deep",
    )
    whose = (
        f"the model of {config.machine.name}" if config else "a generic model, not fit to verify a delivery"
    )
    notes = [f"{quality}: in {unit}, from {whose}. It rests on {model.rests_on}"]
    if not config and beam.quality.fff is None:
        other = replace(quality, fff=not quality.fff)
        notes.append(
            f"the plan does not say whether {beam.quality} is flattened, so "
            f"{'unflattened' if quality.fff else 'flattened'} was assumed: if not, give --quality {other}"
        )
    panel = PanelArea.expected(beam, config.machine if config else None, quality)
    overhang = overhang_warning(prediction.dose, panel)
    return Written(subject, file, notes=tuple(notes), warnings=(overhang,) if overhang else ())
