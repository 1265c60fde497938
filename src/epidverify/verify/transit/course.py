"""A plan's course: each fraction against the prediction or the baseline, and the drift over them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import combinations

import numpy as np

from epidverify.core.checks import IMAGE, Check
from epidverify.core.criteria import Verdict
from epidverify.core.errors import EpidVerifyError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.quality import BeamQuality
from epidverify.diagnose.changes import IsocentreDose, explain
from epidverify.match import BeamMatch
from epidverify.verify.beam import not_commissioned
from epidverify.verify.configuration import Configuration
from epidverify.verify.logs import plan_log_checks
from epidverify.verify.maps import BeamMaps
from epidverify.verify.measure import image_file, quality_of
from epidverify.verify.plan import checks_of_beams, stated_by_user, unsupported_beam
from epidverify.verify.result import ImageFile, SkippedBeam, UnusedFile, plan_file
from epidverify.verify.transit import beam as beam_checks
from epidverify.verify.transit.beam import BASELINE, BeamInFraction
from epidverify.verify.transit.fractions import Fraction
from epidverify.verify.transit.measure import BareField, BeamTotal, Expected, total_of
from epidverify.verify.transit.predictions import PREDICTION, Predicted, Predictions
from epidverify.verify.transit.result import (
    IS_BASELINE,
    PREDICTION_LOST,
    BaselineUsed,
    CourseDrift,
    FractionBeam,
    FractionResult,
    has_ct,
)
from epidverify.verify.verdict import decide

# A generic model errs by up to 15 %, so it objects only from twice that on, and confirms nothing.
_GROSS_PERCENT = 30.0
# A drift is sought over at least so many fractions. So many of their pairs must agree on its direction.
_FEWEST_FRACTIONS, _STEADY_SHARE = 5, 0.85
_CHOOSE = "choose another baseline"


@dataclass(frozen=True)
class JudgedFraction:
    result: FractionResult
    maps: Mapping[int, BeamMaps]


class Course:
    """Judges one plan's fractions, and keeps no planes but each beam's bare field and baseline.

    `config` has the criteria in transit. `chosen` is the number of the fraction that the user made the
    baseline, which must then be judged, or given to `resume`, before the others.
    """

    def __init__(
        self, plan: Plan, config: Configuration, predictions: Predictions, chosen: int | None = None
    ) -> None:
        self._plan, self._config, self._predictions, self._chosen = plan, config, predictions, chosen
        self._bare: dict[tuple[Beam, BeamQuality], BareField] = {}
        self._baselines: dict[int, Expected | Check] = {}
        # The beams that were held against their prediction, and whether that had a CT.
        self._predicted: dict[int, bool] = {}

    def resume(
        self, earlier: Sequence[FractionResult], images: Sequence[StoredImage], predicted: Mapping[int, bool]
    ) -> None:
        """Take the baselines from results that were made before. `images` hold theirs.

        `predicted` has further beams that were once held against their prediction, and whether it had a CT.
        """
        self._predicted = dict(predicted)
        for result in earlier:
            self._remember(result)
        found = {identity_of(image_file(image.acquisition)): image for image in images}
        beams = {beam.number: beam for beam in self._plan.beams}
        for number, (fraction, beam) in baselines_in(earlier, self._chosen).items():
            try:
                own = [found[identity_of(image)] for image in beam.images]
                total = total_of(own, self._bare_of(beams[number], own), self._config.machine)
                self._adopt(number, fraction, total, beam.verdict == Verdict.PASS)
            except KeyError:
                text = f"the baseline's images, of fraction {fraction}, are not among the files"
                self._baselines[number] = IMAGE.not_checked("baseline_missing", text, "give them too")
            except EpidVerifyError as error:
                self._baselines[number] = IMAGE.not_checked("baseline_unusable", str(error), _CHOOSE)

    def judge(self, fraction: Fraction, number: int) -> JudgedFraction:
        states = [self._beam(match, fraction, number) for match in fraction.match.beams]
        compared = [state for state in states if state.held_against]
        planes = [beam_checks.planes_of(state, self._plan, self._config.criteria) for state in compared]
        for state, explanation in zip(compared, explain(planes), strict=True):
            state.explanation = explanation
        result = self._result(fraction, number, states)
        self._remember(result)
        return JudgedFraction(result, {s.match.beam.number: s.maps for s in compared if s.maps})

    def _remember(self, result: FractionResult) -> None:
        for beam in (beam for beam in result.beams if beam.compared_with == "prediction"):
            self._predicted[beam.number] = self._predicted.get(beam.number) or has_ct(beam.prediction)

    def _is_lost(self, beam: Beam, predicted: Predicted) -> bool:
        """An error that the prediction shows on every day may pass against a baseline, or a body of water."""
        if self._chosen is not None:
            return False
        if predicted.expected and predicted.can_pass:
            return self._predicted.get(beam.number, False) and not has_ct(predicted.expected.prediction)
        return predicted.is_wanted or beam.number in self._predicted

    def _bare_of(self, beam: Beam, images: Sequence[StoredImage]) -> BareField:
        key = beam, quality_of(beam, images, self._config)
        if key not in self._bare:
            self._bare[key] = BareField(*key, self._config.machine)
        return self._bare[key]

    def _beam(self, match: BeamMatch, fraction: Fraction, number: int) -> BeamInFraction:
        config, state = self._config, beam_checks.begin(match, self._config.criteria)
        if not (images := [image for delivery in match.repeats for image in delivery.images]):
            state.checks[:0] = not_commissioned(match.beam, config)
            return state
        try:
            bare = self._bare_of(match.beam, images)
            total = total_of(images, bare, config.machine)
            beam_checks.check_total(state, self._plan, bare, total, config)
            # An image without a time may be of any day, and is the baseline only at the user's wish.
            state.can_be_baseline &= bool(fraction.times) or number == self._chosen
            self._compare(state, bare, total, number)
        except EpidVerifyError as error:
            state.checks.append(IMAGE.not_checked(error.code, str(error)))
            state.can_be_baseline = False
        return state

    def _compare(self, state: BeamInFraction, bare: BareField, total: BeamTotal, number: int) -> None:
        """Against a commissioned prediction, or else the baseline. The user's choice of one comes first."""
        baseline, limit = self._baselines.get(bare.beam.number), self._config.criteria.dose.percent
        predicted = self._predictions.of(bare, total.records[-1].distance_mm)
        expected = predicted.expected if self._chosen in (None, number) else None
        is_judged, is_lost = bool(expected and predicted.can_pass), self._is_lost(bare.beam, predicted)
        state.checks += predicted.checks if expected or not predicted.expected else ()
        if expected and is_judged:
            beam_checks.compare_with(state, expected, self._config)
            if isinstance(baseline, Expected) and not beam_checks.other_distance(total, baseline):
                # The prediction's own error must not hide a change from day to day.
                ratios = beam_checks.dose_ratios(total, baseline, bare)
                change = beam_checks.level_check(BASELINE, ratios, baseline, limit)
                if expected.is_in_doubt or (change.is_objection and not state.dose_differs):
                    state.held_against = _with_maps(baseline, expected)
                state.checks.append(change)
            elif isinstance(baseline, Check):
                state.checks.append(baseline)
        elif expected:
            ratios = beam_checks.dose_ratios(total, expected, bare)
            gross = beam_checks.level_check(PREDICTION, ratios, expected, _GROSS_PERCENT)
            state.checks += [gross] * gross.is_objection
            state.held_against = expected if gross.is_objection else None
        if baseline and not is_judged:
            self._against_baseline(state, total, baseline, predicted.expected)
        is_due = number == self._chosen or (self._chosen is None and not state.dose_differs)
        if baseline is None and is_due and state.can_be_baseline:
            state.is_baseline = True
            is_confirmed = is_judged and not is_lost and not decide(state.checks)[1]
            self._adopt(bare.beam.number, number, total, is_confirmed)
        if not is_judged and not baseline:
            state.checks += self._without_reference(state, total)
        if is_lost:
            text = f"this beam should be held against its prediction{' in the CT' * is_judged}, and cannot be"
            step = "restore the patient's files, the slab fit or the panel's distance, or choose a baseline"
            state.checks.append(IMAGE.not_checked(PREDICTION_LOST, text, step))

    def _against_baseline(
        self, state: BeamInFraction, total: BeamTotal, baseline: Expected | Check, predicted: Expected | None
    ) -> None:
        refusal = baseline if isinstance(baseline, Check) else beam_checks.other_distance(total, baseline)
        if refusal:
            state.checks.append(refusal)
            return
        assert isinstance(baseline, Expected)
        beam_checks.compare_with(state, _with_maps(baseline, predicted), self._config)
        if (used := baseline.baseline) and not used.passed:
            text = f"the baseline, fraction {used.fraction}, has not itself been confirmed by a prediction"
            state.checks.append(BASELINE.not_checked("not_confirmed", text, fraction=used.fraction))
            state.checks += beam_checks.unattenuated_check(used.transmission, "the baseline")

    def _without_reference(self, state: BeamInFraction, total: BeamTotal) -> Iterator[Check]:
        if state.is_baseline:
            text = "this is the baseline, and an error that it holds will pass in every other fraction"
            yield IMAGE.not_checked(IS_BASELINE, text, "check it by the day's set-up images")
            yield from beam_checks.unattenuated_check(total.transmission, "this image")
        elif self._chosen:
            text = f"the chosen baseline, fraction {self._chosen}, has no faultless image of this beam"
            yield IMAGE.not_checked("baseline_unusable", text, _CHOOSE, fraction=self._chosen)
        else:
            yield IMAGE.not_checked("no_baseline", "there is no baseline yet, and this image cannot be one")

    def _adopt(self, beam_number: int, fraction: int, total: BeamTotal, passed: bool) -> None:
        used = BaselineUsed(
            fraction=fraction,
            images=tuple(image_file(image.acquisition) for image in total.images),
            chosen_by_user=self._chosen is not None,
            transmission=total.transmission,
            passed=passed,
        )
        distance_mm = total.records[-1].distance_mm
        self._baselines[beam_number] = Expected(total.on_field, total.dose, distance_mm, total.likeness, used)

    def _result(self, fraction: Fraction, number: int, states: Sequence[BeamInFraction]) -> FractionResult:
        plan, config, match = self._plan, self._config, fraction.match
        beams = [beam_checks.result_of(state, config) for state in states]
        beams += [FractionBeam(**dict(unsupported_beam(beam))) for beam in plan.excluded if not beam.skipped]
        beams.sort(key=lambda beam: beam.number)
        checks = (*fraction.checks, *checks_of_beams(beams), *plan_log_checks(match))
        verdict, reasons = decide(checks)
        own_criteria, bases = config.machine.criteria.in_transit(), {beam.compared_with for beam in beams}
        planned = {beam.fraction_group: beam.fractions for beam in plan.beams}
        ratios = [beam.dose_ratio for beam in beams if beam.dose_ratio]
        return FractionResult(
            verdict=verdict,
            reasons=reasons,
            checks=checks,
            beams=tuple(beams),
            skipped_beams=tuple(
                SkippedBeam(number=b.number, name=b.name, reason=b.reason) for b in plan.excluded if b.skipped
            ),
            unused_files=tuple(UnusedFile(file=each.name, reason=each.reason) for each in match.unused),
            plan=plan_file(plan),
            machine=config.machine_used,
            criteria=config.criteria,
            machine_criteria=None if config.criteria == own_criteria else own_criteria,
            compared_with=min(filter(None, bases), default=None),
            stated_by_user=(*dict.fromkeys(stated_by_user(config.read, beams)), *config.remarks),
            dose_is_nominal=any(beam.model.dose_is_nominal for beam in beams if beam.model),
            simulated=any(image.acquisition.simulated for image in fraction.images),
            fraction=number,
            planned_fractions=None if None in planned.values() else sum(filter(None, planned.values())),
            started_at=fraction.started_at,
            ended_at=fraction.times[-1] if fraction.times else None,
            images=tuple(image_file(image.acquisition) for image in fraction.images),
            is_baseline=any(beam.is_baseline for beam in beams),
            dose_ratio=float(np.mean(ratios)) if len(ratios) == len(beams) > 0 else None,
            isocentre_dose=_at_isocentre(states) if len(states) == len(beams) else None,
        )


