"""Delivering one beam with each error, and recording what gamma and the fit made of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from epidverify.compare.statistics import Comparison, compare
from epidverify.convert.choice import ANALYTIC
from epidverify.core.criteria import Criteria, GammaCriteria, Record, Verdict
from epidverify.core.planes import Dose
from epidverify.diagnose.causes import COLLIMATOR, GAP, OUTPUT, Cause
from epidverify.diagnose.fit_data import Predictions
from epidverify.diagnose.records import Finding
from epidverify.diagnose.selection import Explanation
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import SimulatedDelivery
from epidverify.studies.errors import CONDITIONS, NO_ERROR, UNMODELLED, Condition, faults_for, names_the_fault
from epidverify.studies.linacs import CommissionedLinac, StudyBeam
from epidverify.verify.checks.dose import COVERAGE
from epidverify.verify.delivery import CheckedDelivery
from epidverify.verify.result import BeamResult

_CRITERIA, _TIGHT = Criteria(), GammaCriteria(dose_percent=2)
_EVENTS = ("stuck_leaf", "incomplete", "dropped_segment", "segment_mu")
_NO_CAUSE = ("unexplained", "unplanned_dose")


class BeamOutcome(Record):
    """What `verify` made of a beam. One that is not covered runs off the panel, and so can never pass."""

    verdict: Verdict
    reasons: tuple[str, ...]
    findings: tuple[Finding, ...]
    is_covered: bool

    @classmethod
    def of(cls, result: BeamResult) -> Self:
        is_covered = not any(check.is_objection for check in result.checks if check.name == COVERAGE.name)
        return cls(
            verdict=result.verdict, reasons=result.reasons, findings=result.findings, is_covered=is_covered
        )

    @property
    def causes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind not in _NO_CAUSE]


class GammaTrial(Record):
    """The pass rates are at 3 %/2 mm and at 2 %/2 mm."""

    linac: str
    technique: str
    beam_seed: int
    condition: str
    converter: str = ANALYTIC
    pass_rates_percent: tuple[float, float]


class ErrorTrial(GammaTrial):
    """`fit_score` is the strongest cause over its threshold, whatever the error was.

    `misses` holds (fitted − true) / sigma, by kind. Where the true dose exceeds half its maximum, the error
    moved it by `dose_change_percent`, the larger of the median and the mean, and each point by
    `point_change_percent` on average.
    """

    outcome: BeamOutcome
    faults: tuple[Fault, ...]
    fit_score: float
    right_cause_first: bool
    has_wrong_cause: bool
    dose_change_percent: float
    point_change_percent: float
    misses: dict[str, float]


@dataclass(frozen=True, eq=False)
class Delivered:
    condition: Condition
    faults: list[Fault]
    delivery: SimulatedDelivery


def deliveries(
    linac: CommissionedLinac, case: StudyBeam, conditions: Sequence[Condition]
) -> Iterator[Delivered]:
    """The beam under each condition that it can have. Each comes out the same, whichever others are made."""
    for condition in conditions:
        number, faults = (*CONDITIONS, *UNMODELLED).index(condition), []
        if condition != NO_ERROR:
            random = np.random.default_rng([case.seed, number])
            if not (faults := faults_for(condition, case, linac.linac.panel, random)):
                continue
        yield Delivered(condition, faults, linac.deliver(case, faults, number))


def trials_of(conditions: Sequence[Condition], linac: CommissionedLinac, case: StudyBeam) -> list[ErrorTrial]:
    trials, predictions, perfect = [], Predictions(), linac.linac.dose(case.beam)
    for each in deliveries(linac, case, conditions):
        header = each.delivery.image.acquisition
        if each.condition not in UNMODELLED:
            # It would give away some errors without the image.
            header = replace(header, meterset_mu=None, collimator_deg=None, jaws_x_mm=None, jaws_y_mm=None)
        trials.append(
            _trial(linac, case, each, *linac.verified(case, each.delivery, header, predictions), perfect)
        )
    return trials


def comparisons(predicted: Dose, measured: Dose) -> tuple[Comparison, Comparison]:
    """At 3 %/2 mm and at 2 %/2 mm."""
    return compare(predicted, measured, _CRITERIA.gamma), compare(predicted, measured, _TIGHT)


def _trial(
    linac: CommissionedLinac,
    case: StudyBeam,
    made: Delivered,
    result: BeamResult,
    checked: CheckedDelivery,
    perfect: Dose,
) -> ErrorTrial:
    outcome, found, faults = BeamOutcome.of(result), checked.diagnosis.found, made.faults
    scores = [reading.sigmas_from_zero / found.threshold(cause) for cause, reading in found.readings.items()]
    # An event is listed whatever its sigma.
    scores += [2.0 for finding in outcome.findings if finding.kind in _EVENTS]
    is_right = [any(names_the_fault(finding, fault) for fault in faults) for finding in outcome.causes]
    high = perfect.gy > perfect.gy.max() / 2
    true_gy, ratios = made.delivery.dose.gy[high], made.delivery.dose.gy[high] / perfect.gy[high]
    tight = compare(checked.doses.predicted, checked.doses.measured, _TIGHT).statistics
    return ErrorTrial(
        linac=linac.linac.model,
        technique=case.technique,
        beam_seed=case.seed,
        condition=str(made.condition),
        pass_rates_percent=(result.pass_rate_percent or 0, tight.pass_rate_percent),
        outcome=outcome,
        faults=tuple(faults),
        fit_score=max(scores, default=0.0),
        right_cause_first=is_right[:1] == [True],
        has_wrong_cause=not all(is_right),
        dose_change_percent=100
        * max(abs(np.median(ratios) - 1), abs(true_gy.sum() / perfect.gy[high].sum() - 1)),
        point_change_percent=100 * np.abs(ratios - 1).mean(),
        misses=_misses(found, made.delivery, faults[0] if faults else None)
        if made.condition not in UNMODELLED and len(faults) < 2
        else {},
    )


def _misses(found: Explanation, delivery: SimulatedDelivery, fault: Fault | None) -> dict[str, float]:
    truth = {OUTPUT: delivery.output_percent, GAP: delivery.leaf_gap_mm, COLLIMATOR: 0.0}
    if fault and fault.kind == "leaf" and fault.pair and fault.value:
        truth[Cause("leaf", "x", int(fault.side == "X2"), fault.pair - 1)] = fault.value
    elif fault and fault.kind in ("output", "leaf_gap", "collimator"):
        truth[next(cause for cause in truth if cause.kind == fault.kind)] += fault.value or 0
    elif fault:
        return {}
    return {
        cause.kind: (found.readings[cause].value - true) / found.readings[cause].sigma
        for cause, true in truth.items()
        if cause in found.readings
    }
