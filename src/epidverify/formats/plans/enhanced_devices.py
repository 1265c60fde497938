"""Enhanced RT beam limiting devices (DICOM PS3.3 C.8.8.14.17), restated as the classic ones.

Both forms give positions in the collimator's frame, scaled to the isocentre. The enhanced one names each
device by an index, gives its type as a code (C.36.2.2.19), and may move it as a whole (C.36.2.2.20).
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats
from epidverify.formats import limits
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    integer,
    items,
    missing,
    named,
    number,
    numbers,
    required,
    text,
    within,
)

_DEVICES = "EnhancedRTBeamLimitingDeviceSequence"
_OPENINGS = "EnhancedRTBeamLimitingOpeningSequence"
_DELIMITERS = "ParallelRTBeamDelimiterDeviceSequence"
_JAW_PAIR, _LEAF_PAIRS = "130330", "130331"
_AXIS_OF_LABEL = {"130334": "X", "130335": "Y"}
_AXIS_OF_ANGLE: dict[float, Literal["X", "Y"]] = {0: "X", 90: "Y"}
_CLASSIC = "export it with classic beam limiting devices"


@dataclass(frozen=True, eq=False)
class _Device:
    """A pair of jaws has no `boundaries_mm`."""

    index: int
    axis: Literal["X", "Y"]
    pairs: int
    boundaries_mm: Floats | None


def enhanced_pairs(beam: Dataset) -> int:
    """How many pairs of leaves and jaws the beam's enhanced devices claim to have."""
    delimiters = (each for device in items(beam, _DEVICES) for each in items(device, _DELIMITERS))
    return sum(abs(integer(each, "NumberOfParallelRTBeamDelimiters") or 0) for each in delimiters)


def restate_as_classic(beam: Dataset, points: list[Dataset]) -> None:
    """Write a beam's enhanced devices and openings, if it has any, into its classic sequences."""
    flag = text(beam, "EnhancedRTBeamLimitingDeviceDefinitionFlag").upper()
    if not items(beam, _DEVICES):
        if flag == "YES" or any(items(point, _OPENINGS) for point in points):
            raise missing(_DEVICES, "what its enhanced collimating devices are")
        return
    if flag != "YES" and items(beam, "BeamLimitingDeviceSequence"):
        raise Unusable(
            f"it has classic and enhanced collimating devices, and does not say which count: {_CLASSIC}"
        )
    # Jaws first and then the layers by size, which is the order of a classic Halcyon plan.
    devices = sorted(map(_device, items(beam, _DEVICES)), key=lambda device: device.pairs)
    layers = [device for device in devices if device.boundaries_mm is not None]
    if len(layers) > 2:
        raise Unusable(f"it has {len(layers)} layers of leaves, and the limit is 2")
    openings = [_by_index(point, devices) for point in points]
    beam.BeamLimitingDeviceSequence = []
    for point in points:
        point.BeamLimitingDevicePositionSequence = []
    for device in devices:
        kind = f"ASYM{device.axis}"
        if device in layers:
            kind = f"MLCX{layers.index(device) + 1}" if len(layers) > 1 else "MLCX"
        positions_mm, across_mm = _track(device, [opening.get(device.index) for opening in openings])
        boundaries_mm = None if device.boundaries_mm is None else device.boundaries_mm + across_mm
        beam.BeamLimitingDeviceSequence.append(_classic(kind, "LeafPositionBoundaries", boundaries_mm))
        beam.BeamLimitingDeviceSequence[-1].NumberOfLeafJawPairs = device.pairs
        for point, row in zip(points, positions_mm, strict=True):
            if row is not None:
                point.BeamLimitingDevicePositionSequence.append(_classic(kind, "LeafJawPositions", row))


def _classic(kind: str, keyword: str, values_mm: Floats | None) -> Dataset:
    item = Dataset()
    item.RTBeamLimitingDeviceType = kind
    if values_mm is not None:
        # As doubles, which they came as: a decimal string holds only 16 characters.
        item.add_new(keyword, "FD", values_mm.tolist())
    return item


