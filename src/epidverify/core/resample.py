"""Moving values between grids."""

import numpy as np
from scipy import sparse, special

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid


def _blurred_ramp(distance_mm: Floats, sigma_mm: float) -> Floats:
    """The integral of a unit step that a Gaussian has blurred."""
    if sigma_mm == 0:
        return np.maximum(distance_mm, 0.0)
    z = distance_mm / sigma_mm
    ramp: Floats = sigma_mm * (z * special.ndtr(z) + np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi))
    return ramp


def rebinning(from_edges_mm: Floats, to_edges_mm: Floats, sigma_mm: float = 0.0) -> sparse.csr_array:
    """The matrix that blurs a piecewise-constant profile and averages it over new bins, exactly.

    The profile is zero outside its edges.
    """
    bins, new_bins = len(from_edges_mm) - 1, len(to_edges_mm) - 1
    reach_mm = 4.5 * sigma_mm
    first = np.clip(np.searchsorted(from_edges_mm, to_edges_mm[:-1] - reach_mm, "right") - 1, 0, bins)
    stop = np.clip(np.searchsorted(from_edges_mm, to_edges_mm[1:] + reach_mm), first, bins)
    band = np.minimum(first[:, None] + np.arange((stop - first).max() + 1), stop[:, None])
    edges = from_edges_mm[band]
    beyond = _blurred_ramp(to_edges_mm[1:, None] - edges, sigma_mm)
    beyond -= _blurred_ramp(to_edges_mm[:-1, None] - edges, sigma_mm)
    weights = -np.diff(beyond, axis=1) / np.diff(to_edges_mm)[:, None]
    row_starts = np.arange(new_bins + 1) * weights.shape[1]
    columns = np.minimum(band[:, :-1], bins - 1).ravel()
    return sparse.csr_array((weights.ravel().astype(np.float32), columns, row_starts), shape=(new_bins, bins))


def apply_separably(along_y: sparse.csr_array, values: Floats, along_x: sparse.csr_array) -> Floats:
    return np.ascontiguousarray((along_x @ (along_y @ values).T).T)


def area_average(values: Floats, grid: Grid, onto: Grid, sigma_mm: float = 0.0) -> Floats:
    """Mean of the values over each new pixel, counting what lies outside `grid` as zero."""
    along_y = rebinning(grid.y_edges_mm, onto.y_edges_mm, sigma_mm)
    return apply_separably(along_y, values, rebinning(grid.x_edges_mm, onto.x_edges_mm, sigma_mm))


def _interpolation(from_mm: Floats, to_mm: Floats) -> sparse.csr_array:
    position = np.interp(to_mm, from_mm, np.arange(len(from_mm)))
    lower = position.astype(int)
    columns = np.column_stack([lower, np.minimum(lower + 1, len(from_mm) - 1)]).ravel()
    weights = np.column_stack([1 - (position - lower), position - lower]).ravel().astype(np.float32)
    return sparse.csr_array(
        (weights, columns, 2 * np.arange(len(to_mm) + 1)), shape=(len(to_mm), len(from_mm))
    )


def interpolate(values: Floats, grid: Grid, onto: Grid) -> Floats:
    """Bilinear values at the new pixel centres. Beyond `grid` its outermost values continue."""
    return apply_separably(_interpolation(grid.y_mm, onto.y_mm), values, _interpolation(grid.x_mm, onto.x_mm))
