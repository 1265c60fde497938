"""Gamma where both grids have one spacing and the match is near, which is nearly every point of a good beam.

Each point of a run along a row then lies alike in a cell of its own. So all of them can try the cell that is
so many rows and columns from theirs in the same vector instructions, nearest cells first.
"""

import math

import numpy as np
from numpy.typing import NDArray

from epidverify.compare.gamma_tile import LANES, ONE, ZERO, Single, larger, smaller, to_cell
from epidverify.core.arrays import Floats, Mask
from epidverify.core.compiled import compiled
from epidverify.core.grid import Grid

REACH = 8  # in cells; further out, the quadtree is quicker
DOSE, WEIGHT, BEST = (run * LANES for run in range(3))


def nearby_cells(
    grid: Grid, own: Grid, distance_mm: float
) -> tuple[int, int, NDArray[np.int64], Floats] | None:
    """For points of `grid` against a surface on `own`, or None if their spacings differ.

    Gives the row and column of the first point's cell; the steps to each cell near it, as rows and columns;
    and for those cells the squared distance, x and y, in units of the criterion. The last entry is no cell:
    it holds the distance of the nearest that was left out.
    """
    if not (
        math.isclose(grid.dx_mm, own.dx_mm, rel_tol=1e-10)
        and math.isclose(grid.dy_mm, own.dy_mm, rel_tol=1e-10)
    ):
        return None
    row, up = divmod((grid.y0_mm - own.y0_mm) / own.dy_mm, 1)
    column, across = divmod((grid.x0_mm - own.x0_mm) / own.dx_mm, 1)
    dx, dy = own.dx_mm / distance_mm, own.dy_mm / distance_mm
    rows, columns = np.mgrid[-REACH : REACH + 1, -REACH : REACH + 1].reshape(2, -1)
    x, y = (across - columns) * dx, (up - rows) * dy
    squared = (x - np.clip(x, 0, dx)) ** 2 + (y - np.clip(y, 0, dy)) ** 2
    order = np.argsort(squared, kind="stable")
    # A cell lacks its upper and right edges, so those on the rim only mark where the search ends.
    order = order[: np.argmax(np.maximum(abs(rows), abs(columns))[order] == REACH) + 1]
    steps, places = np.column_stack([rows, columns]), np.column_stack([squared, x, y])
    return int(row), int(column), steps[order].astype(np.int64), places[order].astype(Single)


@compiled
def search_nearby(
    first_row: int,
    stop_row: int,
    surface_gy: Floats,
    cells: Mask,
    dx: float,
    dy: float,
    row_shift: int,
    column_shift: int,
    steps: NDArray[np.int64],
    places: Floats,
    gy: Floats,
    tolerance_gy: Floats,
    wanted: Mask,
    cap: float,
    found: Floats,
) -> None:
    """Fills `found` where no cell beyond the reach can be nearer, and every cell within it is known."""
    flat, width = surface_gy.reshape(-1), surface_gy.shape[1]
    run = np.empty(BEST + LANES, Single)
    whole = np.empty(cells.shape[1], np.bool_)
    for row in range(max(first_row, REACH - row_shift), min(stop_row, len(cells) - REACH - row_shift)):
        if not wanted[row].any():
            continue
        whole.fill(True)
        for known in cells[row + row_shift - REACH : row + row_shift + REACH + 1]:
            for index in range(len(whole)):
                whole[index] &= known[index]
        column = max(0, REACH - column_shift)
        last_column = min(gy.shape[1], len(whole) - REACH - column_shift) - LANES
        while column <= last_column:
            own = column + column_shift
            if not wanted[row, column] or not whole[own - REACH : own + LANES + REACH].all():
                column += 1
                continue
            for lane in range(LANES):
                run[DOSE + lane], run[WEIGHT + lane] = (
                    gy[row, column + lane],
                    ONE / tolerance_gy[row, column + lane],
                )
                run[BEST + lane] = cap * cap if wanted[row, column + lane] else -1.0
            _try_cells(
                run, flat, (row + row_shift) * width + own, width, Single(dx), Single(dy), steps, places
            )
            for lane in range(LANES):
                if 0 <= run[BEST + lane] <= places[-1, 0]:
                    found[row, column + lane] = np.sqrt(run[BEST + lane])
            column += LANES


@compiled
def _try_cells(
    run: Floats,
    flat: Floats,
    first: int,
    width: int,
    dx: Single,
    dy: Single,
    steps: NDArray[np.int64],
    places: Floats,
) -> None:
    # Unsigned, since the test for a negative index would keep the loops from being vectorised.
    one, up = np.uint64(1), np.uint64(width)
    for cell in range(len(steps) - 1):
        squared, x, y = places[cell, 0], places[cell, 1], places[cell, 2]
        start = np.uint64(first + steps[cell, 0] * width + steps[cell, 1])
        in_reach = nearer = False
        for lane in range(LANES):
            at = start + np.uint64(lane)
            a, b, c, d = flat[at], flat[at + one], flat[at + up], flat[at + up + one]
            least, greatest = smaller(smaller(a, b), smaller(c, d)), larger(larger(a, b), larger(c, d))
            z = (
                larger(larger(least - run[DOSE + lane], run[DOSE + lane] - greatest), ZERO)
                * run[WEIGHT + lane]
            )
            in_reach |= squared < run[BEST + lane]
            nearer |= squared + z * z < run[BEST + lane]
        if not in_reach:
            return
        if nearer:
            for lane in range(LANES):
                at = start + np.uint64(lane)
                corners = flat[at], flat[at + one], flat[at + up], flat[at + up + one]
                run[BEST + lane] = to_cell(
                    x, y, run[DOSE + lane], run[WEIGHT + lane], dx, dy, corners, run[BEST + lane]
                )
