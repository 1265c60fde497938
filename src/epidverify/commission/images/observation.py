"""One commissioning image, reduced to the points that the fit uses."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from epidverify.convert.bad_pixels import robust_peak
from epidverify.convert.cleaning import CleanImage
from epidverify.convert.dark_level import dark_level
from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.plan import Beam
from epidverify.machine.offset import delivery_harmonics
from epidverify.machine.panel import PanelModel

# Image and model are blurred alike, about as much as water blurs, so that a coarse grid loses nothing.
SPACING_MM = 1.5
BLUR_MM = 1.0
# Neighbouring pixels err together, so an image counts as this many independent readings.
_READINGS_IN_FIELD, _READINGS_OUTSIDE = 400, 100
_MOST_POINTS = 8_000


@dataclass(frozen=True, eq=False)
class Observation:
    """`measured` is the signal at the flat indices `points` of `grid`. Squared `weights` count readings."""

    beam: Beam
    acquisition: Acquisition
    pixels: Grid
    grid: Grid
    image: Floats
    points: NDArray[np.intp]
    weights: Floats
    peak: float
    harmonics: Floats

    @property
    def measured(self) -> Floats:
        return self.at_points(self.image)

    @property
    def set_up(self) -> Hashable:
        """Equal for images that should differ only in level."""
        shares = (self.beam.cumulative_mu / self.beam.meterset_mu).round(4)
        angles = self.harmonics.round(2) + 0.0
        return aperture_of(self.beam), shares.tobytes(), angles.tobytes(), self.pixels

    def at_points(self, values: Floats) -> Floats:
        return values.ravel()[self.points]


def aperture_of(beam: Beam) -> bytes:
    """Equal for beams that differ only in MU and gantry angle."""
    banks = (bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm))
    tracks = (beam.collimator_deg, beam.jaws_x_mm, beam.jaws_y_mm, *banks)
    return b"".join((track.round(1) + 0.0).tobytes() for track in tracks if track is not None)


def observe(
    beam: Beam, acquisition: Acquisition, cleaned: CleanImage, panel: PanelModel, repeats: int
) -> Observation:
    """`repeats` images of one aperture share the model's errors, so together they count as one."""
    signal = cleaned.rebinned(SPACING_MM, panel.rotation_deg, blur_mm=BLUR_MM)
    peak = max(robust_peak(signal.values), float(np.quantile(signal.values, 0.9999)))
    usable = np.zeros(signal.grid.shape, bool)
    usable[2:-2, 2:-2] = True
    if signal.masked is not None:
        usable &= ~ndimage.binary_dilation(signal.masked, iterations=2)
    in_field = ndimage.binary_dilation(signal.values > 0.1 * peak, iterations=3)
    random = np.random.default_rng(0)
    points, weights = [], []
    for region, readings, most in (
        (in_field, _READINGS_IN_FIELD, _MOST_POINTS),
        (~in_field, _READINGS_OUTSIDE, _MOST_POINTS // 4),
    ):
        chosen = np.sort(random.permutation(np.flatnonzero(region & usable))[:most])
        points.append(chosen)
        share = min(1.0, readings / repeats / max(len(chosen), 1))
        weights.append(np.full(len(chosen), np.sqrt(share), np.float32))
    image = panel.without_pixel_ghosting(signal.values - dark_level(cleaned, panel, acquisition), acquisition)
    return Observation(
        beam=beam,
        acquisition=acquisition,
        pixels=cleaned.signal.grid,
        grid=signal.grid,
        image=image / float(panel.kept(np.array(beam.meterset_mu))),
        points=np.concatenate(points),
        weights=np.concatenate(weights),
        peak=peak,
        harmonics=delivery_harmonics(beam, acquisition),
    )
