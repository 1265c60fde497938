"""Faults that are no small change of a setting: a stop, a dropped segment, a stuck leaf.

A stop can look much like a narrow gap, and a stuck leaf like one that is slightly off. Such a finding may
be within its tolerance, so it stands only if no event is the better account.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats
from epidverify.core.beams import between_mu, is_step_and_shoot
from epidverify.core.criteria import Tolerances
from epidverify.core.plan import Beam
from epidverify.diagnose.causes import DROPPED_SHARE, INCOMPLETE, OUTPUT, Cause, delivered
from epidverify.diagnose.fit_data import FitData
from epidverify.diagnose.regression import Evidence, noise_variance
from epidverify.diagnose.selection import SIGMAS, Explanation
from epidverify.diagnose.trial import Trial
from epidverify.diagnose.visibility import visible_share
from epidverify.predict.leaf_map import collimator_frame_mm, nearest_pair

_PARTS = 12
_SAME_AGREEMENT = 1e-4
_MOST_SEGMENTS = 40
_FEWEST_MISSING_MU = 0.5
# A last segment that lacks less than this was begun, so the beam stopped.
_WHOLE_LAST_SHARE = 0.9
# A leaf counts as stuck if it should have moved this far, or stands this far from its place.
_STUCK_TRAVEL_MM, _STUCK_AWAY_MM = 4.0, 10.0
# Events are tried at many moments and places, and any one sends the beam to review.
EVENT_GAIN = 4.5**2
# A linear fit falls short of a large change of a setting, so at first an event must beat it by this factor.
_CLEAR_LEAD = 1.5
_LARGE_LOSS_PERCENT = 10.0
# A stuck leaf is tried only in a pair that has this share of the squared difference behind it.
_STUCK_SHARE = 0.15
# Between events that look alike, these factors on the gain decide for the plainer one.
_AWAY_FROM_START, _STOP_FOR_SEGMENT = 0.95, 0.98


@dataclass(frozen=True, eq=False)
class Event:
    """`value` is the MU gained, or where the leaf stays. Its `effect` lowers chi-squared by `gain`."""

    cause: Cause
    value: float
    gain: float
    effect: Floats

    @property
    def stuck_mm(self) -> dict[Cause, float]:
        return {self.cause: self.value} if self.cause.kind == "leaf" else {}


class Timeline:
    """The dose of each segment of a step-and-shoot beam, or of each part of any other."""

    def __init__(self, data: FitData, beam: Beam) -> None:
        steps = np.flatnonzero(beam.step_mu)
        self._steps = steps if len(steps) <= _MOST_SEGMENTS and is_step_and_shoot(beam) else None
        if self._steps is None:
            # Finer toward the end, where a short stop would hide in a long part.
            self._edges_mu = beam.meterset_mu * (1 - np.linspace(1, 0, _PARTS + 1) ** 1.5)
        else:
            self._edges_mu = np.append(0, beam.cumulative_mu[steps + 1])
        parts = [between_mu(beam, *ends) for ends in zip(self._edges_mu, self._edges_mu[1:], strict=False)]
        trials = [(part, data.model) for part in parts] if len(parts) > 1 else []
        self._rows = -np.array(data.primary_changes(trials, None))

    def events(self, evidence: Evidence, tolerances: Tolerances) -> Iterator[Event]:
        if not len(self._rows):
            return
        pull, products = evidence.regression.tried(self._rows, evidence.noise)
        part_mu = np.diff(self._edges_mu)
        for part in range(len(pull)):
            later = (np.arange(len(pull)) > part).astype(float)
            size = max(products[part, part], 1e-12)
            share = pull[part] / size
            is_dropped = DROPPED_SHARE < share < 1 / DROPPED_SHARE
            least_mu = max(tolerances.segment_mu, part_mu[part] * tolerances.segment_percent / 100)
            is_off = abs(share) * part_mu[part] > least_mu and share < 1
            is_a_stop = (
                part == len(pull) - 1
                and 0 < share < _WHOLE_LAST_SHARE
                and share * part_mu[part] >= _FEWEST_MISSING_MU
            )
            if self._steps is not None and (is_dropped or is_off) and not is_a_stop:
                cause = Cause("dropped_segment", index=int(self._steps[part]))
                lost_mu = part_mu[part] * (1 if is_dropped else share)
                yield Event(cause, -lost_mu, pull[part] * share, share * self._rows[part])
            lost = later.copy()
            lost[part] = np.clip((pull[part] - products[part] @ later) / size, 0, 1)
            if lost @ part_mu >= _FEWEST_MISSING_MU:
                yield Event(
                    INCOMPLETE,
                    -float(lost @ part_mu),
                    2 * lost @ pull - lost @ products @ lost,
                    lost @ self._rows,
                )


def stuck_leaves(data: FitData, beam: Beam, difference: Floats, evidence: Evidence) -> Iterator[Event]:
    """In each layer, the pair with most residual behind it is tried with either leaf held still."""
    for index, layer in enumerate(beam.layers):
        owner = nearest_pair(beam, np.arange(layer.pairs), *data.places_mm, index)
        energy = np.bincount(owner, difference**2, layer.pairs) * visible_share(beam, index).any(axis=0)
        pair = int(energy.argmax())
        if energy[pair] < _STUCK_SHARE * energy.sum():
            continue
        along_mm = collimator_frame_mm(beam, *data.places_mm)[0 if layer.axis == "x" else 1][owner == pair]
        banks_mm = np.array([layer.bank1_mm[:, pair], layer.bank2_mm[:, pair]])
        behind = difference[owner == pair]
        for side in (0, 1):
            place_mm = _likeliest_place_mm(
                beam, banks_mm, side, along_mm, behind, data.weights[owner == pair]
            )
            leaf = Cause("leaf", layer.axis, side, pair, index)
            start_mm = starting_place_mm(beam, leaf)
            is_away = abs(place_mm - banks_mm[side, 0]) > _STUCK_AWAY_MM
            for mm in (start_mm, place_mm) if start_mm is not None else (place_mm,) * int(is_away):
                effect = data.weighted(
                    data.primary_gy(delivered(beam, {}, {leaf: mm})) - data.primary_gy(beam)
                )
                # Places that look alike, as when the pair stays shut: the start is the likelier.
                gain = evidence.gain(effect, (), evidence.noise) * (1 if mm == start_mm else _AWAY_FROM_START)
                yield Event(leaf, mm, gain, effect)


def starting_place_mm(beam: Beam, leaf: Cause) -> float | None:
    """None for a leaf that hardly moves."""
    layer = beam.layers[leaf.layer]
    track_mm = (layer.bank1_mm, layer.bank2_mm)[leaf.side][:, leaf.index]
    return float(track_mm[0]) if np.ptp(track_mm) > _STUCK_TRAVEL_MM else None


def _likeliest_place_mm(
    beam: Beam, banks_mm: Floats, side: int, along_mm: Floats, difference: Floats, weights: Floats
) -> float:
    """Compare the difference along the pair's track with what each place would do to its open time."""
    moments_mu = (np.arange(200) + 0.5) / 200 * beam.meterset_mu
    low_mm, high_mm = (np.interp(moments_mu, beam.cumulative_mu, bank)[:, None] for bank in banks_mm)
    track_mm = np.arange(-200.0, 201)
    planned = ((track_mm > low_mm) & (track_mm < high_mm)).mean(axis=0)
    sign = 1 - 2 * side
    past_opposite = (track_mm < high_mm if side == 0 else track_mm > low_mm).mean(axis=0)
    changes = (sign * (track_mm - track_mm[:, None]) > 0) * past_opposite - planned
    columns = np.clip(np.rint(along_mm).astype(int) + 200, 0, len(track_mm) - 1)
    expected = ndimage.gaussian_filter1d(changes, 2.0, axis=1)[:, columns] * weights
    agreement = expected @ difference / (np.linalg.norm(expected, axis=1) + 1e-12)
    # Every place behind a jaw or the opposite leaf looks the same, and the nearest of them claims the least.
    alike_mm = track_mm[agreement >= agreement.max() - _SAME_AGREEMENT * abs(agreement.max())]
    return float(alike_mm[np.abs(alike_mm - banks_mm[side].mean()).argmin()])


