"""The values that portal images can adjust, and how firmly each is held beforehand."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import Any

import numpy as np
from pydantic import BaseModel

from epidverify.commission.images.observation import Observation
from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.plan import Beam
from epidverify.machine.beam import BeamModel
from epidverify.machine.offset import HARMONIC_NAMES, PanelOffset
from epidverify.machine.panel import PanelLayout, PanelModel
from epidverify.predict.heads import head_of

Key = tuple[str | int, ...]


class Models(Record):
    beam: BeamModel
    panel: PanelModel
    offset: PanelOffset

    def value(self, path: Key) -> float:
        found: Any = reduce(_part, path, self)
        return float(found)

    def with_values(self, values: Iterable[tuple[Key, float]]) -> "Models":
        models = self
        for path, value in values:
            models = _replaced(models, path, float(value))
        return models

    def with_added(self, path: Key, steps: Floats) -> "Models":
        """`path` leads to a list, and `steps` has one for each of its values."""
        values: Any = reduce(_part, path, self)
        models: Models = _replaced(self, path, tuple((values + steps).tolist()))
        return models


def _part(whole: Any, key: str | int) -> Any:
    return whole[key] if isinstance(key, int) else getattr(whole, key)


def _replaced(whole: Any, path: Key, value: float | tuple[float, ...]) -> Any:
    key = path[0]
    part = _replaced(_part(whole, key), path[1:], value) if path[1:] else value
    if isinstance(whole, BaseModel):
        return whole.model_copy(update={str(key): part})
    return (*whole[: int(key)], part, *whole[int(key) + 1 :])


class Acts(Enum):
    """The first stage of the prediction that a value changes."""

    PRIMARY = auto()
    SCATTER = auto()
    FLUENCE = auto()
    PAIR = auto()
    KERNEL = auto()
    ARM = auto()
    RESPONSE = auto()
    OFFSET = auto()


@dataclass(frozen=True)
class Parameter:
    label: str
    unit: str
    path: Key
    acts: Acts
    sigma: float
    low: float = -math.inf
    high: float = math.inf


LEAF_OFFSET: Key = ("beam", "leaves", "offset_mm")
GAIN: Key = ("panel", "signal_per_mu")
FLOOD: Key = ("panel", "flood_correction", "values")
_LAYOUT: Key = ("panel", "layout")
_TONGUE: tuple[Key, ...] = (("beam", "leaves", "tongue_groove_mm"), ("beam", "leaves", "tongue_relief_mm"))
BY_PAIR: tuple[Key, ...] = (
    ("beam", "leaves", "transmission_factor_by_pair"),
    ("beam", "leaves", "extra_gap_by_pair_mm"),
    ("beam", "leaves", "interleaf_extra_by_pair_mm"),
    ("beam", "leaves", "extra_offset_by_pair_mm"),
)


def parameters(prior: Models, observations: Sequence[Observation], has_arm: bool) -> list[Parameter]:
    found = [*_head(prior.beam), *_leaves(prior.beam), *_panel(prior.panel, has_arm), *_offset()]
    beams = [observation.beam for observation in observations]
    unseen: list[Key] = []
    if not any(map(_shows_leaf_sides, beams)):
        # Only the stripes of leakage would set it, and they say nothing about it.
        unseen += _TONGUE
    if any(head_of(beam.layers).leaves_set for beam in beams):
        # With no jaw to compare them with, the leaves' offset is the panel's.
        unseen.append(LEAF_OFFSET)
    if any(head_of(beam.layers).leaves_set == "xy" for beam in beams):
        unseen.append(("beam", "leaves", "cross_offset_mm"))
    return [parameter for parameter in found if parameter.path not in unseen]


def _shows_leaf_sides(beam: Beam) -> bool:
    """Whether leaves stand well apart from their neighbours, over a tenth of the MLC's width or more."""
    if not beam.layers:
        return False
    layer = beam.layers[0]
    low, high = (np.diff(bank, axis=1) for bank in (layer.bank1_mm, layer.bank2_mm))
    is_open = layer.bank2_mm - layer.bank1_mm > 8
    sides = ((np.abs(low) > 8) | (np.abs(high) > 8)) & (is_open[:, 1:] | is_open[:, :-1])
    return bool(sides.mean() > 0.1)


def _stage(path: Key) -> Acts:
    if (
        path[-1] in ("gap_mm", "thin_leaf_gap_mm", "transmission", "interleaf_mm", "monitor_backscatter")
        or "beside" in str(path)
        or "carriage" in str(path)
    ):
        return Acts.FLUENCE
    is_scatter = path[0] == "head_scatter" or path[-1] in (
        "source_distance_mm",
        "depth_mm",
        "height_mm",
        "scatter",
        "scatter_sigma_mm",
        "wide_scatter",
        "scatter_growth",
        "two_layer_scatter",
        "transmission_falloff",
    )
    return Acts.SCATTER if is_scatter else Acts.PRIMARY


