"""The checks of one beam in one fraction: of its headers and logs, and of its dose behind the patient."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from epidverify.compare.gamma import gamma
from epidverify.compare.statistics import Comparison
from epidverify.compare.unplanned import find_unplanned
from epidverify.core.arrays import Floats, Mask
from epidverify.core.beams import between_mu
from epidverify.core.checks import IMAGE, Check, CheckKind, Outcome
from epidverify.core.criteria import Criteria, GammaCriteria
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.diagnose.changes import UNATTENUATED, Explanation, TransitImages
from epidverify.machine.machine import DISTANCE_TOLERANCE_MM
from epidverify.match import BeamMatch, Delivery
from epidverify.match.header_check import MU, check_headers, meterset_tolerance_mu, trusted_mu
from epidverify.match.logged import LoggedBeam
from epidverify.verify.beam import beam_result, model_used
from epidverify.verify.checks.commissioning import commissioning_check
from epidverify.verify.checks.dose import COVERAGE, DOSE, GAMMA, PATCH, UNPLANNED, comparison_checks
from epidverify.verify.checks.energy import ENERGY
from epidverify.verify.checks.gantry import gantry_checks
from epidverify.verify.checks.identity import identity_checks
from epidverify.verify.checks.log import judge_logs
from epidverify.verify.configuration import Configuration
from epidverify.verify.logs import TOGETHER, LogsOfDelivery, adds_to_image, settled_by_log
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import LogResult
from epidverify.verify.scoring import GammaReference
from epidverify.verify.transit.measure import BareField, BeamTotal, Expected, high_dose, known_in
from epidverify.verify.transit.predictions import PREDICTION
from epidverify.verify.transit.result import FractionBeam
from epidverify.verify.verdict import decide

BASELINE, _BEHIND = CheckKind("baseline"), CheckKind("behind_patient")
_FIELD, _GIVEN_ONCE, _IN_BEAM = CheckKind("field"), CheckKind("given_once"), CheckKind("patient_in_beam")
# Behind a patient a beam is at least this like its bare field, and loses no more of its baseline's likeness.
_OWN_LIKENESS, _LOST_LIKENESS = 0.7, 0.1
_MOST_SET_SHARE = 1.01
# Gamma is taken again, locally, if over this share of the field misses the patient.
_PAST_PATIENT_SHARE = 0.01
# Its dose and distance are these multiples of the criteria: near the skin, a usual set-up changes much.
_LOCAL_DOSE, _LOCAL_DISTANCE, _GAMMA_CAP = 1.5, 2.0, 1.5
# Images without MU are each of a whole beam if their mean is within this share of one.
_WHOLE_SHARE = 0.1
_IN_RECORD = "look in the linac's record at what was given"
_AT_PATIENT = "look at what changed, and at the day's set-up images, before the next fraction"
# The checks that `verify` shares would have a beam delivered again, which is never the answer on a patient.
_NEXT_STEPS = {
    **dict.fromkeys(("mu", "jaws", "collimator", "gantry", "date", "earlier_files"), _IN_RECORD),
    **dict.fromkeys((GAMMA.name, DOSE.name, UNPLANNED.name), _AT_PATIENT),
    COVERAGE.name: "put the panel under the whole field in the next fraction",
}
_OF_UNUSABLE_FILES = ("no_usable_image", "later_file_unusable")


@dataclass
class BeamInFraction:
    """A beam's checks so far. Without a `total`, its images gave no dose, and one of the checks says why.

    Gamma is against `expected`. A cause is sought against `held_against`.
    """

    match: BeamMatch
    checks: list[Check]
    logs: tuple[LogResult, ...]
    bare: BareField | None = None
    total: BeamTotal | None = None
    expected: Expected | None = None
    held_against: Expected | None = None
    comparison: Comparison | None = None
    dose_ratio: float | None = None
    maps: BeamMaps | None = None
    is_baseline: bool = False
    can_be_baseline: bool = False
    explanation: Explanation = field(default_factory=Explanation)

    @property
    def dose_differs(self) -> bool:
        names = [kind.name for kind in (GAMMA, _BEHIND, DOSE, UNPLANNED, _FIELD, BASELINE, PREDICTION)]
        return any(check.is_objection and check.name in names for check in self.checks)


def logs_of(match: BeamMatch) -> tuple[LoggedBeam, ...]:
    deliveries = (*match.earlier, match.latest) if match.latest else ()
    return (*(logged for delivery in deliveries for logged in delivery.logs), *match.other_logs)


def begin(match: BeamMatch, criteria: Criteria) -> BeamInFraction:
    """With the checks of its matching and its logs. Images are added, so their order does not matter."""
    logs = tuple(judge_logs(logged, criteria) for logged in logs_of(match))
    checks = [check for check in match.checks if check.code != "order_unknown"]
    checks += [check for log in logs for check in log.checks if adds_to_image(check)]
    return BeamInFraction(match, checks, logs)


def check_total(
    state: BeamInFraction, plan: Plan, bare: BareField, total: BeamTotal, config: Configuration
) -> None:
    """Add the checks that need nothing to compare with."""
    beam, criteria, headers = bare.beam, config.criteria, [image.acquisition for image in total.images]
    if all(header.quality and not header.energy_from_user for header in headers):
        text = f"the image states {headers[-1].quality}"
        energy = ENERGY.passed("as_planned", text, planned=str(bare.quality))
    else:
        energy = ENERGY.not_checked("not_in_header", "the image does not state its energy")
    checks = [
        *identity_checks(plan, headers, config.machine, criteria),
        energy,
        *check_headers(beam, [headers], criteria.tolerances),
        *gantry_checks(beam, Delivery((total.images,)), criteria),
    ]
    # A log speaks for the images only if it is known to be of them all.
    latest = state.match.latest
    if latest and len(latest.images) == len(total.images):
        settled = {part for log in state.logs[: len(latest.logs)] for part in log.as_planned}
        checks = [settled_by_log(check) if check.name in settled else check for check in checks]
    state.bare, state.total = bare, total
    state.checks += [*checks, *_given_once(state, beam, total, criteria)]
    if total.likeness < _OWN_LIKENESS:
        state.checks.append(_other_field(total))
    is_in_doubt = len(state.match.repeats) - len(total.copies) > 1 and _given_mu(state, total) is None
    state.can_be_baseline = not is_in_doubt and not decide(state.checks)[1]


def _other_field(total: BeamTotal) -> Check:
    text = "the image does not have the shape of this beam's field"
    return _FIELD.review("other_field", text, _IN_RECORD, likeness=total.likeness)


def _own_logs(state: BeamInFraction) -> list[LoggedBeam]:
    """Without those that were set to more MU than this beam has. They still object, but not as repeats."""
    most_mu = _MOST_SET_SHARE * state.match.beam.meterset_mu
    logs = logs_of(state.match)
    return [
        each
        for each in logs
        if each not in state.match.other_logs
        or each.facts.meter != "mu"
        or (each.facts.set_to or 0) <= most_mu
    ]


def _given_mu(state: BeamInFraction, total: BeamTotal) -> float | None:
    """By the headers or by the logs of one kind, whichever have more: a giving may lack either."""
    sums, logs = [trusted_mu([image.acquisition for image in total.images])], _own_logs(state)
    for kind in {log.facts.format for log in logs}:
        sums.append(sum(log.delivered_mu or 0 for log in logs if log.facts.format == kind))
    return max(filter(None, sums), default=None)


def _given_once(state: BeamInFraction, beam: Beam, total: BeamTotal, criteria: Criteria) -> Iterator[Check]:
    kinds = [log.facts.format for log in _own_logs(state)]
    if (times := max([len(total.images), *map(kinds.count, kinds)])) == 1:
        return
    mu, text = _given_mu(state, total), f"the beam was on {times} times"
    if mu is None:
        yield _GIVEN_ONCE.not_checked("not_in_header", f"{text}, and no file states its MU", times=times)
    elif mu > beam.meterset_mu + meterset_tolerance_mu(beam, criteria.tolerances):
        text += f", with {mu:.1f} MU in all for a planned {beam.meterset_mu:.1f} MU"
        yield _GIVEN_ONCE.failed("beam_repeated", text, _IN_RECORD, times=times, delivered_mu=mu)
    else:
        yield _GIVEN_ONCE.passed("resumed", f"{text}, with {mu:.1f} MU in all", times=times, delivered_mu=mu)


def other_distance(total: BeamTotal, expected: Expected) -> Check | None:
    """The patient's scatter fades with the air gap, so images at two distances are not comparable."""
    distances_mm = [each.distance_mm for each in total.records]
    distance_mm = max(distances_mm, key=lambda mm: abs(mm - expected.distance_mm))
    if abs(distance_mm - expected.distance_mm) <= DISTANCE_TOLERANCE_MM:
        return None
    return IMAGE.not_checked(
        "other_distance",
        f"the panel was at {distance_mm:.0f} mm, and for the baseline at {expected.distance_mm:.0f} mm",
        "keep one distance through the course, or choose a baseline at this one",
        distance_mm=distance_mm,
        baseline_distance_mm=expected.distance_mm,
    )


