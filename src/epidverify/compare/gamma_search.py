"""The exact distance from points to a triangulated dose surface.

A quadtree holds the dose range of every block of cells. Neighbouring points walk it together as one tile,
so that each block or cell is tested against all of them in a few vector instructions. A block is opened
only if its bounding box is nearer to some point than that point's best match so far.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from epidverify.compare.gamma_nearby import nearby_cells, search_nearby
from epidverify.compare.gamma_tile import (
    BEST,
    DOSE,
    LANES,
    ONE,
    TILE_HEIGHT,
    TILE_WIDTH,
    WEIGHT,
    Single,
    X,
    Y,
    is_worth_opening,
    larger,
    match_cell,
    match_edge,
    smaller,
    to_box,
)
from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.compiled import compiled
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.threads import thread_pool

Indices = NDArray[np.int64]

LEAF_LEVEL = 2  # within 4 × 4 cells, sorting by distance costs more than it saves
LARGEST_GAMMA = 1e9  # its square must fit a float32


def known_cells(dose: Dose) -> Mask:
    """True for each square between four pixel centres if none of the four is masked."""
    if dose.masked is None:
        return np.ones((dose.grid.ny - 1, dose.grid.nx - 1), dtype=bool)
    in_column = dose.masked[:-1] | dose.masked[1:]
    return ~(in_column[:, :-1] | in_column[:, 1:])


def distance_to_surface(
    surface: Dose, grid: Grid, gy: Floats, tolerance_gy: Floats, wanted: Mask, distance_mm: float, cap: float
) -> Floats:
    """Gamma of the wanted points of `grid`, with doses `gy`, against the surface. NaN at the others."""
    found = np.full(grid.shape, np.nan, dtype=Single)
    cells = known_cells(surface)
    if not cells.any():
        found[wanted] = min(cap, LARGEST_GAMMA)
        return found
    own = surface.grid
    sides = own.dx_mm / distance_mm, own.dy_mm / distance_mm
    doses, cap = (read_only(gy, Single), read_only(tolerance_gy, Single)), float(min(cap, LARGEST_GAMMA))
    x, y = (grid.x_mm - own.x0_mm) / distance_mm, (grid.y_mm - own.y0_mm) / distance_mm
    if nearby := nearby_cells(grid, own, distance_mm):
        points = *doses, read_only(wanted, np.bool_), cap, found
        _in_bands(search_nearby, grid.ny, surface.gy, cells, *nearby, *sides, x, y, *points)
        wanted = wanted & np.isnan(found)
    if wanted.any():
        points = *doses, read_only(wanted, np.bool_), cap, found
        _in_bands(_search_rows, grid.ny, surface.gy, *_quadtree(surface.gy, cells), *sides, x, y, *points)
    return found


def _in_bands(search: Callable[..., None], rows: int, *arguments: object) -> None:
    # Plain threads around code that releases the GIL compile in a fraction of the time of a parallel loop.
    with thread_pool(compiled=True) as pool:
        bands = range(0, rows, 16 * TILE_HEIGHT)
        list(pool.map(lambda row: search(row, min(row + bands.step, rows), *arguments), bands))


def _quadtree(gy: Floats, cells: Mask) -> tuple[Floats, Floats, Indices]:
    """The least and greatest dose of each block, and each level's (first block, rows, columns).

    Level 0 is the cells, and the last level is one block. An unknown block runs from +inf to −inf.
    """
    rows, columns = cells.shape
    levels = [(0, rows, columns)]
    while rows * columns > 1:
        first = levels[-1][0] + rows * columns
        rows, columns = (rows + 1) // 2, (columns + 1) // 2
        levels.append((first, rows, columns))
    least, greatest = np.empty((2, levels[-1][0] + 1), dtype=Single)
    table = np.array(levels, dtype=np.int64)
    _fill_quadtree(gy, cells, table, least, greatest)
    return least, greatest, table


@compiled
def _fill_quadtree(gy: Floats, cells: Mask, levels: Indices, least: Floats, greatest: Floats) -> None:
    rows, columns = cells.shape
    for row in range(rows):
        lower, upper, known = gy[row], gy[row + 1], cells[row]
        low, high = least[row * columns :], greatest[row * columns :]
        for ix in range(columns):
            a, b, c, d = lower[ix], lower[ix + 1], upper[ix], upper[ix + 1]
            low[ix] = smaller(smaller(a, b), smaller(c, d)) if known[ix] else Single(np.inf)
            high[ix] = larger(larger(a, b), larger(c, d)) if known[ix] else Single(-np.inf)
    for level in range(1, len(levels)):
        finer, rows, columns = levels[level - 1, 0], levels[level - 1, 1], levels[level - 1, 2]
        for row in range(levels[level, 1]):
            # At an odd edge, the last block stands in for its missing sibling.
            below, above = finer + 2 * row * columns, finer + min(2 * row + 1, rows - 1) * columns
            for ix in range(levels[level, 2]):
                left, right = 2 * ix, min(2 * ix + 1, columns - 1)
                a, b = np.uint64(below + left), np.uint64(below + right)
                c, d = np.uint64(above + left), np.uint64(above + right)
                block = np.uint64(levels[level, 0] + row * levels[level, 2] + ix)
                least[block] = smaller(smaller(least[a], least[b]), smaller(least[c], least[d]))
                greatest[block] = larger(larger(greatest[a], greatest[b]), larger(greatest[c], greatest[d]))


@compiled
def _search_rows(
    first_row: int,
    stop_row: int,
    surface_gy: Floats,
    least: Floats,
    greatest: Floats,
    levels: Indices,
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
    """Lengths are in units of the distance criterion, from the surface's first pixel."""
    tile = np.empty(BEST + LANES, Single)
    blocks = np.empty((4 * len(levels), 3), np.int64)
    distances = np.empty(4 * len(levels), Single)
    in_column = np.empty(len(x) + TILE_WIDTH, np.bool_)
    for row in range(first_row, stop_row, TILE_HEIGHT):
        in_column.fill(False)
        for iy in range(row, min(row + TILE_HEIGHT, stop_row)):
            for ix in range(len(x)):
                in_column[ix] |= wanted[iy, ix]
        for column in range(0, len(x), TILE_WIDTH):
            if not in_column[column : column + TILE_WIDTH].any():
                continue
            guide = int(np.int64(-1))  # the lane that sets the order; a bare -1 would compile _walk twice
            for lane in range(LANES):
                iy, ix = row + lane // TILE_WIDTH, column + lane % TILE_WIDTH
                tile[BEST + lane] = -1.0  # an idle lane opens nothing
                if iy < stop_row and ix < len(x) and wanted[iy, ix]:
                    # Positions within the tile keep their precision in float32.
                    tile[X + lane], tile[Y + lane] = x[ix] - x[column], y[iy] - y[row]
                    tile[DOSE + lane], tile[WEIGHT + lane] = gy[iy, ix], ONE / tolerance_gy[iy, ix]
                    tile[BEST + lane] = cap * cap
                    if guide < 0 or lane <= (LANES + TILE_WIDTH) // 2:
                        guide = lane
                else:
                    tile[X + lane] = tile[Y + lane] = tile[DOSE + lane] = tile[WEIGHT + lane] = 0.0
            _walk(
                tile, guide, x[column], y[row], dx, dy, surface_gy, least, greatest, levels, blocks, distances
            )
            for lane in range(LANES):
                if tile[BEST + lane] >= 0:
                    found[row + lane // TILE_WIDTH, column + lane % TILE_WIDTH] = np.sqrt(tile[BEST + lane])


@compiled
def _walk(
    tile: Floats,
    guide: int,
    tile_x: float,
    tile_y: float,
    dx: float,
    dy: float,
    gy: Floats,
    least: Floats,
    greatest: Floats,
    levels: Indices,
    blocks: Indices,
    distances: Floats,
) -> None:
    """Depth first, with a stack of (level, row, column) on which the nearest of four siblings is on top."""

    def box_of(level: int, row: int, column: int) -> tuple[Single, ...]:
        index = levels[level, 0] + row * levels[level, 2] + column
        left, bottom = (column << level) * dx - tile_x, (row << level) * dy - tile_y
        right, top = left + (1 << level) * dx, bottom + (1 << level) * dy
        return Single(left), Single(right), Single(bottom), Single(top), least[index], greatest[index]

    rows, columns = levels[0, 1], levels[0, 2]

    def visit_cell(iy: int, ix: int) -> None:
        box = box_of(0, iy, ix)
        if box[4] <= box[5] and is_worth_opening(tile, box):
            corners = gy[iy, ix], gy[iy, ix + 1], gy[iy + 1, ix], gy[iy + 1, ix + 1]
            match_cell(tile, box[0], box[2], Single(dx), Single(dy), corners)
            # The upper and right edges belong to the neighbours, where there are any.
            if iy + 1 == rows or least[(iy + 1) * columns + ix] == np.inf:
                match_edge(tile, (box[0], box[3], corners[2]), (box[1], box[3], corners[3]))
            if ix + 1 == columns or least[iy * columns + ix + 1] == np.inf:
                match_edge(tile, (box[1], box[2], corners[1]), (box[1], box[3], corners[3]))

    blocks[0, 0], blocks[0, 1], blocks[0, 2] = len(levels) - 1, 0, 0
    size = 1
    while size:
        size -= 1
        level, row, column = blocks[size, 0], blocks[size, 1], blocks[size, 2]
        if not is_worth_opening(tile, box_of(level, row, column)):
            continue
        if level <= LEAF_LEVEL:
            for iy in range(row << level, min((row + 1) << level, rows)):
                for ix in range(column << level, min((column + 1) << level, columns)):
                    visit_cell(iy, ix)
            continue
        first_sibling = size
        for child in range(4):
            child_row, child_column = 2 * row + (child >> 1), 2 * column + (child & 1)
            if child_row >= levels[level - 1, 1] or child_column >= levels[level - 1, 2]:
                continue
            box = box_of(level - 1, child_row, child_column)
            if box[4] > box[5]:
                continue
            distance, place = to_box(tile, guide, box), size
            while place > first_sibling and distances[place - 1] < distance:
                distances[place] = distances[place - 1]
                blocks[place, 1], blocks[place, 2] = blocks[place - 1, 1], blocks[place - 1, 2]
                place -= 1
            distances[place], blocks[place, 1], blocks[place, 2] = distance, child_row, child_column
            blocks[size, 0] = level - 1
            size += 1
