"""The `inspect` command."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from epidverify.api.predict import predict_beam
from epidverify.core.criteria import Criteria, Record
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.core.image import Acquisition, StoredImage
from epidverify.core.log import StoredLog
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import Inventory
from epidverify.formats.doses.read import StoredDose
from epidverify.formats.doses.summaries import describe_rt_dose, describe_text_dose, why_not_a_reference
from epidverify.formats.files import InputFile
from epidverify.formats.inputs import find_inputs
from epidverify.formats.kinds import Kind
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.formats.patients.ct import slices_by_frame
from epidverify.formats.patients.structures import read_structure_set
from epidverify.formats.text_doses.read import read_text_dose
from epidverify.machine.folder import load_machine
from epidverify.match import BeamMatch, ContentSimilarity, Matching, PlanMatch, match_images
from epidverify.match.logs import with_logs
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import match_files
from epidverify.verify.measure import quality_of
from epidverify.verify.panel_coverage import PanelArea, overhang_warning
from epidverify.verify.patient.files import OF_A_PLAN

_COARSE_MM = 2.0


class InspectedBeam(Record):
    """`images` are of the latest delivery. `missing` says why there is none, or why it cannot be judged."""

    number: int
    name: str
    summary: str
    skipped: bool = False
    images: tuple[str, ...] = ()
    missing: str | None = None
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class InspectedFile(Record):
    """`problems` stop the file from being used. `plan` and `beam_number` are the match of an image or a log.

    `images` are those of the same delivery as a log.
    """

    file: str
    kind: Kind | Literal["array", "duplicate", "other"]
    summary: str = ""
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    plan: str | None = None
    beam_number: int | None = None
    images: tuple[str, ...] = ()
    beams: tuple[InspectedBeam, ...] = ()

    @property
    def usable(self) -> bool:
        return not self.problems and not any(beam.problems for beam in self.beams)


def inspect(
    paths: Sequence[Path],
    machine: Path | None = None,
    options: ReadOptions = NO_OPTIONS,
    pairings: Mapping[str, int] | None = None,
    progress: Progress = silent,
    gy_per_unit: float | None = None,
) -> list[InspectedFile]:
    """What each file is. With a machine, also whether it was commissioned for each beam and image."""
    config = Configuration(load_machine(machine).machine, options) if machine else None
    inventory, _ = find_inputs(paths, options, progress)
    progress("Matching images with beams", 0, 1)
    matching = (
        match_files(inventory, pairings or {}, config)
        if config
        else _match_by_shape(inventory, pairings or {})
    )
    beams, unmatched = matching.beams_by_image(), {u.image: u.reason for u in matching.unmatched}
    files = [_plan(match, config) for match in matching.plans]
    for done, image in enumerate(inventory.images):
        progress("Checking images", done, len(inventory.images))
        files.append(_image(image, beams.get(image), unmatched.get(image), config))
    files += _logs(matching)
    files += [_dose(dose, inventory.plan_files) for dose in inventory.doses]
    files += [_text_dose(file, gy_per_unit) for file in inventory.text_doses]
    files += _of_patients(inventory)
    described = {
        file.name for file in (*inventory.text_doses, *inventory.structure_sets, *inventory.ct_slices)
    }
    files += [InspectedFile(file=p.name, kind=p.kind, problems=(p.reason,)) for p in inventory.problems]
    files += [
        InspectedFile(file=copy, kind="duplicate", summary=f"the same as {kept}, and counted once")
        for copy, kept in inventory.duplicates
    ]
    files += [
        InspectedFile(file=name, kind="other", summary="not an RT Plan, Image or Dose")
        for name in inventory.ignored
        if name not in described
    ]
    if not files:
        raise InputError(f"{', '.join(map(str, paths))}: there are no files")
    return files


def _of_patients(inventory: Inventory) -> list[InspectedFile]:
    """A CT's slices are one entry for each frame of reference. Only a plan that needs them reads them."""
    files = []
    for file in inventory.structure_sets:
        try:
            drawn = read_structure_set(file)
            summary = f"{len(drawn.structures)} structures with a volume, of patient {drawn.patient.id}"
            left_out = tuple(f"{name} is left out: {cause}" for name, cause in drawn.unread)
            files.append(InspectedFile(file=file.name, kind="structures", summary=summary, warnings=left_out))
        except InputError as error:
            files.append(InspectedFile(file=file.name, kind="structures", warnings=(str(error),)))
    for slices in slices_by_frame(inventory.ct_slices).values():
        files.append(
            InspectedFile(file=slices[0].name, kind="ct", summary=f"the first of {len(slices)} slices")
        )
    return files


