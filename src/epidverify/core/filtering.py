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


class Kernel(Hashable, Protocol):
    def transfer(self, k_per_mm: Floats) -> Floats:
        """The kernel's Fourier transform at these angular frequencies."""


@lru_cache(maxsize=6)
def _spectrum(kernel: Kernel, shape: tuple[int, int], dx_mm: float, dy_mm: float) -> Floats:
    ky = 2 * np.pi * fft.fftfreq(shape[0], dy_mm).astype(np.float32)
    kx = 2 * np.pi * fft.rfftfreq(shape[1], dx_mm).astype(np.float32)
    return kernel.transfer(np.sqrt(ky[:, None] ** 2 + kx**2)).astype(np.float32)


def _padded_length(pixels: int, spacing_mm: float) -> int:
    # Rounded up coarsely, so that similar grids share one cached spectrum.
    return int(fft.next_fast_len(32 * math.ceil((pixels + PADDING_MM / spacing_mm) / 32), real=True))


def convolve(values: Floats, grid: Grid, kernel: Kernel) -> Floats:
    """Convolve values that are zero outside the grid."""
    rows, columns = _padded_length(grid.ny, grid.dy_mm), _padded_length(grid.nx, grid.dx_mm)
    # One axis at a time, which skips the rows that hold only padding.
    spectrum = fft.fft(fft.rfft(values.astype(np.float32, copy=False), columns, axis=1), rows, axis=0)
    spectrum *= _spectrum(kernel, (rows, columns), grid.dx_mm, grid.dy_mm)
    kept_rows = fft.ifft(spectrum, axis=0, overwrite_x=True)[: grid.ny]
    return np.ascontiguousarray(fft.irfft(kept_rows, columns, axis=1)[:, : grid.nx])
