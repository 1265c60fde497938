"""Gamma at an array's detectors, which are too far apart to be a surface."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from epidverify.compare.gamma import FINEST_TOLERANCE, GammaMap
from epidverify.compare.gamma_points import covered_by, known_maximum_gy, sampled_gy, without_gaps
from epidverify.compare.gamma_search import distance_to_surface
from epidverify.compare.statistics import GammaStatistics, off_grid, statistics_of
from epidverify.compare.unplanned import EDGE_SHIFT_MM, MODEL_ERROR_OF_LEAKAGE, USUAL_PATCHES
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings

# A detector lies on a masked pixel if that has more of its area than float32 rounding gives.
_ROUNDING_SHARE = 1e-6


@dataclass(frozen=True)
class DetectorComparison:
    """`dark_detectors` read under the threshold well inside the other dose's field. Any one bars a pass."""

    statistics: GammaStatistics
    gamma: GammaMap
    dark_detectors: int


def as_read_by(dose: Dose, detector_mm: float) -> Dose:
    """What a detector would read at each point of the dose. Masked where it would not lie on known dose."""
    everywhere, grid = Readings(replace(dose, masked=None), detector_mm), dose.grid
    unknown = ~everywhere.within(grid)
    if dose.masked is not None:
        unknown |= everywhere.read(dose.masked.astype(np.float32), grid) > _ROUNDING_SHARE
    return Dose(grid, np.where(unknown, 0, everywhere.read(dose.gy, grid)), unknown)


def between_detectors(readings: Readings) -> Dose:
    """An array as a surface: its empty places are filled linearly, as far as its outermost detectors."""
    dose = readings.dose
    if dose.masked is None:
        return dose
    from scipy.interpolate import griddata
    from scipy.spatial import QhullError

    places = np.stack(np.meshgrid(dose.grid.x_mm, dose.grid.y_mm), axis=-1)
    try:
        gy = griddata(places[~dose.masked], dose.gy[~dose.masked].astype(float), places)
    except QhullError:
        raise ComparisonError(
            "The evaluated array's detectors lie on one line. Export all of them."
        ) from None
    return Dose(dose.grid, np.nan_to_num(gy), np.isnan(gy))


def compare_at_detectors(array: Readings, surface: Dose, criteria: GammaCriteria) -> DetectorComparison:
    """Each detector is a reference point. `surface` must already be averaged over the detector's size.

    A detector under the threshold is scored too where the surface is over it, by more than leakage explains.
    """
    dose, grid = array.dose, array.dose.grid
    maximum_gy = known_maximum_gy(dose, "reference")
    known_maximum_gy(surface, "evaluated")
    lowest_gy = maximum_gy * criteria.threshold_percent / 100
    present = np.ones(grid.shape, bool) if dose.masked is None else ~dose.masked
    covered, surface_gy = present & covered_by(surface, grid), sampled_gy(surface, grid)
    lit = present & (dose.gy > lowest_gy)
    if not (lit & covered).any():
        raise ComparisonError(
            "The doses do not overlap: the evaluated dose has no value at any detector above "
            f"{criteria.threshold_percent:g} % of the maximum. Check that its origin is on the beam axis."
        )
    explained_gy = (1 + MODEL_ERROR_OF_LEAKAGE) * dose.gy + USUAL_PATCHES.unplanned_percent / 100 * maximum_gy
    explained_gy = np.maximum(explained_gy, lowest_gy)
    missed = covered & ~lit & (surface_gy > explained_gy)
    scored = (lit & covered) | missed

    of_gy = np.maximum(dose.gy, 0) if criteria.local else np.full(grid.shape, maximum_gy)
    tolerance_gy = np.maximum(criteria.dose_percent / 100 * of_gy, FINEST_TOLERANCE * maximum_gy)
    values = distance_to_surface(surface, grid, dose.gy, tolerance_gy, scored, criteria.distance_mm, math.inf)
    high, own = covered & (dose.gy > maximum_gy / 2), surface.grid
    beyond = off_grid(own, grid) & (surface.gy > lowest_gy)
    statistics = statistics_of(
        values[scored],
        np.count_nonzero(lit | missed),
        surface_gy[high] / dose.gy[high],
        np.count_nonzero(beyond) * own.dx_mm * own.dy_mm,
    )
    size = [2 * math.ceil(EDGE_SHIFT_MM / step_mm) + 1 for step_mm in (own.dy_mm, own.dx_mm)]
    lowest_nearby = Dose(own, ndimage.minimum_filter(without_gaps(surface), size, mode="nearest"))
    dark = missed & (sampled_gy(lowest_nearby, grid) > explained_gy)
    return DetectorComparison(
        statistics,
        GammaMap(grid, np.where(scored, values, np.nan), lit | missed, lit & ~covered),
        int(np.count_nonzero(dark)),
    )
