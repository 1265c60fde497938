"""Convolution with radial kernels, given by their transfer functions."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Protocol

import numpy as np
from scipy import fft

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid

# Empty space around the values, so that the kernels' long tails do not wrap round.
PADDING_MM = 280.0
_STRIP_VALUES = 40_000


class Kernel(Hashable, Protocol):
    def transfer(self, k_per_mm: Floats) -> Floats:
        """The kernel's Fourier transform at these angular frequencies."""


@lru_cache(maxsize=6)
def _spectrum(kernel: Kernel, shape: tuple[int, int], dx_mm: float, dy_mm: float) -> Floats:
    """Indexed `[kx, ky]`. Negative frequencies mirror the positive ones."""
    ky = 2 * np.pi * fft.rfftfreq(shape[0], dy_mm).astype(np.float32)
    kx = 2 * np.pi * fft.rfftfreq(shape[1], dx_mm).astype(np.float32)
    half = kernel.transfer(np.sqrt(kx[:, None] ** 2 + ky**2)).astype(np.float32)
    return np.hstack([half, half[:, (shape[0] - 1) // 2 : 0 : -1]])


def _padded_length(pixels: int, spacing_mm: float) -> int:
    # Rounded up coarsely, so that similar grids share one cached spectrum.
    return int(fft.next_fast_len(32 * math.ceil((pixels + PADDING_MM / spacing_mm) / 32), real=True))


def convolve(values: Floats, grid: Grid, kernel: Kernel, part: tuple[slice, slice] | None = None) -> Floats:
    """Convolve values that are zero outside the grid. `part` limits the result to some rows and columns."""
    rows, columns = _padded_length(grid.ny, grid.dy_mm), _padded_length(grid.nx, grid.dx_mm)
    kept_rows, kept_columns = part or (slice(grid.ny), slice(grid.nx))
    transfer = _spectrum(kernel, (rows, columns), grid.dx_mm, grid.dy_mm)
    # One axis at a time, which skips the rows that hold only padding, and in strips that stay in the cache.
    spectrum = fft.rfft(values.astype(np.float32, copy=False), columns, axis=1)
    step = max(1, _STRIP_VALUES // rows)
    for first in range(0, spectrum.shape[1], step):
        strip = fft.fft(spectrum[:, first : first + step].T, rows)
        strip *= transfer[first : first + step]
        spectrum[kept_rows, first : first + step] = fft.ifft(strip, overwrite_x=True)[:, kept_rows].T
    return np.ascontiguousarray(fft.irfft(spectrum[kept_rows], columns, axis=1)[:, kept_columns])
