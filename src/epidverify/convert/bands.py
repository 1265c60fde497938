"""Read-out bands: each amplifier adds its own drifting offset to a block of columns.

The offsets grow with exposure time, so they matter most in beams of many MU and little dose. They show
as steps exactly between two columns, which radiation cannot draw, in rows outside the field.
"""

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.planes import Signal

# Amplifiers serve 64 columns or a multiple, counted from the panel's centre.
_BLOCK_COLUMNS = 64
_STEP_REACH = 12
_DARK_ROW_SHARE_OF_PEAK = 0.4
_FEWEST_DARK_ROWS = 16
_LARGEST_STEP_SHARE_OF_PEAK = 0.15


def band_offsets(signal: Signal, peak: float) -> Floats:
    """Each column's offset above the lowest block's. All zero where no rows lie outside the field."""
    values, columns = signal.values, signal.grid.nx
    offsets = np.zeros(columns)
    brightness = np.quantile(values[:, ::4], 0.98, axis=1)
    dark = brightness < min(_DARK_ROW_SHARE_OF_PEAK * peak, 1.001 * float(np.median(brightness)))
    if dark.sum() < _FEWEST_DARK_ROWS:
        return offsets
    profile = np.median(values[dark], axis=0)
    differences = np.diff(profile)
    noise = 1.4826 * np.median(np.abs(differences - np.median(differences))) / np.sqrt(2)
    boundaries = np.arange(columns // 2 % _BLOCK_COLUMNS, columns - _STEP_REACH, _BLOCK_COLUMNS)
    for boundary in boundaries[boundaries >= _STEP_REACH]:
        step, sigma = _step(profile[boundary - _STEP_REACH : boundary + _STEP_REACH], noise)
        if 3 * sigma < abs(step) < _LARGEST_STEP_SHARE_OF_PEAK * peak:
            offsets[boundary:] += step
    return np.asarray(offsets - offsets.min())


def _step(profile: Floats, noise: float) -> tuple[float, float]:
    """The jump in the middle of a sloping profile, and its uncertainty."""
    position = np.arange(len(profile)) - (len(profile) - 1) / 2
    design = np.column_stack([position > 0, np.ones_like(position), position])
    inverse = np.linalg.pinv(design)
    fitted = inverse @ profile
    misfit = np.sqrt(np.mean((profile - design @ fitted) ** 2))
    return float(fitted[0]), float(max(noise, misfit) * np.linalg.norm(inverse[0]))