def _match_by_shape(inventory: Inventory, pairings: Mapping[str, int]) -> Matching:
    """Without a machine the images' scale is unknown, so beams that differ only in MU look alike."""

    def shape_of(image: StoredImage) -> Dose:
        signal = image.load().signal
        return Dose(signal.grid, signal.values, signal.masked)

    similarity = ContentSimilarity(lambda beam: predict_beam(beam, None, _COARSE_MM).dose, shape_of, False)
    matching = match_images(
        inventory.plans, inventory.images, inventory.problems, similarity=similarity, pairings=pairings
    )
    return with_logs(matching, inventory.logs, inventory.problems, Criteria().session_hours)


def _logs(matching: Matching) -> Iterator[InspectedFile]:
    """One entry for each beam that a log holds."""
    for match in matching.plans:
        for beam in match.beams:
            deliveries = (*beam.earlier, *filter(None, [beam.latest]))
            found = [(logged, each.images) for each in deliveries for logged in each.logs]
            for logged, images in (*found, *((logged, ()) for logged in beam.other_logs)):
                is_loose = bool(deliveries and not images)
                warnings = (*logged.notes, *["it is not known to be of any image of that beam"] * is_loose)
                for part in logged.parts:
                    yield _log(part.log, warnings).model_copy(
                        update={
                            "plan": match.plan.source.name,
                            "beam_number": beam.beam.number,
                            "images": tuple(image.acquisition.source.name for image in images),
                        }
                    )
    for log, reason in matching.unmatched_logs:
        yield _log(log, (f"it matches no beam: {reason}",))


def _log(log: StoredLog, warnings: tuple[str, ...]) -> InspectedFile:
    facts = log.facts
    parts = [
        f"{'simulated ' * facts.simulated}{facts.format} {facts.version}".strip(),
        f"with {facts.sources[1].name}" if len(facts.sources) > 1 else "",
        facts.beam_name,
        f"{log.outline.delivered:.2f} MU" if facts.meter == "mu" else "",
        "stopped early" if facts.stopped else "",
        f"{facts.started_at:%Y-%m-%d %H:%M:%S}" if facts.started_at else "no time",
    ]
    untried = ("this kind of log was never tried on a real file",) * facts.untried
    return InspectedFile(
        file=facts.name, kind="log", summary=", ".join(filter(None, parts)), warnings=(*warnings, *untried)
    )


def _plan(match: PlanMatch, config: Configuration | None) -> InspectedFile:
    plan = match.plan
    beams = [_beam(beam_match, config) for beam_match in match.beams]
    beams += [
        InspectedBeam(number=beam.number, name=beam.name, summary=f"skipped: {beam.reason}", skipped=True)
        if beam.skipped
        else InspectedBeam(number=beam.number, name=beam.name, summary="unsupported", problems=(beam.reason,))
        for beam in plan.excluded
    ]
    return InspectedFile(
        file=plan.source.name,
        kind="plan",
        summary=f"{plan.label or plan.uid}, patient {plan.patient.id or 'with no ID'}",
        problems=("the plan has no treatment beam",) if all(beam.skipped for beam in beams) else (),
        beams=tuple(sorted(beams, key=lambda beam: beam.number)),
    )


