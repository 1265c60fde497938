"""Moving values between grids."""

import numpy as np
from scipy import sparse, special

from epidverify.core.arrays import Floats, read_only
from epidverify.core.compiled import compiled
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


def rotation_matrix(angle_deg: float) -> Floats:
    """Turns a point counter-clockwise about the beam axis."""
    angle = np.radians(angle_deg)
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def sample_mapped(values: Floats, grid: Grid, matrix: Floats, onto: Grid) -> Floats:
    """Like `interpolate`, but each new pixel takes the value at `matrix @ (x, y)`."""
    to_pixels = matrix / np.array([[grid.dx_mm], [grid.dy_mm]], float)
    origin = np.array([grid.x0_mm / grid.dx_mm, grid.y0_mm / grid.dy_mm])
    return _sampled(read_only(values, np.float32), to_pixels, origin, onto.x_mm, onto.y_mm)


@compiled
def _sampled(values: Floats, to_pixels: Floats, origin: Floats, x_mm: Floats, y_mm: Floats) -> Floats:
    last_row, last_column = values.shape[0] - 1, values.shape[1] - 1
    sampled = np.empty((len(y_mm), len(x_mm)), np.float32)
    for iy in range(len(y_mm)):
        for ix in range(len(x_mm)):
            u = min(max(to_pixels[0, 0] * x_mm[ix] + to_pixels[0, 1] * y_mm[iy] - origin[0], 0), last_column)
            v = min(max(to_pixels[1, 0] * x_mm[ix] + to_pixels[1, 1] * y_mm[iy] - origin[1], 0), last_row)
            left, row = int(u), int(v)
            right, next_row = min(left + 1, last_column), min(row + 1, last_row)
            u, v = u - left, v - row
            lower = (1 - u) * values[row, left] + u * values[row, right]
            upper = (1 - u) * values[next_row, left] + u * values[next_row, right]
            sampled[iy, ix] = (1 - v) * lower + v * upper
    return sampled
