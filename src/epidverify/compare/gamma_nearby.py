"""Gamma where the grids have about one spacing and the match is near, as at most points of a good beam.

Each point of a run along a row then lies almost alike in a cell of its own. So all of them can try the cell
that is so many rows and columns from theirs in the same vector instructions, nearest cells first. The
spacings of two real images are never quite equal, since each is scaled by its own measured distance.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from epidverify.compare.gamma_tile import (
    BEST,
    DOSE,
    LANES,
    ONE,
    WEIGHT,
    ZERO,
    Single,
    X,
    larger,
    smaller,
    to_cell,
)
from epidverify.core.arrays import Floats, Mask
from epidverify.core.compiled import compiled
from epidverify.core.grid import Grid

REACH = 8  # in cells; further out, the quadtree is quicker
ZONES = 8  # along each side of a cell; the points of one zone share an order of the cells
_MOST_SLIP = 0.25  # in cells, from the first point of a run to its last


def nearby_cells(grid: Grid, own: Grid, distance_mm: float) -> tuple[NDArray[np.int8], Floats] | None:
    """For points of `grid` against a surface on `own`, or None if their spacings along x are too unlike.

    For each zone of a cell, by row and column, gives the steps to the cells around it, nearest first, and
    the least squared distance of each from a run that begins in that zone, in units of the criterion.
    """
    slip = abs(grid.dx_mm / own.dx_mm - 1) * LANES
    if slip > _MOST_SLIP:
        return None
    return _ordered_cells(own.dx_mm / distance_mm, own.dy_mm / distance_mm, math.ceil(64 * slip) / 64)


@lru_cache(maxsize=8)
def _ordered_cells(dx: float, dy: float, slip: float) -> tuple[NDArray[np.int8], Floats]:
    steps = np.mgrid[-REACH : REACH + 1, -REACH : REACH + 1].reshape(2, -1)
    middles = (np.arange(ZONES)[:, None] + 0.5) / ZONES
    rows_apart, columns_apart = (abs(step + 0.5 - middles) - 0.5 - 0.5 / ZONES for step in steps)
    squared = (dy * np.maximum(rows_apart, 0))[:, None] ** 2 + (dx * np.maximum(columns_apart - slip, 0)) ** 2
    # A cell lacks its upper and right edges, so those on the rim only mark where the search ends.
    squared = np.minimum(squared, squared[:, :, abs(steps).max(axis=0) == REACH].min(axis=2, keepdims=True))
    order = np.argsort(squared, kind="stable")
    return steps.T.astype(np.int8)[order], np.take_along_axis(squared, order, 2).astype(Single)


@compiled
def search_nearby(
    first_row: int,
    stop_row: int,
    surface_gy: Floats,
    cells: Mask,
    steps: NDArray[np.int8],
    least_squared: Floats,
    dx: float,
    dy: float,
    x: Floats,
    y: Floats,
    gy: Floats,
    tolerance_gy: Floats,
    wanted: Mask,
    cap: float,
    found: Floats,
) -> None:
    """Fills `found` where no cell beyond the reach can be nearer, and every cell within it is known.

    Lengths are in units of the distance criterion, from the surface's first pixel.
    """
    flat, width = surface_gy.reshape(-1), surface_gy.shape[1]
    run = np.empty(BEST + LANES, Single)
    unknown = np.empty(cells.shape[1], np.bool_)
    unknown_before = np.zeros(len(unknown) + 1, np.int32)
    for row in range(first_row, stop_row):
        own_row = math.floor(y[row] / dy)
        if not REACH <= own_row < len(cells) - REACH or not wanted[row].any():
            continue
        unknown.fill(False)
        for near_row in range(own_row - REACH, own_row + REACH + 1):
            known = cells[near_row]
            for index in range(len(unknown)):
                unknown[index] |= not known[index]
        for index in range(len(unknown)):
            unknown_before[index + 1] = unknown_before[index] + unknown[index]
        up = y[row] - own_row * dy
        zone_row = min(int(up / dy * ZONES), ZONES - 1)
        column = 0
        while column <= len(x) - LANES:
            own = math.floor(x[column] / dx) if wanted[row, column] else -1
            low, high = own - REACH, own + LANES + REACH
            if low < 0 or high > len(unknown) or unknown_before[high] > unknown_before[low]:
                column += 1
                continue
            for lane in range(LANES):
                at = np.uint64(column + lane)
                run[X + lane] = x[at] - (own + lane) * dx
                run[DOSE + lane], run[WEIGHT + lane] = gy[row, at], ONE / tolerance_gy[row, at]
                run[BEST + lane] = cap * cap if wanted[row, at] else -1.0
            zone = zone_row, min(int((x[column] / dx - own) * ZONES), ZONES - 1)
            first, sides = own_row * width + own, (Single(dx), Single(dy))
            _try_cells(run, Single(up), flat, first, width, sides, steps[zone], least_squared[zone])
            beyond = least_squared[zone][-1]
            for lane in range(LANES):
                if 0 <= run[BEST + lane] <= beyond:
                    found[row, np.uint64(column + lane)] = np.sqrt(run[BEST + lane])
            column += LANES


@compiled
def _try_cells(
    run: Floats,
    run_y: Single,
    flat: Floats,
    first: int,
    width: int,
    sides: tuple[Single, Single],
    steps: NDArray[np.int8],
    least_squared: Floats,
) -> None:
    # Unsigned, since the test for a negative index would keep the loops from being vectorised.
    one, up = np.uint64(1), np.uint64(width)
    dx, dy = sides
    for cell in range(len(steps)):
        squared = least_squared[cell]
        if squared == least_squared[-1]:
            return
        left, y = Single(steps[cell, 1]) * dx, run_y - Single(steps[cell, 0]) * dy
        start = np.uint64(first + steps[cell, 0] * width + steps[cell, 1])
        off_y = y - smaller(larger(y, ZERO), dy)
        in_reach = nearer = False
        for lane in range(LANES):
            at = start + np.uint64(lane)
            a, b, c, d = flat[at], flat[at + one], flat[at + up], flat[at + up + one]
            least, greatest = smaller(smaller(a, b), smaller(c, d)), larger(larger(a, b), larger(c, d))
            z = (
                larger(larger(least - run[DOSE + lane], run[DOSE + lane] - greatest), ZERO)
                * run[WEIGHT + lane]
            )
            x = run[X + lane] - left
            off_x = x - smaller(larger(x, ZERO), dx)
            in_reach |= squared < run[BEST + lane]
            nearer |= off_x * off_x + off_y * off_y + z * z < run[BEST + lane]
        if not in_reach:
            return
        if nearer:
            for lane in range(LANES):
                at = start + np.uint64(lane)
                corners = flat[at], flat[at + one], flat[at + up], flat[at + up + one]
                run[BEST + lane] = to_cell(
                    run[X + lane] - left,
                    y,
                    run[DOSE + lane],
                    run[WEIGHT + lane],
                    dx,
                    dy,
                    corners,
                    run[BEST + lane],
                )