def compare_with(state: BeamInFraction, expected: Expected, config: Configuration) -> None:
    """Add gamma, coverage and the dose. Raises an EpidVerifyError if the two planes do not overlap."""
    bare, total, criteria = state.bare, state.total, config.criteria
    assert bare and total
    # What the expected plane lacks of the field counts against coverage, as for a planning system's dose.
    known = known_in(expected.dose)
    filled = Dose(bare.dose.grid, np.where(known, expected.dose.gy, total.transmission * bare.dose.gy))
    reference, measured = GammaReference(filled, bare.dose, unknown=~known), total.on_field
    comparison = reference.compare(measured, measured, criteria)
    # Dose where none was planned counts anywhere on the panel.
    unplanned = find_unplanned(expected.whole, total.dose, criteria.gamma, criteria.patches).patches
    comparison = replace(comparison, unplanned=unplanned)
    ratios = dose_ratios(total, expected, bare)
    state.expected, state.comparison, state.maps = expected, comparison, reference.maps(comparison)
    state.held_against, state.dose_ratio = expected, ratios[0] if ratios else None
    # Gas comes and goes, so a small patch of bad gamma holds no fraction.
    checks = [c for c in comparison_checks(comparison, criteria) if c.name not in (PATCH.name, DOSE.name)]
    checks.append(level_check(DOSE, ratios, expected, criteria.dose.percent))
    checks += _gamma_behind_patient(filled, measured, known, bare, criteria)
    if _OWN_LIKENESS <= total.likeness < expected.likeness - _LOST_LIKENESS and any(
        check.is_objection and check.name != COVERAGE.name for check in checks
    ):
        checks.append(_other_field(total))
    if not expected.baseline:
        model = config.machine.qualities[str(bare.quality)]
        checks.append(commissioning_check(model, bare.beam, criteria.model))
    state.checks += checks


