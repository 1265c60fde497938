"""One plan's result: its beams, and what the files around it add."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from epidverify.core.checks import PLAN, Check, CheckKind, Outcome
from epidverify.core.criteria import Verdict
from epidverify.core.plan import ExcludedBeam
from epidverify.core.progress import Progress, silent
from epidverify.formats.options import ReadOptions, entry_for
from epidverify.match import PlanMatch
from epidverify.verify.beam import verify_beam
from epidverify.verify.checks.pooling import pooled_checks, pooled_fits
from epidverify.verify.configuration import Configuration
from epidverify.verify.logs import plan_log_checks
from epidverify.verify.maps import BeamMaps
from epidverify.verify.patient.during_verify import InPatient, ShowPatient
from epidverify.verify.result import BeamResult, PlanResult, SkippedBeam, UnusedFile
from epidverify.verify.result import plan_file as plan_file
from epidverify.verify.verdict import decide, verdict_of

# Called as each beam is verified, so that no planes need be kept.
ShowBeam = Callable[[BeamResult, BeamMaps], None]
_EXTRA_IMAGES = CheckKind("extra_images")
_PLACE_IT = (
    "find out what it shows, and pair it with its beam; leave it out only if it is no delivery of this plan"
)


def verify_matched_plan(
    match: PlanMatch,
    config: Configuration,
    show: ShowBeam | None = None,
    progress: Progress = silent,
    show_patient: ShowPatient | None = None,
) -> PlanResult:
    """Verify each beam of a matched plan, and decide on the plan."""
    plan, criteria = match.plan, config.criteria
    beams = [unsupported_beam(beam) for beam in plan.excluded if not beam.skipped]
    in_patient = InPatient(plan, config)
    for done, beam_match in enumerate(match.beams):
        progress("Verifying beams", done, len(match.beams))
        result, maps = verify_beam(plan, beam_match, config, in_patient.keep)
        if show and maps:
            show(result, maps)
        beams.append(result)
    beams.sort(key=lambda beam: beam.number)
    pooled = tuple(pooled_fits(beams, config.machine))
    of_patient, patient = in_patient.checks(show_patient, progress)
    checks = (
        *checks_of_beams(beams),
        *pooled_checks(pooled, beams, criteria.tolerances),
        *_of_extra_images(match, beams),
        *plan_log_checks(match),
        *of_patient,
    )
    verdict, reasons = decide(checks)
    unused = {each.name: each.reason for each in match.unused}
    unused = dict(config.patient.unused) | unused
    for each in config.reference.unused() if config.reference else ():
        unused.setdefault(each.name, each.reason)
    return PlanResult(
        verdict=verdict,
        reasons=reasons,
        checks=checks,
        beams=tuple(beams),
        pooled=pooled,
        patient=patient,
        skipped_beams=tuple(
            SkippedBeam(number=beam.number, name=beam.name, reason=beam.reason)
            for beam in plan.excluded
            if beam.skipped
        ),
        unused_files=tuple(UnusedFile(file=name, reason=reason) for name, reason in unused.items()),
        plan=plan_file(plan),
        machine=config.machine_used,
        criteria=criteria,
        machine_criteria=None if criteria == config.machine.criteria else config.machine.criteria,
        compared_with="reference" if config.reference else "prediction",
        stated_by_user=(*dict.fromkeys(stated_by_user(config.read, beams)), *config.remarks),
        dose_is_nominal=any(beam.model.dose_is_nominal for beam in beams if beam.model),
        simulated=any(image.acquisition.simulated for beam in match.beams for image in beam.images),
    )


def unsupported_beam(beam: ExcludedBeam) -> BeamResult:
    checks = (PLAN.not_checked("unsupported_beam", beam.reason),)
    verdict, reasons = decide(checks)
    return BeamResult(verdict=verdict, reasons=reasons, checks=checks, number=beam.number, name=beam.name)


def checks_of_beams(beams: Sequence[BeamResult]) -> Iterator[Check]:
    """The checks that some beam did not pass. Beams that have the same one share it."""
    if not beams:
        text = "the plan has no treatment beam, so nothing was verified"
        yield PLAN.not_checked("no_treatment_beam", text, "export the plan that treats the patient")
        return
    yield PLAN.passed("read", "the plan was read", beams=tuple(beam.number for beam in beams))
    shared: dict[tuple[str, str, str], dict[int, Check]] = defaultdict(dict)
    for beam in beams:
        for check in beam.checks:
            if check.outcome != Outcome.PASSED:
                shared[check.name, check.outcome, check.reason][beam.number] = check
    for by_number in shared.values():
        check, numbers = next(iter(by_number.values())), tuple(by_number)
        text = f"{'beam' if len(numbers) == 1 else 'beams'} {', '.join(map(str, numbers))}: {check.text}"
        same = {
            k: v for k, v in check.values.items() if all(c.values.get(k) == v for c in by_number.values())
        }
        yield check.model_copy(update={"text": text, "values": same | {"beams": numbers}})


def _of_extra_images(match: PlanMatch, beams: Sequence[BeamResult]) -> Iterator[Check]:
    """An image that may be of this plan, yet is of none of its beams, may show a beam that nobody planned."""
    against = (check for beam in beams for check in beam.checks if verdict_of(check) != Verdict.PASS)
    already_named = {check.values.get("file") for check in against}
    for image in (image for image in match.extra_images if image.name not in already_named):
        text = f"{image.name} may be of this plan, but was matched to no beam ({image.reason})"
        yield _EXTRA_IMAGES.review("image_of_no_beam", text, _PLACE_IT, file=image.name)


def stated_by_user(read: ReadOptions, beams: Sequence[BeamResult]) -> Iterator[str]:
    """What the user said that bears on the dose, for the record."""
    if read.quality:
        yield f"beam quality {read.quality}"
    if read.scale_factor is not None:
        yield f"scale factor {read.scale_factor:g} for images that have none"
    for image in (image for beam in beams for image in beam.images):
        if entry := entry_for(image.file, read.scale_factors):
            yield f"scale factor {read.scale_factors[entry]:g} for {image.file}"
    if read.inverted is not None:
        yield f"MOSAIQ pixels {'fall' if read.inverted else 'rise'} with dose"
    if read.unity_centre_pixel:
        yield "beam axis at column {:g}, row {:g}".format(*read.unity_centre_pixel)
    for used in (beam.reference for beam in beams if beam.reference and beam.reference.setup_from_user):
        yield f"SSD {used.ssd_mm:.0f} mm and depth {used.depth_mm:.0f} mm for reference doses that state none"
