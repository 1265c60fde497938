"""What is added to the analytic dose of an image, because the panel does not see the beam as water does.

An image cannot show which part of its signal came through the leaves, or at which gantry angle. The plan can.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats
from epidverify.core.planes import Dose

# The leakage is read where the correction is large, and there in the quarter where it is the largest share.
_LARGE_SHARE, _LEAKAGE_QUANTILE = 0.5, 0.75
# More than this is no leakage, but an opening that the plan lacks.
_MOST_LEVEL = 1.25
_STRIDE = 4
# Over two pixels to each side, which keeps the pixels' noise down.
_CURVATURE = np.array([1, 0, -2, 0, 1]) / 4


def corrected(analytic: Dose, predicted: Dose, panel_view: Dose, sag_mm2: tuple[float, float]) -> Dose:
    """The dose in water. The analytic dose's points must be among those of the two predictions.

    `sag_mm2` is the variance of the panel's position during the beam, in x and y.
    """
    gy = analytic.gy + _missed_gy(analytic, predicted, panel_view)
    for axis, variance, spacing_mm in zip(
        (1, 0), sag_mm2, (analytic.grid.dx_mm, analytic.grid.dy_mm), strict=True
    ):
        if variance:
            gy -= (
                variance
                / 2
                / spacing_mm**2
                * ndimage.correlate1d(analytic.gy, _CURVATURE, axis, mode="nearest")
            )
    return replace(analytic, gy=gy)


def _missed_gy(analytic: Dose, predicted: Dose, panel_view: Dose) -> Floats:
    """The predicted dose less the panel's view of it.

    It follows the level of the measured leakage, so that an error of output reaches the dose whole. Where the
    leakage lies only under the field, a wider gap raises that level too, so it is then followed halfway.
    """
    place = predicted.grid.place_of(analytic.grid)
    seen_gy = panel_view.gy[place]
    missed_gy: Floats = predicted.gy[place] - seen_gy
    missed, seen, measured = (gy[::_STRIDE, ::_STRIDE] for gy in (missed_gy, seen_gy, analytic.gy))
    is_large = (missed > _LARGE_SHARE * max(missed.max(), 0)) & (seen > 0)
    if analytic.masked is not None:
        is_large &= ~analytic.masked[::_STRIDE, ::_STRIDE]
    if not is_large.any():
        return missed_gy
    shares, levels = missed[is_large] / seen[is_large], measured[is_large] / seen[is_large]
    is_leakage = shares >= np.quantile(shares, _LEAKAGE_QUANTILE)
    level = np.clip(np.median(levels[is_leakage]), 0, _MOST_LEVEL)
    followed = 1 / (1 + np.median(seen[is_large][is_leakage]) / seen.max())
    return missed_gy * float(1 + followed * (level - 1))
