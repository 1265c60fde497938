"""Faults of motion: leaves that lag behind the plan, and jaws that do not track the leaves."""

from collections.abc import Iterator

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.beams import is_step_and_shoot
from epidverify.core.plan import Beam
from epidverify.diagnose.causes import LAG, UNTRACKED, Cause, delivered
from epidverify.diagnose.events import EVENT_GAIN, Event
from epidverify.diagnose.fit_data import FitData
from epidverify.diagnose.regression import Evidence
from epidverify.diagnose.selection import Explanation
from epidverify.diagnose.trial import Trial
from epidverify.diagnose.visibility import visible_share

_FIRST_LAG, _MOST_LAG_SHARE = 0.5, 0.25
# Jaws that move less than this in the plan do not track.
_TRACKING_MM = 2.0


def motion_events(trial: Trial, evidence: Evidence, found: Explanation) -> Iterator[Event]:
    """Those that the measurement calls for, beyond what all settings together can mimic."""
    data, beam = trial.data, trial.beam
    if any(
        np.ptp(mm, axis=0).max() > _TRACKING_MM for mm in (beam.jaws_x_mm, beam.jaws_y_mm) if mm is not None
    ):
        # Where a cause was found, it may be what mimics the jaws.
        least_gain = 0 if found.freed else EVENT_GAIN
        for cause in UNTRACKED:
            effect = _effect(data, beam, cause, 1.0)
            if (gain := evidence.gain(effect, (), evidence.noise)) > least_gain:
                yield Event(cause, 1.0, gain, effect)
    if beam.layers and not is_step_and_shoot(beam) and (lag := _likeliest_lag(trial, evidence)):
        yield lag


def lag_distance_mm(beam: Beam, lag: float) -> float:
    """How far a lag keeps the visible leaves from their places, as RMS over the leaves and the MU."""
    squares, weights = [], []
    for index, (own, late) in enumerate(zip(beam.layers, delivered(beam, {LAG: lag}).layers, strict=True)):
        behind_mm = np.array([late.bank1_mm - own.bank1_mm, late.bank2_mm - own.bank2_mm])
        squares.append(
            beam.step_mu @ (behind_mm[:, :-1] ** 2 + behind_mm[:, 1:] ** 2) / (2 * beam.meterset_mu)
        )
        weights.append(visible_share(beam, index) + 1e-9)
    return float(np.sqrt(np.average(np.hstack(squares), weights=np.hstack(weights))))


def _effect(data: FitData, beam: Beam, cause: Cause, value: float) -> Floats:
    return data.weighted(data.primary_gy(delivered(beam, {cause: value})) - data.primary_gy(beam))


def _likeliest_lag(trial: Trial, evidence: Evidence) -> Event | None:
    """Lags are doubled for as long as that brings the dose nearer to the measurement."""
    data, beam, lag = trial.data, trial.beam, _FIRST_LAG
    effect = _effect(data, beam, LAG, lag)
    pull, size = (float(each.item()) for each in evidence.regression.tried(effect[None], evidence.noise))
    if pull <= 0 or pull**2 < EVENT_GAIN * size / 4:
        return None
    if pull < size / 2:
        lag *= pull / size
        effect = _effect(data, beam, LAG, lag)
    while 2 * lag < _MOST_LAG_SHARE * len(beam.cumulative_mu):
        further = _effect(data, beam, LAG, 2 * lag)
        if np.linalg.norm(trial.difference - further) >= np.linalg.norm(trial.difference - effect):
            break
        lag, effect = 2 * lag, further
    return Event(LAG, lag, evidence.gain(effect, (), evidence.noise), effect)
