"""Finding the causes of a difference: explain, apply what was found, and look again."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from epidverify.compare.diagnosis.causes import (
    COLLIMATOR,
    INCOMPLETE,
    SHIFT_X,
    SHIFT_Y,
    Cause,
    Values,
    between_mu,
    delivered,
)
from epidverify.compare.diagnosis.effects import Effects, effects, rigid_effects
from epidverify.compare.diagnosis.events import Event, Timeline, stuck_leaves
from epidverify.compare.diagnosis.inference import Reading
from epidverify.compare.diagnosis.scene import SPACING_MM, Scene
from epidverify.compare.diagnosis.selection import (
    SIGMAS,
    Evidence,
    Explanation,
    noise_variance,
    selected,
)
from epidverify.core.arrays import Floats
from epidverify.core.plan import Beam
from epidverify.machine.spread import Spread

# Events are tried at many moments and places, and any one sends the beam to review.
_EVENT_GAIN = 6.0**2
_MOST_PASSES = 6
# Within these changes of a value the dose is close enough to linear.
_LINEAR = {"output": 4.0, "leaf_gap": 0.25, "collimator": 0.3, "incomplete": 0.5, "dropped_segment": 3.0}
_LINEAR_MM = 0.7


@dataclass(frozen=True, eq=False)
class _Trial:
    """One delivery, and its weighted difference from the measurement."""

    values: dict[Cause, float]
    scene: Scene
    beam: Beam
    primary_mu: Floats
    gy: Floats
    difference: Floats

    @classmethod
    def of(cls, scene: Scene, values: dict[Cause, float], stuck_mm: Values | None = None) -> "_Trial":
        beam = delivered(scene.beam, values, stuck_mm)
        moved = scene.moved(values.get(SHIFT_X, 0), values.get(SHIFT_Y, 0))
        primary_mu = moved.primary_mu(beam)
        gy = moved.in_water(primary_mu + moved.scatter_mu(beam))
        return cls(values, moved, beam, primary_mu, gy, scene.weighted(scene.measured - gy))

    @property
    def misfit(self) -> float:
        return float(self.difference @ self.difference)

    def evidence(self, spread: Spread, events: list[Cause]) -> Evidence:
        linear = effects(self.scene, self.beam, self.primary_mu, self.gy)
        _add_missing_mu(linear, self.scene, self.beam, self.scene.beam, events)
        applied = sum(value * linear.of_causes.get(cause, 0) for cause, value in self.values.items())
        return Evidence(self.scene, linear, spread, self.difference + applied)


def explain(scene: Scene, spread: Spread) -> Explanation:
    trial = _roughly_placed(scene)
    evidence = trial.evidence(spread, [])
    events, stuck_mm = [], {}
    if event := _best_event(trial, evidence):
        events, stuck_mm = [event.cause], {event.cause: event.value} if event.cause.kind == "leaf" else {}
        trial = _Trial.of(scene, {} if stuck_mm else {event.cause: _refined_mu(scene, event)}, stuck_mm)
        evidence = trial.evidence(spread, events)
    for _ in range(_MOST_PASSES):
        found = selected(evidence, Explanation(released=list(events), stuck_mm=stuck_mm))
        if (further := _closer_trial(scene, trial, found)) is None:
            break
        trial, evidence = further, further.evidence(spread, events)
    return found


def plain_readings(scene: Scene, spread: Spread) -> dict[Cause, Reading]:
    """One linear fit about the plan, for a delivery that is known to be near it."""
    return selected(_Trial.of(scene, {}).evidence(spread, []), Explanation()).readings


def _is_linear(cause: Cause, change: float) -> bool:
    return abs(change) <= _LINEAR.get(cause.kind, _LINEAR_MM)


def _closer_trial(scene: Scene, trial: _Trial, found: Explanation) -> _Trial | None:
    """A step in the first cause that is out of linear reach; what follows it may only be its echo."""
    values = {cause: trial.values[cause] for cause in found.released if cause in trial.values}
    for cause, value in found.values.items():
        before = trial.values.get(cause, 0.0)
        if not _is_linear(cause, value - before):
            best = trial
            for share in (1, 0.5, 0.25):
                tried = _Trial.of(
                    scene, values | {cause: _stepped(cause, before, share * (value - before))}, found.stuck_mm
                )
                if tried.misfit < best.misfit:
                    best = tried
                elif best is not trial:
                    break
            return None if best is trial else best
        values[cause] = value
    return None


def _stepped(cause: Cause, value: float, step: float) -> float:
    reach = 1000.0 if cause.kind in ("output", "incomplete", "dropped_segment") else 10.0
    return value + float(np.clip(step, -reach, reach))


def _roughly_placed(scene: Scene) -> _Trial:
    """A large turn or shift, found on blurred doses, where a linear fit reaches far."""
    trial, rigid = _Trial.of(scene, {}), (SHIFT_X, SHIFT_Y, COLLIMATOR)
    for blur_mm in (6, 4, 2):
        gy, difference = (
            ndimage.gaussian_filter(image, blur_mm / SPACING_MM, truncate=3)
            for image in (trial.gy, scene.measured - trial.gy)
        )
        rows, target = rigid_effects(trial.scene, gy), difference.ravel()[scene.points]
        design = np.column_stack([row.ravel()[scene.points] for row in rows.values()])
        steps = np.linalg.lstsq(design, target, rcond=1e-3)[0]
        step = dict(zip(rows, steps, strict=True))
        # Another fault also pulls on these, but they then leave most of it unexplained.
        is_rigid = np.linalg.norm(target - design @ steps) < 0.6 * np.linalg.norm(target)
        if not is_rigid or all(_is_linear(cause, step[cause]) for cause in rigid):
            break
        trial = _Trial.of(scene, {c: _stepped(c, trial.values.get(c, 0), step[c]) for c in rigid})
    return trial


def _best_event(trial: _Trial, evidence: Evidence) -> Event | None:
    """An event, if it explains more than the best single change of a setting does."""
    candidates = list(Timeline(trial.scene, trial.beam).events(evidence))
    candidates += stuck_leaves(trial.scene, trial.beam, trial.primary_mu, trial.difference, evidence)
    # A dropped last segment is also a stop, and the segment is the plainer account.
    best = max(
        candidates, key=lambda each: each.gain * (0.98 if each.cause == INCOMPLETE else 1), default=None
    )
    if best is None:
        return None
    rival = max(evidence.strengths([]).values())
    # A large event passes for noise until it is taken out.
    clearer = max(
        1, evidence.noise / noise_variance(trial.scene, evidence.regression.unexplained(best.effect))
    )
    return best if best.gain * clearer > max(_EVENT_GAIN, 1.1 * rival * clearer + SIGMAS**2) else None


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


def _add_missing_mu(linear: Effects, scene: Scene, beam: Beam, planned: Beam, events: list[Cause]) -> None:
    for cause in events:
        if cause == INCOMPLETE:
            part = _last_mu(beam)
        elif cause.kind == "dropped_segment":
            part = between_mu(planned, *planned.cumulative_mu[cause.index : cause.index + 2])
        else:
            continue
        linear.of_causes[cause] = scene.weighted(scene.dose(part)) / part.meterset_mu
