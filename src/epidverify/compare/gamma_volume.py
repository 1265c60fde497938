"""The gamma index in three dimensions, as the distance to the evaluated dose with trilinear interpolation.

Within a box the dose is nearly linear, and the distance to a linear dose is known exactly. What the dose
departs from that bounds the error, so a box is halved only while it may hide a better match.
"""

import math

import numpy as np

from epidverify.compare.gamma import FINEST_TOLERANCE
from epidverify.core.arrays import Floats, Mask
from epidverify.core.compiled import compiled, inlined
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.threads import thread_pool
from epidverify.core.volumes import DoseVolume

# No value is further than this above the true gamma, and none is below it.
PRECISION = 0.008
_POINTS_IN_A_JOB = 8192
_MOST_BOXES = 512


def gamma_of_volumes(
    reference: DoseVolume,
    evaluated: DoseVolume,
    criteria: GammaCriteria,
    within: Mask | None = None,
    cap: float = 3.0,
    also_score: Mask | None = None,
) -> Floats:
    """Gamma at each reference voxel over the threshold and `within` a region, and NaN at the others.

    The maximum is the region's. A point with no match up to `cap`, as outside the evaluated dose, gets `cap`.
    Voxels of `also_score` count even under the threshold.
    """
    if not 1 < cap < math.inf:
        raise ValueError(f"a cap of {cap} would let every point pass, or the search never end")
    region = np.ones(reference.gy.shape, bool) if within is None else within
    maximum_gy = float(reference.gy.max(where=region, initial=0))
    if maximum_gy <= 0:
        raise ComparisonError("The reference dose is 0 wherever it is to be compared.")
    scored = reference.gy > maximum_gy * criteria.threshold_percent / 100
    scored = region & (scored if also_score is None else scored | also_score)
    gy = reference.gy[scored].astype(float)
    basis_gy = gy if criteria.local else np.full(len(gy), maximum_gy)
    tolerance_gy = np.maximum(basis_gy * criteria.dose_percent / 100, FINEST_TOLERANCE * maximum_gy)
    points = reference.voxels.points_mm(scored) / criteria.distance_mm
    x, y, z = (mm / criteria.distance_mm for mm in evaluated.voxels.axes_mm)

    def search(first: int) -> Floats:
        part = slice(first, first + _POINTS_IN_A_JOB)
        return _search(evaluated.gy, x, y, z, points[part], gy[part], tolerance_gy[part], float(cap))

    values = np.full(reference.gy.shape, np.nan, np.float32)
    with thread_pool() as pool:
        values[scored] = np.concatenate(list(pool.map(search, range(0, len(gy), _POINTS_IN_A_JOB))))
    return values


@compiled
def _search(
    dose: Floats,
    x: Floats,
    y: Floats,
    z: Floats,
    points: Floats,
    gy: Floats,
    tolerance_gy: Floats,
    cap: float,
) -> Floats:
    """Lengths are in units of the distance criterion."""
    found = np.empty(len(points), np.float32)
    terms, boxes = np.empty(8), np.empty((_MOST_BOXES, 6))
    for point in range(len(points)):
        px, py, pz = points[point, 0], points[point, 1], points[point, 2]
        own_x, own_y, own_z = _cell_of(x, px), _cell_of(y, py), _cell_of(z, pz)
        level, scale, best = gy[point], 1 / tolerance_gy[point], cap
        # The point's own cell comes first. What is found there limits how far the others are searched.
        for turn in range(3):
            reach = (0.0, min(best, 1.0), best)[turn]
            x0, x1 = _cells_within(x, px, own_x, reach)
            y0, y1 = _cells_within(y, py, own_y, reach)
            z0, z1 = _cells_within(z, pz, own_z, reach)
            for iz in range(z0, z1):
                for iy in range(y0, y1):
                    for ix in range(x0, x1):
                        if turn and ix == own_x and iy == own_y and iz == own_z:
                            continue
                        boxes[0, 0], boxes[0, 1] = x[ix] - px, x[ix + 1] - px
                        boxes[0, 2], boxes[0, 3] = y[iy] - py, y[iy + 1] - py
                        boxes[0, 4], boxes[0, 5] = z[iz] - pz, z[iz + 1] - pz
                        room = best * best
                        for axis in range(3):
                            room -= max(boxes[0, 2 * axis], -boxes[0, 2 * axis + 1], 0.0) ** 2
                        if room <= 0:
                            continue
                        low, high = np.inf, -np.inf
                        for corner in range(8):
                            value = dose[iz + (corner >> 2), iy + (corner >> 1 & 1), ix + (corner & 1)]
                            terms[corner] = (value - level) * scale
                            low, high = min(low, terms[corner]), max(high, terms[corner])
                        if max(low, -high, 0.0) ** 2 < room:
                            best = _search_cell(terms, boxes, best)
            if best <= reach:
                break
        found[point] = best
    return found


@inlined
def _cell_of(axis: Floats, place: float) -> int:
    return min(max(int(np.searchsorted(axis, place)) - 1, 0), len(axis) - 2)


@inlined
def _cells_within(axis: Floats, place: float, own: int, reach: float) -> tuple[int, int]:
    first, stop = own, own + 1
    while first > 0 and place - axis[first] < reach:
        first -= 1
    while stop < len(axis) - 1 and axis[stop] - place < reach:
        stop += 1
    return first, stop


