"""Which causes one linear fit calls for, and how sure it is of them."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from epidverify.core.arrays import Floats
from epidverify.diagnose.causes import GAP, OFFSET, SHIFT_X, SHIFT_Y, Cause
from epidverify.diagnose.regression import SEEN_LEAF_SIGMA_MM, Evidence, FittedSize

SIGMAS = 3.0
# A leaf, a gap or a jaw that is known no better than this is hardly in the image.
MOST_SIGMA_MM = 2.0
_MOST_FREED = 12
# Between two accounts that fit alike, this share of the gain decides for the simpler.
_PREFERENCE = 0.05
# A cause is a rival if it would have brought this share of the chosen one's gain.
_RIVAL_SHARE = 0.85


@dataclass
class Explanation:
    """The fit's result: every cause's size, and which of them the measurement calls for.

    `freed` has those, the strongest first. `rivals` are causes that would have served as well.

    `usual_effects` are those of `Regression.usual_effects`.
    """

    readings: dict[Cause, FittedSize] = field(default_factory=dict)
    freed: list[Cause] = field(default_factory=list)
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
        return {cause: self.readings[cause].value for cause in self.freed}


def selected(evidence: Evidence, found: Explanation) -> Explanation:
    """`found` with the causes freed that are past their thresholds, the strongest first."""
    found.freed = [cause for cause in found.freed if cause in evidence.regression.causes]
    readings = evidence.readings(found.freed)
    tested = sum(cause.kind == "leaf" and each.sigma < SEEN_LEAF_SIGMA_MM for cause, each in readings.items())
    found.leaf_sigmas = -float(special.ndtri(special.ndtr(-SIGMAS) / max(tested, 1)))
    while len(found.freed) < _MOST_FREED:
        past = _past_threshold(evidence, found, readings)
        if not past:
            break
        strengths = evidence.strengths(found.freed)
        if OFFSET in past:
            # Of equal accounts, one bank is simpler than a gap and a shift, and a shift than two banks.
            offset, gap = readings[OFFSET], readings[GAP]
            one_bank = GAP in found.freed and abs(abs(offset.value) - abs(gap.value) / 2) < 2 * offset.sigma
            strengths[OFFSET] *= 1 + _PREFERENCE if one_bank else 1 - _PREFERENCE
        best = max(past, key=strengths.__getitem__)
        found.freed.append(best)
        before, readings = readings, evidence.readings(found.freed)
        found.rivals[best] = {
            cause: before[cause]
            for cause in past
            if cause != best
            and strengths[cause] > _RIVAL_SHARE * strengths[best]
            and readings[cause].sigmas_from_zero < SIGMAS
        }
    found.readings, found.usual_effects = readings, evidence.regression.usual_effects(found.freed)
    shifts = [cause for cause in found.freed if cause.kind == "shift"]
    if shifts and (instead := _offset_in_place_of_shift(evidence, found.freed)):
        for shift in shifts:
            found.rivals.setdefault(shift, {})[OFFSET] = instead
    return found


def _offset_in_place_of_shift(evidence: Evidence, freed: list[Cause]) -> FittedSize | None:
    """The offset of the leaves that would look like the shift, unless the jaws show that they moved too."""
    if OFFSET not in evidence.regression.causes:
        return None
    others = [cause for cause in freed if cause.kind not in ("shift", "jaw")]
    alone, beside = (evidence.readings(free)[OFFSET] for free in (others, [*freed, SHIFT_X, SHIFT_Y]))
    is_possible = abs(alone.value - beside.value) < SIGMAS * beside.sigma
    return alone if is_possible and alone.sigmas_from_zero > SIGMAS else None


def _past_threshold(evidence: Evidence, found: Explanation, readings: dict[Cause, FittedSize]) -> list[Cause]:
    sigmas = {cause: each.sigmas_from_zero for cause, each in readings.items() if cause not in found.freed}
    if past := [cause for cause in sigmas if sigmas[cause] > found.threshold(cause)]:
        return past
    # A wrong leaf drags its neighbours, which then pass for scatter. So the likeliest is judged freed.
    leaf = max((cause for cause in sigmas if cause.is_of_one_pair), key=sigmas.__getitem__, default=None)
    if leaf is None or sigmas[leaf] < SIGMAS:
        return []
    return (
        [leaf] if evidence.readings([*found.freed, leaf])[leaf].sigmas_from_zero > found.leaf_sigmas else []
    )