def clear_event(data: FitData, candidates: Sequence[Event], evidence: Evidence) -> Event | None:
    """An event that explains far more than any single setting does."""
    if (best := _best(candidates)) is None:
        return None
    rival, strength = max(evidence.strengths([]).items(), key=lambda item: item[1])
    if best.stuck_mm and rival.kind == "jaw":
        # A jaw that hides the outermost leaf does what that leaf would do by staying shut.
        return None
    clearer = _clearer(data, best, evidence)
    return (
        best if best.gain * clearer > max(EVENT_GAIN, _CLEAR_LEAD * strength * clearer + SIGMAS**2) else None
    )


def behind_findings(
    data: FitData, candidates: Sequence[Event], found: Explanation, trial: Trial, evidence: Evidence
) -> Event | None:
    """An event that the measurement still calls for once the settings found have done their best."""
    if not found.freed:
        return None
    missing = [each for each in candidates if not each.stuck_mm and each.gain > 0]
    # After a large loss of output, effects about the plan no longer apply: the doses themselves decide.
    lost = _best(missing) if trial.values.get(OUTPUT, 0) < -_LARGE_LOSS_PERCENT else None
    if lost and Trial.of(data, {lost.cause: lost.value}).misfit < trial.misfit / 2:
        return lost
    missing = [replace(e, gain=evidence.gain(e.effect, found.freed, evidence.noise)) for e in missing]
    best = _best([*missing, *_stuck_instead(data, candidates, found, trial, evidence)])
    return best if best and best.gain * _clearer(data, best, evidence) > SIGMAS**2 else None


def _stuck_instead(
    data: FitData, candidates: Sequence[Event], found: Explanation, trial: Trial, evidence: Evidence
) -> Iterator[Event]:
    """The likeliest stuck leaf so far, and the first leaf that was found, held where it started."""
    places_mm: set[tuple[Cause, float]] = set()
    if stuck := _best([each for each in candidates if each.stuck_mm and each.gain > 0]):
        places_mm.add((stuck.cause, stuck.value))
    leaf = next((cause for cause in found.freed if cause.kind == "leaf"), None)
    if leaf and (start_mm := starting_place_mm(data.beam, leaf)) is not None:
        places_mm.add((leaf, start_mm))
    for leaf, place_mm in places_mm:
        others = {c: v for c, v in trial.values.items() if not (c.is_of_one_pair and c.index == leaf.index)}
        effect = trial.difference - Trial.of(data, others, {leaf: place_mm}).difference
        yield Event(leaf, place_mm, evidence.gain(effect, found.freed, evidence.one_leaf_noise), effect)


def _best(events: Sequence[Event]) -> Event | None:
    # A dropped last segment is also a stop, and the segment is the plainer account.
    return max(
        events,
        key=lambda each: each.gain * (_STOP_FOR_SEGMENT if each.cause == INCOMPLETE else 1),
        default=None,
    )


def _clearer(data: FitData, event: Event, evidence: Evidence) -> float:
    """A large event passes for noise until it is taken out."""
    return max(1, evidence.noise / noise_variance(data, evidence.regression.unexplained(event.effect)))