def _gamma_behind_patient(
    expected: Dose, measured: Dose, known: Mask, bare: BareField, criteria: Criteria
) -> Iterator[Check]:
    """Where a field misses the patient it sets the maximum, and global gamma is then blind behind them."""
    high = high_dose(bare.dose) & known & known_in(measured)
    behind = high & (expected.gy < UNATTENUATED * bare.dose.gy)
    if not 0 < behind.sum() < (1 - _PAST_PATIENT_SHARE) * high.sum() or criteria.gamma.local:
        return
    local = GammaCriteria(
        dose_percent=min(_LOCAL_DOSE * criteria.gamma.dose_percent, 100),
        distance_mm=min(_LOCAL_DISTANCE * criteria.gamma.distance_mm, 20),
        threshold_percent=0,
        local=True,
    )
    found = gamma(Dose(expected.grid, expected.gy * behind), measured, local, cap=_GAMMA_CAP)
    percent, limit = 100 * float(np.mean(found.values[found.scored] <= 1)), criteria.pass_percent
    text = f"{percent:.1f} % of the points behind the patient pass {local}"
    values = {"pass_rate_percent": percent, "limit_percent": limit}
    if percent >= limit:
        yield _BEHIND.passed("within_limit", text, **values)
    else:
        yield _BEHIND.review("below_limit", f"{text}, and {limit:g} % must", _AT_PATIENT, **values)


