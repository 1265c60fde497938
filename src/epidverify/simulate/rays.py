"""Rays from a point source through the moving leaves and jaws.

The field is cut into strips along the leaves' travel. A ray in a strip crosses the body of one leaf pair in
each layer or, where tongue and groove overlap, half the height of two. Its path through a rounded tip is the
chord at that depth. Every strip is followed through the delivery in steps of at most 1 mm of travel.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from epidverify.core.arrays import Floats
from epidverify.core.compiled import compiled
from epidverify.core.grid import Grid
from epidverify.simulate.parts import FINE, SAD_MM, Collimator
from epidverify.simulate.spectrum import GROUPS, Spectrum

_GROUPS = len(GROUPS)
_TABLE_STEPS = 256  # entries of a tip's table in one pixel
_STEP_PIXELS = 2.0
# Between the leaves of one MLC. A real TrueBeam's leakage differs by about a tenth from gap to gap.
_HEIGHT_SD, _FILL_SD = 0.008, 0.04


@dataclass(frozen=True, eq=False)
class Moves:
    """Spells of linear motion, with the leaves travelling along x. Positions are at [spell, start or end]."""

    mu: Floats
    jaws_mm: Floats  # X1, X2, Y1, Y2
    bank1_mm: Floats  # the pairs of all layers, one after another
    bank2_mm: Floats
    shift_mm: Floats  # x and y of the whole aperture, for each spell


@dataclass(frozen=True, eq=False)
class RayStrips:
    """`pairs`, `halved` and `floor` are at [strip, member]; a pair of −1 is no member."""

    y_mm: Floats
    pairs: NDArray[np.int64]
    halved: NDArray[np.int64]
    floor: Floats  # transmission behind the member's full length, by group
    tips: Floats  # 1 in the open to 0 at full length, at [halved, depth behind the tip, group]


def _tip_tables(collimator: Collimator, spectrum: Spectrum) -> Floats:
    """Averaged over a pixel, so that a leaf's position counts far more finely than the grid."""
    radius_mm, height_mm = collimator.tip_radius_mm, collimator.leaf_height_mm
    pixel_mm = FINE.dx_mm * collimator.leaf_distance_mm / SAD_MM
    reach = math.ceil((radius_mm - math.sqrt(radius_mm**2 - height_mm**2 / 4)) / pixel_mm) + 1
    depth_mm = np.maximum(np.arange(-_TABLE_STEPS, reach * _TABLE_STEPS) * pixel_mm / _TABLE_STEPS, 0)
    chord_mm = np.minimum(2 * np.sqrt(depth_mm * (2 * radius_mm - depth_mm)), height_mm)
    passed = spectrum.through_tungsten(np.stack([chord_mm, chord_mm / 2]))
    opening = (passed - passed[:, -1:]) / (1 - passed[:, -1:])
    return np.ascontiguousarray(uniform_filter1d(opening, _TABLE_STEPS + 1, axis=1, mode="nearest"))


