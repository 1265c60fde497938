"""Which causes one linear fit calls for, and how sure it is of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from epidverify.core.arrays import Floats
from epidverify.diagnose.causes import GAP, OFFSET, SHIFT_X, SHIFT_Y, Cause
from epidverify.diagnose.effects import Effects
from epidverify.diagnose.inference import FittedSize, Regression
from epidverify.diagnose.scene import Scene
from epidverify.machine.spread import Spread

SIGMAS = 3.0
# A leaf, a gap or a jaw that is known no better than this is hardly in the image.
MOST_SIGMA_MM = 2.0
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
# The least sigma of an event: in MU, in control points of lag, and as a share of the jaws' travel.
_EVENT_SIGMAS = {"incomplete": 0.2, "dropped_segment": 0.2, "leaf_lag": 0.02, "jaw_tracking": 0.05}
_MOST_RELEASED = 12
# A model's errors repeat from one segment or picket to the next, so they are alike over this distance.
_BLOCK_MM = 30.0
# One leaf is told from its neighbours by finer detail.
_LEAF_BLOCK_MM = 5.0
# Without the upper limit, many wrong leaves would hide each other.
_SCATTER_RANGE = (0.4, 1.5)
# However well it seems to fit, no model is trusted to finer detail than this.
_LEAST_NOISE = 0.004
_MOST_LEAF_SIGMA_MM, _FEWEST_LEAVES = 1.0, 12


@dataclass
class Explanation:
    """`released` runs from the best explanation down. `rivals` are causes that would have served as well.

    `usual_effects` are those of `Regression.usual_effects`.
    """

    readings: dict[Cause, FittedSize] = field(default_factory=dict)
    released: list[Cause] = field(default_factory=list)
    rivals: dict[Cause, dict[Cause, FittedSize]] = field(default_factory=dict)
    stuck_mm: dict[Cause, float] = field(default_factory=dict)
    leaf_sigmas: float = SIGMAS
    usual_effects: Floats = field(default_factory=lambda: np.empty((0, 0)))

    def threshold(self, cause: Cause) -> float:
        return self.leaf_sigmas if cause.is_of_one_pair else SIGMAS

    def is_sure_of(self, cause: Cause) -> bool:
        """Missing MU were tested as an event, and count whatever their sigma."""
        reading = self.readings[cause]
        is_event = cause.kind == "dropped_segment" or (cause.kind == "incomplete" and reading.value < 0)
        return is_event or reading.sigmas_from_zero > self.threshold(cause)

    def stuck_place(self, leaf: Cause) -> FittedSize:
        """Where a stuck leaf stayed. Behind a jaw it shows no tip, so the fit cannot correct that place."""
        correction = self.readings.get(leaf)
        if correction is None or correction.sigma > MOST_SIGMA_MM:
            return FittedSize(self.stuck_mm[leaf], math.inf)
        return FittedSize(self.stuck_mm[leaf] + correction.value, correction.sigma)

    @property
    def values(self) -> dict[Cause, float]:
        return {cause: self.readings[cause].value for cause in self.released}


def usual(cause: Cause, spread: Spread) -> float:
    return (
        float(getattr(spread, SPREAD_FIELDS[cause.kind]))
        if cause.kind in SPREAD_FIELDS
        else _EVENT_SIGMAS[cause.kind]
    )


class Evidence:
    """A regression with the noise that its own residual shows."""

    def __init__(self, scene: Scene, linear: Effects, spread: Spread, target: Floats) -> None:
        self.regression = Regression(
            linear, {cause: usual(cause, spread) for cause in linear.of_causes}, target
        )
        unexplained = self.regression.unexplained()
        self.noise = max(noise_variance(scene, unexplained), _LEAST_NOISE)
        self._leaf_noise = noise_variance(scene, unexplained, _LEAF_BLOCK_MM)

    @property
    def one_leaf_noise(self) -> float:
        """The most that a single leaf is ever judged with."""
        return max(self._leaf_noise * _SCATTER_RANGE[1] ** 2, _LEAST_NOISE)

    def gain(self, effect: Floats, released: Collection[Cause], noise: float) -> float:
        """The fall in chi-squared that a further effect of known size would bring."""
        pull, size = self.regression.tried(effect[None], noise, frozenset(released))
        return float(2 * pull[0] - size[0, 0])

    def strengths(self, released: Collection[Cause]) -> dict[Cause, float]:
        """The fall in chi-squared that releasing each cause would bring."""
        readings = self.regression.readings(frozenset(released), self.noise)
        return {cause: reading.sigmas_from_zero**2 for cause, reading in readings.items()}

    def readings(self, released: Collection[Cause]) -> dict[Cause, FittedSize]:
        regression = self.regression
        readings = regression.readings(frozenset(released), self.noise)
        of_leaves = regression.readings(frozenset(released), self._leaf_noise)
        for kind in ("leaf", "pair"):
            own = {cause: reading for cause, reading in of_leaves.items() if cause.kind == kind}
            factor = _scatter([reading for cause, reading in own.items() if cause not in released])
            for cause, reading in own.items():
                readings[cause] = FittedSize(
                    reading.value, max(factor * reading.sigma, regression.usual[cause])
                )
        return readings


def _scatter(readings: list[FittedSize]) -> float:
    """Most leaves are right, so the scatter of the others shows how far the fit of one can be trusted."""
    seen = [reading.sigmas_from_zero for reading in readings if reading.sigma < _MOST_LEAF_SIGMA_MM]
    if len(seen) < _FEWEST_LEAVES:
        return _SCATTER_RANGE[1]
    scatter = float(np.quantile(seen, 0.8) / special.ndtri(0.9)) * (1 + 1 / math.sqrt(len(seen)))
    return min(max(scatter, _SCATTER_RANGE[0]), _SCATTER_RANGE[1])


def selected(evidence: Evidence, found: Explanation) -> Explanation:
    """`found` with the causes released that are past their thresholds, the strongest first."""
    found.released = [cause for cause in found.released if cause in evidence.regression.causes]
    readings = evidence.readings(found.released)
    tested = sum(
        cause.kind == "leaf" and each.sigma < _MOST_LEAF_SIGMA_MM for cause, each in readings.items()
    )
    found.leaf_sigmas = -float(special.ndtri(special.ndtr(-SIGMAS) / max(tested, 1)))
    while len(found.released) < _MOST_RELEASED:
        past = _past_threshold(evidence, found, readings)
        if not past:
            break
        strengths = evidence.strengths(found.released)
        if OFFSET in past:
            # Of equal accounts, one bank is simpler than a gap and a shift, and a shift than two banks.
            offset, gap = readings[OFFSET], readings[GAP]
            one_bank = (
                GAP in found.released and abs(abs(offset.value) - abs(gap.value) / 2) < 2 * offset.sigma
            )
            strengths[OFFSET] *= 1.05 if one_bank else 0.95
        best = max(past, key=strengths.__getitem__)
        found.released.append(best)
        before, readings = readings, evidence.readings(found.released)
        found.rivals[best] = {
            cause: before[cause]
            for cause in past
            if cause != best
            and strengths[cause] > 0.85 * strengths[best]
            and readings[cause].sigmas_from_zero < SIGMAS
        }
    found.readings, found.usual_effects = readings, evidence.regression.usual_effects(found.released)
    shifts = [cause for cause in found.released if cause.kind == "shift"]
    if shifts and (offset := _offset_in_place_of_shift(evidence, found.released)):
        for shift in shifts:
            found.rivals.setdefault(shift, {})[OFFSET] = offset
    return found


def _offset_in_place_of_shift(evidence: Evidence, released: list[Cause]) -> FittedSize | None:
    """The offset of the leaves that would look like the shift, unless the jaws show that they moved too."""
    if OFFSET not in evidence.regression.causes:
        return None
    others = [cause for cause in released if cause.kind not in ("shift", "jaw")]
    alone, beside = (evidence.readings(free)[OFFSET] for free in (others, [*released, SHIFT_X, SHIFT_Y]))
    is_possible = abs(alone.value - beside.value) < SIGMAS * beside.sigma
    return alone if is_possible and alone.sigmas_from_zero > SIGMAS else None


def _past_threshold(evidence: Evidence, found: Explanation, readings: dict[Cause, FittedSize]) -> list[Cause]:
    sigmas = {cause: each.sigmas_from_zero for cause, each in readings.items() if cause not in found.released}
    if past := [cause for cause in sigmas if sigmas[cause] > found.threshold(cause)]:
        return past
    # A wrong leaf drags its neighbours, which then pass for scatter. So the likeliest is judged released.
    leaf = max((cause for cause in sigmas if cause.is_of_one_pair), key=sigmas.__getitem__, default=None)
    if leaf is None or sigmas[leaf] < SIGMAS:
        return []
    return (
        [leaf]
        if evidence.readings([*found.released, leaf])[leaf].sigmas_from_zero > found.leaf_sigmas
        else []
    )


def noise_variance(scene: Scene, residual: Floats, block_mm: float = _BLOCK_MM) -> float:
    """The variance of independent points that would err as much, over blocks, as these correlated ones do."""
    x_block, y_block = (np.floor(mm / block_mm).astype(int) for mm in scene.places_mm)
    block = np.unique(x_block * 1000 + y_block, return_inverse=True)[1]
    over_blocks = float(np.sum(np.bincount(block, residual) ** 2)) / len(residual)
    per_point = float(np.mean(residual**2))
    # Errors that alternate within a block cancel in its sum, yet they mislead the fit of an edge.
    return max(over_blocks, 0.3 * per_point * len(residual) / (block.max() + 1), 1e-6)
