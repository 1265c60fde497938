"""What is read from the images before Gauss-Newton: a first gain and offset, rotation and ghosting."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from epidverify.commission.images.forward import OWN, Expected
from epidverify.commission.images.observation import SPACING_MM, Observation
from epidverify.commission.images.parameters import GAIN, Models
from epidverify.core.arrays import Floats
from epidverify.machine.panel import MOST_GHOSTING_MU, ghosting_shape

_SEARCH_PIXELS = 4
# About that between 25 and 100 MU.
_LEAST_GHOSTING_RANGE = 0.03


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


def ghosting_mu(observations: Sequence[Observation]) -> float | None:
    """From one open field that was given few and many MU on one day. None without such a series."""
    series = defaultdict(list)
    for each in (each for each in observations if not each.beam.is_modulated):
        series[each.set_up, each.acquisition.taken_at and each.acquisition.taken_at.date()].append(each)

    def shapes(members: list[Observation]) -> Floats:
        return ghosting_shape(np.array([each.beam.meterset_mu for each in members]))

    widest = max(series.values(), key=lambda members: np.ptp(shapes(members)), default=[])
    if not widest or np.ptp(shapes(widest)) < _LEAST_GHOSTING_RANGE:
        return None
    in_field = widest[0].image > 0.8 * widest[0].peak
    per_mu = [each.image[in_field].mean() / each.beam.meterset_mu for each in widest]
    slope, at_calibration = np.polyfit(shapes(widest), per_mu, 1)
    return float(np.clip(-slope / at_calibration, 0, MOST_GHOSTING_MU))
