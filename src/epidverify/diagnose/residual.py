"""What a trial delivery leaves of the measurement, beyond the usual errors of linac and model."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, ndimage, optimize

from epidverify.core.arrays import Floats
from epidverify.diagnose.causes import GAP, delivered
from epidverify.diagnose.effects import GAP_STEP_MM
from epidverify.diagnose.fit_data import SPACING_MM, FitData
from epidverify.diagnose.selection import SIGMAS

# About as far as gamma looks for a match.
_BLUR_MM = 2.5
# The usual effects together reach 2 to 4 % in patients' beams and open fields, and 9 % in a picket fence.
_USUAL_PERCENT, MOST_DIFFICULTY = 3.0, 3.0


@dataclass(frozen=True, eq=False)
class Residual:
    """`weighted` is at the fit's points, and `misfit_percent` is its RMS.

    The rest are of the blurred residual: its mean size in % of the dose, where that exceeds half its maximum,
    and its peak in % of the maximum, at `place_mm`.
    """

    weighted: Floats
    misfit_percent: float
    mean_percent: float
    peak_percent: float
    place_mm: tuple[float, float]


def residual_of(data: FitData, difference: Floats, usual_effects: Floats) -> Residual:
    """Each usual effect may take up to three sigma of the weighted `difference`, and no more."""
    products = usual_effects.astype(float) @ usual_effects.T
    # The small diagonal keeps alike effects apart.
    root = linalg.cholesky(products + np.eye(len(products)) * (1e-4 + 1e-6 * np.diagonal(products).mean()))
    target = linalg.solve_triangular(root, usual_effects @ difference, trans="T")
    left = difference - optimize.lsq_linear(root, target, (-SIGMAS, SIGMAS), method="bvls").x @ usual_effects
    planned_gy = data.planned_gy.ravel()[data.points]
    count, gy, dose_gy = (
        _blurred(data, each) for each in (np.ones_like(left), left / data.weights, planned_gy)
    )
    high, peak = planned_gy > planned_gy.max() / 2, int(np.abs(gy / count).argmax())
    return Residual(
        weighted=left,
        misfit_percent=100 * float(np.sqrt(np.mean(left**2))),
        mean_percent=100 * float(np.abs(gy[high] / dose_gy[high]).mean()),
        peak_percent=100 * float(gy[peak] / count[peak]) / data.peak_gy,
        place_mm=(float(data.places_mm[0][peak]), float(data.places_mm[1][peak])),
    )


def gap_percent_per_mm(data: FitData) -> float:
    """How much the dose rises with the leaf gap, where it exceeds half its maximum."""
    if not data.beam.layers:
        return 0.0
    high, wider_gy = (
        data.planned_gy > data.planned_gy.max() / 2,
        data.dose(delivered(data.beam, {GAP: GAP_STEP_MM})),
    )
    return 100 * float(np.median(wider_gy[high] / data.planned_gy[high]) - 1) / GAP_STEP_MM


def difficulty(usual_effects: Floats) -> float:
    """How many times more than in a typical beam the usual errors show in this one, as in narrow slits."""
    percent = 100 * float(np.sqrt(np.sum(usual_effects**2) / usual_effects.shape[1]))
    return min(max(percent / _USUAL_PERCENT, 1), MOST_DIFFICULTY)


def _blurred(data: FitData, values: Floats) -> Floats:
    image = np.zeros(data.grid.shape)
    image.flat[data.points] = values
    return np.asarray(ndimage.gaussian_filter(image, _BLUR_MM / SPACING_MM).flat[data.points])