def dose_ratios(total: BeamTotal, expected: Expected, bare: BareField) -> tuple[float, ...]:
    """The median and the mean over the field, and over the part of it that crosses the patient.

    The field is the bare panel's, or a part that misses the patient would be all of its high dose.
    """
    high = high_dose(bare.dose) & known_in(total.on_field) & known_in(expected.dose) & (expected.dose.gy > 0)
    behind = high & (expected.dose.gy < UNATTENUATED * bare.dose.gy)
    parts = [behind, high] if behind.sum() > high.sum() / 4 else [high] * bool(high.any())
    pairs = [(total.on_field.gy[part], expected.dose.gy[part]) for part in parts]
    return tuple(float(r) for own, other in pairs for r in (np.median(own / other), own.sum() / other.sum()))


def level_check(kind: CheckKind, ratios: Sequence[float], expected: Expected, limit: float) -> Check:
    basis = f"in fraction {expected.baseline.fraction}" if expected.baseline else "predicted"
    if not ratios:
        return kind.review("high_dose_not_covered", "the panel missed the field's high dose", _AT_PATIENT)
    percent = max((100 * (ratio - 1) for ratio in ratios), key=abs)
    way = "higher" if percent > 0 else "lower"
    text = f"the dose behind the patient is {abs(percent):.1f} % {way} than {basis}"
    if abs(percent) <= limit:
        return kind.passed("within_limit", text, difference_percent=percent, limit_percent=limit)
    text += f", and the limit is {limit:g} %"
    return kind.review("dose_differs", text, _AT_PATIENT, difference_percent=percent, limit_percent=limit)


def unattenuated_check(transmission: float, whose: str) -> Iterator[Check]:
    """It is the user's word that the beam went through a patient, so this holds nothing."""
    if transmission >= UNATTENUATED:
        yield _IN_BEAM.not_checked(
            "unattenuated",
            f"{whose} is as strong as an image of the bare panel, and may lack the patient",
            "if so, leave it out or choose another baseline",
            transmission=transmission,
        )


def planes_of(state: BeamInFraction, plan: Plan, criteria: Criteria) -> TransitImages:
    """What the search for a cause needs of a beam that was compared."""
    bare, total, expected = state.bare, state.total, state.held_against
    assert bare and total and expected
    bare_gy = bare.coarse(bare.dose.gy)
    delivered, text = _linac_account(state, bare, total, criteria)
    known = bare.coarse((known_in(total.on_field) & known_in(expected.dose)).astype(np.float32)) > 0.99
    return TransitImages(
        bare.beam,
        bare.coarse_grid,
        bare_gy,
        bare.coarse(expected.dose.gy),
        bare.coarse(total.on_field.gy),
        known,
        bare.per_mm if expected.per_mm is None else expected.per_mm,
        bare.dose_per_mm,
        lambda: bare.wider_gy,
        is_held=state.dose_differs,
        is_other_field=any(check.name == _FIELD.name for check in state.checks),
        mu_is_known=_given_mu(state, total) is not None,
        has_bolus=bool(plan.planning.of(bare.beam).bolus),
        is_baseline=expected.baseline is not None,
        is_in_doubt=expected.is_in_doubt,
        delivered=None if delivered is None else delivered / np.maximum(bare_gy, 1e-9),
        delivered_text=text,
        shifted=expected.shifted,
    )


