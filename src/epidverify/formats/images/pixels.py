"""What the pixels themselves rule out: blank borders, saturation and a signal below zero."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats, Mask
from epidverify.formats import limits
from epidverify.formats.dicom import EXPORT_AGAIN, Unusable

_DEAD_LINES = 16
# More than the inside of a 6×6 cluster of hot pixels.
_PLATEAU_PIXELS = 20


def blank_border(stored: NDArray[Any], any_width: bool) -> Mask | None:
    """Whole rows and columns of one value at the edges, where the panel read nothing."""

    def blank_ends(constant: Mask) -> Mask:
        ends = np.zeros_like(constant)
        for lines, marks in ((constant, ends), (constant[::-1], ends[::-1])):
            width = int(lines.argmin())
            # A wide even margin is an image without noise, and does hold a measurement.
            marks[:width] = any_width or width <= _DEAD_LINES
        return ends

    rows, columns = (blank_ends(stored.min(axis) == stored.max(axis)) for axis in (1, 0))
    return rows[:, None] | columns if rows.any() or columns.any() else None


def check_saturation(stored: NDArray[Any], rising: bool, bits: int, masked: Mask | None) -> None:
    """Refuse a flat top: at the end of the pixels' range or, in an image with noise, at any level."""
    live = stored if masked is None else stored[~masked]
    top = int(live.max() if rising else live.min())
    flat = stored == top if masked is None else (stored == top) & ~masked
    if np.count_nonzero(flat) < _PLATEAU_PIXELS:
        return
    inside = flat[:-2] & flat[1:-1] & flat[2:]
    if np.count_nonzero(inside[:, :-2] & inside[:, 1:-1] & inside[:, 2:]) < _PLATEAU_PIXELS:
        return
    span = 2 ** (bits - 1) if stored.dtype.kind == "i" else 2**bits
    end = span - 1 if rising else span - 2**bits
    if top == end or _has_noise(stored):
        raise Unusable(
            f"{np.count_nonzero(flat):,} pixels in the field are saturated at {top}: "
            "deliver the beam again at a lower dose rate, or with the panel further away"
        )


def _has_noise(stored: NDArray[Any]) -> bool:
    """A fifth of pure noise is higher than its four neighbours; next to none of a smooth image is."""
    middle = stored[1:-1, 1:-1]
    peaks = (middle > stored[:-2, 1:-1]) & (middle > stored[2:, 1:-1])
    peaks &= (middle > stored[1:-1, :-2]) & (middle > stored[1:-1, 2:])
    return bool(peaks.mean() > 0.005)


def check_sign(signal: Floats) -> None:
    """Polarity is never taken from the pixels, but tags that make the dose negative are wrong."""
    low, high = np.percentile(signal[::2, ::2], [0.05, 99.95])
    if not np.abs(signal).max() < limits.SIGNAL or (low < 0 and signal.mean() < 0 and -low > 2 * high):
        raise Unusable(f"its scale tags give a negative or absurdly large dose: {EXPORT_AGAIN}")
