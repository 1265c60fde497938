"""The exact distance from points to a triangulated dose surface.

A quadtree holds the dose range of every block of cells. Neighbouring points walk it together as one tile,
so that each block or cell is tested against all of them in a few vector instructions. A block is opened
only if its bounding box is nearer to some point than that point's best match so far.

The loops over a tile's lanes must stay free of branches and in float32, or they are no longer vectorised.
"""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.compiled import compiled
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose

Indices = NDArray[np.int64]
Single = np.float32

TILE_WIDTH, TILE_HEIGHT = 8, 4
LANES = TILE_WIDTH * TILE_HEIGHT
# A tile is one array with these runs in it, which shows the compiler that they do not overlap.
X, Y, DOSE, WEIGHT, BEST = (run * LANES for run in range(5))
ZERO, ONE = Single(0), Single(1)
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
    arguments = (
        surface.gy,
        *_quadtree(surface.gy, cells),
        own.dx_mm / distance_mm,
        own.dy_mm / distance_mm,
        (grid.x_mm - own.x0_mm) / distance_mm,
        (grid.y_mm - own.y0_mm) / distance_mm,
        read_only(gy, Single),
        read_only(tolerance_gy, Single),
        read_only(wanted, np.bool_),
        float(min(cap, LARGEST_GAMMA)),
        found,
    )
    # Plain threads around code that releases the GIL compile in a fraction of the time of a parallel loop.
    with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS) as pool:  # type: ignore[attr-defined]
        bands = range(0, grid.ny, 8 * TILE_HEIGHT)
        list(pool.map(lambda row: _search_rows(row, min(row + bands.step, grid.ny), *arguments), bands))
    return found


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
    for bounds, extreme, unknown in ((least, np.minimum, np.inf), (greatest, np.maximum, -np.inf)):
        finer = bounds[: cells.size].reshape(cells.shape)
        pairs = extreme(gy[:-1], gy[1:])
        extreme(pairs[:, :-1], pairs[:, 1:], out=finer)
        finer[~cells] = unknown
        for first, rows, columns in levels[1:]:
            pairs = finer[::2].copy()
            extreme(pairs[: len(finer) // 2], finer[1::2], out=pairs[: len(finer) // 2])
            finer = bounds[first : first + rows * columns].reshape(rows, columns)
            finer[:] = pairs[:, ::2]
            paired = finer[:, : pairs.shape[1] // 2]
            extreme(paired, pairs[:, 1::2], out=paired)
    return least, greatest, np.array(levels, dtype=np.int64)


@compiled
def _smaller(a: Single, b: Single) -> Single:
    return a if a < b else b


@compiled
def _larger(a: Single, b: Single) -> Single:
    return a if a > b else b


@compiled
def _to_edge(x: Single, y: Single, z: Single, to_x: Single, to_y: Single, to_z: Single) -> Single:
    """Squared distance from a point to the segment that starts at the origin."""
    along = (x * to_x + y * to_y + z * to_z) / (to_x * to_x + to_y * to_y + to_z * to_z)
    along = _smaller(_larger(along, ZERO), ONE)
    x, y, z = x - along * to_x, y - along * to_y, z - along * to_z
    return x * x + y * y + z * z


@compiled
def _to_face(u: Single, v: Single, z: Single, rise_u: Single, rise_v: Single, a: Single, b: Single) -> Single:
    """Squared distance to the triangle u, v ≥ 0, u + v ≤ 1, or inf if the nearest point is on an edge.

    `u` and `v` are in cells, and `a` and `b` are one over the squares of a cell's sides.
    """
    height = z - rise_u * u - rise_v * v
    step = height / (ONE + a * rise_u * rise_u + b * rise_v * rise_v)
    u, v = u + step * a * rise_u, v + step * b * rise_v
    return height * step if (u >= ZERO) & (v >= ZERO) & (u + v <= ONE) else Single(np.inf)


@compiled
def _match_cell(
    tile: Floats, left: Single, bottom: Single, dx: Single, dy: Single, corners: tuple[Single, ...]
) -> None:
    """Lower each lane's best squared distance by one cell: five edges and two faces."""
    low_left, low_right, top_left, top_right = corners
    per_dx, per_dy = ONE / dx, ONE / dy
    a, b = per_dx * per_dx, per_dy * per_dy
    for lane in range(LANES):
        x, y, weight = tile[X + lane] - left, tile[Y + lane] - bottom, tile[WEIGHT + lane]
        z, far_z = (tile[DOSE + lane] - low_left) * weight, (tile[DOSE + lane] - top_right) * weight
        right, up = (low_right - low_left) * weight, (top_left - low_left) * weight
        back, down = (top_left - top_right) * weight, (low_right - top_right) * weight
        far_x, far_y = dx - x, dy - y
        best = _smaller(_to_edge(x, y, z, dx, ZERO, right), tile[BEST + lane])
        best = _smaller(_to_edge(x, y, z, ZERO, dy, up), best)
        best = _smaller(_to_edge(far_x, far_y, far_z, dx, ZERO, back), best)
        best = _smaller(_to_edge(far_x, far_y, far_z, ZERO, dy, down), best)
        best = _smaller(_to_edge(far_x, y, z - right, dx, dy, up - right), best)
        best = _smaller(_to_face(x * per_dx, y * per_dy, z, right, up, a, b), best)
        tile[BEST + lane] = _smaller(_to_face(far_x * per_dx, far_y * per_dy, far_z, back, down, a, b), best)


@compiled
def _to_box(tile: Floats, lane: int, box: tuple[Single, ...]) -> Single:
    """Squared distance from a lane's point to a box of (left, right, bottom, top, least, greatest)."""
    x, y, dose = tile[X + lane], tile[Y + lane], tile[DOSE + lane]
    x -= _smaller(_larger(x, box[0]), box[1])
    y -= _smaller(_larger(y, box[2]), box[3])
    z = (dose - _smaller(_larger(dose, box[4]), box[5])) * tile[WEIGHT + lane]
    return x * x + y * y + z * z


@compiled
def _is_worth_opening(tile: Floats, box: tuple[Single, ...]) -> bool:
    nearer = False
    for lane in range(LANES):
        nearer |= _to_box(tile, lane, box) < tile[BEST + lane]
    return nearer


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
    for row in range(first_row, stop_row, TILE_HEIGHT):
        for column in range(0, len(x), TILE_WIDTH):
            guide = -1  # the lane whose nearest blocks are opened first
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
            if guide < 0:
                continue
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

    blocks[0, 0], blocks[0, 1], blocks[0, 2] = len(levels) - 1, 0, 0
    size = 1
    while size:
        size -= 1
        level, row, column = blocks[size, 0], blocks[size, 1], blocks[size, 2]
        box = box_of(level, row, column)
        if not _is_worth_opening(tile, box):
            continue
        if level == 0:
            corners = gy[row, column], gy[row, column + 1], gy[row + 1, column], gy[row + 1, column + 1]
            _match_cell(tile, box[0], box[2], Single(dx), Single(dy), corners)
            continue
        first_sibling = size
        for child in range(4):
            child_row, child_column = 2 * row + (child >> 1), 2 * column + (child & 1)
            if child_row >= levels[level - 1, 1] or child_column >= levels[level - 1, 2]:
                continue
            box = box_of(level - 1, child_row, child_column)
            if box[4] > box[5]:
                continue
            distance, place = _to_box(tile, guide, box), size
            while place > first_sibling and distances[place - 1] < distance:
                distances[place] = distances[place - 1]
                blocks[place, 1], blocks[place, 2] = blocks[place - 1, 1], blocks[place - 1, 2]
                place -= 1
            distances[place], blocks[place, 1], blocks[place, 2] = distance, child_row, child_column
            blocks[size, 0] = level - 1
            size += 1
