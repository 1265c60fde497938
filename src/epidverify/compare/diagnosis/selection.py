"""Which causes one linear fit calls for, and how sure it is of them."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from epidverify.compare.diagnosis.causes import Cause
from epidverify.compare.diagnosis.effects import Effects
from epidverify.compare.diagnosis.inference import Reading, Regression
from epidverify.compare.diagnosis.scene import Scene
from epidverify.core.arrays import Floats
from epidverify.machine.spread import Spread

SIGMAS = 3.0
SPREAD_FIELDS = {
    "output": "output_percent",
    "leaf_gap": "leaf_gap_mm",
    "leaf_offset": "leaf_offset_mm",
    "jaw": "jaw_mm",
    "collimator": "collimator_deg",
    "shift": "shift_mm",
    "leaf": "leaf_mm",
    "pair": "leaf_mm",
}
_MU_SIGMA = 0.2
_MOST_RELEASED = 12
# A model's errors repeat from one segment or picket to the next, so they are alike over this distance.
_BLOCK_MM = 30.0
_MOST_LEAF_SIGMA_MM, _FEWEST_LEAVES = 1.0, 12


@dataclass
class Explanation:
    """`released` runs from the best explanation down. `rivals` are causes that would have served as well."""

    readings: dict[Cause, Reading] = field(default_factory=dict)
    released: list[Cause] = field(default_factory=list)
    rivals: dict[Cause, dict[Cause, Reading]] = field(default_factory=dict)
    stuck_mm: dict[Cause, float] = field(default_factory=dict)
    leaf_sigmas: float = SIGMAS

    def threshold(self, cause: Cause) -> float:
        return self.leaf_sigmas if cause.is_of_one_pair else SIGMAS

    @property
    def values(self) -> dict[Cause, float]:
        return {cause: self.readings[cause].value for cause in self.released}


def usual(cause: Cause, spread: Spread) -> float:
    return float(getattr(spread, SPREAD_FIELDS[cause.kind])) if cause.kind in SPREAD_FIELDS else _MU_SIGMA


def regression_of(scene: Scene, linear: Effects, spread: Spread, target: Floats) -> Regression:
    regression = Regression(linear, {cause: usual(cause, spread) for cause in linear.of_causes}, target)
    regression.noise_variance = 1e-4
    for _ in range(2):
        regression.noise_variance = noise_variance(scene, regression.unexplained())
    return regression


def selected(regression: Regression, found: Explanation) -> Explanation:
    """`found` with the causes released that are past their thresholds, the strongest first."""
    found.released = [cause for cause in found.released if cause in regression.causes]
    found.leaf_sigmas = -float(special.ndtri(special.ndtr(-SIGMAS) / _scale_leaf_sigmas(regression)))
    readings = regression.readings(frozenset(found.released))
    while len(found.released) < _MOST_RELEASED:
        strength = {
            cause: regression.strength(cause, reading)
            for cause, reading in readings.items()
            if cause not in found.released and reading.sigmas_from_zero > found.threshold(cause)
        }
        if not strength:
            break
        best = max(strength, key=strength.__getitem__)
        found.released.append(best)
        before, readings = readings, regression.readings(frozenset(found.released))
        lead = (SIGMAS * regression.sigma_factors.get(best.kind, 1)) ** 2
        found.rivals[best] = {
            cause: before[cause]
            for cause in strength
            if cause != best
            and strength[cause] > 0.9 * strength[best] - lead
            and readings[cause].sigmas_from_zero < SIGMAS
        }
    found.readings = readings
    return found


def _scale_leaf_sigmas(regression: Regression) -> int:
    """Most leaves are right, so their scatter shows how far the fit of one can be trusted. Counts them."""
    readings = regression.readings(frozenset(c for c in regression.causes if not c.is_of_one_pair))
    tested = 1
    for kind in ("pair", "leaf"):
        seen = [r for c, r in readings.items() if c.kind == kind and r.sigma < _MOST_LEAF_SIGMA_MM]
        tested = max(tested, len(seen))
        if len(seen) >= _FEWEST_LEAVES:
            scatter = float(np.quantile([each.sigmas_from_zero for each in seen], 0.8) / special.ndtri(0.9))
            regression.sigma_factors[kind] = max(scatter * (1 + 1 / math.sqrt(len(seen))), 0.1)
    return tested


def noise_variance(scene: Scene, residual: Floats) -> float:
    """The variance of independent points that would err as much, over blocks, as these correlated ones do."""
    x_block, y_block = (np.floor(mm / _BLOCK_MM).astype(int) for mm in scene.places_mm)
    block = np.unique(x_block * 1000 + y_block, return_inverse=True)[1]
    over_blocks = float(np.sum(np.bincount(block, residual) ** 2)) / len(residual)
    per_point = float(np.mean(residual**2))
    # Errors that alternate within a block cancel in its sum, yet they mislead the fit of an edge.
    return max(over_blocks, 0.3 * per_point * len(residual) / (block.max() + 1), 1e-6)
