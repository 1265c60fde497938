"""Which leaf pair each point lies behind.

Pairs far enough apart hardly touch each other's pixels. So one prediction can try a change on every
fourth pair at once, and this map then tells the changes apart.
"""

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats, Mask
from epidverify.core.plan import Beam

COMB_PITCH = 4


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


def exposed_share(beam: Beam, layer_index: int = 0) -> Floats:
    """For each bank and pair, the share of the MU during which its tip stands between the jaws."""
    layer = beam.layers[layer_index]
    along, across = (beam.jaws_x_mm, beam.jaws_y_mm)[:: 1 if layer.axis == "x" else -1]
    tips_mm = np.array([layer.bank1_mm, layer.bank2_mm])
    centres_mm = (layer.boundaries_mm[:-1] + layer.boundaries_mm[1:]) / 2
    exposed = np.ones(tips_mm.shape, bool)
    for jaws_mm, places_mm in ((along, tips_mm), (across, centres_mm)):
        if jaws_mm is not None:
            exposed &= (places_mm >= jaws_mm[:, :1]) & (places_mm <= jaws_mm[:, 1:])
    return np.asarray(beam.step_mu @ (exposed[:, :-1] | exposed[:, 1:]) / beam.meterset_mu)


def pairs_in_beam(beam: Beam) -> Mask:
    """Pairs of the first layer with a leaf that at some time reaches between the jaws."""
    layer = beam.layers[0]
    along, across = (beam.jaws_x_mm, beam.jaws_y_mm)[:: 1 if layer.axis == "x" else -1]
    reaches = np.ones(layer.pairs, bool)
    if along is not None:
        reaches = np.any((layer.bank1_mm > along[:, :1] - 1) | (layer.bank2_mm < along[:, 1:] + 1), axis=0)
    if across is not None:
        reaches &= (layer.boundaries_mm[1:] > across.min()) & (layer.boundaries_mm[:-1] < across.max())
    return reaches
