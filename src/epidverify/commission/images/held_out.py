"""How far the diagnosis strays on faultless images that the model was not fitted to."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from epidverify.commission.images.pairing import Pair
from epidverify.commission.images.parameters import Models
from epidverify.commission.images.solver import Solution
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.core.errors import ComparisonError
from epidverify.core.progress import Progress
from epidverify.core.threads import thread_pool
from epidverify.diagnose.causes import Cause
from epidverify.diagnose.fit_data import FitData
from epidverify.diagnose.regression import SPREAD_FIELDS, FittedSize, spread_of
from epidverify.diagnose.search import plain_readings
from epidverify.machine.spread import Spread
from epidverify.predict.dose import field_grid, predict_dose

_MOST_APERTURES = 12
# The typical spread counts as this many images, and the result stays within these factors of it.
_TYPICAL_WEIGHT, _LEAST, _MOST = 2, 0.5, 3.0
# Positions vary mostly from one day to the next, which one day's images cannot show. And open fields cannot
# show the error of output in modulated beams, which reaches 1.5 % on the virtual linacs.
_LEAST_BY_NAME = dict.fromkeys(("leaf_offset_mm", "jaw_mm", "shift_mm", "leaf_mm"), 0.8) | {
    "output_percent": 1.0
}


def held_out_spread(
    cleaned: Mapping[Pair, CleanImage],
    apertures: Sequence[Sequence[int]],
    solution: Solution,
    progress: Progress,
) -> Spread:
    """`apertures` groups the fitted images, by their place in `cleaned`. Each group is left out in turn."""
    typical, pairs = Spread(), list(cleaned)
    if len(apertures) < 3:
        return typical
    # The largest field alone fixes the response far off axis. Without it, the model would be extrapolated.
    apertures = sorted(apertures, key=lambda group: _lit_area_mm2(cleaned[pairs[group[0]]]))[:-1]
    chosen = [
        apertures[i] for i in np.unique(np.linspace(0, len(apertures) - 1, _MOST_APERTURES).astype(int))
    ]
    excess: dict[str, list[float]] = defaultdict(list)

    def held_out(group: Sequence[int]) -> dict[Cause, FittedSize]:
        return _readings(pairs[group[-1]], cleaned[pairs[group[-1]]], solution.without(group))

    with thread_pool() as pool:
        for done, readings in enumerate([pool.submit(held_out, group) for group in chosen]):
            progress("Trying held-out images", done, len(chosen))
            for name, variance in _excess(readings.result(), typical):
                excess[name].append(variance)
    found = {name: _blended(name, variances) for name, variances in excess.items()}
    return Spread.model_validate(found | {"held_out_images": len(chosen)})


def _lit_area_mm2(image: CleanImage) -> float:
    grid = image.signal.grid
    return np.count_nonzero(image.signal.values > 0.25 * image.peak) * grid.dx_mm * grid.dy_mm


def _readings(pair: Pair, image: CleanImage, models: Models) -> dict[Cause, FittedSize]:
    beam, acquisition = pair.beam, pair.image.acquisition
    x_mm, y_mm = models.offset.during(beam, acquisition)
    measured = AnalyticConverter(models.beam, models.panel).dose_of(image, acquisition).shifted(-x_mm, -y_mm)
    seen = models.panel.seen(models.beam, beam.meterset_mu)
    predicted = predict_dose(beam, seen, field_grid(beam))
    try:
        return plain_readings(FitData.of(beam, seen, predicted, measured, models.offset), Spread())
    except ComparisonError:
        return {}


def _excess(readings: dict[Cause, FittedSize], typical: Spread) -> Iterable[tuple[str, float]]:
    """For each spread that this image can show: the variance that its errors suggest."""
    suggested = defaultdict(list)
    for cause, reading in readings.items():
        if reading.sigma < 2 * spread_of(cause, typical):
            suggested[SPREAD_FIELDS[cause.kind]].append(
                (reading.sigmas_from_zero * spread_of(cause, typical)) ** 2
            )
    return ((name, float(np.mean(variances))) for name, variances in suggested.items())


def _blended(name: str, variances: list[float]) -> float:
    typical, least = getattr(Spread(), name), _LEAST_BY_NAME.get(name, _LEAST)
    # An image that alone fixed some value errs grossly once it is left out, which the final model does not.
    capped = np.minimum(variances, (_MOST * typical) ** 2)
    sigma = np.sqrt((_TYPICAL_WEIGHT * typical**2 + capped.sum()) / (_TYPICAL_WEIGHT + len(capped)))
    return round(max(float(sigma), float(least * typical)), 3)
