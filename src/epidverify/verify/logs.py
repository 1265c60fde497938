"""Image and log together: what a log settles for its image, and whether it shows what the image does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from epidverify.compare.statistics import compare
from epidverify.core.checks import Check, CheckKind, Outcome
from epidverify.core.criteria import Criteria
from epidverify.core.errors import EpidVerifyError
from epidverify.core.log import Origin
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.diagnose.records import Finding
from epidverify.match import BeamMatch, Delivery, PlanMatch
from epidverify.predict.choice import model_for
from epidverify.predict.dose import predict_dose
from epidverify.verify.checks.dose import DOSE, GAMMA, PATCH, UNPLANNED
from epidverify.verify.checks.findings import FIT
from epidverify.verify.checks.log import LOG, STOPPED, in_words, judge_logs
from epidverify.verify.configuration import Configuration
from epidverify.verify.delivery import CheckedDelivery, check_delivery
from epidverify.verify.result import LogResult

TOGETHER, _OTHER_LOGS = CheckKind("log_and_image"), CheckKind("other_logs")
IN_LOG = "in_log"
_OF_THE_DOSE = (GAMMA.name, DOSE.name, PATCH.name, UNPLANNED.name, FIT.name)
# The checks of a header that a log can take over, by the name that they have among its `as_planned`.
_SETTLED = {"mu": "MU", "jaws": "jaws", "collimator": "collimator", "gantry": "gantry", "energy": "energy"}
_SETTLED |= {"gantry_motion": "gantry against the MU"}
# What a linac can have wrong without knowing it, and where to look then.
_CALIBRATIONS = {
    "output": "the output",
    "leaf": "that leaf's calibration",
    "stuck_leaf": "that leaf's drive",
    "bank": "the MLC's calibration",
    "leaf_gap": "the MLC's calibration",
    "jaw": "that jaw's calibration",
    "collimator": "the collimator's calibration",
}
# What a log may have other than planned, and the dose that is predicted from it does not.
_NOT_PREDICTED = ("energy", "wedge", "mlc")
_CORRECT_THAT = "correct that, and deliver the beam again"
# A finding is still there in the fit against the log if this share of it is left, even within tolerance.
_LEFT_SHARE = 0.75
# A panel's signal for each MU differs by more than this between two energies.
_ENERGY_PERCENT = 5.0
# The log accounts for something only if its dose lessens the image's squared difference by this share.
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class LogsOfDelivery:
    """Each log's own result, and the image's pass rate against the dose that the first one predicts."""

    results: tuple[LogResult, ...] = ()
    pass_rate_percent: float | None = None


NO_LOGS = LogsOfDelivery()


def check_with_logs(
    plan: Plan, beam: Beam, delivery: Delivery, config: Configuration
) -> tuple[CheckedDelivery, LogsOfDelivery]:
    """As `check_delivery`, with the checks of the delivery's logs. No log lifts an objection to the image."""
    checked = check_delivery(plan, beam, delivery, config)
    if not delivery.logs:
        return checked, NO_LOGS
    results = results_of(delivery, config.criteria, beam.meterset_mu)
    checks = [*checked.checks, *filter(adds_to_image, (c for result in results for c in result.checks))]
    # Where images were joined, each was a giving of its own, and some may lack a log.
    settled = {part for result in results for part in result.as_planned if len(delivery.positions) == 1}
    checks = [settled_by_log(check) if check.name in settled else check for check in checks]
    try:
        logged = delivery.as_logged()
        if logged is None:
            return replace(checked, checks=tuple(checks)), LogsOfDelivery(results)
        doses = checked.doses
        predicted = predict_dose(logged, model_for(config.machine, doses.quality, beam), doses.predicted.grid)
        rate = compare(predicted, doses.measured, config.criteria.gamma).statistics.pass_rate_percent
        checks = _together(checks, checked, plan, logged, predicted, results[0], delivery, config, rate)
    except EpidVerifyError as error:
        rate = None
        checks.append(
            TOGETHER.not_checked("not_predicted", f"the image was not predicted from the log: {error}")
        )
    return replace(checked, checks=tuple(checks)), LogsOfDelivery(results, rate)


