"""Which of the fitted causes may be named. A named cause must explain what was seen.

The fit finds the best account among the causes that it knows, however poor that is. So each cause is applied
to the plan in full, and stands only if

1. it is possible, and agrees with the header;
2. where it acts, it accounts for most of the difference; and
3. together, the causes leave no more than a faultless delivery does, or nearly nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Tolerances
from epidverify.diagnose.causes import GAP, OFFSET, OUTPUT, SHIFT_X, SHIFT_Y, Cause, tolerance
from epidverify.diagnose.fit_data import FitData
from epidverify.diagnose.residual import MOST_DIFFICULTY, Residual, difficulty, residual_of
from epidverify.diagnose.selection import MOST_SIGMA_MM, Explanation
from epidverify.diagnose.trial import Trial

# No MLC's leaf travels further from the axis than 200 mm.
_LEAF_REACH_MM = 205.0
# An event agrees with the header if their missing MU differ by less than this many, and this share.
_HEADER_MU, _HEADER_SHARE = 1.0, 0.3
# The share of the difference that a cause must remove where it acts. Many things look like one wrong leaf, so
# a leaf needs more, and more again beside a cause of another kind.
# But in a picket fence the model's own error is as large as a small fault: there, a real
# leaf pair that was 0.5 mm off removes only a quarter.
_MOST, _OF_A_SETTING, _OF_A_LEAF, _OF_A_FURTHER_LEAF, _IN_A_FENCE = 0.5, 0.6, 0.85, 0.95, 0.15
# Two causes that are each past their tolerance are rare, and more often stand in for one unknown fault.
_OF_SEVERAL = 0.97
# A real TrueBeam's faultless beams leave up to 1.2, 0.7 and 3.1 % of these, for each unit of difficulty.
_ORDINARY_MISFIT_PERCENT, _ORDINARY_MEAN_PERCENT, _ORDINARY_PEAK_PERCENT = 1.4, 0.8, 3.5
# A mis-steered beam tilts the profile, which looks like output in a field off the axis. It is tried up to
# three times this much over 100 mm, and is the better account if it leaves this share of the misfit.
_TILT, _TILT_BETTER = 0.1, 0.9
# One cause may leave this share of the squared difference. Each of several must leave less.
_NEARLY_NOTHING = 0.05


@dataclass(frozen=True, eq=False)
class Attribution:
    """`named` holds the causes that stand, and `residual` is what they leave.

    `withheld` causes do not stand, though the image does differ where they act. `is_ordinary` says that the
    residual is a faultless beam's. Limits on the residual grow with the beam's `difficulty`.
    `is_contradicted` says that the fit's large causes would take the plan further from the measurement.
    """

    named: Explanation
    withheld: tuple[Cause, ...]
    residual: Residual
    explained_percent: float
    is_ordinary: bool
    difficulty: float
    is_contradicted: bool = False


def account_for(
    data: FitData, found: Explanation, tolerances: Tolerances, missing_mu: float | None
) -> Attribution:
    """`missing_mu` is what the header lacks, if it is trusted."""
    plan, hard = Trial.of(data, {}), difficulty(found.usual_effects)
    before = residual_of(data, plan.difference, found.usual_effects)

    def is_ordinary(left: Residual) -> bool:
        return (
            left.misfit_percent <= hard * _ORDINARY_MISFIT_PERCENT
            and left.mean_percent <= hard * _ORDINARY_MEAN_PERCENT
            and abs(left.peak_percent) <= hard * _ORDINARY_PEAK_PERCENT
        )

    unnamed = Attribution(_with_only(found, []), (), before, 0.0, is_ordinary(before), hard)
    causes = [
        *found.stuck_mm,
        *(c for c in found.freed if c not in found.stuck_mm and found.is_sure_of(c)),
    ]
    if not causes:
        return unnamed
    shares = _local_shares(data, found, causes)
    large = [cause for cause in causes if _is_large(cause, found, tolerances)]
    seen = [cause for cause in causes if shares[cause] >= (_MOST if cause in large else _IN_A_FENCE)]
    clear = [cause for cause in seen if shares[cause] >= _least_share(cause, causes, hard)]
    named = _with_only(found, [cause for cause in clear if _is_possible(cause, found, missing_mu)])
    trial = Trial.of(data, named.values, named.stuck_mm)
    after = residual_of(data, trial.difference, found.usual_effects)
    left_share = (after.misfit_percent / before.misfit_percent) ** 2
    if trial.misfit > plan.misfit and left_share > 1 - _MOST:
        # Only errors of the model, far past their usual size, make room for these causes.
        return replace(unnamed, is_contradicted=any_large(seen, found, tolerances))
    count, parts = len({*named.freed, *named.stuck_mm}), {_part(cause) for cause in large if cause in seen}
    is_plain = len(parts) < 2 or all(shares[cause] >= _OF_SEVERAL for cause in large if cause in seen)
    if (
        not count
        or _is_a_tilt(data, named, after)
        or not ((is_plain and is_ordinary(after)) or left_share < _NEARLY_NOTHING / count)
    ):
        return replace(unnamed, withheld=tuple(seen))
    withheld = tuple(cause for cause in seen if cause not in named.freed and cause not in named.stuck_mm)
    explained = _share_removed(plan.difference - trial.difference, after.weighted)
    return Attribution(named, withheld, after, max(0.0, 100 * explained), is_ordinary(after), hard)


def _least_share(cause: Cause, causes: list[Cause], difficulty: float) -> float:
    of_a_leaf = _OF_A_LEAF if all(other.is_of_one_pair for other in causes) else _OF_A_FURTHER_LEAF
    in_a_typical_beam = of_a_leaf if cause.is_of_one_pair else _OF_A_SETTING
    return float(
        np.interp(difficulty, (MOST_DIFFICULTY - 1, MOST_DIFFICULTY), (in_a_typical_beam, _IN_A_FENCE))
    )


def _is_a_tilt(data: FitData, named: Explanation, after: Residual) -> bool:
    if OUTPUT not in named.freed:
        return False
    trial = Trial.of(
        data, {cause: value for cause, value in named.values.items() if cause != OUTPUT}, named.stuck_mm
    )
    tilts = [_TILT * data.weighted(trial.gy) * mm / 100 for mm in data.places_mm]
    tilted = residual_of(data, trial.difference, np.vstack([named.usual_effects, *tilts]))
    return tilted.misfit_percent < _TILT_BETTER * after.misfit_percent


def _part(cause: Cause) -> Cause:
    """One bank moves both gap and offset, and the panel shifts in two directions at once."""
    return {OFFSET: GAP, SHIFT_Y: SHIFT_X}.get(cause, cause)


def _with_only(found: Explanation, causes: list[Cause]) -> Explanation:
    return replace(
        found,
        freed=[cause for cause in found.freed if cause in causes],
        stuck_mm={leaf: mm for leaf, mm in found.stuck_mm.items() if leaf in causes},
    )


def any_large(causes: Iterable[Cause], found: Explanation, tolerances: Tolerances) -> bool:
    """Whether one of the causes is past its tolerance."""
    return any(_is_large(cause, found, tolerances) for cause in causes)


def _is_large(cause: Cause, found: Explanation, tolerances: Tolerances) -> bool:
    return cause in found.stuck_mm or abs(found.readings[cause].value) > tolerance(cause, tolerances)


def _is_possible(cause: Cause, found: Explanation, missing_mu: float | None) -> bool:
    if cause in found.stuck_mm:
        return abs(found.stuck_place(cause).value) <= _LEAF_REACH_MM
    reading = found.readings[cause]
    if cause.kind in ("incomplete", "dropped_segment"):
        return missing_mu is None or abs(reading.value + missing_mu) < _HEADER_MU + _HEADER_SHARE * abs(
            missing_mu
        )
    return cause.kind in ("output", "collimator") or reading.sigma < MOST_SIGMA_MM


def _local_shares(data: FitData, found: Explanation, causes: list[Cause]) -> dict[Cause, float]:
    """For each cause, the share of the squared difference that it removes, weighted by where it acts."""
    every = _with_only(found, causes)
    whole = Trial.of(data, every.values, every.stuck_mm)
    left, shares = residual_of(data, whole.difference, found.usual_effects).weighted, {}
    for cause in causes:
        others = _with_only(found, [other for other in causes if other != cause])
        effect = Trial.of(data, others.values, others.stuck_mm).difference - whole.difference
        shares[cause] = _share_removed(effect, left)
    return shares


def _share_removed(effect: Floats, left: Floats) -> float:
    without = float(np.abs(effect) @ (left + effect) ** 2)
    return 1 - float(np.abs(effect) @ left**2) / without if without else 0.0
