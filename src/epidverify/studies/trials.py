"""Delivering one beam with each error, and recording what gamma and the fit made of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from epidverify.compare.diagnosis.causes import COLLIMATOR, GAP, OUTPUT, Cause
from epidverify.compare.diagnosis.predictions import Predictions
from epidverify.compare.diagnosis.search import explain
from epidverify.compare.diagnosis.selection import Explanation
from epidverify.compare.statistics import Comparison, compare
from epidverify.convert.choice import ANALYTIC
from epidverify.core.criteria import Criteria, GammaCriteria, Record, Verdict
from epidverify.core.planes import Dose
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import SimulatedDelivery
from epidverify.studies.bench import CommissionedLinac, StudyBeam
from epidverify.studies.errors import CONDITIONS, NO_ERROR, Condition, fault_for, names_the_fault
from epidverify.verify.findings import findings_of
from epidverify.verify.rules import (
    decide,
    finding_objections,
    gamma_objections,
    patch_objections,
    unplanned_findings,
)

_CRITERIA, _TIGHT = Criteria(), GammaCriteria(dose_percent=2)
_EVENTS = ("stuck_leaf", "incomplete", "dropped_segment", "segment_mu")


class GammaTrial(Record):
    """The pass rates are at 3 %/2 mm and at 2 %/2 mm."""

    linac: str
    technique: str
    beam_seed: int
    condition: str
    converter: str = ANALYTIC
    pass_rates_percent: tuple[float, float]


class Trial(GammaTrial):
    """`fit_score` is the strongest cause over its threshold, whatever the error was.

    `misses` holds (fitted − true) / sigma, by kind.
    """

    fit_score: float
    findings: tuple[str, ...]
    right_cause_first: bool
    verdict: Verdict
    misses: dict[str, float]


@dataclass(frozen=True, eq=False)
class Delivered:
    condition: Condition
    fault: Fault | None
    delivery: SimulatedDelivery


def deliveries(
    linac: CommissionedLinac, case: StudyBeam, conditions: Sequence[Condition]
) -> Iterator[Delivered]:
    """The beam under each condition that it can have. Each comes out the same, whichever others are made."""
    for condition in conditions:
        number, fault = CONDITIONS.index(condition), None
        if condition != NO_ERROR:
            random = np.random.default_rng([case.seed, number])
            if (fault := fault_for(condition, case.beam, case.technique, random)) is None:
                continue
        yield Delivered(condition, fault, linac.deliver(case, [fault] if fault else [], number))


def trials_of(conditions: Sequence[Condition], linac: CommissionedLinac, case: StudyBeam) -> list[Trial]:
    bench, trials, kept = linac.bench, [], Predictions()
    predict = cache(partial(bench.predict, case.beam, case.quality))
    for each in deliveries(linac, case, conditions):
        measured = linac.measured(case, each.delivery)
        predicted = predict(measured.grid)
        scene = bench.scene(case.beam, case.quality, predicted, measured, kept)
        found = explain(scene, bench.spread(case.quality))
        trials.append(_trial(linac, case, each, comparisons(predicted, measured), found))
    return trials


def comparisons(predicted: Dose, measured: Dose) -> tuple[Comparison, Comparison]:
    """At 3 %/2 mm and at 2 %/2 mm."""
    return compare(predicted, measured, _CRITERIA.gamma), compare(predicted, measured, _TIGHT)


def _trial(
    linac: CommissionedLinac,
    case: StudyBeam,
    made: Delivered,
    compared: tuple[Comparison, Comparison],
    found: Explanation,
) -> Trial:
    (usual, tight), fault = compared, made.fault
    findings = findings_of(found, case.beam, _CRITERIA.tolerances) + unplanned_findings(usual.unplanned)
    # The header is left out: it would give away some errors without the image.
    verdict, _ = decide(
        [
            *gamma_objections(usual.statistics, _CRITERIA),
            *finding_objections(findings),
            *patch_objections(usual.gamma),
        ]
    )
    score = max(
        reading.sigmas_from_zero / found.threshold(cause) for cause, reading in found.readings.items()
    )
    # An event is listed whatever its sigma.
    has_event = any(finding.kind in _EVENTS for finding in findings)
    return Trial(
        linac=linac.linac.model,
        technique=case.technique,
        beam_seed=case.seed,
        condition=str(made.condition),
        pass_rates_percent=(usual.statistics.pass_rate_percent, tight.statistics.pass_rate_percent),
        fit_score=max(score, 2.0) if has_event else score,
        findings=tuple(finding.text for finding in findings),
        right_cause_first=bool(fault and findings and names_the_fault(findings[0], fault)),
        verdict=verdict,
        misses=_misses(found, made.delivery, fault),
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
    }