@inlined
def _search_cell(terms: Floats, boxes: Floats, best: float) -> float:
    """`boxes[0]` is the cell about the point, and `terms` holds the dose's difference at its corners."""
    # From the corners' values to the terms of 1, x, y, xy, z, xz, yz and xyz about the point.
    for axis in range(3):
        low, per_length, bit = (
            boxes[0, 2 * axis],
            1 / (boxes[0, 2 * axis + 1] - boxes[0, 2 * axis]),
            1 << axis,
        )
        for corner in range(8):
            if not corner & bit:
                terms[corner | bit] = (terms[corner | bit] - terms[corner]) * per_length
                terms[corner] -= terms[corner | bit] * low
    if (
        boxes[0, 0] <= 0 <= boxes[0, 1]
        and boxes[0, 2] <= 0 <= boxes[0, 3]
        and boxes[0, 4] <= 0 <= boxes[0, 5]
    ):
        best = min(best, abs(terms[0]))
    waiting = 1
    while waiting:
        waiting -= 1
        x0, x1 = max(boxes[waiting, 0], -best), min(boxes[waiting, 1], best)
        y0, y1 = max(boxes[waiting, 2], -best), min(boxes[waiting, 3], best)
        z0, z1 = max(boxes[waiting, 4], -best), min(boxes[waiting, 5], best)
        nearest = max(x0, -x1, 0.0) ** 2 + max(y0, -y1, 0.0) ** 2 + max(z0, -z1, 0.0) ** 2
        wanted = max(best - PRECISION, 0.0)
        if nearest >= wanted * wanted:
            continue
        cx, cy, cz, hx, hy, hz = (
            (x0 + x1) / 2,
            (y0 + y1) / 2,
            (z0 + z1) / 2,
            (x1 - x0) / 2,
            (y1 - y0) / 2,
            (z1 - z0) / 2,
        )
        xy, xz, yz = terms[3] + terms[7] * cz, terms[5] + terms[7] * cy, terms[6] + terms[7] * cx
        gx, gy, gz = (
            terms[1] + xy * cy + terms[5] * cz,
            terms[2] + xy * cx + terms[6] * cz,
            terms[4] + xz * cx + terms[6] * cy,
        )
        centre = _value(terms, cx, cy, cz)
        bent = abs(xy) * hx * hy + abs(xz) * hx * hz + abs(yz) * hy * hz + abs(terms[7]) * hx * hy * hz
        # The nearest point of a linear dose is at minus the gradient times the difference that is left
        # there, each coordinate held in the box. That difference is the root of a broken line.
        span, at_point = abs(gx) * hx + abs(gy) * hy + abs(gz) * hz, centre - gx * cx - gy * cy - gz * cz
        if nearest + max(abs(centre) - span - bent, 0.0) ** 2 >= wanted * wanted:
            continue
        if at_point * at_point >= (wanted + bent) ** 2 * (1 + gx * gx + gy * gy + gz * gz):
            continue
        low, high, below, above = centre - span, centre + span, 0.0, 0.0
        to_x, to_y, to_z = -1 / gx, -1 / gy, -1 / gz
        for trial in (low, high, x0 * to_x, x1 * to_x, y0 * to_y, y1 * to_y, z0 * to_z, z1 * to_z):
            if low <= trial <= high:
                qx, qy, qz = (
                    _held(-trial * gx, x0, x1),
                    _held(-trial * gy, y0, y1),
                    _held(-trial * gz, z0, z1),
                )
                excess = trial - at_point - gx * qx - gy * qy - gz * qz
                if excess <= 0:
                    low, below = trial, excess
                else:
                    high, above = trial, excess
        left = low - below * (high - low) / (above - below) if above > below else low
        qx, qy, qz = _held(-left * gx, x0, x1), _held(-left * gy, y0, y1), _held(-left * gz, z0, z1)
        apart = qx * qx + qy * qy + qz * qz
        best = min(best, math.sqrt(apart + _value(terms, qx, qy, qz) ** 2))
        if math.sqrt(apart + left * left) - bent >= best - PRECISION or waiting + 2 > _MOST_BOXES:
            continue
        # Halved across the axis that bends the dose most, with the half that holds the match on top.
        by_x, by_y, by_z = abs(xy) * hx * hy, abs(xz) * hx * hz, abs(yz) * hy * hz
        slack = abs(terms[7]) * hx * hy * hz / (hx + hy + hz)
        by_x, by_y, by_z = by_x + by_y + slack * hx, by_x + by_z + slack * hy, by_y + by_z + slack * hz
        axis, middle, match = (
            (0, cx, qx) if by_x >= max(by_y, by_z) else (1, cy, qy) if by_y >= by_z else (2, cz, qz)
        )
        for half in range(2):
            boxes[waiting, 0], boxes[waiting, 1], boxes[waiting, 2] = x0, x1, y0
            boxes[waiting, 3], boxes[waiting, 4], boxes[waiting, 5] = y1, z0, z1
            boxes[waiting, 2 * axis + (half ^ (match > middle))] = middle
            waiting += 1
    return best


@inlined
def _held(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@inlined
def _value(terms: Floats, x: float, y: float, z: float) -> float:
    below = terms[0] + terms[1] * x + (terms[2] + terms[3] * x) * y
    return float(below + (terms[4] + terms[5] * x + (terms[6] + terms[7] * x) * y) * z)