def _beam(match: BeamMatch, config: Configuration | None) -> InspectedBeam:
    beam, problems, warnings = match.beam, [], [*match.doubts, *match.notes]
    images = match.images or (match.repeats[-1].images if match.repeats else ())
    try:
        prediction = predict_beam(beam, config, _COARSE_MM)
        if images:
            panel = PanelArea.of_image(images[-1].acquisition)
        else:
            panel = PanelArea.expected(beam, config.machine if config else None, prediction.quality)
        if overhang := overhang_warning(prediction.dose, panel):
            warnings.append(overhang)
    except EpidVerifyError as error:
        problems.append(str(error))
    technique = "arc" if beam.is_arc else f"gantry {beam.gantry_deg[0] % 360:g}°"
    summary = f"{beam.quality}, {beam.meterset_mu:.1f} MU, {technique}, {len(beam.gantry_deg)} control points"
    if match.margin is not None:
        summary += f"; matched by content, with a lead of {match.margin:.2f}"
    return InspectedBeam(
        number=beam.number,
        name=beam.name,
        summary=summary,
        images=tuple(image.acquisition.source.name for image in images),
        missing=match.reason,
        problems=tuple(problems),
        warnings=tuple(warnings),
    )


def _image(
    image: StoredImage, matched: tuple[Plan, Beam] | None, unmatched: str | None, config: Configuration | None
) -> InspectedFile:
    facts, problems, (plan, beam) = image.acquisition, [], matched or (None, None)
    try:
        image.load()
        if config:
            config.machine.calibration(quality_of(beam, [image], config), facts)
    except EpidVerifyError as error:
        problems.append(str(error).removeprefix(f"{facts.source.name}: "))
    return InspectedFile(
        file=facts.source.name,
        kind="image",
        summary=_image_summary(facts),
        problems=tuple(problems),
        warnings=(_unmatched_warning(facts, unmatched),) if unmatched and unmatched not in problems else (),
        plan=plan.source.name if plan else None,
        beam_number=beam.number if beam else None,
    )


def _unmatched_warning(facts: Acquisition, reason: str) -> str:
    warning = f"it matches no beam: {reason}"
    if facts.jaws_x_mm and facts.jaws_y_mm and facts.meterset_mu and facts.quality:
        x_mm, y_mm = (high - low for low, high in (facts.jaws_x_mm, facts.jaws_y_mm))
        return f"{warning}. If it is an open {x_mm:.0f} × {y_mm:.0f} mm field, `commission` needs no plan"
    return warning


def _image_summary(facts: Acquisition) -> str:
    meterset = f"{facts.meterset_mu or 0:.1f} MU" + ("" if facts.meterset_trusted else " (not trusted)")
    parts = [
        "simulated" if facts.simulated else "",
        f"{facts.panel} at {facts.sid_mm:.0f} mm",
        str(facts.quality or "quality not stated"),
        meterset if facts.meterset_mu else "",
        f"taken {facts.taken_at:%Y-%m-%d %H:%M:%S}" if facts.taken_at else "no time",
    ]
    return ", ".join(filter(None, parts))


def _dose(stored: StoredDose, plans: Mapping[Plan, InputFile]) -> InspectedFile:
    facts = stored.facts
    try:
        summary, problems = describe_rt_dose(stored), []
    except InputError as error:
        summary, problems = "", [str(error).removeprefix(f"{facts.source.name}: ")]
    hindrance = None if problems else why_not_a_reference(Inventory(doses=(stored,), plan_files=plans))
    is_of_a_plan = facts.frames > 1 and any(facts.plan_uid == plan.uid for plan in plans)
    if hindrance and is_of_a_plan and facts.summation in OF_A_PLAN:
        summary, hindrance = f"{summary}; a plan's dose in the patient", None
    return InspectedFile(
        file=facts.source.name,
        kind="dose",
        summary=summary,
        problems=tuple(problems),
        warnings=(f"only `gamma` can use it: {hindrance}",) if hindrance else (),
    )


def _text_dose(file: InputFile, gy_per_unit: float | None) -> InspectedFile:
    found = None
    try:
        found = read_text_dose(file)
        found.in_gray(gy_per_unit)
        problems = []
    except InputError as error:
        problems = [str(error).removeprefix(f"{file.name}: ")]
    hindrance = None if problems else why_not_a_reference(Inventory(text_doses=(file,)), gy_per_unit)
    return InspectedFile(
        file=file.name,
        kind="unknown" if found is None else "array" if found.is_array else "dose",
        summary=describe_text_dose(found) if found else "",
        problems=tuple(problems),
        warnings=(f"only `gamma` can use it: {hindrance}",) if hindrance else (),
    )
