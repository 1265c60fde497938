"""Delivering one beam with each error, and recording what gamma and the fit made of it."""

import numpy as np

from epidverify.compare.diagnosis.causes import COLLIMATOR, GAP, OUTPUT, Cause
from epidverify.compare.diagnosis.search import explain
from epidverify.compare.diagnosis.selection import Explanation
from epidverify.compare.statistics import compare
from epidverify.core.criteria import Criteria, GammaCriteria, Record, Verdict
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import Delivery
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


class Trial(Record):
    """`fit_score` is the strongest cause over its threshold, whatever the error was.

    `misses` holds (fitted − true) / sigma, by kind.
    """

    linac: str
    technique: str
    beam_seed: int
    condition: str
    pass_rates_percent: tuple[float, float]
    fit_score: float
    findings: tuple[str, ...]
    right_cause_first: bool
    verdict: Verdict
    misses: dict[str, float]


def trials_of(
    linac: CommissionedLinac, case: StudyBeam, conditions: tuple[Condition, ...] = CONDITIONS
) -> list[Trial]:
    trials = []
    for condition in conditions:
        number = CONDITIONS.index(condition)
        fault = None
        if condition != NO_ERROR:
            fault = fault_for(
                condition, case.beam, case.technique, np.random.default_rng([case.seed, number])
            )
        if fault or condition == NO_ERROR:
            trials.append(_trial(linac, case, condition, fault, number))
    return trials


def _trial(
    linac: CommissionedLinac, case: StudyBeam, condition: Condition, fault: Fault | None, seed: int
) -> Trial:
    delivery, predicted, measured = linac.doses(case, [fault] if fault else [], seed)
    usual, tight = (compare(predicted, measured, rule) for rule in (_CRITERIA.gamma, _TIGHT))
    bench = linac.bench
    found = explain(bench.scene(case.beam, case.quality, predicted, measured), bench.spread(case.quality))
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
    return Trial(
        linac=linac.linac.model,
        technique=case.technique,
        beam_seed=case.seed,
        condition=str(condition),
        pass_rates_percent=(usual.statistics.pass_rate_percent, tight.statistics.pass_rate_percent),
        fit_score=max(score, 2.0) if found.stuck_mm else score,
        findings=tuple(finding.text for finding in findings),
        right_cause_first=bool(fault and findings and names_the_fault(findings[0], fault)),
        verdict=verdict,
        misses=_misses(found, delivery, fault),
    )


def _misses(found: Explanation, delivery: Delivery, fault: Fault | None) -> dict[str, float]:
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
