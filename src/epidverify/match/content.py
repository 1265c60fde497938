"""How much a measured dose looks like a predicted one. This chooses a beam, and never judges it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from scipy.ndimage import binary_dilation

from epidverify.core.arrays import Floats, Mask
from epidverify.core.errors import EpidVerifyError
from epidverify.core.grid import Grid
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.resample import area_average

# A thumbnail is 100 kB. Shifts of one pixel, with the blur, absorb a panel that is 3 mm off.
SPACING_MM = 3.0
_GRID = Grid.centred(198.0, SPACING_MM)
_BLUR_MM = 2.5
_LIT_SHARE = 0.05
# Two shapes of unit length are this far apart if a 60 mm field moves by about 0.1 mm.
_ALIKE = 0.005
_WHOLE_SHIFTS = np.array([rows * _GRID.nx + columns for rows, columns in product((-1, 0, 1), repeat=2)])
_SHIFTS = np.array(list(product(np.linspace(-1, 1, 9), repeat=2)))
_TENTS = np.maximum(0, 1 - np.abs(_SHIFTS[:, :, None] - np.array([-1, 0, 1])))
# For each shift, in quarters of a pixel, the bilinear weights of the nine whole shifts.
_WEIGHTS = (_TENTS[:, 0, :, None] * _TENTS[:, 1, None, :]).reshape(-1, 9)


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """`lit` marks the dose and its surroundings. The rest, mostly the panel's background, is left out."""

    values: Floats
    known: Mask
    lit: Mask


Thumbnails = Mapping[Beam | StoredImage, Thumbnail | str]


def similarity(predicted: Dose, measured: Dose, absolute: bool = True) -> float:
    """1 − |P − M| / max(|P|, |M|) over the panel, at the best shift within 3 mm: 1 if equal, 0 if unrelated.

    With `absolute`, a dose 5 % off scores 0.95, which tells apart beams that differ only in MU. Without it
    only the shape counts, as it must before the panel's scale is known.
    """
    return score(thumbnail_of(predicted), thumbnail_of(measured), absolute)


class ContentSimilarity:
    """The `similarity` for `match_images`. It makes each dose once, and keeps only a thumbnail of it.

    `made` has thumbnails that were made beforehand, or why one could not be. Without `absolute`, the
    panel's scale is not known.
    """

    def __init__(
        self,
        predict: Callable[[Beam], Dose],
        measure: Callable[[StoredImage], Dose],
        absolute: bool = True,
        made: Thumbnails | None = None,
    ) -> None:
        self._predict, self._measure, self.absolute = predict, measure, absolute
        self._made = dict(made or {})

    def __call__(self, beam: Beam, image: StoredImage) -> float:
        return self.together(beam, [image])

    def together(self, beam: Beam, images: Sequence[StoredImage]) -> float:
        """The similarity of the images' sum."""
        return score(*self._pair(beam, images), self.absolute)

    def shape(self, beam: Beam, images: Sequence[StoredImage]) -> float:
        """The similarity with the level of the dose left aside."""
        return score(*self._pair(beam, images), absolute=False)

    def contrast(
        self, stretch: Beam, beam: Beam, part: StoredImage, parts: Sequence[StoredImage]
    ) -> float | None:
        """How a part differs in shape from the parts' sum, as a share of how its stretch does from the beam.

        It is 1 for an image of the stretch, and 0 for one of the whole beam. Images are compared with
        images, so the model's errors and the panel's shift cancel. None if the two predictions are alike.
        """
        (own, of_part), (whole, total) = self._pair(stretch, [part]), self._pair(beam, parts)
        counted = total.known & (total.lit | whole.lit)

        def unit(thumbnail: Thumbnail) -> Floats:
            values = thumbnail.values[counted].astype(float)
            return np.asarray(values / (float(np.linalg.norm(values)) or 1.0))

        expected, seen = unit(own) - unit(whole), unit(of_part) - unit(total)
        size = float(np.linalg.norm(expected))
        return float(seen @ expected) / size**2 if size > _ALIKE else None

    def filled(self, beam: Beam, images: Sequence[StoredImage]) -> float:
        """The predicted dose over the images', where the images show dose."""
        predicted, measured = self._pair(beam, images)
        shown = measured.lit & measured.known
        total = float(measured.values[shown].sum())
        return float(predicted.values[shown].sum()) / total if total > 0 else 0.0

    def level(self, beam: Beam, images: Sequence[StoredImage]) -> float:
        """The images' dose in the field over the predicted."""
        predicted, measured = self._pair(beam, images)
        field = predicted.lit & measured.known
        planned = float(predicted.values[field].sum())
        return float(measured.values[field].sum()) / planned if planned > 0 else 0.0

    def share(self, part: Beam, beam: Beam) -> float:
        """How much of a beam's predicted dose in the field comes from a part of it."""
        whole = self._thumbnail(beam)
        return float(self._thumbnail(part).values[whole.lit].sum() / whole.values[whole.lit].sum())

    def _pair(self, beam: Beam, images: Sequence[StoredImage]) -> tuple[Thumbnail, Thumbnail]:
        parts = [self._thumbnail(image) for image in images]
        total = reduce(lambda a, b: Thumbnail(a.values + b.values, a.known & b.known, a.lit | b.lit), parts)
        return self._thumbnail(beam), total

    def _thumbnail(self, of: Beam | StoredImage) -> Thumbnail:
        if of not in self._made:
            try:
                self._made[of] = thumbnail_of(
                    self._predict(of) if isinstance(of, Beam) else self._measure(of)
                )
            except EpidVerifyError as error:
                # The error itself would keep the image's pixels alive.
                self._made[of] = str(error)
        found = self._made[of]
        if isinstance(found, str):
            raise EpidVerifyError(found)
        return found


def thumbnail_of(dose: Dose) -> Thumbnail:
    seen = np.ones_like(dose.gy) if dose.masked is None else (~dose.masked).astype(np.float32)
    share = area_average(seen, dose.grid, _GRID, _BLUR_MM)
    values = area_average(dose.gy * seen, dose.grid, _GRID, _BLUR_MM) / np.maximum(share, 0.5)
    return Thumbnail(values, share > 0.8, binary_dilation(values > _LIT_SHARE * values.max(), iterations=2))


def score(predicted: Thumbnail, measured: Thumbnail, absolute: bool) -> float:
    counted = np.flatnonzero(measured.known & (measured.lit | predicted.lit))
    shifted = predicted.values.take(counted + _WHOLE_SHIFTS[:, None], mode="clip").astype(float)
    values = measured.values.take(counted).astype(float)
    pp = ((_WEIGHTS @ (shifted @ shifted.T)) * _WEIGHTS).sum(axis=1)
    pm, mm = _WEIGHTS @ (shifted @ values), float(values @ values)
    if mm == 0 or pp.min() <= 0:
        return 0.0
    squared = (pp - 2 * pm + mm) / np.maximum(pp, mm) if absolute else 2 - 2 * pm / np.sqrt(pp * mm)
    return float(max(0.0, 1 - np.sqrt(max(squared.min(), 0.0))))
