"""Finding the causes of a difference: explain, apply what was found, and look again."""

import math

import numpy as np
from scipy import ndimage

from epidverify.core.criteria import Tolerances
from epidverify.diagnose.causes import COLLIMATOR, INCOMPLETE, SHIFT_X, SHIFT_Y, Cause
from epidverify.diagnose.effects import rigid_effects
from epidverify.diagnose.events import Event, Timeline, behind_findings, clear_event, stuck_leaves
from epidverify.diagnose.fit_data import SPACING_MM, FitData
from epidverify.diagnose.motion import motion_events
from epidverify.diagnose.regression import Evidence, FittedSize
from epidverify.diagnose.selection import Explanation, selected
from epidverify.diagnose.trial import Trial
from epidverify.machine.spread import Spread

_MOST_PASSES = 6
# Within these changes of a value the dose is close enough to linear.
_LINEAR = {
    "output": 4.0,
    "leaf_gap": 0.25,
    "collimator": 0.3,
    "incomplete": 0.5,
    "dropped_segment": 3.0,
    "leaf_lag": 0.1,
    "jaw_tracking": math.inf,
}
_LINEAR_MM = 0.7
# A fault of motion replaces other causes if it leaves at most this share of their misfit.
_BETTER = 0.9
# A header that lacks fewer MU than this is of a whole beam.
_WHOLE_WITHIN_MU = 0.5
# A large turn or shift is sought at these blurs, and stands if it leaves under this share of the difference.
_ROUGH_BLURS_MM, _RIGID_LEFT = (6, 4, 2), 0.6


def explain(data: FitData, spread: Spread, tolerances: Tolerances, missing_mu: float | None) -> Explanation:
    """The causes that the measurement calls for. `missing_mu` is what the header lacks, if it is trusted."""
    start = _roughly_placed(data)
    evidence = start.evidence(spread)
    stops = Timeline(start.data, start.beam).events(evidence, tolerances)
    # An event's first size is rough, so here only a header that lacks no MU speaks against it.
    candidates = list(stops) if missing_mu is None or abs(missing_mu) > _WHOLE_WITHIN_MU else []
    candidates += stuck_leaves(start.data, start.beam, start.difference, evidence)
    found = _by_settings_or_event(data, spread, start, evidence, candidates)
    if motion := max(motion_events(start, evidence, found), key=lambda event: event.gain, default=None):
        trial = Trial.of(data, start.values | {motion.cause: motion.value})
        other = _settled(data, spread, trial, trial.evidence(spread, [motion.cause]), motion)[0]
        is_sure = other.is_sure_of(motion.cause)
        # Jaws that stand still are a plainer account than a jaw that is far off.
        is_plainer = len(other.freed) < len(found.freed) or any(c.kind == "jaw" for c in found.freed)
        limit = 1 / _BETTER if is_plainer else _BETTER
        if is_sure and _misfit(data, other) < limit * _misfit(data, found):
            return other
    return found


def _misfit(data: FitData, found: Explanation) -> float:
    return Trial.of(data, found.values, found.stuck_mm).misfit


def _by_settings_or_event(
    data: FitData, spread: Spread, trial: Trial, evidence: Evidence, candidates: list[Event]
) -> Explanation:
    event = clear_event(data, candidates, evidence)
    if event is None:
        found, trial, evidence = _settled(data, spread, trial, evidence, None)
        if (event := behind_findings(data, candidates, found, trial, evidence)) is None:
            return found
    trial = Trial.of(data, {}, event.stuck_mm) if event.stuck_mm else _with_missing_mu(data, event)
    return _settled(data, spread, trial, trial.evidence(spread, [event.cause]), event)[0]


def plain_readings(data: FitData, spread: Spread) -> dict[Cause, FittedSize]:
    """One linear fit about the plan, for a delivery that is known to be near it."""
    return selected(Trial.of(data, {}).evidence(spread), Explanation()).readings


def _settled(
    data: FitData, spread: Spread, trial: Trial, evidence: Evidence, event: Event | None
) -> tuple[Explanation, Trial, Evidence]:
    events, stuck_mm = ([event.cause], event.stuck_mm) if event else ([], {})
    found = selected(evidence, Explanation(freed=list(events), stuck_mm=stuck_mm))
    for _ in range(_MOST_PASSES - 1):
        if (further := _closer_trial(data, trial, found)) is None:
            break
        trial, evidence = further, further.evidence(spread, events)
        found = selected(evidence, Explanation(freed=list(events), stuck_mm=stuck_mm))
    return found, trial, evidence


def _is_linear(cause: Cause, change: float) -> bool:
    return abs(change) <= _LINEAR.get(cause.kind, _LINEAR_MM)


def _closer_trial(data: FitData, trial: Trial, found: Explanation) -> Trial | None:
    """A step in the first cause that is out of linear reach; what follows it may only be its echo."""
    values = {cause: trial.values[cause] for cause in found.freed if cause in trial.values}
    for cause, value in found.values.items():
        before = trial.values.get(cause, 0.0)
        if not _is_linear(cause, value - before):
            best = trial
            for share in (1, 0.5, 0.25):
                tried = Trial.of(
                    data, values | {cause: _stepped(cause, before, share * (value - before))}, found.stuck_mm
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


def _roughly_placed(data: FitData) -> Trial:
    """A large turn or shift, found on blurred doses, where a linear fit reaches far."""
    trial, rigid = Trial.of(data, {}), (SHIFT_X, SHIFT_Y, COLLIMATOR)
    for blur_mm in _ROUGH_BLURS_MM:
        gy, difference = (
            ndimage.gaussian_filter(image, blur_mm / SPACING_MM, truncate=3)
            for image in (trial.gy, data.measured - trial.gy)
        )
        rows, target = rigid_effects(trial.data, gy), difference.ravel()[data.points]
        design = np.column_stack([row.ravel()[data.points] for row in rows.values()])
        steps = np.linalg.lstsq(design, target, rcond=1e-3)[0]
        step = dict(zip(rows, steps, strict=True))
        # Another fault also pulls on these, but they then leave most of it unexplained.
        is_rigid = np.linalg.norm(target - design @ steps) < _RIGID_LEFT * np.linalg.norm(target)
        if not is_rigid or all(_is_linear(cause, step[cause]) for cause in rigid):
            break
        trial = Trial.of(data, {c: _stepped(c, trial.values.get(c, 0), step[c]) for c in rigid})
    return trial


def _with_missing_mu(data: FitData, event: Event) -> Trial:
    """A stop is placed more closely here, since its last part was taken as evenly dimmed."""
    missing_mu = event.value
    for _ in range(2 if event.cause == INCOMPLETE else 0):
        trial = Trial.of(data, {INCOMPLETE: missing_mu})
        design = np.column_stack([trial.last_mu_effect(), data.weighted(trial.gy)])
        step_mu = float(np.linalg.lstsq(design, trial.difference)[0][0])
        missing_mu = min(missing_mu + float(np.clip(step_mu, 0.5 * missing_mu, -0.5 * missing_mu)), -0.01)
    return Trial.of(data, {event.cause: missing_mu})
