"""Read-out bands: each amplifier adds its own drifting offset to a block of columns.

The offsets grow with exposure time, so they matter most in beams of many MU and little dose. The darkest
rows hold them on top of scattered radiation. Radiation is smooth, while the offsets step exactly between
two columns, so a Gaussian process with a term for each tells them apart. The image itself sets the size
of every term, and a panel without bands is left as it is.
"""

import math

import numpy as np
from scipy import linalg, optimize

from epidverify.core.arrays import Floats
from epidverify.core.planes import Signal

# Amplifiers serve 64 or 128 columns, counted from the panel's centre.
_BLOCK_COLUMNS = (128, 64)
_BIN_COLUMNS = 4
_RADIATION_LENGTHS_MM = (1.5, 8.0, 40.0)
_DARK_ROWS = 48
_DARK_ROW_SHARE_OF_PEAK = 0.4
_LARGEST_SHARE_OF_PEAK = 0.2
# Of each term, for a profile of variance 1. Their ratio keeps the covariance's condition number below 1e12.
_LOG_VARIANCE_BOUNDS = (-16, 3)


def band_offsets(signal: Signal, peak: float) -> Floats:
    """Each column's offset, about their mean. All zero where no rows lie outside the field."""
    values, columns = signal.values, signal.grid.nx
    brightness = _quantile_of_rows(values[:, ::4], 0.95)
    if signal.masked is not None:
        brightness[signal.masked.sum(axis=1, dtype=np.uint16) > columns / 2] = np.inf
    dark = np.argsort(brightness)[:_DARK_ROWS]
    if brightness[dark[-1]] > _DARK_ROW_SHARE_OF_PEAK * peak or columns < 2 * _BLOCK_COLUMNS[0]:
        return np.zeros(columns)
    # As many bins on either side of the centre: an odd last column joins the bin before it.
    half = math.ceil(columns // 2 / _BIN_COLUMNS)
    bin_of = np.minimum((np.arange(columns) - columns // 2) // _BIN_COLUMNS + half, 2 * half - 1)
    profile = np.bincount(bin_of, _quantile_of_rows(values[dark].T, 0.5)) / np.bincount(bin_of)
    if np.ptp(profile) == 0:
        return np.zeros(columns)
    process = _Process((profile - profile.mean()) / profile.std(), signal.grid.dx_mm)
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

    The covariance is its own mirror image about the panel's centre. So the even and the odd part of the
    profile are independent, and two factorisations of half the size take a quarter of the time of one.
    """

    def __init__(self, profile: Floats, column_mm: float) -> None:
        left, right = np.split(profile, 2)
        self._parts = np.array([right + left[::-1], right - left[::-1]]) / math.sqrt(2)
        self._noise_guess = np.var(np.diff(profile)) + 1e-6
        bins = np.arange(len(right))
        places = [bins * _BIN_COLUMNS // width for width in _BLOCK_COLUMNS]
        # Indexed by term, by part, and by two bins. No block reaches across the centre.
        self._terms = np.empty((len(places) + 1 + len(_RADIATION_LENGTHS_MM), 2, len(bins), len(bins)))
        for term, place in zip(self._terms, [*places, bins], strict=False):
            term[:] = np.equal.outer(place, place)
        apart_mm = np.arange(len(profile)) * _BIN_COLUMNS * column_mm
        for term, mm in zip(self._terms[len(places) + 1 :], _RADIATION_LENGTHS_MM, strict=True):
            by_lag = np.exp(np.maximum(-0.5 * (apart_mm / mm) ** 2, -50))
            same_side = linalg.toeplitz(by_lag[: len(bins)])
            across = linalg.hankel(by_lag[1 : len(bins) + 1], by_lag[len(bins) :])
            term[0], term[1] = same_side + across, same_side - across

    def likeliest_bands(self) -> Floats:
        start = np.full(len(self._terms), np.log(self._noise_guess))
        start[-1] = 0
        fit = optimize.minimize(
            lambda logarithms: self.explain(logarithms)[:2],
            start,
            jac=True,
            bounds=[_LOG_VARIANCE_BOUNDS] * len(start),
            options={"maxiter": 15, "ftol": 1e-4},
        )
        return self.explain(fit.x)[2]

    def explain(self, logarithms: Floats) -> tuple[float, Floats, Floats]:
        """For these log variances: twice the negative log-likelihood, its gradient, and the bands."""
        variances, terms = np.exp(logarithms), self._terms.reshape(len(logarithms), -1)
        matrices = (variances @ terms).reshape(self._terms.shape[1:])
        deviance, solved = 0.0, np.empty_like(self._parts)
        for matrix, part, solution in zip(matrices, self._parts, solved, strict=True):
            root = linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
            solution[:] = linalg.cho_solve((root, True), part, check_finite=False)
            deviance += part @ solution + 2 * np.log(root.diagonal()).sum()
            # The terms are symmetric, so one triangle of the inverse, doubled, stands for both.
            triangle = linalg.lapack.dpotri(root, lower=True, overwrite_c=True)[0].T
            np.fill_diagonal(triangle, triangle.diagonal() / 2)
            matrix[:] = 2 * triangle - np.outer(solution, solution)
        blocks = slice(len(_BLOCK_COLUMNS))
        even, odd = variances[blocks] @ (self._terms[blocks, 0] @ solved.T).transpose(2, 0, 1)
        bands = np.concatenate([(even - odd)[::-1], even + odd]) / math.sqrt(2)
        return float(deviance), variances * (terms @ matrices.ravel()), bands
