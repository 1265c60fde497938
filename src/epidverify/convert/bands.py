"""Read-out bands: each amplifier adds its own drifting offset to a block of columns.

The offsets grow with exposure time, so they matter most in beams of many MU and little dose. The darkest
rows hold them on top of scattered radiation. Radiation is smooth, while the offsets step exactly between
two columns, so a Gaussian process with a term for each tells them apart. The image itself sets the size
of every term, and a panel without bands is left as it is.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import fft, optimize

from epidverify.convert import toeplitz
from epidverify.core.arrays import Floats
from epidverify.core.planes import Signal

# Amplifiers serve 64 or 128 columns, counted from the panel's centre.
_BLOCK_COLUMNS = (128, 64)
_BIN_COLUMNS = 4
_RADIATION_LENGTHS_MM = (1.5, 8.0, 40.0)
_DARK_ROWS = 48
_DARK_ROW_SHARE_OF_PEAK = 0.4
_LARGEST_SHARE_OF_PEAK = 0.2


def band_offsets(signal: Signal, peak: float) -> Floats:
    """Each column's offset, about their mean. All zero where no rows lie outside the field."""
    values, columns = signal.values, signal.grid.nx
    brightness = _quantile_of_rows(values[:, ::4], 0.95)
    if signal.masked is not None:
        brightness[signal.masked.sum(axis=1, dtype=np.uint16) > columns / 2] = np.inf
    dark = np.argsort(brightness)[:_DARK_ROWS]
    if brightness[dark[-1]] > _DARK_ROW_SHARE_OF_PEAK * peak or columns < 2 * _BLOCK_COLUMNS[0]:
        return np.zeros(columns)
    bins, bin_of = np.unique((np.arange(columns) - columns // 2) // _BIN_COLUMNS, return_inverse=True)
    profile = np.bincount(bin_of, _quantile_of_rows(values[dark].T, 0.5)) / np.bincount(bin_of)
    if np.ptp(profile) == 0:
        return np.zeros(columns)
    process = _Process(bins * _BIN_COLUMNS, signal.grid.dx_mm, (profile - profile.mean()) / profile.std())
    offsets = process.likeliest_bands() * profile.std()
    if np.ptp(offsets) > _LARGEST_SHARE_OF_PEAK * peak:
        return np.zeros(columns)
    return np.asarray((offsets - offsets.mean())[bin_of])


def _quantile_of_rows(values: Floats, share: float) -> Floats:
    """As `np.quantile`, which selects more slowly than numpy sorts."""
    ordered = np.array(values, order="C")
    ordered.sort()
    position = share * (ordered.shape[1] - 1)
    lower, upper = ordered[:, math.floor(position)], ordered[:, math.ceil(position)]
    return np.asarray(lower + (upper - lower) * (position % 1))


class _Process:
    """The variances are those of each width of block, of the noise, and of each length of radiation.

    The covariance of noise and radiation depends only on distance, and the blocks add little rank to it.
    So it is inverted as a Toeplitz matrix, and the blocks enter by Woodbury's identity.
    """

    def __init__(self, first_columns: NDArray[np.intp], column_mm: float, profile: Floats) -> None:
        apart_mm = (first_columns - first_columns[0]) * column_mm
        radiation = [np.exp(np.maximum(-0.5 * (apart_mm / mm) ** 2, -50)) for mm in _RADIATION_LENGTHS_MM]
        self._by_lag = np.array([apart_mm == 0, *radiation])
        places = [first_columns // width for width in _BLOCK_COLUMNS]
        members = [np.equal.outer(place, np.unique(place)) for place in places]
        self._blocks = np.hstack(members)
        self._width_of_block = np.repeat(np.arange(len(members)), [each.shape[1] for each in members])
        self._profile = profile
        self._inverse = np.empty((len(profile), len(profile)))

    def likeliest_bands(self) -> Floats:
        terms = len(_BLOCK_COLUMNS) + len(self._by_lag)
        start = np.full(terms, np.log(np.var(np.diff(self._profile)) + 1e-6))
        start[-1] = 0
        fit = optimize.minimize(
            lambda logarithms: self.explain(logarithms)[:2],
            start,
            jac=True,
            bounds=[(-16, 3)] * terms,
            options={"maxiter": 15, "ftol": 1e-4},
        )
        return self.explain(fit.x)[2]

    def explain(self, logarithms: Floats) -> tuple[float, Floats, Floats]:
        """For these log variances: the profile's unlikeliness, the slope of that, and the bands in it."""
        of_blocks, of_rest = (
            np.exp(logarithms[: len(_BLOCK_COLUMNS)]),
            np.exp(logarithms[len(_BLOCK_COLUMNS) :]),
        )
        inverse, blocks = self._inverse, self._blocks * np.sqrt(of_blocks)[self._width_of_block]
        log_determinant = toeplitz.invert(of_rest @ self._by_lag, inverse)
        weighted = inverse @ blocks
        core = np.eye(blocks.shape[1]) + blocks.T @ weighted
        uncertainty = np.linalg.inv(core)
        heights = uncertainty @ (self._profile @ weighted)
        bands = blocks @ heights
        pull = inverse @ (self._profile - bands)
        # The whole inverse lacks the outer products of these rows, whose sums by lag are autocorrelations.
        rows = np.vstack([np.linalg.cholesky(uncertainty).T @ weighted.T, pull])
        length = fft.next_fast_len(2 * len(pull), real=True)
        spectra = fft.rfft(rows, length)
        lacking = fft.irfft((spectra.real**2 + spectra.imag**2).sum(axis=0), length)[: len(pull)]
        by_lag = toeplitz.upper_sums(inverse) - lacking
        by_lag[1:] *= 2
        block_slopes = np.bincount(self._width_of_block, 1 - np.diag(uncertainty) - heights**2)
        misfit = (self._profile - bands) @ pull + heights @ heights
        unlikeliness = float(misfit + log_determinant + np.linalg.slogdet(core)[1])
        return unlikeliness, np.concatenate([block_slopes, of_rest * (self._by_lag @ by_lag)]), bands
