"""Which leaf pair each point lies behind.

Pairs far enough apart hardly touch each other's pixels. So one prediction can try a change on every
fourth pair at once, and this map then tells the changes apart.
"""

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats, Mask
from epidverify.core.plan import Beam

COMB_PITCH = 4
_TOUCH_MM = 1e-6


def comb(pairs: int, tooth: int) -> NDArray[np.intp]:
    """The pairs, counted from 0, that the prediction numbered `tooth` changes."""
    return np.arange(tooth, pairs, COMB_PITCH)


def collimator_frame_mm(beam: Beam, x_mm: Floats, y_mm: Floats) -> tuple[Floats, Floats]:
    angle = np.radians(beam.mean_over_mu(beam.collimator_deg))
    return x_mm * np.cos(angle) + y_mm * np.sin(angle), y_mm * np.cos(angle) - x_mm * np.sin(angle)


def nearest_pair(
    beam: Beam, pairs: NDArray[np.intp], x_mm: Floats, y_mm: Floats, layer_index: int = 0
) -> NDArray[np.intp]:
    """For each point of the gantry frame, the nearest of these pairs."""
    layer = beam.layers[layer_index]
    across_mm = collimator_frame_mm(beam, x_mm, y_mm)[1 if layer.axis == "x" else 0]
    centres_mm = (layer.boundaries_mm[pairs] + layer.boundaries_mm[pairs + 1]) / 2
    return pairs[np.searchsorted((centres_mm[:-1] + centres_mm[1:]) / 2, across_mm)]


def pairs_in_beam(beam: Beam) -> Mask:
    """Pairs of the first layer with a leaf that at some time reaches between the jaws."""
    layer, (along, across) = beam.layers[0], jaws_along_and_across(beam)
    endless_mm = np.full_like(layer.bank1_mm, np.inf)
    reaches = _between(along, -endless_mm, layer.bank1_mm + 1) | _between(
        along, layer.bank2_mm - 1, endless_mm
    )
    beside_mm = layer.boundaries_mm[:-1] + _TOUCH_MM, layer.boundaries_mm[1:] - _TOUCH_MM
    return np.asarray(np.any(reaches & _between(across, *beside_mm), axis=0))


def jaws_along_and_across(beam: Beam, layer_index: int = 0) -> tuple[Floats | None, Floats | None]:
    """The jaws that move as this layer's leaves do, and the others."""
    x_mm, y_mm = beam.jaws_x_mm, beam.jaws_y_mm
    return (x_mm, y_mm) if beam.layers[layer_index].axis == "x" else (y_mm, x_mm)


def _between(jaws_mm: Floats | None, low_mm: Floats, high_mm: Floats) -> Mask:
    """At each control point, whether any of the span from `low_mm` to `high_mm` lies between the jaws."""
    if jaws_mm is None:
        return np.ones(low_mm.shape, bool)
    return np.asarray((high_mm >= jaws_mm[:, :1]) & (low_mm <= jaws_mm[:, 1:]))
