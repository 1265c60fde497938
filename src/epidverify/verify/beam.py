"""One beam's result: of its latest delivery, with every earlier one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from epidverify.core.arrays import Floats
from epidverify.core.checks import IMAGE, Check, Outcome
from epidverify.core.complexity import modulation_complexity
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam, Plan
from epidverify.core.quality import BeamQuality
from epidverify.machine.machine import Machine
from epidverify.match import BeamMatch, Delivery
from epidverify.match.header_check import COLLIMATOR, JAWS, MU
from epidverify.predict.choice import model_for
from epidverify.verify.checks.dose import unplanned_findings
from epidverify.verify.checks.gantry import GANTRY
from epidverify.verify.checks.repeats import earlier_check
from epidverify.verify.configuration import Configuration
from epidverify.verify.delivery import CheckedDelivery
from epidverify.verify.logs import (
    IN_LOG,
    NO_LOGS,
    LogsOfDelivery,
    check_with_logs,
    origins_of,
    other_log_checks,
    results_of,
)
from epidverify.verify.maps import BeamMaps
from epidverify.verify.measure import DeliveryDoses, image_file, quality_of
from epidverify.verify.result import Angles, BeamResult, ModelUsed, UnjudgedImage
from epidverify.verify.verdict import decide

# Is given the latest delivery of a beam, if that gave a dose.
KeepDelivery = Callable[[Beam, Delivery, CheckedDelivery], None]
_NOTED_PERCENT = 0.1
_HEADER_NAMES = {MU.name: "MU", JAWS.name: "jaws", COLLIMATOR.name: "collimator", GANTRY.name: "gantry"}


def verify_beam(
    plan: Plan, match: BeamMatch, config: Configuration, keep: KeepDelivery | None = None
) -> tuple[BeamResult, BeamMaps | None]:
    """Whatever is wrong with this beam's input makes it `not_evaluated`, and leaves the other beams alone."""
    beam = match.beam
    other_logs, of_other_logs = other_log_checks(match, config.criteria)
    if match.latest is None:
        # The image of a beam that cannot be predicted is not recognised, though it may be there.
        why_missing = list(not_commissioned(beam, config)) or match.checks
        return beam_result(
            match, [*why_missing, *of_other_logs], None, config, logs=LogsOfDelivery(other_logs)
        ), None
    earlier_results, earlier_checks = _verify_earlier(plan, match, config)
    checks, checked, logs = _checks_or_refusal(plan, beam, match.latest, config)
    if keep and checked:
        keep(beam, match.latest, checked)
    checks = [*checks, *match.checks, *earlier_checks, *of_other_logs]
    logs = replace(logs, results=(*logs.results, *other_logs))
    result = beam_result(match, checks, checked, config, earlier_results, logs)
    return result, checked.gamma_reference.maps(checked.comparison) if checked else None


def _verify_earlier(
    plan: Plan, match: BeamMatch, config: Configuration
) -> tuple[list[BeamResult], list[Check]]:
    """Each earlier delivery's own result, and the check that says what it means for the beam."""
    results, verdict_checks = list[BeamResult](), list[Check]()
    for delivery in match.earlier:
        its_config = _for_earlier(delivery, config)
        checks, checked, logs = _checks_or_refusal(plan, match.beam, delivery, its_config)
        result = beam_result(BeamMatch(match.beam, delivery), checks, checked, its_config, logs=logs)
        previous = verdict_checks[-1] if verdict_checks else None
        results.append(result)
        verdict_checks.append(earlier_check(plan, match.beam, delivery, result, its_config, previous))
    return results, verdict_checks


def _checks_or_refusal(
    plan: Plan, beam: Beam, delivery: Delivery, config: Configuration
) -> tuple[Sequence[Check], CheckedDelivery | None, LogsOfDelivery]:
    """Where the images give no dose, the first check says why."""
    try:
        checked, logs = check_with_logs(plan, beam, delivery, config)
    except EpidVerifyError as error:
        logs = LogsOfDelivery(results_of(delivery, config.criteria))
        of_logs = (check for result in logs.results for check in result.checks)
        return [IMAGE.not_checked(error.code, str(error)), *of_logs], None, logs
    return checked.checks, checked, logs


def _for_earlier(delivery: Delivery, config: Configuration) -> Configuration:
    """A delivery of another day has no reference for its drift, and is judged without one."""
    drift = config.drift if config.drift and config.drift.covers(delivery.images[-1]) else None
    return replace(config, drift=drift, finds_detectable=False)


def not_commissioned(beam: Beam, config: Configuration) -> Iterator[Check]:
    try:
        if not any(beam.quality.admits(quality) for quality in config.qualities):
            quality_of(beam, (), config)
        model_for(config.machine, config.qualities[0], beam)
    except EpidVerifyError as error:
        yield IMAGE.not_checked(error.code, str(error))


