"""A beam's diagnosis, in the result's terms."""

import math
from dataclasses import dataclass

import numpy as np

from epidverify.compare.diagnosis.causes import COLLIMATOR, GAP, OUTPUT, SHIFT_X, SHIFT_Y, Cause, delivered
from epidverify.compare.diagnosis.scene import Scene
from epidverify.compare.diagnosis.search import explain
from epidverify.compare.diagnosis.selection import Explanation
from epidverify.compare.diagnosis.sensitivity import LARGEST, smallest_failing
from epidverify.core.criteria import Criteria
from epidverify.machine.spread import Spread
from epidverify.verify.findings import findings_of
from epidverify.verify.result import Detectable, Estimate, Finding

_UNITS = {"output": "percent", "collimator": "deg", "incomplete": "mu", "dropped_segment": "mu"}


@dataclass(frozen=True)
class Diagnosis:
    fit: dict[str, Estimate]
    findings: list[Finding]
    explained_percent: float | None
    detectable: dict[str, Detectable]


def diagnose(scene: Scene, spread: Spread, criteria: Criteria) -> Diagnosis:
    found = explain(scene, spread)
    findings = findings_of(found, scene.beam, criteria.tolerances)
    fit = {
        fit_key(cause): Estimate(value=reading.value, sigma=reading.sigma)
        for cause, reading in found.readings.items()
        if not cause.is_of_one_pair and math.isfinite(reading.sigma)
    }
    explained = _explained_percent(scene, found) if findings else None
    return Diagnosis(fit, findings, explained, _detectable(scene, found, criteria))


def fit_key(cause: Cause) -> str:
    """As in output_percent, jaw_x1_mm and shift_y_mm."""
    where = {"jaw": f"_{cause.axis}{cause.side + 1}", "shift": f"_{cause.axis}"}.get(cause.kind, "")
    return f"{cause.kind}{where}_{_UNITS.get(cause.kind, 'mm')}"


def _explained_percent(scene: Scene, found: Explanation) -> float:
    """The share of the squared difference from the plan that goes when the findings are applied to it."""
    values = found.values
    moved = scene.moved(values.get(SHIFT_X, 0), values.get(SHIFT_Y, 0))
    doses = (scene.planned_gy, moved.dose(delivered(scene.beam, values, found.stuck_mm)))
    before, after = (float(np.sum((scene.measured - gy).ravel()[scene.points] ** 2)) for gy in doses)
    return max(0.0, 100 * (1 - after / before))


def _detectable(scene: Scene, found: Explanation, criteria: Criteria) -> dict[str, Detectable]:
    leaves = sorted((c for c in found.readings if c.kind == "leaf"), key=lambda c: found.readings[c].sigma)
    typical = leaves[len(leaves) // 2] if leaves else None
    by_gamma = smallest_failing(scene, criteria, typical)
    detectable = {}
    for cause in (OUTPUT, GAP, typical, COLLIMATOR):
        if cause is not None and cause in by_gamma:
            by_fit = found.threshold(cause) * found.readings[cause].sigma
            largest = LARGEST[cause.kind]
            detectable[fit_key(cause)] = Detectable(
                gamma=by_gamma[cause], fit=by_fit if by_fit <= largest else None, searched_up_to=largest
            )
    return detectable


Known = None