def _head(beam: BeamModel) -> list[Parameter]:
    def head(label: str, unit: str, path: Key, sigma: float, low: float, high: float) -> Parameter:
        return Parameter(label, unit, ("beam", *path), _stage(path), sigma, low, high)

    found = [head("Source blur", "mm", ("source_sigma_mm",), 0.15, 0.2, 3)]
    for name, jaws in (("X", "jaws_x"), ("Y", "jaws_y")):
        # Elekta's backup jaws are thin, and pass a tenth.
        typical = getattr(beam, jaws).transmission
        sigma, most = (0.02, 0.2) if typical > 0.03 else (0.002, 0.03)
        found += [
            head(f"{name} jaws, offset outward", "mm", (jaws, "offset_mm"), 0.3, -1.5, 1.5),
            head(f"{name} jaws, extra blur", "mm", (jaws, "blur_mm"), 0.3, 0.2, 3),
            head(f"{name} jaws, transmission", "", (jaws, "transmission"), sigma, 0, most),
        ]
    found.append(head("Head scatter, fall-off", "", ("head_scatter", "falloff"), 0.2, 0, 3))
    found.append(
        head("Backscatter to the monitor", "", ("head_scatter", "monitor_backscatter"), 0.015, 0, 0.08)
    )
    for name, jaws in (("X", "jaws_x"), ("Y", "jaws_y")):
        found.append(head(f"{name} jaws, distance", "mm", (jaws, "source_distance_mm"), 12, 200, 700))
        found.append(head(f"{name} jaws, depth", "mm", (jaws, "depth_mm"), 40, 0, 250))
    for width in ("narrow", "broad"):
        sigma_mm = getattr(beam.head_scatter, f"{width}_sigma_mm")
        label, path = f"Head scatter, {width}", ("head_scatter", f"{width}_weight")
        # Loosely held: open fields in a tank hardly tell it from the water's scatter or the monitor's.
        found.append(head(f"{label} share", "", path, 0.02, 0, 0.3))
        path = ("head_scatter", f"{width}_sigma_mm")
        found.append(head(f"{label} width", "mm", path, 0.25 * sigma_mm, 2, 200))
    return found


def _leaves(beam: BeamModel) -> list[Parameter]:
    found = [
        Parameter(label, unit, ("beam", "leaves", name), _stage((name,)), sigma, low, high)
        for label, unit, name, sigma, low, high in (
            # A narrower gap with a larger tip would fit as well, and then close every small opening.
            ("Leaf gap", "mm", "gap_mm", 0.5, -1.0, 2.0),
            ("Leaves' offset from the jaws", "mm", "offset_mm", 0.2, -1.0, 1.0),
            ("Rounded tip, share", "", "tip_fraction", 0.1, 0.0, 0.6),
            ("Rounded tip, length", "mm", "tip_length_mm", 0.5, 0.2, 8.0),
            ("Leaf transmission", "", "transmission", 0.004, 0.0, 0.06),
            ("Leaf transmission, X2 over the mean", "", "bank_difference", 0.03, -0.2, 0.2),
            ("Leaf transmission, fall-off", "", "transmission_falloff", 0.1, 0.0, 1.0),
            ("Leakage between leaves", "mm", "interleaf_mm", 0.005, 0.0, 0.1),
            ("Tongue and groove", "mm", "tongue_groove_mm", 0.12, 0.05, 1.0),
            ("Tongue and groove, relief at the tip", "mm", "tongue_relief_mm", 0.5, 0.1, 3.0),
            ("Scatter from the leaves", "", "scatter", 0.003, 0.0, 0.05),
            ("Scatter from the leaves, width", "mm", "scatter_sigma_mm", 15.0, 20.0, 200.0),
            ("Scatter from the leaves, wide", "", "wide_scatter", 0.005, 0.0, 0.05),
            ("Scatter from the leaves, growth", "", "scatter_growth", 0.3, 0.0, 1.5),
            ("Transmission beside the MLC", "", "beside_transmission", 0.2, 0.0, 1.4),
            ("Carriage, behind the last leaf", "mm", "carriage_margin_mm", 10.0, 10.0, 80.0),
            ("Carriage, transmission", "", "carriage_factor", 0.1, 0.3, 1.0),
            ("Carriage, transmission beside the MLC", "", "carriage_factor_beside", 0.4, 0.0, 1.0),
            ("Shielded margin beside the MLC", "mm", "beside_margin_mm", 3.0, 0.0, 30.0),
            ("Leaves' offset across their travel", "mm", "cross_offset_mm", 0.2, -1.0, 1.0),
            ("Leaves' distance from the source", "mm", "source_distance_mm", 12.0, 250.0, 700.0),
        )
    ]
    for label, unit, name, sigma, low, high in (
        ("Leaves' height", "mm", "height_mm", 10.0, 0.0, 150.0),
        ("Further blur along the leaves' travel", "mm", "travel_blur_mm", 0.3, 0.1, 3.0),
        ("Thin leaves, extra gap", "mm", "thin_leaf_gap_mm", 0.15, -0.6, 0.6),
        ("Thin leaves, transmission over the others'", "", "thin_leaf_transmission", 0.15, 0.5, 2.0),
        ("Second layer, extra gap", "mm", "second_layer_gap_mm", 0.1, -0.6, 0.6),
        ("Level tips of two layers", "mm", "level_tips_mm", 0.12, 0.01, 0.6),
        ("Scatter behind two layers, over one's", "", "two_layer_scatter", 0.5, 0.0, 1.0),
    ):
        if getattr(beam.leaves, name) is not None:
            found.append(Parameter(label, unit, ("beam", "leaves", name), _stage((name,)), sigma, low, high))
    for index, name in enumerate(("one way", "both ways")):
        path = ("beam", "leaves", "gravity_gap_mm", index)
        found.append(Parameter(f"Leaf gap with gravity, {name}", "mm", path, Acts.PRIMARY, 0.04, -0.3, 0.3))
    for pair in range(len(beam.leaves.transmission_factor_by_pair)):
        found.append(Parameter("Transmission by leaf", "", (*BY_PAIR[0], pair), Acts.PAIR, 0.08, 0.5, 2))
        found.append(
            Parameter("Leakage by boundary", "mm", (*BY_PAIR[2], pair), Acts.PAIR, 0.003, -0.03, 0.05)
        )
        # Held tightly, so that a leaf that is out on the day is shown rather than learned.
        found.append(Parameter("Gap by leaf", "mm", (*BY_PAIR[1], pair), Acts.PAIR, 0.02, -0.12, 0.12))
        found.append(Parameter("Offset by leaf", "mm", (*BY_PAIR[3], pair), Acts.PAIR, 0.1, -0.2, 0.2))
    return found


