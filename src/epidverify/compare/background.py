"""The background that the panel's dark signal adds to an image, found where the beam is shielded.

The dark signal drifts, in the whole panel and in single columns. The converter finds the part that steps
between read-out blocks, but only the plan can tell the rest from scattered radiation.
"""

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats
from epidverify.core.planes import Dose

# The drift's SD as a share of the open beam's dose, from a real aS1200's images of several months.
DARK_DRIFT = 3e-4
# The shielded places are the quarter of the panel with the least planned dose, if that is under this share.
_SHIELDED_QUANTILE, _SHIELDED_SHARE = 0.25, 0.08
# The model of scatter errs there by at least this share of the maximum.
_MODEL_SHARE = 0.001
# A column is read in the rows that have under this share of the maximum from end to end.
_DARK_ROW_SHARE, _FEWEST_DARK_ROWS = 0.4, 8
# The model's errors in those rows are smoother than this.
_SMOOTH_MM = 15.0
_STRIDE = 4


def background_gy(predicted: Dose, measured: Dose, open_gy: float, most_percent: float) -> Floats:
    """What to subtract from each column of the measured dose, whose points must be among the predicted ones.

    `open_gy` is the dose of the beam's MU in an open field. The background counts only in a beam that is
    faint against it, and fades to 0 in others. A level over `most_percent` of it is radiation, and stays.
    """
    peak_gy, most_gy = float(predicted.gy.max()), open_gy * most_percent / 100
    planned = predicted.gy[predicted.grid.place_of(measured.grid)][::_STRIDE]
    excess = measured.gy[::_STRIDE] - planned
    known = np.ones(excess.shape, bool) if measured.masked is None else ~measured.masked[::_STRIDE]
    none = np.zeros(measured.grid.nx, np.float32)
    sparse = known & (np.arange(measured.grid.nx) % _STRIDE == 0)
    if not sparse.any():
        return none
    highest_gy = np.quantile(planned[sparse], _SHIELDED_QUANTILE)
    low_gy, level_gy, high_gy = np.quantile(excess[sparse & (planned <= highest_gy)], (0.16, 0.5, 0.84))
    if highest_gy > _SHIELDED_SHARE * peak_gy or abs(level_gy) > most_gy:
        return none
    # The share of the excess that is likely to be drift, and not an error of the model.
    drift_gy, error_gy = DARK_DRIFT * open_gy, np.hypot(_MODEL_SHARE * peak_gy, (high_gy - low_gy) / 2)
    share = drift_gy**2 / (drift_gy**2 + error_gy**2)
    dark = np.maximum(planned, planned + excess).max(axis=1) < _DARK_ROW_SHARE * peak_gy
    dark &= known.mean(axis=1) > 0.9
    columns_gy = none
    if dark.sum() >= _FEWEST_DARK_ROWS:
        by_column = np.median(excess[dark], axis=0)
        columns_gy = by_column - ndimage.gaussian_filter1d(by_column, _SMOOTH_MM / measured.grid.dx_mm)
        columns_gy = columns_gy.clip(-drift_gy, drift_gy)
    return np.asarray(np.clip(share * (level_gy + columns_gy), -most_gy, most_gy), np.float32)
