"""Distances from a tile of neighbouring points, one in each vector lane, to a cell, an edge or a box.

The loops over lanes must stay free of branches and in float32, or they are no longer vectorised.
Numba's caches of `gamma_search` and `gamma_nearby` do not notice an edit here: touch those files too.
"""

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.compiled import compiled, inlined

Single = np.float32
ZERO, ONE = Single(0), Single(1)

TILE_WIDTH, TILE_HEIGHT = 4, 4
LANES = TILE_WIDTH * TILE_HEIGHT
# A tile is one array with these runs in it, which shows the compiler that they do not overlap.
X, Y, DOSE, WEIGHT, BEST = (run * LANES for run in range(5))


@inlined
def smaller(a: Single, b: Single) -> Single:
    return a if a < b else b


@inlined
def larger(a: Single, b: Single) -> Single:
    return a if a > b else b


@inlined
def _to_edge(x: Single, y: Single, z: Single, to_x: Single, to_y: Single, to_z: Single) -> Single:
    """Squared distance from a point to the segment that starts at the origin."""
    along = (x * to_x + y * to_y + z * to_z) / (to_x * to_x + to_y * to_y + to_z * to_z)
    along = smaller(larger(along, ZERO), ONE)
    x, y, z = x - along * to_x, y - along * to_y, z - along * to_z
    return x * x + y * y + z * z


@inlined
def _to_face(u: Single, v: Single, z: Single, rise_u: Single, rise_v: Single, a: Single, b: Single) -> Single:
    """Squared distance to the triangle u, v ≥ 0, u + v ≤ 1, or inf if the nearest point is on an edge.

    `u` and `v` are in cells, and `a` and `b` are one over the squares of a cell's sides.
    """
    height = z - rise_u * u - rise_v * v
    step = height / (ONE + a * rise_u * rise_u + b * rise_v * rise_v)
    u, v = u + step * a * rise_u, v + step * b * rise_v
    return height * step if (u >= ZERO) & (v >= ZERO) & (u + v <= ONE) else Single(np.inf)


@inlined
def to_cell(
    x: Single,
    y: Single,
    gy: Single,
    weight: Single,
    dx: Single,
    dy: Single,
    corners: tuple[Single, ...],
    best: Single,
) -> Single:
    """The least of `best` and the squared distances to a cell's faces, diagonal, and lower and left edges.

    `x` and `y` are from its lower left corner.
    """
    low_left, low_right, top_left, top_right = corners
    per_dx, per_dy = ONE / dx, ONE / dy
    a, b = per_dx * per_dx, per_dy * per_dy
    z, far_z = (gy - low_left) * weight, (gy - top_right) * weight
    right, up = (low_right - low_left) * weight, (top_left - low_left) * weight
    back, down = (top_left - top_right) * weight, (low_right - top_right) * weight
    far_x, far_y = dx - x, dy - y
    best = smaller(_to_edge(x, y, z, dx, ZERO, right), best)
    best = smaller(_to_edge(x, y, z, ZERO, dy, up), best)
    best = smaller(_to_edge(far_x, y, z - right, dx, dy, up - right), best)
    best = smaller(_to_face(x * per_dx, y * per_dy, z, right, up, a, b), best)
    return smaller(_to_face(far_x * per_dx, far_y * per_dy, far_z, back, down, a, b), best)


@compiled
def match_cell(
    tile: Floats, left: Single, bottom: Single, dx: Single, dy: Single, corners: tuple[Single, ...]
) -> None:
    for lane in range(LANES):
        x, y, weight = tile[X + lane] - left, tile[Y + lane] - bottom, tile[WEIGHT + lane]
        tile[BEST + lane] = to_cell(x, y, tile[DOSE + lane], weight, dx, dy, corners, tile[BEST + lane])


@compiled
def match_edge(tile: Floats, start: tuple[Single, ...], end: tuple[Single, ...]) -> None:
    for lane in range(LANES):
        x, y, weight = tile[X + lane] - start[0], tile[Y + lane] - start[1], tile[WEIGHT + lane]
        z, rise = (tile[DOSE + lane] - start[2]) * weight, (end[2] - start[2]) * weight
        distance = _to_edge(x, y, z, end[0] - start[0], end[1] - start[1], rise)
        tile[BEST + lane] = smaller(distance, tile[BEST + lane])


@compiled
def to_box(tile: Floats, lane: int, box: tuple[Single, ...]) -> Single:
    """Squared distance from a lane's point to a box of (left, right, bottom, top, least, greatest)."""
    x, y, dose = tile[X + lane], tile[Y + lane], tile[DOSE + lane]
    x -= smaller(larger(x, box[0]), box[1])
    y -= smaller(larger(y, box[2]), box[3])
    z = (dose - smaller(larger(dose, box[4]), box[5])) * tile[WEIGHT + lane]
    return Single(x * x + y * y + z * z)


@compiled
def is_worth_opening(tile: Floats, box: tuple[Single, ...]) -> bool:
    nearer = False
    for lane in range(LANES):
        nearer |= to_box(tile, lane, box) < tile[BEST + lane]
    return nearer
