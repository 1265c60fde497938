"""One comparison of two doses: gamma and its statistics, the difference, and dose where none was planned."""

from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np

from epidverify.compare.gamma import GammaMap, gamma
from epidverify.compare.gamma_points import covered_by, known_maximum_gy, sampled_gy, threshold_gy
from epidverify.compare.unplanned import USUAL_PATCHES, UnplannedPatch, find_unplanned
from epidverify.core.arrays import Floats, Mask
from epidverify.core.criteria import GammaCriteria, PatchLimits, Record
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.resample import interpolate

# A point of the reference is in a patch if the patch's pixels carry at least half of its interpolated value.
_IN_PATCH_SHARE = 0.5


class GammaStatistics(Record):
    """The rates, mean and maximum are over the `points` scored; `coverage_percent` accounts for the rest.

    `dose_ratio` is the median of evaluated over reference where the reference exceeds half its maximum, and
    None if no such point is covered. `beyond_reference_mm2` is the area of evaluated dose over the threshold
    that lies off the reference's grid.
    """

    pass_rate_percent: float
    mean_gamma: float
    max_gamma: float
    above_1_5_percent: float
    points: int
    coverage_percent: float
    dose_ratio: float | None
    beyond_reference_mm2: float = 0.0


@dataclass(frozen=True, eq=False)
class Comparison:
    """`difference` is evaluated minus reference on the reference grid, masked where either is unknown.

    A comparison with `unplanned` patches must never pass, whatever its statistics. `mean_dose_ratio` is
    taken over the points of `dose_ratio`, and also shows an error that lies in under half of them.
    """

    statistics: GammaStatistics
    gamma: GammaMap
    difference: Dose
    unplanned: tuple[UnplannedPatch, ...]
    mean_dose_ratio: float | None


def compare(
    reference: Dose, evaluated: Dose, criteria: GammaCriteria, limits: PatchLimits = USUAL_PATCHES
) -> Comparison:
    """Raises ComparisonError if either dose is empty or they do not overlap."""
    grid, own = reference.grid, evaluated.grid
    lowest_gy = threshold_gy(reference, criteria)
    unplanned = find_unplanned(reference, evaluated, criteria, limits)
    evaluated_gy = sampled_gy(evaluated, grid)
    known = covered_by(evaluated, grid)
    in_patch = known & (interpolate(unplanned.pixels.astype(np.float32), own, grid) >= _IN_PATCH_SHARE)
    gamma_map = gamma(reference, evaluated, criteria, also_score=in_patch)

    if reference.masked is not None:
        known &= ~reference.masked
    high = known & (reference.gy > known_maximum_gy(reference, "reference") / 2)
    beyond = off_grid(own, grid) & (evaluated.gy > lowest_gy)
    if evaluated.masked is not None:
        beyond &= ~evaluated.masked
    # A patch off the reference grid cannot be scored, so it counts against coverage.
    pixel_mm2 = own.dx_mm * own.dy_mm
    lost_points = np.count_nonzero(beyond & unplanned.pixels) * pixel_mm2 / (grid.dx_mm * grid.dy_mm)

    statistics = statistics_of(
        gamma_map.values[gamma_map.scored],
        np.count_nonzero(gamma_map.over_threshold) + lost_points,
        evaluated_gy[high] / reference.gy[high],
        np.count_nonzero(beyond) * pixel_mm2,
    )
    difference = Dose(grid, np.where(known, evaluated_gy - reference.gy, 0), ~known)
    mean_ratio = float(evaluated_gy[high].sum() / reference.gy[high].sum()) if high.any() else None
    return Comparison(statistics, gamma_map, difference, unplanned.patches, mean_ratio)


def statistics_of(
    values: Floats, counted_points: SupportsFloat, ratios: Floats, beyond_mm2: SupportsFloat
) -> GammaStatistics:
    """`values` are the gammas that were found, of `counted_points` that should have been."""
    return GammaStatistics(
        pass_rate_percent=100 * float(np.mean(values <= 1)),
        mean_gamma=float(values.mean(dtype=np.float64)),
        max_gamma=float(values.max()),
        above_1_5_percent=100 * float(np.mean(values > 1.5)),
        points=values.size,
        coverage_percent=100 * values.size / float(counted_points),
        dose_ratio=float(np.median(ratios)) if ratios.size else None,
        beyond_reference_mm2=float(beyond_mm2),
    )


def off_grid(points: Grid, grid: Grid) -> Mask:
    box = grid.box
    off_x = (points.x_mm < box.x_min_mm) | (points.x_mm > box.x_max_mm)
    off_y = (points.y_mm < box.y_min_mm) | (points.y_mm > box.y_max_mm)
    return off_y[:, None] | off_x
