"""Dead and hot pixels and lines, found from the image alone.

Only what radiation cannot have drawn is repaired: the panel's own blur keeps any real feature wider.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.compiled import compiled
from epidverify.core.planes import Signal

# Dead lines up to this many pixels wide are bridged; wider ones count as unmeasured.
_BRIDGED_LINES = 3


@dataclass(frozen=True)
class Repair:
    """Masked pixels of `signal` hold their nearest neighbour's value, so that filters can cross them."""

    signal: Signal
    repaired_pixels: int


def repair_pixels(signal: Signal) -> Repair:
    values = np.array(signal.values)
    masked = np.zeros(values.shape, bool) if signal.masked is None else np.array(signal.masked)
    peak = robust_peak(values)
    repaired = 0
    for lines, lines_masked in ((values, masked), (values.T, masked.T)):
        dead = _dead_rows(lines, peak) & ~lines_masked.all(axis=1)
        wide = ndimage.binary_opening(dead, np.ones(_BRIDGED_LINES + 1, bool))
        lines_masked[wide] = True
        repaired += int((dead & ~wide).sum()) * lines.shape[1]
        _bridge_rows(lines, dead)
    if masked.any() and not masked.all():
        nearest = ndimage.distance_transform_edt(masked, return_distances=False, return_indices=True)
        values = values[tuple(nearest)]
    repaired += _repair_single_pixels(np.pad(values, 3, mode="reflect"), peak, values)
    return Repair(Signal(signal.grid, values, masked if masked.any() else None), repaired)


def robust_peak(values: Floats) -> float:
    """The highest level that a patch of 3×3 pixels holds throughout."""
    return _highest_patch(read_only(values, np.float32))


@compiled
def _highest_patch(values: Floats) -> float:
    lowest = np.empty(values.shape[1], np.float32)
    highest = np.zeros(max(0, values.shape[1] - 2), np.float32)
    for row in range(0, values.shape[0] - 2, 3):
        first, second, third = values[row], values[row + 1], values[row + 2]
        for column in range(len(lowest)):
            lowest[column] = min(first[column], second[column], third[column])
        for column in range(len(highest)):
            highest[column] = max(
                highest[column], min(lowest[column], lowest[column + 1], lowest[column + 2])
            )
    peak = 0.0
    for column in range(0, len(highest), 3):
        peak = max(peak, highest[column])
    return peak


def _dead_rows(values: Floats, peak: float) -> Mask:
    """Rows that are stuck at one value unlike their surroundings, or far darker than both sides."""
    means, stuck = values.mean(axis=1), np.ptp(values[:, :: max(1, values.shape[1] // 8)], axis=1) == 0
    stuck[stuck] = np.ptp(values[stuck], axis=1) == 0
    if stuck.all():
        return np.zeros(len(values), bool)
    rows = np.arange(len(values))
    unlike = np.abs(means - np.interp(rows, rows[~stuck], means[~stuck])) > 1e-3 * peak
    sides = ndimage.grey_closing(means, 2 * _BRIDGED_LINES - 1, mode="mirror")
    dead: Mask = (stuck & unlike) | ((means < 0.25 * sides) & (sides > 0.02 * peak))
    return dead


def _bridge_rows(values: Floats, dead: Mask) -> None:
    live = np.flatnonzero(~dead)
    for row in np.flatnonzero(dead):
        position = np.interp(row, live, np.arange(len(live)))
        below, above = live[int(position)], live[int(np.ceil(position))]
        values[row] = values[below] + (position % 1) * (values[above] - values[below])


@compiled
def _find_suspects(padded: Floats, row: int, peak: float, suspect: Mask) -> bool:
    """A looser test than the repair's own, free of branches so that it is vectorised."""
    own, below, above = padded[row], padded[row - 3], padded[row + 3]
    step, share, dark, lit = (
        np.float32(0.019 * peak),
        np.float32(0.09),
        np.float32(0.21),
        np.float32(0.049 * peak),
    )
    found = False
    for index in range(len(suspect)):
        value = own[index + 3]
        margin = step + share * abs(value)
        odd = (abs(own[index + 2] - value) >= margin) | (abs(own[index + 4] - value) >= margin)
        ring = min(own[index], own[index + 6], below[index + 3], above[index + 3])
        suspect[index] = odd | ((value <= dark * ring) & (ring >= lit))
        found |= suspect[index]
    return found


@compiled
def _repair_single_pixels(padded: Floats, peak: float, out: Floats) -> int:
    """Repair pixels and pairs unlike all else around them, and small dead clusters. Return their number."""
    repaired = 0
    suspect = np.empty(out.shape[1], np.bool_)
    for row in range(3, padded.shape[0] - 3):
        if not _find_suspects(padded, row, peak, suspect):
            continue
        for column in range(3, padded.shape[1] - 3):
            if not suspect[column - 3]:
                continue
            value = padded[row, column]
            margin = 0.02 * peak + 0.1 * abs(value)
            far_below = far_above = 0
            for near_row in range(row - 1, row + 2):
                for near_column in range(column - 1, column + 2):
                    far_below += padded[near_row, near_column] < value - margin
                    far_above += padded[near_row, near_column] > value + margin
            left, right = padded[row, column - 3], padded[row, column + 3]
            below, above = padded[row - 3, column], padded[row + 3, column]
            ring = min(left, right, below, above)
            if value < 0.2 * ring and ring > 0.05 * peak:
                out[row - 3, column - 3] = (left + right + below + above) / 4
                repaired += 1
            elif far_below >= 7 or far_above >= 7:
                # The median of the nine, by counting rather than by sorting.
                for near_row in range(row - 1, row + 2):
                    for near_column in range(column - 1, column + 2):
                        candidate, lower, higher = padded[near_row, near_column], 0, 0
                        for other_row in range(row - 1, row + 2):
                            for other_column in range(column - 1, column + 2):
                                lower += padded[other_row, other_column] < candidate
                                higher += padded[other_row, other_column] > candidate
                        if lower <= 4 and higher <= 4:
                            out[row - 3, column - 3] = candidate
                repaired += 1
    return repaired