def cut_strips(layers_mm: list[Floats], collimator: Collimator, spectrum: Spectrum, seed: int) -> RayStrips:
    """Strips for layers with these leaf boundaries. The seed gives each leaf and each gap its own leakage."""
    half_mm = collimator.overlap_mm / 2
    cuts = [np.array([-SAD_MM, SAD_MM]), *(b + side for b in layers_mm for side in (-half_mm, half_mm))]
    y_mm = np.array(list(pairwise(np.unique(np.concatenate(cuts)))))
    middle_mm = y_mm.mean(axis=1)
    pairs = np.full((len(y_mm), 2 * len(layers_mm)), -1)
    halved, height = np.zeros_like(pairs), np.zeros(pairs.shape)
    random, first_pair = np.random.default_rng([seed, 1]), 0
    for layer, boundaries_mm in enumerate(layers_mm):
        count = len(boundaries_mm) - 1
        body = random.normal(1, _HEIGHT_SD, count + 2)
        fill = random.normal(collimator.overlap_fill, _FILL_SD, count + 2)
        # Leaves are mounted thick edge up and thick edge down in turn, so every other gap leaks more.
        fill = np.minimum(fill + _FILL_SD * (np.arange(count + 2) % 2 - 0.5), 1) / 2
        below, above = (np.searchsorted(boundaries_mm, middle_mm + side) - 1 for side in (-half_mm, half_mm))
        shared = below != above
        for column, pair, counts in ((2 * layer, below, True), (2 * layer + 1, above, shared)):
            pairs[:, column] = np.where(counts & (pair >= 0) & (pair < count), first_pair + pair, -1)
            halved[:, column] = shared
            height[:, column] = np.where(shared, fill[above], body[pair])
        first_pair += count
    floor = spectrum.through_tungsten(np.where(pairs < 0, 0, height) * collimator.leaf_height_mm)
    return RayStrips(y_mm, pairs, halved, np.ascontiguousarray(floor), _tip_tables(collimator, spectrum))


@compiled
def _between(ends: Floats, spell: int, column: int, progress: float) -> float:
    return float(ends[spell, 0, column] + progress * (ends[spell, 1, column] - ends[spell, 0, column]))