def _linac_account(
    state: BeamInFraction, bare: BareField, total: BeamTotal, criteria: Criteria
) -> tuple[Floats | None, str]:
    """The bare panel's dose by the logs or else by the headers' MU, where they are not as planned."""
    beam = bare.beam
    against = [c for c in state.checks if c.is_objection and c.name in ("log", _GIVEN_ONCE.name, MU.name)]
    times = len(total.images)
    if (
        times > 1
        and _given_mu(state, total) is None
        and abs((state.dose_ratio or 0) / times - 1) < _WHOLE_SHARE
    ):
        return times * bare.coarse(bare.dose.gy), f"there are {times} images, each of the whole beam"
    if not against and not (state.logs and state.dose_differs):
        return None, ""
    text = against[0].text if against else "its parts were each within their limits, but not as planned"
    with suppress(EpidVerifyError, ValueError):
        logged = [found for each in _own_logs(state) if (found := each.as_delivered())]
        if logged and len(logged) >= len(state.match.repeats):
            return np.sum([bare.coarse_of(each) for each in logged], axis=0), text
        if mu := trusted_mu([image.acquisition for image in total.images]):
            wholes, rest_mu = divmod(mu, beam.meterset_mu)
            gy = wholes * bare.coarse(bare.dose.gy)
            is_rest = rest_mu > meterset_tolerance_mu(beam, criteria.tolerances)
            stopped_gy = gy + (bare.coarse_of(between_mu(beam, 0, rest_mu)) if is_rest else 0)
            # The MU do not say whether the beam stopped on its way, or was set to other MU as a whole.
            scaled_gy = mu / beam.meterset_mu * bare.coarse(bare.dose.gy)
            return min(stopped_gy, scaled_gy, key=lambda each: _misfit(each, state)), text
    return None, ""


def _misfit(given_gy: Floats, state: BeamInFraction) -> float:
    """How unlike the image is to what is expected, had the bare panel got `given_gy`."""
    bare, total, expected = state.bare, state.total, state.held_against
    assert bare and total and expected
    known = known_in(total.on_field) & known_in(expected.dose)
    measured_gy, expected_gy = (bare.coarse(each.gy * known) for each in (total.on_field, expected.dose))
    return float(((measured_gy * bare.coarse(bare.dose.gy) - expected_gy * given_gy) ** 2).sum())


def _log_and_image(state: BeamInFraction) -> Iterator[Check]:
    """Tells the linac's part from the patient's."""
    kinds = {change.kind for change in state.explanation.changes}
    if not (state.logs and state.dose_differs and kinds - {"delivery"}):
        return
    yield TOGETHER.review(
        "not_in_log",
        f"the log does not show {'the rest' if 'delivery' in kinds else 'it'}",
        "look at the patient, and at the linac's calibration, which no log can see",
    )


def result_of(state: BeamInFraction, config: Configuration) -> FractionBeam:
    checks = [_for_a_patient(check) for check in (*state.checks, *_log_and_image(state))]
    total, expected, match = state.total, state.expected, state.match
    if total:
        match = replace(match, latest=Delivery((total.images,)), earlier=())
    shared = dict(beam_result(match, checks, None, config, logs=LogsOfDelivery(state.logs)))
    if total and state.bare:
        shared["model"] = model_used(config.machine, state.bare.quality)
        names = [image.acquisition.source.name for image in total.images]
        notes = [note for note in match.notes if len(names) == 1]
        notes += [f"{' and '.join(names)} were added"] * (len(names) > 1)
        notes += [f"{each.acquisition.source.name} is a copy, and was left out" for each in total.copies]
        unjudged = tuple(each for each in shared["unjudged_images"] if each.file not in names)
        shared |= {"images": total.records, "unjudged_images": unjudged, "notes": tuple(notes)}
        shared |= {"transmission": total.transmission}
    if expected and state.comparison:
        shared |= state.comparison.statistics.model_dump(exclude={"beyond_reference_mm2"})
        shared |= {"dose_ratio": state.dose_ratio, "baseline": expected.baseline}
        shared |= {"compared_with": "baseline" if expected.baseline else "prediction"}
        shared |= {"prediction": expected.prediction, "isocentre_dose": state.explanation.isocentre}
    shared |= {"findings": tuple(state.explanation.changes)}
    return FractionBeam(**shared, is_baseline=state.is_baseline, can_be_baseline=state.can_be_baseline)


def _for_a_patient(check: Check) -> Check:
    if check.code in _OF_UNUSABLE_FILES and check.next_step:
        step = f"{_IN_RECORD}, and pair the image if its beam is unclear"
        return check.model_copy(update={"next_step": step})
    if check.outcome == Outcome.PASSED or not check.next_step or check.name not in _NEXT_STEPS:
        return check
    return check.model_copy(update={"next_step": _NEXT_STEPS[check.name]})