def _code(dataset: Dataset, sequence: str) -> tuple[str, str]:
    """The value and the meaning of a code, or two empty texts."""
    code = next(iter(items(dataset, sequence)), Dataset())
    return text(code, "CodeValue"), text(code, "CodeMeaning")


def _device(item: Dataset) -> _Device:
    index = int(required(item, "DeviceIndex", "a collimating device")[0])
    kind, meaning = _code(item, "DeviceTypeCodeSequence")
    if not kind:
        raise missing("DeviceTypeCodeSequence", f"the kind of collimating device {index}")
    if kind not in (_JAW_PAIR, _LEAF_PAIRS):
        raise Unusable(f"the collimating device {meaning or kind} is not supported")
    angle_deg = float(required(item, "BeamModifierOrientationAngle", f"the axis of device {index}")[0])
    if (axis := _AXIS_OF_ANGLE.get(round(angle_deg, 3) % 360)) is None:
        raise Unusable(
            f"{named('BeamModifierOrientationAngle')} is {angle_deg:g}°: only 0° and 90° are supported"
        )
    delimiters = next(iter(items(item, _DELIMITERS)), Dataset())
    label, _ = _code(delimiters, "ParallelRTBeamDelimiterDeviceOrientationLabelCodeSequence")
    if _AXIS_OF_LABEL.get(label, axis) != axis:
        raise Unusable(
            f"the angle and the label of collimating device {index} name different axes: {_CLASSIC}"
        )
    if text(delimiters, "ParallelRTBeamDelimiterOpeningMode").upper() == "BINARY":
        raise Unusable("leaves that are only open or shut are not supported")
    if kind == _JAW_PAIR or number(delimiters, "NumberOfParallelRTBeamDelimiters") == 1:
        return _Device(index, axis, 1, None)
    if axis == "Y":
        # Turned by 90°, the boundaries would run toward −x, and the classic ones run toward +x.
        raise Unusable(f"the order of enhanced leaves that travel along Y is not certain: {_CLASSIC}")
    pairs = int(within(delimiters, "NumberOfParallelRTBeamDelimiters", "the MLC", 1, limits.LEAF_PAIRS)[0])
    boundaries_mm = required(delimiters, "ParallelRTBeamDelimiterBoundaries", "the leaves' width", pairs + 1)
    return _Device(index, axis, pairs, boundaries_mm)


def _by_index(point: Dataset, devices: list[_Device]) -> dict[int, Dataset]:
    openings: dict[int, Dataset] = {}
    for opening in items(point, _OPENINGS):
        index = int(required(opening, "ReferencedDeviceIndex", "an opening's device")[0])
        if [device.index for device in devices].count(index) != 1 or index in openings:
            raise Unusable(f"device {index} is not defined once, or has two openings at once: {EXPORT_AGAIN}")
        openings[index] = opening
    return openings


def _track(device: _Device, openings: list[Dataset | None]) -> tuple[list[Floats | None], float]:
    """The positions at the control points that change them, and the device's offset across its travel."""
    rows: list[Floats | None] = []
    offset_mm: Floats = np.zeros(2)
    positions_mm, across_mm = None, set()
    for opening in openings:
        stated = opening or Dataset()
        new_positions_mm = numbers(stated, "ParallelRTBeamDelimiterPositions", 2 * device.pairs)
        new_offset_mm = numbers(stated, "RTBeamLimitingDeviceOffset", 2)
        is_moved = new_offset_mm is not None and bool((new_offset_mm != offset_mm).any())
        positions_mm = positions_mm if new_positions_mm is None else new_positions_mm
        offset_mm = offset_mm if new_offset_mm is None else new_offset_mm
        is_stated = positions_mm is not None and (new_positions_mm is not None or is_moved)
        rows.append(positions_mm + offset_mm[0] if is_stated else None)
        across_mm.add(float(offset_mm[1]))
    if len(across_mm) > 1 and device.boundaries_mm is not None:
        raise Unusable("its MLC moves across the leaves' travel during the beam, which is not supported")
    return rows, across_mm.pop()
