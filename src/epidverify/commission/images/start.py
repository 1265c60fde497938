"""A first guess of the panel's gain and offset, near enough for Gauss-Newton."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from epidverify.commission.images.forward import OWN, Expected
from epidverify.commission.images.observation import SPACING_MM, Observation
from epidverify.commission.images.parameters import GAIN, Models
from epidverify.core.arrays import Floats

_SEARCH_PIXELS = 4


def first_guess(observations: Sequence[Observation], prior: Models) -> Models:
    gains, shifts_mm = [], []
    for observation in observations:
        expected = Expected.of(observation, prior, np.zeros(len(OWN))).image
        gains.append(observation.image.sum() / expected.sum())
        shifts_mm.append(_shift_mm(observation.image, expected))
    x_mm, y_mm = np.median(shifts_mm, axis=0)
    return prior.with_values(
        [
            (GAIN, prior.value(GAIN) * float(np.median(gains))),
            (("offset", "x_mm", 0), prior.offset.x_mm[0] + x_mm),
            (("offset", "y_mm", 0), prior.offset.y_mm[0] + y_mm),
        ]
    )


def _shift_mm(measured: Floats, expected: Floats) -> tuple[float, float]:
    """How far the measured edges lie from the expected ones, along x and y."""
    steps = np.arange(-_SEARCH_PIXELS, _SEARCH_PIXELS + 0.1, 0.25)
    shifts = []
    for axis in (0, 1):
        seen, wanted = np.gradient(measured.sum(axis=axis)), np.gradient(expected.sum(axis=axis))
        agreement = [seen @ ndimage.shift(wanted, step) for step in steps]
        shifts.append(float(steps[np.argmax(agreement)]) * SPACING_MM if np.ptp(agreement) > 0 else 0.0)
    return shifts[0], shifts[1]


def panel_rotation_deg(observations: Sequence[Observation], models: Models) -> float:
    """The turn that the images share, from a linear fit of each to its model and that model's slopes."""
    turns_deg = []
    for observation in observations:
        expected = Expected.of(observation, models, np.zeros(len(OWN))).image
        model, measured = (ndimage.gaussian_filter(values, 1.0) for values in (expected, observation.image))
        slope_y, slope_x = np.gradient(model, SPACING_MM)
        turning = observation.grid.y_mm[:, None] * slope_x - observation.grid.x_mm * slope_y
        terms = (turning, slope_x, slope_y, model, ndimage.laplace(model), np.ones_like(model))
        design = np.column_stack([observation.at_points(term) for term in terms])
        turns_deg.append(np.degrees(np.linalg.lstsq(design, observation.at_points(measured))[0][0]))
    return float(np.median(turns_deg))
