"""Finding the causes of a difference: explain, apply what was found, and look again."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage, special

from epidverify.compare.diagnosis.causes import (
    COLLIMATOR,
    INCOMPLETE,
    SHIFT_X,
    SHIFT_Y,
    Cause,
    between_mu,
    delivered,
)
from epidverify.compare.diagnosis.effects import Effects, effects, rigid_effects
from epidverify.compare.diagnosis.events import Event, Timeline, stuck_leaves
from epidverify.compare.diagnosis.inference import Reading, Regression
from epidverify.compare.diagnosis.scene import SPACING_MM, Scene
from epidverify.core.arrays import Floats
from epidverify.core.plan import Beam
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
# Events are tried at many moments and places, and any one sends the beam to review.
_EVENT_GAIN = 6.0**2
_MOST_PASSES, _MOST_RELEASED = 5, 12
# Within these changes of a value the dose is close enough to linear.
_LINEAR = {"output": 4.0, "collimator": 0.3, "incomplete": 0.5, "dropped_segment": 3.0}
_LINEAR_MM = 0.7
_BLOCK_MM = 8.0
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


def explain(scene: Scene, spread: Spread) -> Explanation:
    values, found, timeline = _rough_place(scene), Explanation(), None
    events: list[Cause] = []
    for remaining in reversed(range(_MOST_PASSES)):
        beam = delivered(scene.beam, values, found.stuck_mm)
        moved = scene.moved(values.get(SHIFT_X, 0), values.get(SHIFT_Y, 0))
        primary_mu = moved.primary_mu(beam)
        gy = moved.in_water(primary_mu + moved.scatter_mu(beam))
        linear = effects(moved, beam, primary_mu, gy)
        _add_missing_mu(linear, moved, beam, scene.beam, events)
        difference = scene.weighted(scene.measured - gy)
        target = difference + sum(value * linear.of_causes.get(cause, 0) for cause, value in values.items())
        regression = _regression(linear, spread, target)
        found = _selected(scene, regression, Explanation(released=list(events), stuck_mm=found.stuck_mm))
        event = None
        if remaining and not events:
            timeline = timeline or Timeline(moved, beam)
            event = _best_event(moved, beam, primary_mu, difference, timeline, regression)
        if event and event.cause.kind == "leaf":
            events, found.stuck_mm = [event.cause], {event.cause: event.value}
            values = {cause: value for cause, value in values.items() if not cause.is_of_one_pair}
        elif event:
            events, values = [event.cause], {event.cause: _refined_mu(scene, event)}
        elif (further := _next_values(found.values, values)) is not None:
            values = further
        else:
            break
    return found


def _next_values(found: dict[Cause, float], applied: dict[Cause, float]) -> dict[Cause, float] | None:
    """None once the fit has settled. What follows a large change may only be its echo, so that waits."""
    values = {}
    for cause, value in found.items():
        values[cause] = _within_reach(cause, value, applied)
        if abs(value - applied.get(cause, 0)) > _LINEAR.get(cause.kind, _LINEAR_MM):
            return {cause: applied[cause] for cause in found if cause in applied} | values
    return None


def _refined_mu(scene: Scene, event: Event) -> float:
    """The MU missing from a stopped beam, whose last part was taken as evenly dimmed."""
    if event.cause != INCOMPLETE:
        return event.value
    missing_mu = event.value
    for _ in range(2):
        beam = delivered(scene.beam, {INCOMPLETE: missing_mu})
        gy, last = scene.dose(beam), _last_mu(beam)
        design = np.column_stack([scene.weighted(scene.dose(last)) / last.meterset_mu, scene.weighted(gy)])
        step_mu = float(np.linalg.lstsq(design, scene.weighted(scene.measured - gy))[0][0])
        missing_mu = min(missing_mu + float(np.clip(step_mu, 0.5 * missing_mu, -0.5 * missing_mu)), -0.01)
    return missing_mu


def _last_mu(beam: Beam) -> Beam:
    return between_mu(beam, max(beam.meterset_mu - 0.5, 0), beam.meterset_mu)


def plain_readings(scene: Scene, spread: Spread) -> dict[Cause, Reading]:
    """One linear fit about the plan, for a delivery that is known to be near it."""
    primary_mu = scene.primary_mu(scene.beam)
    gy = scene.in_water(primary_mu + scene.scatter_mu(scene.beam))
    linear = effects(scene, scene.beam, primary_mu, gy)
    regression = _regression(linear, spread, scene.weighted(scene.measured - gy))
    return _selected(scene, regression, Explanation()).readings


def usual(cause: Cause, spread: Spread) -> float:
    return float(getattr(spread, SPREAD_FIELDS[cause.kind])) if cause.kind in SPREAD_FIELDS else _MU_SIGMA


def _regression(linear: Effects, spread: Spread, target: Floats) -> Regression:
    return Regression(linear, {cause: usual(cause, spread) for cause in linear.of_causes}, target)


def _within_reach(cause: Cause, value: float, before: dict[Cause, float]) -> float:
    reach = 1000.0 if cause.kind in ("output", "incomplete", "dropped_segment") else 8.0
    return before.get(cause, 0) + float(np.clip(value - before.get(cause, 0), -reach, reach))


def _rough_place(scene: Scene) -> dict[Cause, float]:
    """A large turn or shift, found on blurred doses, where a linear fit reaches far."""
    values = dict.fromkeys((SHIFT_X, SHIFT_Y, COLLIMATOR), 0.0)
    for blur_mm in (6, 4, 2):
        moved = scene.moved(values[SHIFT_X], values[SHIFT_Y])
        gy = moved.dose(delivered(scene.beam, values))
        rows = rigid_effects(moved, ndimage.gaussian_filter(gy, blur_mm / SPACING_MM, truncate=3))
        difference = ndimage.gaussian_filter(scene.measured - gy, blur_mm / SPACING_MM, truncate=3)
        design = np.column_stack([row.ravel()[scene.points] for row in rows.values()])
        steps = np.linalg.lstsq(design, difference.ravel()[scene.points], rcond=1e-3)[0]
        left = np.linalg.norm(difference.ravel()[scene.points] - design @ steps)
        step = dict(zip(rows, steps, strict=True))
        # Another fault also pulls on these, but they then leave most of it unexplained.
        if left > 0.6 * np.linalg.norm(difference.ravel()[scene.points]) or all(
            abs(step[cause]) < _LINEAR.get(cause.kind, _LINEAR_MM) for cause in values
        ):
            break
        values = {cause: _within_reach(cause, value + step[cause], values) for cause, value in values.items()}
    return {cause: value for cause, value in values.items() if value}


def _add_missing_mu(linear: Effects, scene: Scene, beam: Beam, planned: Beam, events: list[Cause]) -> None:
    for cause in events:
        if cause == INCOMPLETE:
            part = _last_mu(beam)
        elif cause.kind == "dropped_segment":
            part = between_mu(planned, *planned.cumulative_mu[cause.index : cause.index + 2])
        else:
            continue
        linear.of_causes[cause] = scene.weighted(scene.dose(part)) / part.meterset_mu


def _selected(scene: Scene, regression: Regression, found: Explanation) -> Explanation:
    # With every cause free, what is left is the model's error and nothing else.
    regression.noise_variance = 1e-4
    for _ in range(2):
        regression.noise_variance = _noise_variance(scene, regression.residual(frozenset(regression.causes)))
    found.released = [cause for cause in found.released if cause in regression.causes]
    settings = frozenset(cause for cause in regression.causes if not cause.is_of_one_pair)
    for _ in range(2):
        regression.widen_model_errors(settings)
    readings = regression.readings(settings)
    leaves = []
    for kind in ("pair", "leaf"):
        leaves = [
            r.sigmas_from_zero
            for c, r in readings.items()
            if c.kind == kind and r.sigma < _MOST_LEAF_SIGMA_MM
        ]
        # Most leaves are right, so the scatter of the others shows how far the fit of one can be trusted.
        if len(leaves) >= _FEWEST_LEAVES:
            scatter = float(np.quantile(leaves, 0.8) / special.ndtri(0.9))
            regression.sigma_factors[kind] = max(scatter * (1 + 1.5 / math.sqrt(len(leaves))), 0.4)
    found.leaf_sigmas = -float(special.ndtri(special.ndtr(-SIGMAS) / max(len(leaves), 1)))
    readings = regression.readings(frozenset(found.released))
    while len(found.released) < _MOST_RELEASED:
        strength = {
            cause: reading.sigmas_from_zero**2 - found.threshold(cause) ** 2
            for cause, reading in readings.items()
            if cause not in found.released
        }
        best = max(strength, key=strength.__getitem__)
        if strength[best] <= 0:
            break
        found.released.append(best)
        before, readings = readings, regression.readings(frozenset(found.released))
        found.rivals[best] = {
            cause: before[cause]
            for cause in strength
            if cause != best
            and strength[cause] > max(0, 0.9 * strength[best] - SIGMAS**2)
            and readings[cause].sigmas_from_zero < SIGMAS
        }
    found.readings = readings
    return found


def _noise_variance(scene: Scene, residual: Floats) -> float:
    """The variance of independent points that would err as much, over blocks, as these correlated ones do."""
    x_block, y_block = (np.floor(mm / _BLOCK_MM).astype(int) for mm in scene.places_mm)
    block = np.unique(x_block * 1000 + y_block, return_inverse=True)[1]
    over_blocks = float(np.sum(np.bincount(block, residual) ** 2)) / len(residual)
    per_point = float(np.mean(residual**2))
    # Errors that alternate within a block cancel in its sum, yet they mislead the fit of an edge.
    return max(over_blocks, 0.3 * per_point * len(residual) / (block.max() + 1), 1e-6)


def _best_event(
    scene: Scene,
    beam: Beam,
    primary_mu: Floats,
    difference: Floats,
    timeline: Timeline,
    regression: Regression,
) -> Event | None:
    """An event, if it explains more than the best single change of a setting does."""
    candidates = list(timeline.events(regression))
    candidates += stuck_leaves(scene, beam, primary_mu, difference, regression)
    # A dropped last segment is also a stop, and the segment is the plainer account.
    best = max(
        candidates, key=lambda event: event.gain * (0.98 if event.cause == INCOMPLETE else 1), default=None
    )
    rival = max(
        (reading.sigmas_from_zero**2 for reading in regression.readings(frozenset()).values()), default=0
    )
    if best is None or best.gain < max(_EVENT_GAIN, 1.1 * rival + SIGMAS**2) or not math.isfinite(best.gain):
        return None
    return best
