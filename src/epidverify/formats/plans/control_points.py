"""A beam's control points: metersets, angles, jaws and leaves."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats, Mask
from epidverify.core.plan import LeafLayer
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

JAWS = {"X": "X", "ASYMX": "X", "Y": "Y", "ASYMY": "Y"}
_LEAF_AXES: dict[str, Literal["x", "y"]] = {"MLCX": "x", "MLCX1": "x", "MLCX2": "x", "MLCY": "y"}
_CROSSING_MM = 1.0
_REACH_MM = 1000.0
_FEW_POINTS = 8
_SHORT_TURN_DEG = 30.0
_SAME_DEG = 1e-3


def control_points(beam: Dataset) -> list[Dataset]:
    stated = int(within(beam, "NumberOfControlPoints", "the beam's extent", 2, limits.CONTROL_POINTS)[0])
    points = items(beam, "ControlPointSequence")
    if len(points) != stated:
        raise Unusable(f"it has {len(points)} of its {stated} control points: {EXPORT_AGAIN}")
    indices = [index for point in points if (index := integer(point, "ControlPointIndex")) is not None]
    if indices != sorted(indices):
        raise Unusable(f"its control points are out of order: {EXPORT_AGAIN}")
    return points


def delivered_shares(beam: Dataset, points: list[Dataset]) -> Floats:
    """The share of the beam's MU that has been given at each control point."""
    stated = [number(point, "CumulativeMetersetWeight") for point in points]
    if stated == [None, None]:
        return np.array([0.0, 1.0])
    if None in stated:
        raise missing("CumulativeMetersetWeight", f"the MU at control point {stated.index(None)}")
    weights = np.array(stated, dtype=float)
    final = number(beam, "FinalCumulativeMetersetWeight") or weights[-1]
    if final <= 0 or abs(weights[-1] / final - 1) > 1e-3:
        raise Unusable(f"its meterset weights end at {weights[-1]:g} of {final:g}: {EXPORT_AGAIN}")
    shares = weights / weights[-1]
    if abs(shares[0]) > 1e-6 or np.diff(shares).min() < -1e-6:
        raise Unusable(f"its meterset weights do not rise from 0: {EXPORT_AGAIN}")
    shares[0] = 0.0
    return np.minimum(np.maximum.accumulate(shares), 1.0)


def _carried_forward(stated: list[Floats | None], shares: Floats, what: str, leaves: bool = False) -> Floats:
    """Fill the control points that state nothing, unless a gap looks like a loss.

    A writer that states only changes leaves many gaps and repeats nothing. One gap in a moving part's
    track is a lost value, and filling it would describe another beam.
    """
    rows: list[Floats] = []
    for row in stated:
        if row is None and not rows:
            raise Unusable(f"its first control point lacks {what}: {EXPORT_AGAIN}")
        rows.append(rows[-1] if row is None else row)
    track = np.array(rows)
    gaps = np.array([row is None for row in stated])
    moves = np.diff(track, axis=0).any(axis=1)
    if gaps.any() and (moves & (np.diff(shares) > 0)).any():
        lone = gaps.sum() == 1
        repeats = (~moves & ~gaps[1:]).any()
        if (lone or repeats) if leaves else (lone and len(stated) > _FEW_POINTS):
            raise Unusable(f"control point {gaps.argmax()} lacks {what}, in mid-motion: {EXPORT_AGAIN}")
    return track


@dataclass(frozen=True, eq=False)
class _Rotation:
    """An angle's course, with a value for each step from one control point to the next.

    DICOM PS3.3 C.8.8.14.8 makes a full turn of equal angles with a direction. `full_turns_deg` holds
    that turn for such steps, and 0 for the others. `is_restated` says whether a step's end states the angle.
    """

    first_deg: float
    turns_deg: Floats
    full_turns_deg: Floats
    is_restated: Mask

    @property
    def moves(self) -> bool:
        return bool((np.abs(self.turns_deg) > _SAME_DEG).any())

    def angles_deg(self, with_full_turns: bool) -> Floats:
        turns_deg = self.turns_deg + with_full_turns * self.full_turns_deg
        return np.asarray(self.first_deg + np.concatenate([[0.0], np.cumsum(turns_deg)]))


def _rotation(points: list[Dataset], shares: Floats, angle: str, direction: str, rising: str) -> _Rotation:
    stated = [numbers(point, angle, 1) for point in points]
    angles = _carried_forward(stated, shares, named(angle))[:, 0]
    turns = (np.diff(angles) + 180) % 360 - 180
    full_turns, sense = np.zeros_like(turns), ""
    for index, turn in enumerate(turns):
        sense = text(points[index], direction) or sense
        if not sense and abs(turn) > _SHORT_TURN_DEG:
            raise missing(direction, "the way round")
        if sense not in ("CW", "CC"):
            continue
        # Nearly a full turn between two of many control points is a stale direction, not a motion.
        if abs(turn) > (_SAME_DEG if len(points) == 2 else _SHORT_TURN_DEG):
            turns[index] = turn % 360 if sense == rising else -(-turn % 360)
        elif abs(turn) <= _SAME_DEG and shares[index + 1] > shares[index]:
            full_turns[index] = 360 if sense == rising else -360
    return _Rotation(angles[0] % 360, turns, full_turns, np.array([row is not None for row in stated[1:]]))


