"""What a plan says of its linac's head beyond the positions: who made it, and which jaws are real."""

import re
from dataclasses import replace

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.plan import Beam, LeafLayer, Maker
from epidverify.formats.dicom import items, number, text
from epidverify.formats.plans.control_points import JAWS

_NAMES: dict[Maker, re.Pattern[str]] = {
    "Elekta": re.compile("elekta|synergy|precise|infinity|axesse|versa|agility|mlci", re.IGNORECASE),
    "Varian": re.compile(
        r"varian|clinac|trilogy|true ?beam|vital ?beam|unique|\b(600|2[13](00)?) ?(c|ex|ix)",
        re.IGNORECASE,
    ),
}
# Pinnacle rounds an Agility's X jaws to whole millimetres, which puts them up to 0.5 mm inside the leaves.
_ROUNDING_MM = 1.0
# Moving leaves of an Agility are closed to a gap of up to about 7 mm.
_CLOSED_GAP_MM = 8.0


def with_maker(layer: LeafLayer, beam: Dataset, plan: Dataset) -> LeafLayer:
    """Elekta and Varian each make an MLC of 40 pairs of 10 mm, in heads whose jaws differ widely."""
    return replace(layer, maker=_maker_of(beam, plan)) if layer.pairs == 40 else layer


def _maker_of(beam: Dataset, plan: Dataset) -> Maker | None:
    """The maker of a beam's linac, from the most direct sign that the file has."""
    signs: tuple[Maker | None, ...] = (
        _named(text(beam, "Manufacturer")),
        _named(text(beam, "ManufacturerModelName")),
        _by_order_of_devices(beam),
        _named(text(beam, "TreatmentMachineName")),
        # Varian's planning system mostly plans for Varian's linacs. The others plan for any.
        "Varian" if _named(text(plan, "Manufacturer")) == "Varian" else None,
    )
    return next((sign for sign in signs if sign), None)


def _named(name: str) -> Maker | None:
    makers = [maker for maker, pattern in _NAMES.items() if pattern.search(name)]
    return makers[0] if len(makers) == 1 else None


def _by_order_of_devices(beam: Dataset) -> Maker | None:
    """Elekta's leaves lie above the jaws, and Varian's below."""
    jaws_mm: list[float] = []
    leaves_mm: list[float] = []
    for device in items(beam, "BeamLimitingDeviceSequence"):
        distance_mm = number(device, "SourceToBeamLimitingDeviceDistance") or 0
        if distance_mm > 0:
            is_jaw = text(device, "RTBeamLimitingDeviceType").upper() in JAWS
            (jaws_mm if is_jaw else leaves_mm).append(distance_mm)
    if not (jaws_mm and leaves_mm):
        return None
    return "Elekta" if max(leaves_mm) < max(jaws_mm) else "Varian" if min(leaves_mm) > max(jaws_mm) else None


def without_absent_jaws(beam: Beam) -> Beam:
    """An Agility's beam without the X jaws that Pinnacle and RayStation list, and that the linac lacks.

    Jaws that cut into the leaves' opening stay: the planned dose has that edge, so the delivery must too.
    """
    if beam.jaws_x_mm is None or len(beam.layers) != 1:
        return beam
    (layer,) = beam.layers
    if (layer.axis, layer.pairs, round(np.ptp(layer.boundaries_mm))) != ("x", 80, 400):
        return beam
    low_mm, high_mm = np.hsplit(beam.jaws_x_mm, 2)
    is_open = layer.bank2_mm - layer.bank1_mm > _CLOSED_GAP_MM
    if beam.jaws_y_mm is not None:
        is_open &= layer.boundaries_mm[1:] > beam.jaws_y_mm[:, :1] + _ROUNDING_MM
        is_open &= layer.boundaries_mm[:-1] < beam.jaws_y_mm[:, 1:] - _ROUNDING_MM
    cut_mm = np.maximum(low_mm - layer.bank1_mm, layer.bank2_mm - high_mm)
    return beam if (cut_mm[is_open] > _ROUNDING_MM).any() else replace(beam, jaws_x_mm=None)
