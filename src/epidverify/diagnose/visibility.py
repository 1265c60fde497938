"""Which leaves an image can show. A leaf that is hidden is not judged."""

import numpy as np

from epidverify.core.arrays import Floats, Mask
from epidverify.core.openings import CLOSED_GAP_MM
from epidverify.core.plan import Beam, LeafLayer
from epidverify.diagnose.fit_data import FitData
from epidverify.predict.leaf_map import jaws_along_and_across

# A tip this near to a jaw, or to the other layer's tip, shares its penumbra.
_LEVEL_MM = 1.0
# A leaf that shows for less of the MU than this moves the dose less than the model errs.
_LEAST_SHARE = 0.05


def judged_leaves(data: FitData, layer_index: int) -> Mask:
    """For each bank and pair, whether the image shows its tip for long enough to place it."""
    beam, layer = data.beam, data.beam.layers[layer_index]
    along_mm, across_mm = np.array([layer.bank1_mm, layer.bank2_mm]), _centres_mm(layer)
    place_mm = along_mm + 1j * across_mm if layer.axis == "x" else across_mm + 1j * along_mm
    place_mm = place_mm * np.exp(1j * np.radians(beam.collimator_deg))[:, None]
    visible = _visible(beam, layer_index) & data.is_measured(place_mm.real, place_mm.imag)
    return np.asarray(_share(beam, visible) >= _LEAST_SHARE)


def visible_share(beam: Beam, layer_index: int = 0) -> Floats:
    """For each bank and pair, the share of the MU during which its tip borders the beam."""
    return _share(beam, _visible(beam, layer_index))


def level_with_jaw(beam: Beam, layer_index: int) -> Mask:
    """For each bank and pair, whether the tip mostly stands at its jaw, which hides any error outward."""
    layer, along_mm = beam.layers[layer_index], jaws_along_and_across(beam, layer_index)[0]
    if along_mm is None:
        return np.zeros((2, layer.pairs), bool)
    level = np.abs(np.array([layer.bank1_mm, layer.bank2_mm]) - along_mm.T[:, :, None]) <= _LEVEL_MM
    visible = _visible(beam, layer_index)
    return np.asarray(_share(beam, visible & level) > _share(beam, visible) / 2)


def _share(beam: Beam, at_points: Mask) -> Floats:
    return np.asarray(beam.step_mu @ (at_points[:, :-1] | at_points[:, 1:]) / beam.meterset_mu)


def _visible(beam: Beam, layer_index: int) -> Mask:
    """A tip borders the beam while its pair is open, between the jaws, and in the other layer's opening."""
    layer, (along, across) = beam.layers[layer_index], jaws_along_and_across(beam, layer_index)
    tips_mm = np.array([layer.bank1_mm, layer.bank2_mm])
    visible = np.broadcast_to(_is_open(layer), tips_mm.shape).copy()
    for jaws_mm, place_mm in ((along, tips_mm), (across, _centres_mm(layer))):
        if jaws_mm is not None:
            visible &= (place_mm >= jaws_mm[:, :1]) & (place_mm <= jaws_mm[:, 1:])
    for other in (other for other in beam.layers if other is not layer):
        visible &= _in_opening(tips_mm, layer, other)
    return visible


def _centres_mm(layer: LeafLayer) -> Floats:
    return (layer.boundaries_mm[:-1] + layer.boundaries_mm[1:]) / 2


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