def gantry_angles(beam: Dataset, points: list[Dataset], shares: Floats) -> Floats:
    """The gantry's unwrapped angles. It can make one full turn at most, so any other such step is a pause."""
    rotation = _rotation(points, shares, "GantryAngle", "GantryRotationDirection", rising="CW")
    restated = rotation.is_restated[rotation.full_turns_deg != 0]
    is_dynamic = text(beam, "BeamType") == "DYNAMIC"
    return rotation.angles_deg(is_dynamic and not rotation.moves and restated.tolist() == [True])


def collimator_angles(points: list[Dataset], shares: Floats) -> Floats:
    """The collimator's unwrapped angles. In a beam that turns it step by step, equal angles are a pause."""
    direction = "BeamLimitingDeviceRotationDirection"
    rotation = _rotation(points, shares, "BeamLimitingDeviceAngle", direction, rising="CC")
    restated = rotation.is_restated[rotation.full_turns_deg != 0]
    if rotation.moves:
        return rotation.angles_deg(len(points) <= _FEW_POINTS and bool(restated.all()))
    if not restated.all() or len(restated) > _FEW_POINTS:
        raise Unusable(
            f"{named(direction)} says that the collimator turns, but its angles do not say how far: "
            f"{EXPORT_AGAIN}, with the direction NONE if it stands still"
        )
    return rotation.angles_deg(with_full_turns=True)


def _by_device(dataset: Dataset, sequence: str) -> dict[str, Dataset]:
    devices: dict[str, Dataset] = {}
    for item in items(dataset, sequence):
        kind = text(item, "RTBeamLimitingDeviceType").upper()
        if not kind:
            raise missing("RTBeamLimitingDeviceType", "a collimating device")
        if kind not in JAWS and kind not in _LEAF_AXES:
            raise Unusable(f"the collimating device {kind} is not supported")
        if devices.setdefault(JAWS.get(kind, kind), item) is not item:
            raise Unusable(f"two collimating devices of type {kind} are not supported")
    return devices


def _banks(track: Floats, device: str) -> tuple[Floats, Floats]:
    """The two sides of a device. Sides that cross by a rounding error meet in the middle."""
    low, high = np.hsplit(track, 2)
    if np.abs(track).max() > _REACH_MM:
        raise Unusable(f"a position of {device} is {np.abs(track).max():g} mm off the axis: {EXPORT_AGAIN}")
    if (low - high).max() > _CROSSING_MM:
        raise Unusable(f"the two sides of {device} cross by {(low - high).max():g} mm: correct the plan")
    middle = (low + high) / 2
    return np.minimum(low, middle), np.maximum(high, middle)


def declared_devices(beam: Dataset) -> dict[str, Dataset]:
    declared = _by_device(beam, "BeamLimitingDeviceSequence")
    if set(declared) < {"X", "Y"}:
        raise Unusable("it has neither an MLC nor two pairs of jaws: only linac beams are supported")
    return declared


def apertures(
    declared: dict[str, Dataset], points: list[Dataset], shares: Floats
) -> tuple[dict[str, Floats], tuple[LeafLayer, ...]]:
    """The jaws by axis, "X" or "Y", and the layers of leaves."""
    positions = [_by_device(point, "BeamLimitingDevicePositionSequence") for point in points]
    if undeclared := {device for point in positions for device in point} - set(declared):
        raise Unusable(f"{named('BeamLimitingDeviceSequence')} lacks {min(undeclared)}: {EXPORT_AGAIN}")
    jaws, layers = {}, []
    for device, description in declared.items():
        leaves = device in _LEAF_AXES
        pairs = 1
        if leaves:
            pairs = int(within(description, "NumberOfLeafJawPairs", "the MLC", 1, limits.LEAF_PAIRS)[0])
        stated = [
            required(point[device], "LeafJawPositions", f"the position of {device}", 2 * pairs)
            if device in point
            else None
            for point in positions
        ]
        track = _carried_forward(stated, shares, f"the positions of {device}", leaves)
        if leaves:
            boundaries = within(
                description, "LeafPositionBoundaries", "the leaves' width", -_REACH_MM, _REACH_MM, pairs + 1
            )
            layers.append(LeafLayer(_LEAF_AXES[device], boundaries, *_banks(track, device)))
        else:
            jaws[device] = np.hstack(_banks(track, device))
    return jaws, tuple(layers)
