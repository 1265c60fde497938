"""The `convert` command."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from epidverify.convert.choice import Converters
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats.doses.write import write_dose
from epidverify.formats.inputs import find_inputs
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.folder import load_machine
from epidverify.report.text import UniqueNames, file_stem, fingerprint
from epidverify.report.written import Written
from epidverify.storage import staged_folder
from epidverify.verify.checks.converter import doubts_about
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import match_files
from epidverify.verify.measure import dose_in_water, measure_image, quality_of


def convert(
    paths: Sequence[Path],
    machine: Path,
    out: Path,
    converter: str | None = None,
    options: ReadOptions = NO_OPTIONS,
    pairings: Mapping[str, int] | None = None,
    progress: Progress = silent,
) -> list[Written]:
    """Write one RT Dose for each image, with the panel's offset taken out.

    A plan among the files gives an image its beam's quality and gantry angles. It also gives the analytic
    converter the dose that the panel misses behind the leaves.
    """
    config = Configuration(load_machine(machine).machine, options, Converters(machine, converter))
    inventory, _ = find_inputs(paths, options, progress)
    unusable = [
        Written(problem.name, cause=problem.reason, skipped=not problem.may_be_delivery)
        for problem in inventory.problems
    ]
    if not inventory.images and not any(outcome.failed for outcome in unusable):
        why = "".join(f" ({problem})" for problem in inventory.problems[:1])
        raise InputError(f"{', '.join(map(str, paths))}: there is no measured portal image{why}")
    beams = match_files(inventory, pairings or {}, config).beams_by_image()
    outcomes, names = list[Written](), UniqueNames()
    with staged_folder(out) as stage:
        for done, image in enumerate(inventory.images):
            progress("Converting images", done, len(inventory.images))
            source = image.acquisition.source
            stem = file_stem("measured", PurePath(source.name).stem, fingerprint(source.sha256))
            outcomes.append(_written(image, beams.get(image), config, stage / f"{names.take(stem)}.dcm"))
    return [
        replace(outcome, file=outcome.file and out / outcome.file.name) for outcome in outcomes
    ] + unusable


def _written(
    image: StoredImage, matched: tuple[Plan, Beam] | None, config: Configuration, file: Path
) -> Written:
    facts, (plan, beam) = image.acquisition, matched or (None, None)
    name = facts.source.name
    try:
        quality = quality_of(beam, [image], config)
        measurement = measure_image(image, quality, beam, config)
        dose = dose_in_water(measurement, quality, beam, config.machine)
    except EpidVerifyError as error:
        return Written(name, cause=str(error).removeprefix(f"{name}: "))
    conversion = measurement.conversion
    unit = "nominal Gy" if config.machine.qualities[str(quality)].beam.dose_is_nominal else "Gy"
    origin = "Simulated" if facts.simulated else "Measured"
    write_dose(
        file,
        dose,
        patient=facts.patient,
        study_uid=facts.study_uid,
        plan_uid=plan.uid if plan else facts.plan_uid,
        beam_number=beam.number if beam else facts.beam_number,
        fraction_group=beam.fraction_group if beam else 1,
        comment=f"{origin}, {unit}, {conversion.converter}, 50 mm deep",
    )
    notes = [f"{quality}: in {unit}, by the {conversion.converter} converter"]
    if conversion.note:
        notes.append(conversion.note)
    if facts.simulated:
        notes.append("the doses of simulated images are not measurements")
    if dose is not measurement.dose and (percent := 100 * (dose.gy.max() / measurement.dose.gy.max() - 1)):
        notes.append(f"the correction from the plan changed the maximum by {percent:+.1f} %")
    if beam is None and not conversion.model:
        notes.append(
            "without its plan, the dose of a modulated beam reads low: the panel misses some leakage"
        )
    if beam is None:
        notes.append(
            "an image without its plan gets the panel's offset at its header's gantry angle, or the mean "
            "offset if it has none: for an arc, give the plan too"
        )
    masked = measurement.image.masked_pixels
    warnings = [f"{masked:,} masked pixels hold no measurement, and are written as 0"] if masked else []
    warnings += doubts_about([conversion])
    return Written(name, file, notes=tuple(notes), warnings=tuple(warnings))
