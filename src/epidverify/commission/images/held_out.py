"""How far the diagnosis strays on faultless images that the model was not fitted to."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from epidverify.commission.images.pairing import Pair
from epidverify.commission.images.parameters import Models
from epidverify.commission.images.solver import Solution
from epidverify.compare.diagnosis.causes import Cause
from epidverify.compare.diagnosis.inference import Reading
from epidverify.compare.diagnosis.scene import Scene
from epidverify.compare.diagnosis.search import plain_readings
from epidverify.compare.diagnosis.selection import SPREAD_FIELDS, usual
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.core.errors import ComparisonError
from epidverify.core.progress import Progress
from epidverify.machine.spread import Spread
from epidverify.predict.dose import field_grid, predict_dose

_MOST_APERTURES = 6
# The typical spread counts as this many images, and the result stays within this factor of it.
_TYPICAL_WEIGHT, _RANGE = 3, (0.8, 3.0)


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
    chosen = [
        apertures[i] for i in np.unique(np.linspace(0, len(apertures) - 1, _MOST_APERTURES).astype(int))
    ]
    excess: dict[str, list[float]] = defaultdict(list)
    for done, group in enumerate(chosen):
        progress("Trying held-out images", done, len(chosen))
        pair = pairs[group[-1]]
        for name, variance in _excess(_readings(pair, cleaned[pair], solution.without(group)), typical):
            excess[name].append(variance)
    found = {name: _blended(getattr(typical, name), variances) for name, variances in excess.items()}
    return Spread.model_validate(found | {"held_out_images": len(chosen)})


def _readings(pair: Pair, image: CleanImage, models: Models) -> dict[Cause, Reading]:
    beam, acquisition = pair.beam, pair.image.acquisition
    x_mm, y_mm = models.offset.during(beam, acquisition)
    measured = AnalyticConverter(models.beam, models.panel).dose_of(image, acquisition).shifted(-x_mm, -y_mm)
    predicted = predict_dose(beam, models.beam, field_grid(beam))
    try:
        return plain_readings(Scene.of(beam, models.beam, predicted, measured), Spread())
    except ComparisonError:
        return {}


def _excess(readings: dict[Cause, Reading], typical: Spread) -> Iterable[tuple[str, float]]:
    """For each spread that this image can show: the variance that its errors suggest."""
    suggested = defaultdict(list)
    for cause, reading in readings.items():
        if reading.sigma < 2 * usual(cause, typical):
            suggested[SPREAD_FIELDS[cause.kind]].append(
                (reading.sigmas_from_zero * usual(cause, typical)) ** 2
            )
    return ((name, float(np.mean(variances))) for name, variances in suggested.items())


def _blended(typical: float, variances: list[float]) -> float:
    # An image that alone fixed some value errs grossly once it is left out, which the final model does not.
    capped = np.minimum(variances, (_RANGE[1] * typical) ** 2)
    sigma = np.sqrt((_TYPICAL_WEIGHT * typical**2 + capped.sum()) / (_TYPICAL_WEIGHT + len(capped)))
    return round(max(float(sigma), _RANGE[0] * typical), 3)