@compiled
def _add_sample(
    row: Floats,
    passed: Floats,
    mu: float,
    left: float,
    right: float,
    tips1: Floats,
    tips2: Floats,
    halved: NDArray[np.int64],
    floor: Floats,
    tables: Floats,
) -> tuple[int, int]:
    """Add one instant's profile between the X jaws to `row`, as differences. Returns the columns touched."""
    last = tables.shape[1] - 1
    first, stop = int(right) + 1, 0
    for member in range(len(tips1)):
        first = min(first, int(tips1[member] - last / _TABLE_STEPS))
        stop = max(stop, int(tips2[member] + last / _TABLE_STEPS) + 1)
    first, stop = max(first, int(left)), min(stop, int(right) + 1)
    for group in range(_GROUPS):
        closed = 1.0
        for x in range(first, stop):
            passed[x] = 1.0
        for member in range(len(tips1)):
            least, table = floor[member, group], halved[member]
            closed *= least
            behind = int((tips1[member] + 0.5) * _TABLE_STEPS + 0.5)
            for x in range(first, min(stop, behind // _TABLE_STEPS + 1)):
                passed[x] *= least + (1 - least) * tables[table, min(behind - x * _TABLE_STEPS, last), group]
            ahead = int((tips2[member] - 1.5) * _TABLE_STEPS + 0.5)
            for x in range(max(first, ahead // _TABLE_STEPS + 1), stop):
                passed[x] *= least + (1 - least) * tables[table, min(x * _TABLE_STEPS - ahead, last), group]
        before = 0.0
        for x in range(first, stop):
            extra = mu * (passed[x] - closed) * (min(x + 1.0, right) - max(x + 0.0, left))
            row[group, x] += extra - before
            before = extra
        row[group, max(stop, 0)] -= before
        for edge, step in ((left, mu * closed), (right, -mu * closed)):
            row[group, int(edge)] += step * (1 - edge % 1)
            row[group, int(edge) + 1] += step * (edge % 1)
    return int(left), int(right) + 2


@compiled
def _trace(
    steps: Floats,
    mu: Floats,
    jaws: Floats,
    bank1: Floats,
    bank2: Floats,
    strips_y: Floats,
    pairs: NDArray[np.int64],
    halved: NDArray[np.int64],
    floor: Floats,
    tables: Floats,
    shift_y: Floats,
) -> None:
    """Fill `steps` with the fluence's differences along both axes. Lengths are in pixels from its corner."""
    row, passed = np.zeros((_GROUPS, steps.shape[2])), np.zeros(steps.shape[2])
    for strip in range(len(strips_y)):
        members = 0
        while members < pairs.shape[1] and pairs[strip, members] >= 0:
            members += 1
        tips1, tips2 = np.zeros(members), np.zeros(members)
        for spell in range(len(mu)):
            low, high = strips_y[strip, 0] + shift_y[spell], strips_y[strip, 1] + shift_y[spell]
            y1, y2 = (jaws[spell, 0, 2], jaws[spell, 1, 2]), (jaws[spell, 0, 3], jaws[spell, 1, 3])
            if high <= min(y1) or low >= max(y2):
                continue
            cut = (low < max(y1) and y1[0] != y1[1]) or (high > min(y2) and y2[0] != y2[1])
            travel = 0.0
            for jaw in range(4 if cut else 2):
                # A Y jaw needs finer steps: the strips that it uncovers can be under a millimetre wide.
                travel = max(travel, abs(jaws[spell, 1, jaw] - jaws[spell, 0, jaw]) * (1 if jaw < 2 else 4))
            for member in range(members):
                pair = pairs[strip, member]
                travel = max(travel, abs(bank1[spell, 1, pair] - bank1[spell, 0, pair]))
                travel = max(travel, abs(bank2[spell, 1, pair] - bank2[spell, 0, pair]))
            samples = int(travel / _STEP_PIXELS) + 1
            first, stop = steps.shape[2], 0
            for sample in range(samples):
                progress = (sample + 0.5) / samples
                for member in range(members):
                    tips1[member] = _between(bank1, spell, pairs[strip, member], progress)
                    tips2[member] = _between(bank2, spell, pairs[strip, member], progress)
                left = _between(jaws, spell, 0, progress)
                right = max(left, _between(jaws, spell, 1, progress))
                share = mu[spell] / samples
                touched = _add_sample(
                    row, passed, share, left, right, tips1, tips2, halved[strip], floor[strip], tables
                )
                first, stop = min(first, touched[0]), max(stop, touched[1])
                if not cut and sample < samples - 1:
                    continue
                bottom = max(low, _between(jaws, spell, 2, progress))
                top = min(high, _between(jaws, spell, 3, progress))
                for group in range(_GROUPS):
                    for x in range(first, stop):
                        step, row[group, x] = row[group, x], 0.0
                        if step != 0 and top > bottom:
                            steps[group, int(bottom), x] += step * (1 - (bottom - int(bottom)))
                            steps[group, int(bottom) + 1, x] += step * (bottom - int(bottom))
                            steps[group, int(top), x] -= step * (1 - (top - int(top)))
                            steps[group, int(top) + 1, x] -= step * (top - int(top))


def trace(moves: Moves, strips: RayStrips, grid: Grid) -> Floats:
    """MU that reach each pixel of the grid, at [group, y, x]. The grid has FINE's spacing."""
    shift = moves.shift_mm / grid.dx_mm
    origin_x, origin_y = grid.box.x_min_mm / grid.dx_mm, grid.box.y_min_mm / grid.dx_mm
    jaws = moves.jaws_mm / grid.dx_mm + (shift - (origin_x, origin_y)).repeat(2, axis=1)[:, None]
    jaws = np.clip(jaws, 0, np.repeat([grid.nx, grid.ny], 2))
    # The compiled loop wants each strip's members first, and arrays of one layout.
    order = np.argsort(strips.pairs < 0, axis=1, kind="stable")
    members = [strips.pairs, strips.halved, strips.floor]
    banks = [b / grid.dx_mm + shift[:, None, :1] - origin_x for b in (moves.bank1_mm, moves.bank2_mm)]
    arrays = [moves.mu, jaws, *banks, strips.y_mm / grid.dx_mm - origin_y]
    arrays += [values[np.arange(len(order))[:, None], order] for values in members]
    steps = np.zeros((_GROUPS, grid.ny + 2, grid.nx + 2))
    _trace(steps, *(np.array(a, order="C") for a in (*arrays, strips.tips, shift[:, 1])))
    return steps.cumsum(axis=1, out=steps).cumsum(axis=2, out=steps)[:, :-2, :-2].astype(np.float32)