def beam_result(
    match: BeamMatch,
    checks: Sequence[Check],
    checked: CheckedDelivery | None,
    config: Configuration,
    earlier: Sequence[BeamResult] = (),
    logs: LogsOfDelivery = NO_LOGS,
) -> BeamResult:
    """The verdict with all that it rests on. Without `checked`, the beam gave no dose and has no figures."""
    beam, header = match.beam, match.images[-1].acquisition if match.images else None
    verdict, reasons = decide(checks)
    # The fields that every beam has, whether or not it gave a dose.
    result_with = partial(
        BeamResult,
        verdict=verdict,
        reasons=reasons,
        checks=tuple(checks),
        number=beam.number,
        name=beam.name,
        planned_mu=beam.meterset_mu,
        planned_quality=str(beam.quality),
        planned_machine_name=beam.machine_name,
        modulation_complexity=modulation_complexity(beam),
        gantry=_angles(beam.gantry_deg, header.gantry_deg if header else None),
        collimator=_angles(beam.collimator_deg, header.collimator_deg if header else None),
        match_method=match.method,
        match_margin=match.margin,
        earlier_images=tuple(
            image_file(image.acquisition) for each in match.earlier for image in each.images
        ),
        unjudged_images=tuple(_unjudged(match, checked is not None)),
        earlier_deliveries=tuple(earlier),
        logs=logs.results,
        logged_pass_rate_percent=logs.pass_rate_percent,
        origins=origins_of(checks),
    )
    if checked is None:
        return result_with(notes=match.notes)
    doses, diagnosis, statistics = checked.doses, checked.diagnosis, checked.comparison.statistics
    compared = {
        check.name for check in checks if check.outcome != Outcome.NOT_CHECKED and check.code != IN_LOG
    }
    return result_with(
        notes=(*match.notes, *checked.opinion.notes, *_notes(doses, config)),
        pass_rate_percent=statistics.pass_rate_percent,
        mean_gamma=statistics.mean_gamma,
        max_gamma=statistics.max_gamma,
        above_1_5_percent=statistics.above_1_5_percent,
        points=statistics.points,
        coverage_percent=statistics.coverage_percent,
        dose_ratio=statistics.dose_ratio,
        fit=diagnosis.fit,
        findings=(*diagnosis.findings, *unplanned_findings(checked.comparison.unplanned)),
        explained_percent=diagnosis.explained_percent,
        detectable=diagnosis.detectable,
        shift_taken_out_mm=diagnosis.shift_mm,
        background_taken_out_gy=doses.background_gy,
        predicted_max_gy=float(doses.predicted.gy.max()),
        header_checked=tuple(shown for name, shown in _HEADER_NAMES.items() if name in compared),
        converter=", ".join(dict.fromkeys(each.conversion.converter for each in doses.images)),
        learned_model=checked.opinion.used,
        model=model_used(config.machine, doses.quality),
        images=tuple(each.image for each in doses.images),
        drift=doses.drift,
        reference=checked.gamma_reference.used,
    )


def model_used(machine: Machine, quality: BeamQuality) -> ModelUsed:
    model = machine.qualities[str(quality)]
    return ModelUsed(
        quality=str(quality),
        sha256=model.sha256,
        commissioned_at=model.commissioned_at,
        rests_on=model.beam.rests_on,
        dose_is_nominal=model.beam.dose_is_nominal,
        simulated=model.calibration is not None and model.calibration.simulated,
    )


def _unjudged(match: BeamMatch, is_judged: bool) -> Iterator[UnjudgedImage]:
    """These date a report that has no judged image to be dated by."""
    deliveries = () if is_judged else (match.latest,) if match.latest else match.repeats
    for image in (image for delivery in deliveries for image in delivery.images):
        yield UnjudgedImage(**image_file(image.acquisition).model_dump(), is_of_beam=True)
    for each in match.later_files:
        yield UnjudgedImage(
            file=each.name, sha256=each.source.sha256, taken_at=each.taken_at, is_of_beam=each.is_of_beam
        )


def _angles(planned_deg: Floats, delivered_deg: float | None) -> Angles:
    return Angles(
        planned_start_deg=planned_deg[0] % 360,
        planned_end_deg=planned_deg[-1] % 360,
        delivered_deg=delivered_deg,
    )


def _notes(doses: DeliveryDoses, config: Configuration) -> Iterator[str]:
    if abs(percent := 100 * doses.background_gy / float(doses.predicted.gy.max())) >= _NOTED_PERCENT:
        yield f"a background of {percent:+.2f} % of the maximum was taken out"
    fitted = {sha256 for model in config.machine.qualities.values() for sha256 in model.input_sha256}
    if any(each.image.sha256 in fitted for each in doses.images):
        yield "the machine was commissioned with this image, so agreement with it is no independent check"