def results_of(
    delivery: Delivery, criteria: Criteria, planned_mu: float | None = None
) -> tuple[LogResult, ...]:
    images = tuple(image.acquisition.source.name for image in delivery.images)
    results = (judge_logs(logged, criteria, True, planned_mu) for logged in delivery.logs)
    return tuple(result.model_copy(update={"images": images}) for result in results)


def origins_of(checks: Sequence[Check]) -> tuple[Origin, ...]:
    named = {c.values.get("origin") for c in checks if c.is_objection and c.name in (LOG.name, TOGETHER.name)}
    return tuple(origin for origin in get_args(Origin) if origin in named)


def adds_to_image(check: Check) -> bool:
    """The image's own checks say what neither header nor log states. Only the leaves have none."""
    parts = check.values.get("parts")
    lacks_leaves = isinstance(parts, tuple) and "leaves" in parts
    return check.code not in ("not_recorded", "mu_not_recorded") or lacks_leaves


def settled_by_log(check: Check) -> Check:
    if check.outcome != Outcome.NOT_CHECKED or check.name not in _SETTLED:
        return check
    return CheckKind(check.name).passed(IN_LOG, f"the log has the {_SETTLED[check.name]} as planned")


def _together(
    checks: Sequence[Check],
    checked: CheckedDelivery,
    plan: Plan,
    logged: Beam,
    predicted: Dose,
    log: LogResult,
    delivery: Delivery,
    config: Configuration,
    rate_percent: float,
) -> list[Check]:
    """The image is judged again with the log for its plan. What is gone then, the log shows."""
    if not _objects(checked):
        text = f"{rate_percent:.1f} % of the image's points agree with the dose that the log predicts"
        return [*checks, TOGETHER.passed("image_passed", text, pass_rate_percent=rate_percent)]
    for check in (c for c in checks if c.name == LOG.name and c.values.get("part") in _NOT_PREDICTED):
        # What such a part leaves in the image would be put down to a calibration.
        text, origin = f"the log shows a cause: {check.text}", check.values.get("origin")
        return [*checks, TOGETHER.review("shown_by_log", text, _CORRECT_THAT, origin=origin)]
    if any(check.code in ("model_in_doubt", "not_fitted") for check in checks):
        return [
            *checks,
            TOGETHER.not_checked("model_in_doubt", "the image could not be fitted against the log"),
        ]
    brief = replace(config, reference=None, finds_detectable=False)
    again = check_delivery(plan, logged, replace(delivery, logs=()), brief)
    seen = [finding for finding in checked.diagnosis.findings if finding.past_tolerance]
    left = [f for f in again.diagnosis.findings if f.past_tolerance or any(_is_left(s, f) for s in seen)]
    gone = [finding for finding in seen if not any(_is_left(finding, other) for other in left)]
    is_unshown, answers = bool(left) or _objects(again), []
    if (gone or not is_unshown) and _gain(checked, predicted) > _LEAST_GAIN:
        answers.append(_shown(log, gone, is_unshown))
        # The fit knows no motion of a single leaf, and would send the physicist to its calibration.
        texts, step = {finding.text for finding in gone}, "see what the log shows"
        checks = [c.model_copy(update={"next_step": step}) if c.text in texts else c for c in checks]
    if is_unshown:
        answers.append(_not_shown(left, checks, bool(answers)))
    unsure = TOGETHER.not_checked("undecided", "the image does not tell whether the log accounts for it")
    return [*checks, *(answers or [unsure])]


def _objects(checked: CheckedDelivery) -> bool:
    return any(check.is_objection and check.name in _OF_THE_DOSE for check in checked.checks)


def _is_left(seen: Finding, other: Finding) -> bool:
    is_same = (seen.kind, seen.leaf_pair, seen.bank) == (other.kind, other.leaf_pair, other.bank)
    return is_same and other.value * seen.value >= _LEFT_SHARE * seen.value**2


def _gain(checked: CheckedDelivery, from_log: Dose) -> float:
    """The share of the image's squared difference from the plan that the log's dose takes away."""
    measured, planned = checked.doses.analytic, checked.doses.predicted
    window = planned.grid.place_of(measured.grid)
    before, after = ((measured.gy - dose.gy[window]) for dose in (planned, from_log))
    return 1 - float(np.nansum(after**2) / np.nansum(before**2))