def _with_maps(baseline: Expected, predicted: Expected | None) -> Expected:
    """A prediction lends a baseline the maps by which a cause is found."""
    if predicted is None:
        return baseline
    return replace(
        baseline, prediction=predicted.prediction, per_mm=predicted.per_mm, shifted=predicted.shifted
    )


def _at_isocentre(states: Sequence[BeamInFraction]) -> IsocentreDose | None:
    """Each beam counts by its dose on the axis, halfway through the patient. There must be one isocentre."""
    doses, weights = [], []
    for state in states:
        if not (state.bare and state.expected and (dose := state.explanation.isocentre)):
            return None
        grid = state.bare.dose.grid
        axis = np.abs(grid.y_mm).argmin(), np.abs(grid.x_mm).argmin()
        doses.append(list(dose.model_dump().values()))
        weights.append(np.sqrt(max(state.bare.dose.gy[axis] * state.expected.dose.gy[axis], 1e-12)))
    if len({state.match.beam.isocentre_mm for state in states}) != 1:
        return None
    means = np.average(doses, axis=0, weights=weights).tolist()
    return IsocentreDose(**dict(zip(IsocentreDose.model_fields, means, strict=True)))


def identity_of(image: ImageFile) -> tuple[str, datetime | None]:
    """An image that was made in memory has no hash."""
    return image.sha256 or image.file, image.taken_at