def _panel(panel: PanelModel, has_arm: bool) -> list[Parameter]:
    gain = panel.signal_per_mu
    found = [Parameter("Signal for each MU", "", GAIN, Acts.RESPONSE, 0.5 * gain, 0.1 * gain)]
    for index, (sigma_mm, weight) in enumerate(
        zip(panel.kernel_sigmas_mm, panel.kernel_weights, strict=True)
    ):
        path = ("panel", "kernel_weights", index)
        found.append(
            Parameter(
                f"Panel kernel at {sigma_mm:g} mm",
                "",
                path,
                Acts.KERNEL,
                (0.6 if index else 2) * weight,
                0,
                5,
            )
        )
    found.append(
        Parameter("Enlargement on the panel", "", ("panel", "enlargement"), Acts.PRIMARY, 0.002, 0.99, 1.01)
    )
    found += _layout(panel.layout or PanelLayout(), has_arm)
    for index, axis in enumerate("xy"):
        path = ("panel", "tilt_per_100_mm", index)
        found.append(Parameter(f"Response, tilt in {axis}", "/100 mm", path, Acts.RESPONSE, 0.01, -0.1, 0.1))
    for index in range(1, len(panel.flood_correction.values)):
        found.append(Parameter("Off-axis response", "", (*FLOOD, index), Acts.RESPONSE, 0.1, 0.05))
    return found


def _layout(layout: PanelLayout, has_arm: bool) -> Iterator[Parameter]:
    yield Parameter(
        "Flood field, loss at the edges", "", (*_LAYOUT, "flood_edge_loss"), Acts.RESPONSE, 0.3, 0, 2
    )
    if has_arm:
        yield Parameter("Arm backscatter", "", ("panel", "arm_backscatter"), Acts.ARM, 0.04, 0, 0.2)
        # No arm lies behind the target end, and its middle is the measure of its sides.
        for name, first in (("along", 3), ("across", 1)):
            for knot in range(first, len(getattr(layout, f"arm_{name}"))):
                yield Parameter(
                    f"Arm, shape {name}", "", (*_LAYOUT, f"arm_{name}", knot), Acts.ARM, 0.3, 0, 2
                )
    if np.size(layout.block_gains) > 1:
        for block in np.ndindex(np.shape(layout.block_gains)):
            path = (*_LAYOUT, "block_gains", *block)
            yield Parameter("Gain by read-out block", "", path, Acts.RESPONSE, 0.004, 0.97, 1.03)


def _offset() -> list[Parameter]:
    return [
        Parameter(
            f"Panel offset in {axis}, {name}", "mm", ("offset", f"{axis}_mm", index), Acts.OFFSET, sigma
        )
        for axis in "xy"
        for index, (name, sigma) in enumerate(zip(HARMONIC_NAMES, (5.0, 0.5, 0.5, 0.1, 0.1), strict=True))
    ]
