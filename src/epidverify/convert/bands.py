"""Read-out bands: each amplifier adds its own drifting offset to a block of columns.

The offsets grow with exposure time, so they matter most in beams of many MU and little dose. The darkest
rows hold them on top of scattered radiation. Radiation is smooth, while the offsets step exactly between
two columns, so a Gaussian process with a term for each tells them apart. The image itself sets the size
of every term, and a panel without bands is left as it is.
"""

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


def band_offsets(signal: Signal, peak: float) -> Floats:
    """Each column's offset, about their mean. All zero where no rows lie outside the field."""
    values, columns = signal.values, signal.grid.nx
    brightness = np.quantile(values[:, ::4], 0.95, axis=1)
    if signal.masked is not None:
        brightness[signal.masked.mean(axis=1) > 0.5] = np.inf
    dark = np.argsort(brightness)[:_DARK_ROWS]
    if brightness[dark[-1]] > _DARK_ROW_SHARE_OF_PEAK * peak or columns < 2 * _BLOCK_COLUMNS[0]:
        return np.zeros(columns)
    bins, bin_of = np.unique((np.arange(columns) - columns // 2) // _BIN_COLUMNS, return_inverse=True)
    profile = np.bincount(bin_of, np.median(values[dark], axis=0)) / np.bincount(bin_of)
    if np.ptp(profile) == 0:
        return np.zeros(columns)
    first_columns = bins * _BIN_COLUMNS
    apart_mm = (first_columns[:, None] - first_columns) * signal.grid.dx_mm
    blocks = [np.equal.outer(first_columns // width, first_columns // width) for width in _BLOCK_COLUMNS]
    radiation = [np.exp(-0.5 * (apart_mm / length_mm) ** 2) for length_mm in _RADIATION_LENGTHS_MM]
    terms = np.array([*blocks, np.eye(len(bins)), *radiation])
    standardised = (profile - profile.mean()) / profile.std()
    covariances = terms * _likeliest_variances(terms, standardised)[:, None, None]
    of_bands = covariances[: len(blocks)].sum(axis=0)
    offsets = of_bands @ np.linalg.solve(covariances.sum(axis=0), standardised) * profile.std()
    if np.ptp(offsets) > _LARGEST_SHARE_OF_PEAK * peak:
        return np.zeros(columns)
    return np.asarray((offsets - offsets.mean())[bin_of])


def _likeliest_variances(terms: Floats, profile: Floats) -> Floats:
    flat = terms.reshape(len(terms), -1)

    def unlikeliness(logarithms: Floats) -> tuple[float, Floats]:
        variances = np.exp(logarithms)
        root = linalg.cho_factor((variances @ flat).reshape(terms.shape[1:]))
        inverse = linalg.cho_solve(root, np.eye(len(profile)))
        pull = inverse @ profile
        slope = variances * (flat @ (inverse - np.outer(pull, pull)).ravel())
        return float(profile @ pull + 2 * np.log(np.diag(root[0])).sum()), slope

    start = np.full(len(terms), np.log(np.var(np.diff(profile)) + 1e-6))
    start[-1] = 0
    bounds = [(-16, 3)] * len(terms)
    fit = optimize.minimize(
        unlikeliness, start, jac=True, bounds=bounds, options={"maxiter": 15, "ftol": 1e-4}
    )
    return np.asarray(np.exp(fit.x))