def _shown(log: LogResult, gone: Sequence[Finding], in_part: bool) -> Check:
    start = "the log shows part of it" if in_part else "the log shows it"
    # The angles of gantry and couch do not show in the image.
    against = [c for c in log.checks if c.is_objection and c.values.get("part") not in ("gantry", "couch")]
    listed = [finding for finding in log.findings if finding.part not in ("gantry", "couch")]
    pairs = {finding.leaf_pair for finding in gone} - {None}
    listed = [finding for finding in listed if finding.leaf_pair in pairs] or listed
    if against:
        what, origin = against[0].text, against[0].values.get("origin")
    elif listed:
        what, origin = in_words(listed), listed[0].origin
    else:
        what, origin = "each part is within its limit, but their small differences add up", None
    return TOGETHER.review("shown_by_log", f"{start}: {what}", _CORRECT_THAT, origin=origin)


def _not_shown(left: Sequence[Finding], checks: Sequence[Check], in_part: bool) -> Check:
    start = "the log does not show the rest" if in_part else "the log does not show it"
    passed = {check.name for check in checks if check.outcome == Outcome.PASSED}
    for output in (finding for finding in left if finding.kind == "output"):
        # Other MU, or another energy, would look the same.
        rivals = ["the MU"] * ("mu" not in passed)
        rivals += ["the energy"] * ("energy" not in passed and abs(output.value) > _ENERGY_PERCENT)
        if rivals:
            step = f"look at the output, and in the linac's record at {' and '.join(rivals)}"
            return TOGETHER.review(
                "not_in_log", f"{start}, but does not record all causes", step, origin=None
            )
    # With much left unexplained, a named cause is no more than a guess.
    is_clear = all(finding.kind in _CALIBRATIONS or not finding.past_tolerance for finding in left)
    if places := dict.fromkeys(_CALIBRATIONS[f.kind] for f in left if f.kind in _CALIBRATIONS and is_clear):
        text = start + (f", which is that {left[0].text}" if in_part else "")
        return TOGETHER.review("not_in_log", text, f"look at {' and '.join(places)}", origin="calibration")
    step = "look at the calibration of the leaves, the output and the panel, and for anything in the beam"
    return TOGETHER.review("not_in_log", start, step, origin=None)


def other_log_checks(match: BeamMatch, criteria: Criteria) -> tuple[tuple[LogResult, ...], list[Check]]:
    """Logs that are not known to be of the beam's images. They settle nothing, but their faults count."""
    results, checks = [judge_logs(logged, criteria, is_qa=True) for logged in match.other_logs], []
    taken_at = match.latest.taken_at if match.latest else None
    for logged, result in zip(match.other_logs, results, strict=True):
        file, against = logged.facts.name, [check for check in result.checks if check.is_objection]
        which = f"a log of this beam that is not known to be of its image ({file})"
        is_earlier = bool(taken_at and logged.ended_at and logged.ended_at < taken_at)
        if not against:
            checks.append(_OTHER_LOGS.passed("passed", f"{which} passed", file=file))
        elif is_earlier and [check.code for check in against] == [STOPPED]:
            text = f"in an earlier log ({file}), {against[0].text}, and was right until then"
            checks.append(_OTHER_LOGS.passed(STOPPED, text, file=file))
        else:
            text, codes = f"{which} did not pass: {against[0].text}", tuple(check.code for check in against)
            checks.append(
                _OTHER_LOGS.review("did_not_pass", text, against[0].next_step, file=file, codes=codes)
            )
    if match.other_logs and match.latest and not match.latest.logs:
        text = "no log is known, by its MU or its time, to be of the same delivery as the image"
        checks.append(LOG.not_checked("no_log_of_image", text))
    return tuple(results), checks


def plan_log_checks(match: PlanMatch) -> Iterator[Check]:
    """Logs that may be of this plan and serve no beam, and beams without a log where others have one."""
    step = "find out what it records; leave it out only if it is no delivery of this plan"
    for log in match.extra_logs:
        text = f"{log.name} may be a log of this plan, but was matched to no beam ({log.reason})"
        yield _OTHER_LOGS.review("log_of_no_beam", text, step, file=log.name)
    bare = tuple(b.beam.number for b in match.beams if not b.other_logs and not (b.latest and b.latest.logs))
    if bare and len(bare) < len(match.beams):
        text = f"{'beam' if len(bare) == 1 else 'beams'} {', '.join(map(str, bare))}: there is no log"
        yield LOG.not_checked("no_log", text, beams=bare)
