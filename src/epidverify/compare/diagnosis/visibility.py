"""Which leaves an image can show. A leaf that is hidden is not judged."""

import numpy as np

from epidverify.core.arrays import Floats, Mask
from epidverify.core.openings import CLOSED_GAP_MM
from epidverify.core.plan import Beam, LeafLayer
from epidverify.predict.leaf_map import jaws_along_and_across

# A tip this far behind the other layer's still lies in its penumbra.
_LEVEL_MM = 1.0


def visible_share(beam: Beam, layer_index: int = 0) -> Floats:
    """For each bank and pair, the share of the MU during which its tip borders the beam.

    That is while the pair is open, and the tip stands between the jaws and in the other layer's opening.
    """
    layer, (along, across) = beam.layers[layer_index], jaws_along_and_across(beam, layer_index)
    tips_mm = np.array([layer.bank1_mm, layer.bank2_mm])
    visible = np.broadcast_to(_is_open(layer), tips_mm.shape).copy()
    for jaws_mm, place_mm in (
        (along, tips_mm),
        (across, (layer.boundaries_mm[:-1] + layer.boundaries_mm[1:]) / 2),
    ):
        if jaws_mm is not None:
            visible &= (place_mm >= jaws_mm[:, :1]) & (place_mm <= jaws_mm[:, 1:])
    for other in (other for other in beam.layers if other is not layer):
        visible &= _in_opening(tips_mm, layer, other)
    return np.asarray(beam.step_mu @ (visible[:, :-1] | visible[:, 1:]) / beam.meterset_mu)


def _is_open(layer: LeafLayer) -> Mask:
    return np.asarray(layer.bank2_mm - layer.bank1_mm > CLOSED_GAP_MM)


def _in_opening(tips_mm: Floats, layer: LeafLayer, other: LeafLayer) -> Mask:
    """Whether either of the other layer's pairs that overlap a leaf is open at its tip."""
    found, quarter_mm = np.zeros(tips_mm.shape, bool), np.diff(layer.boundaries_mm) / 4
    for across_mm in (layer.boundaries_mm[:-1] + quarter_mm, layer.boundaries_mm[1:] - quarter_mm):
        pairs = np.clip(np.searchsorted(other.boundaries_mm, across_mm) - 1, 0, other.pairs - 1)
        low_mm, high_mm = other.bank1_mm[:, pairs] - _LEVEL_MM, other.bank2_mm[:, pairs] + _LEVEL_MM
        found |= _is_open(other)[:, pairs] & (tips_mm >= low_mm) & (tips_mm <= high_mm)
    return found
