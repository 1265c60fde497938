"""The treatment heads that a plan's MLC can show, with typical collimators for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from epidverify.core.beams import open_field
from epidverify.core.plan import Beam, LeafLayer, Maker
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import JawModel, LeafModel


@dataclass(frozen=True)
class HeadType:
    """`leaves_set` names the sides of an open field that leaves shape, because no jaw does.

    `tip_radius_mm` is the physical radius of the leaves' ends.
    """

    name: str
    maker: Maker
    jaws_x: JawModel
    jaws_y: JawModel
    leaves: LeafModel
    leaves_set: Literal["", "x", "xy"] = ""
    tip_radius_mm: float = 80.0


def _jaw(source_distance_mm: float, blur_mm: float, transmission: float = 0.002) -> JawModel:
    return JawModel(source_distance_mm=source_distance_mm, blur_mm=blur_mm, transmission=transmission)


def _leaves(
    distance_mm: float, gap_mm: float, tip_mm: float, transmission: float, **more: float
) -> LeafModel:
    usual = {
        "tip_fraction": 0.25,
        "tongue_groove_mm": 0.4,
        "interleaf_mm": 0.004,
        "scatter": 0.002,
        "height_mm": 65.0,
    }
    own = {"source_distance_mm": distance_mm, "gap_mm": gap_mm, "tip_length_mm": tip_mm}
    return LeafModel.model_validate(usual | own | {"transmission": transmission} | more)


_VARIAN_JAWS = (_jaw(406, 0.6), _jaw(319, 0.8))
MILLENNIUM = HeadType(
    "Millennium", "Varian", *_VARIAN_JAWS, _leaves(510, 0.6, 1.4, 0.013, interleaf_mm=0.008)
)
HD120 = HeadType(
    "HD120",
    "Varian",
    *_VARIAN_JAWS,
    _leaves(510, -0.07, 1.2, 0.009, beside_transmission=1.0),
    tip_radius_mm=160,
)
VARIAN_40 = replace(MILLENNIUM, name="40-pair Varian")
UNKNOWN = HeadType("unrecognised MLC", "Varian", *_VARIAN_JAWS, _leaves(510, 0.0, 1.2, 0.013))
NO_MLC = HeadType("no MLC", "Varian", *_VARIAN_JAWS, UNKNOWN.leaves)
M3 = HeadType("m3", "Varian", *_VARIAN_JAWS, _leaves(560, 0.0, 0.8, 0.015, interleaf_mm=0.01))
# An Agility has no X jaws, and a Halcyon has no jaws at all: any that a beam has stand in for the leaves.
AGILITY = HeadType(
    "Agility",
    "Elekta",
    _jaw(349, 0.6, 0.004),
    _jaw(470, 0.8),
    _leaves(349, -0.3, 1.2, 0.004, interleaf_mm=0.002, scatter=0.001, travel_blur_mm=0.8),
    leaves_set="x",
    tip_radius_mm=170,
)
HALCYON = HeadType(
    "Halcyon",
    "Varian",
    _jaw(390, 0.4),
    _jaw(390, 0.4),
    # Behind two level tips the beam reaches a quarter as far as behind one.
    _leaves(390, -0.4, 0.8, 0.004, scatter=0.001, level_tips_mm=0.28, two_layer_scatter=0.0),
    leaves_set="xy",
    tip_radius_mm=234,
)
ELEKTA_40 = HeadType(
    "40-pair Elekta",
    "Elekta",
    _jaw(410, 0.6, 0.11),
    _jaw(470, 0.8),
    _leaves(336, 0.0, 1.4, 0.012, travel_blur_mm=0.8),
    "x",
    150,
)


def head_of(layers: Sequence[LeafLayer]) -> HeadType:
    """The head that an MLC belongs to. One of 40 pairs is taken for Elekta's unless its maker is known."""
    if len(layers) != 1:
        return {(): NO_MLC, (28, 29): HALCYON}.get(tuple(sorted(layer.pairs for layer in layers)), UNKNOWN)
    by_pairs_and_span = {
        (80, 400): AGILITY,
        (60, 400): MILLENNIUM,
        (60, 220): HD120,
        (40, 400): VARIAN_40 if layers[0].maker == "Varian" else ELEKTA_40,
        (26, 102): M3,
    }
    return by_pairs_and_span.get((layers[0].pairs, round(np.ptp(layers[0].boundaries_mm))), UNKNOWN)


def shaped_open_field(quality: BeamQuality, x_mm: float, y_mm: float, layers: Sequence[LeafLayer]) -> Beam:
    """One MU in a centred rectangle, shaped as this head shapes it for beam data."""
    head = head_of(layers)
    beam = open_field(quality, (-x_mm / 2, x_mm / 2), (-y_mm / 2, y_mm / 2), mu=1)
    if not head.leaves_set or layers[0].axis != "x":
        return beam
    shaped = []
    for layer in layers:
        # Where a jaw sets the other side, the leaves behind it stay open.
        reach_mm = y_mm / 2 - 0.01 if head.leaves_set == "xy" else np.inf
        is_open = (layer.boundaries_mm[1:] > -reach_mm) & (layer.boundaries_mm[:-1] < reach_mm)
        bank1_mm, bank2_mm = (np.tile(np.where(is_open, side * x_mm / 2, -400.0), (2, 1)) for side in (-1, 1))
        shaped.append(replace(layer, bank1_mm=bank1_mm, bank2_mm=bank2_mm))
    if head is HALCYON:
        beam = open_field(quality, (-140, 140), (-140, 140), mu=1)
    return replace(beam, layers=tuple(shaped), jaws_x_mm=beam.jaws_x_mm if head is HALCYON else None)
