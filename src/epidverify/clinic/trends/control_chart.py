"""Process limits after AAPM TG-218 (Miften et al., Med Phys 45:e53, 2018), and a rule for drift."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, stdev

BASELINE = 20
DRIFT_RUN = 8


@dataclass(frozen=True)
class Measure:
    """`sides` holds the directions in which it can go wrong: −1 for down, 1 for up.

    `resolution` is the last digit that a report shows of it. No limit lies nearer than that, and no smaller
    change is a drift: a baseline that hardly varies would otherwise make an alarm of any rounding.
    """

    key: str
    title: str
    target: float
    decimals: int
    resolution: float
    sides: tuple[int, ...] = (-1, 1)


MEASURES = (
    Measure("pass_rate_percent", "Pass rate (%)", 100.0, 2, 0.1, (-1,)),
    Measure("mean_gamma", "Mean gamma", 0.0, 3, 0.01, (1,)),
    Measure("dose_ratio", "Dose ratio", 1.0, 3, 0.001),
    Measure("output_percent", "Fitted output (%)", 0.0, 2, 0.1),
    Measure("leaf_gap_mm", "Fitted leaf gap (mm)", 0.0, 2, 0.01),
)


@dataclass(frozen=True)
class Limits:
    """Each pair is low, then high. A side on which the measure cannot go wrong is None."""

    mean: float
    sigma: float
    tolerance: tuple[float | None, float | None]
    action: tuple[float | None, float | None]


def limits_from(measure: Measure, mean: float, sigma: float, moving_range: float) -> Limits:
    def about(centre: float, reach: float) -> tuple[float | None, float | None]:
        reach = max(reach, measure.resolution)
        return (
            centre - reach if -1 in measure.sides else None,
            centre + reach if 1 in measure.sides else None,
        )

    action_width = 6 * math.hypot(sigma, mean - measure.target)
    return Limits(mean, sigma, about(mean, 2.66 * moving_range), about(measure.target, action_width / 2))


def limits_of(measure: Measure, baseline: Sequence[float]) -> Limits | None:
    if len(baseline) < BASELINE:
        return None
    moving_range = fmean(abs(after - before) for before, after in pairwise(baseline))
    return limits_from(measure, fmean(baseline), stdev(baseline), moving_range)


def is_outside(value: float, limits: tuple[float | None, float | None]) -> bool:
    low, high = limits
    return (low is not None and value < low) or (high is not None and value > high)


def warnings_for(measure: Measure, limits: Limits, values: Sequence[float]) -> list[str]:
    """About the newest of the values, which are in order of time."""
    warnings, run = [], values[-DRIFT_RUN:]
    if values and is_outside(values[-1], limits.action):
        warnings.append("the latest delivery is past the action limit")
    elif values and is_outside(values[-1], limits.tolerance):
        warnings.append("the latest delivery is past the tolerance limit")
    for side in measure.sides if len(run) == DRIFT_RUN else ():
        offsets = [side * (value - limits.mean) for value in run]
        if min(offsets) > 0 and fmean(offsets) > max(limits.sigma, measure.resolution):
            where = "above" if side > 0 else "below"
            warnings.append(
                f"drift: the last {DRIFT_RUN} deliveries are all {where} the baseline's mean, "
                f"by {fmean(offsets):.{measure.decimals}f} on average"
            )
    return warnings
