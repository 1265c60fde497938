"""Moving values between grids."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from epidverify.core.arrays import Floats, read_only
from epidverify.core.compiled import compiled, inlined
from epidverify.core.grid import Grid

Indices = NDArray[np.uint32]

# This far from a step, the blur changes its integral by less than 1e-12 sigma.
_NO_BLUR_SIGMAS = 7.0


@inlined
def _blurred_ramp(distance_mm: float, sigma_mm: float) -> float:
    """The integral of a unit step that a Gaussian has blurred."""
    if abs(distance_mm) >= _NO_BLUR_SIGMAS * sigma_mm:
        return max(distance_mm, 0.0)
    z = distance_mm / sigma_mm
    return sigma_mm * (z * math.erfc(-z / math.sqrt(2)) / 2 + math.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))


@compiled
def _bin_weights(edges_mm: Floats, to_edges_mm: Floats, sigma_mm: float) -> Floats:
    """`edges_mm` has a row for each new bin: the edges of the old bins that reach it."""
    weights = np.empty((len(edges_mm), edges_mm.shape[1] - 1), np.float32)
    for row in range(len(weights)):
        low_mm, high_mm, before = to_edges_mm[row], to_edges_mm[row + 1], 0.0
        for tap in range(edges_mm.shape[1]):
            mm = edges_mm[row, tap]
            beyond = _blurred_ramp(high_mm - mm, sigma_mm) - _blurred_ramp(low_mm - mm, sigma_mm)
            if tap:
                weights[row, tap - 1] = (before - beyond) / (high_mm - low_mm)
            before = beyond
    return weights


def rebinning(from_edges_mm: Floats, to_edges_mm: Floats, sigma_mm: float = 0.0) -> sparse.csr_array:
    """The matrix that blurs a piecewise-constant profile and averages it over new bins, exactly.

    The profile is zero outside its edges. A fit asks for the same few matrices thousands of times, so they
    are shared between callers, and must not be changed.
    """
    keys = (np.asarray(edges_mm, float).tobytes() for edges_mm in (from_edges_mm, to_edges_mm))
    return _rebinning(*keys, float(sigma_mm))


@lru_cache(maxsize=32)
def _rebinning(from_edges: bytes, to_edges: bytes, sigma_mm: float) -> sparse.csr_array:
    from_edges_mm, to_edges_mm = np.frombuffer(from_edges), np.frombuffer(to_edges)
    bins, new_bins = len(from_edges_mm) - 1, len(to_edges_mm) - 1
    reach_mm = 4.5 * sigma_mm
    first = np.clip(np.searchsorted(from_edges_mm, to_edges_mm[:-1] - reach_mm, "right") - 1, 0, bins)
    stop = np.clip(np.searchsorted(from_edges_mm, to_edges_mm[1:] + reach_mm), first, bins)
    band = np.minimum(first[:, None] + np.arange((stop - first).max() + 1), stop[:, None])
    weights = _bin_weights(from_edges_mm[band], to_edges_mm, sigma_mm)
    row_starts = np.arange(new_bins + 1) * weights.shape[1]
    columns = np.minimum(band[:, :-1], bins - 1).ravel()
    return sparse.csr_array((weights.ravel(), columns, row_starts), shape=(new_bins, bins))


def apply_separably(along_y: sparse.csr_array, values: Floats, along_x: sparse.csr_array) -> Floats:
    if values.shape != (along_y.shape[1], along_x.shape[1]):
        raise ValueError(f"{values.shape} values for matrices of {along_y.shape} and {along_x.shape}")
    if values.dtype != np.float32:
        return np.ascontiguousarray((along_x @ (along_y @ values).T).T)
    return _applied(*_parts(along_y), read_only(values, np.float32), *_parts(along_x))


def _parts(matrix: sparse.csr_array) -> tuple[Indices, Indices, Floats]:
    return matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), matrix.data.astype(np.float32)


@compiled
def _applied(
    y_starts: Indices,
    rows: Indices,
    y_weights: Floats,
    values: Floats,
    x_starts: Indices,
    columns: Indices,
    x_weights: Floats,
) -> Floats:
    """Four rows at a time, which stay in the cache and share the look-ups along x."""
    height, width = len(y_starts) - 1, len(x_starts) - 1
    applied = np.empty((height + 3, width), np.float32)
    lines = np.empty((4, values.shape[1]), np.float32)
    for first in range(0, height, 4):
        lines.fill(0)
        for iy in range(first, min(first + 4, height)):
            line = lines[iy - first]
            for tap in range(y_starts[iy], y_starts[iy + 1]):
                source, weight = values[rows[tap]], y_weights[tap]
                for ix in range(len(line)):
                    line[ix] += weight * source[ix]
        out = applied[first : first + 4]
        for ix in range(width):
            a = b = c = d = np.float32(0)
            for tap in range(x_starts[ix], x_starts[ix + 1]):
                column, weight = columns[tap], x_weights[tap]
                a, b = a + weight * lines[0, column], b + weight * lines[1, column]
                c, d = c + weight * lines[2, column], d + weight * lines[3, column]
            out[0, ix], out[1, ix], out[2, ix], out[3, ix] = a, b, c, d
    return applied[:height]


def area_average(values: Floats, grid: Grid, onto: Grid, sigma_mm: float = 0.0) -> Floats:
    """Mean of the values over each new pixel, counting what lies outside `grid` as zero."""
    along_y = rebinning(grid.y_edges_mm, onto.y_edges_mm, sigma_mm)
    return apply_separably(along_y, values, rebinning(grid.x_edges_mm, onto.x_edges_mm, sigma_mm))


@lru_cache(maxsize=32)
def _interpolation(own: tuple[float, float, int], new: tuple[float, float, int]) -> sparse.csr_array:
    """Each axis is its first place, its step and its length."""
    from_mm, to_mm = (first + step * np.arange(count, dtype=float) for first, step, count in (own, new))
    position = np.interp(to_mm, from_mm, np.arange(len(from_mm)))
    lower = position.astype(int)
    columns = np.column_stack([lower, np.minimum(lower + 1, len(from_mm) - 1)]).ravel()
    weights = np.column_stack([1 - (position - lower), position - lower]).ravel().astype(np.float32)
    return sparse.csr_array(
        (weights, columns, 2 * np.arange(len(to_mm) + 1)), shape=(len(to_mm), len(from_mm))
    )


def interpolate(values: Floats, grid: Grid, onto: Grid) -> Floats:
    """Bilinear values at the new pixel centres. Beyond `grid` its outermost values continue."""
    along_y = _interpolation((grid.y0_mm, grid.dy_mm, grid.ny), (onto.y0_mm, onto.dy_mm, onto.ny))
    along_x = _interpolation((grid.x0_mm, grid.dx_mm, grid.nx), (onto.x0_mm, onto.dx_mm, onto.nx))
    return apply_separably(along_y, values, along_x)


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
    """Each row's places are found first, in a loop of their own, which is vectorised."""
    height, width = values.shape
    last_row, last_column, flat = height - 1.0, width - 1.0, values.reshape(-1)
    right, up = np.uint32(width > 1), np.uint32(width * (height > 1))
    sampled = np.empty((len(y_mm), len(x_mm)), np.float32)
    corners = np.empty(len(x_mm), np.uint32)
    along_x, along_y = np.empty(len(x_mm), np.float32), np.empty(len(x_mm), np.float32)
    u_per_mm, v_per_mm, one = to_pixels[0, 0], to_pixels[1, 0], np.float32(1)
    for iy in range(len(y_mm)):
        u0, v0 = to_pixels[0, 1] * y_mm[iy] - origin[0], to_pixels[1, 1] * y_mm[iy] - origin[1]
        for ix in range(len(x_mm)):
            u, v = u_per_mm * x_mm[ix] + u0, v_per_mm * x_mm[ix] + v0
            u, v = u if u > 0 else 0.0, v if v > 0 else 0.0
            u, v = u if u < last_column else last_column, v if v < last_row else last_row
            left, row = np.floor(u), np.floor(v)
            left, row = (
                left - right if left == last_column else left,
                row - (up > 0) if row == last_row else row,
            )
            corners[ix], along_x[ix], along_y[ix] = np.int32(row * width + left), u - left, v - row
        out = sampled[iy]
        for ix in range(len(x_mm)):
            corner, s, t = corners[ix], along_x[ix], along_y[ix]
            lower = (one - s) * flat[corner] + s * flat[corner + right]
            upper = (one - s) * flat[corner + up] + s * flat[corner + up + right]
            out[ix] = (one - t) * lower + t * upper
    return sampled