def baselines_in(
    results: Sequence[FractionResult], chosen: int | None
) -> dict[int, tuple[int, FractionBeam]]:
    """By beam number, the fraction that is its baseline, and the beam in it."""
    found: dict[int, tuple[int, FractionBeam]] = {}
    for result in results:
        for beam in result.beams:
            if beam.can_be_baseline and result.fraction == chosen if chosen else beam.is_baseline:
                found.setdefault(beam.number, (result.fraction or 0, beam))
    return found


def drift_of(results: Sequence[FractionResult], least_percent: float) -> CourseDrift | None:
    """Over the longest run of fractions up to the last one in which the dose went steadily one way.

    The slope is the median of those between all pairs (Theil and Sen), so that one odd day makes no drift.
    """
    if not results or (last := results[-1]).started_at is None or last.dose_ratio is None:
        return None
    ratios = {
        each.fraction or 0: ratio
        for each in results
        if each.compared_with in (last.compared_with, None)
        if (ratio := 1.0 if each.is_baseline and not each.compared_with else each.dose_ratio)
    }
    numbers = sorted(ratios)
    for first in range(len(numbers) - _FEWEST_FRACTIONS + 1):
        slopes = np.array([(ratios[b] - ratios[a]) / (b - a) for a, b in combinations(numbers[first:], 2)])
        percent = 100 * float(np.median(slopes)) * (numbers[-1] - numbers[first])
        if abs(percent) >= least_percent and np.mean(slopes * percent > 0) >= _STEADY_SHARE:
            text = (
                f"the dose behind the patient has {'risen' if percent > 0 else 'fallen'} steadily by "
                f"{abs(percent):.1f} % since fraction {numbers[first]}: look at the patient's weight and "
                "outline, and at the linac's output"
            )
            return CourseDrift(percent=percent, from_fraction=numbers[first], text=text)
    return None
