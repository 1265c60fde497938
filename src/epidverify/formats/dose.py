"""Reading planes from RT Doses, and writing them.

A plane keeps the patient's coordinates in mm. Its (x, y) are the patient's (x, z) where it is coronal, as
written doses are; (x, y) where it is axial; and (y, z) where it is sagittal.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats, Mask
from epidverify.core.errors import ComparisonError, InputError
from epidverify.core.plan import Beam, Patient, Plan
from epidverify.core.planes import Dose
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    check_pixels,
    integer,
    items,
    missing,
    named,
    open_dataset,
    patient_of,
    reading,
    referenced_plan_uid,
    required,
    stored_pixels,
    text,
    within,
)
from epidverify.formats.dose_writer import write_dose
from epidverify.formats.files import InputFile
from epidverify.formats.placement import axis_of, place

__all__ = [
    "Cut",
    "DoseFacts",
    "DosePlane",
    "StoredDose",
    "check_comparable",
    "dose_of_one_delivery",
    "read_dose",
    "read_dose_plane",
    "stored_dose_from",
    "write_dose",
]

Axis = Literal["x", "y", "z"]
_AXES: tuple[Axis, ...] = ("x", "y", "z")
_VIEWS = {"x": "sagittal", "y": "coronal", "z": "axial"}
_SAME_PLANE_MM = 0.01


@dataclass(frozen=True)
class Cut:
    """The plane at right angles to a patient axis, at a position along it."""

    axis: Axis
    position_mm: float


@dataclass(frozen=True)
class DoseFacts:
    """`units` is GY or RELATIVE. `summation` is DICOM's DoseSummationType, or "" where it is absent."""

    source: SourceFile
    patient: Patient
    units: str
    summation: str
    plan_uid: str | None
    beam_numbers: tuple[int, ...]
    frames: int
    comment: str


@dataclass(frozen=True, eq=False)
class DosePlane:
    """`dose.gy` is in `facts.units`."""

    dose: Dose
    facts: DoseFacts
    cut: Cut


@dataclass(frozen=True, eq=False)
class StoredDose:
    """A dose whose values stay on disk until `load` is called, which may raise InputError."""

    facts: DoseFacts
    file: InputFile

    def load(self, cut: Cut | None = None) -> DosePlane:
        return _load(self.file, cut)


def read_dose(path: Path, cut: Cut | None = None) -> Dose:
    """A plane in Gy, as the file has it: see `dose_of_one_delivery` for a single fraction of one beam."""
    return _in_gray(read_dose_plane(path, cut))


def read_dose_plane(path: Path, cut: Cut | None = None) -> DosePlane:
    """A plane with what its file says about it. A volume needs `cut`, and is interpolated linearly."""
    return _load(InputFile(path), cut)


def stored_dose_from(file: InputFile) -> StoredDose:
    with reading(file.name):
        return StoredDose(_facts(*open_dataset(file, "dose")), file)


def check_comparable(reference: DosePlane, evaluated: DosePlane) -> list[str]:
    """Refuse planes in different units or orientations, and return the other differences, to be shown."""
    first, second = reference.facts, evaluated.facts
    both = f"{first.source.name} and {second.source.name}"
    if first.units != second.units:
        raise ComparisonError(f"{both} are in {first.units} and {second.units}: export both in Gy")
    if reference.cut.axis != evaluated.cut.axis:
        views = f"{_VIEWS[reference.cut.axis]} and {_VIEWS[evaluated.cut.axis]}"
        raise ComparisonError(f"{both} are {views} planes: export both in the same orientation")
    notes = []
    if first.units != "GY":
        notes.append("both doses are relative, so the comparison says nothing of absolute dose")
    if first.summation != second.summation:
        notes.append(
            f"the doses are summed as {first.summation or 'unstated'} and {second.summation or 'unstated'}"
        )
    if first.beam_numbers and second.beam_numbers and first.beam_numbers != second.beam_numbers:
        notes.append(f"the doses are of beams {list(first.beam_numbers)} and {list(second.beam_numbers)}")
    if abs(apart_mm := reference.cut.position_mm - evaluated.cut.position_mm) > 0.5:
        notes.append(f"the planes lie {abs(apart_mm):.1f} mm apart along the patient's {reference.cut.axis}")
    return notes


def dose_of_one_delivery(plane: DosePlane, plan: Plan, beam: Beam) -> Dose:
    """The dose of one fraction of a beam, where the tags make that exact."""
    facts, dose = plane.facts, _in_gray(plane)
    remedy = "export a dose for each beam, with its plan"
    if facts.plan_uid != plan.uid:
        raise InputError(f"{facts.source.name}: it does not reference the plan {plan.source.name}: {remedy}")
    only_beam = len(plan.beams) == 1 and all(other.skipped for other in plan.excluded)
    if facts.summation in ("BEAM", "BEAM_SESSION"):
        is_this_beam = facts.beam_numbers == (beam.number,)
    else:
        is_this_beam = only_beam and facts.summation in ("PLAN", "FRACTION", "FRACTION_SESSION")
    if not is_this_beam:
        raise InputError(f"{facts.source.name}: it is not the dose of beam {beam.number} alone: {remedy}")
    if facts.summation.endswith("_SESSION"):
        return dose
    if beam.fractions is None or beam.fractions < 1:
        raise InputError(
            f"{facts.source.name}: it is the dose of all fractions, and the plan does not say how many: "
            f"export the plan with {named('NumberOfFractionsPlanned')}"
        )
    return replace(dose, gy=dose.gy / beam.fractions)


def _in_gray(plane: DosePlane) -> Dose:
    if plane.facts.units != "GY":
        raise InputError(f"{plane.facts.source.name}: the dose is {plane.facts.units}: export it in Gy")
    return plane.dose


def _facts(dataset: Dataset, source: SourceFile) -> DoseFacts:
    units = text(dataset, "DoseUnits").upper()
    if not units:
        raise missing("DoseUnits", "the dose's scale")
    frames = integer(dataset, "NumberOfFrames") or 1
    if frames * (integer(dataset, "Rows") or 0) * (integer(dataset, "Columns") or 0) > limits.DOSE_VOXELS:
        raise Unusable(f"it is past the limit of {limits.DOSE_VOXELS:,} voxels: export a plane")
    check_pixels(dataset, limits.DOSE_SIDE, frames)
    beams = [
        integer(beam, "ReferencedBeamNumber")
        for plan in items(dataset, "ReferencedRTPlanSequence")
        for group in items(plan, "ReferencedFractionGroupSequence")
        for beam in items(group, "ReferencedBeamSequence")
    ]
    return DoseFacts(
        source=source,
        patient=patient_of(dataset),
        units=units,
        summation=text(dataset, "DoseSummationType").upper(),
        plan_uid=referenced_plan_uid(dataset),
        beam_numbers=tuple(number for number in beams if number is not None),
        frames=frames,
        comment=text(dataset, "DoseComment"),
    )


def _load(file: InputFile, cut: Cut | None) -> DosePlane:
    with reading(file.name):
        dataset, source = open_dataset(file, "dose")
        facts = _facts(dataset, source)
        scaling = within(dataset, "DoseGridScaling", "the dose's scale", 1e-30, 1e6)[0]
        axes, positions = _voxel_positions(dataset, facts.frames)
        if cut is None and facts.frames > 1:
            raise Unusable(
                f"it is a volume of {facts.frames} frames: export one plane, or choose one by its "
                "patient axis and position"
            )
        cut = cut or Cut(_AXES[axes[0]], float(positions[0][0]))
        across = axes.index(_AXES.index(cut.axis))
        volume = stored_pixels(dataset).reshape([len(along) for along in positions])
        values = _interpolated(np.moveaxis(volume, across, 0), positions[across], cut) * scaling
        (row_axis, rows_mm), (column_axis, columns_mm) = (
            (axes[index], positions[index]) for index in range(3) if index != across
        )
        to_next_row, to_next_column = np.eye(2)[::-1] if column_axis < row_axis else np.eye(2)
        placement = place(
            to_next_row * rows_mm.mean() + to_next_column * columns_mm.mean(),
            to_next_column * _pitch_mm(columns_mm),
            to_next_row * _pitch_mm(rows_mm),
            (len(rows_mm), len(columns_mm)),
        )
        values = placement.arranged(values)
        markers = _corner_markers(values)
        gy = values if markers is None else np.where(markers, 0.0, values)
        return DosePlane(Dose(placement.grid, gy, markers), facts, cut)


def _voxel_positions(dataset: Dataset, frames: int) -> tuple[list[int], list[Floats]]:
    """For frames, rows and columns: the patient axis that each is counted along, and their places on it."""
    cosines = required(dataset, "ImageOrientationPatient", "the dose's orientation", 6)
    first = within(dataset, "ImagePositionPatient", "the dose's position", -1e4, 1e4, 3)
    row_pitch, column_pitch = within(dataset, "PixelSpacing", "the pixels' size", 0.01, 100, 2)
    directions = [np.cross(cosines[:3], cosines[3:]), cosines[3:], cosines[:3]]
    axes = [axis for direction in directions if (axis := axis_of(direction)) is not None]
    if len(set(axes)) != 3:
        raise Unusable("the dose is oblique to the patient's axes: export an axial, coronal or sagittal one")
    offsets = required(dataset, "GridFrameOffsetVector", "each frame's place", frames) if frames > 1 else None
    # Offsets that do not start at 0 are patient coordinates, and begin at the first voxel's.
    if offsets is not None and offsets[0] != 0 and abs(offsets[0] - first[axes[0]]) > _SAME_PLANE_MM:
        raise Unusable(f"{named('GridFrameOffsetVector')} does not start at the first frame: {EXPORT_AGAIN}")
    distances = [
        np.zeros(1) if offsets is None else offsets - offsets[0],
        row_pitch * np.arange(dataset.Rows),
        column_pitch * np.arange(dataset.Columns),
    ]
    signs = [np.sign(direction[axis]) for direction, axis in zip(directions, axes, strict=True)]
    if offsets is not None and offsets[0] != 0:
        signs[0] = 1.0
    return axes, [first[axis] + sign * d for axis, sign, d in zip(axes, signs, distances, strict=True)]


def _interpolated(slices: Floats, positions_mm: Floats, cut: Cut) -> Floats:
    order = np.argsort(positions_mm)
    low, high = positions_mm[order[[0, -1]]]
    if not low - _SAME_PLANE_MM <= cut.position_mm <= high + _SAME_PLANE_MM:
        raise Unusable(
            f"{cut.axis} = {cut.position_mm:g} mm is outside the dose: choose {low:g} to {high:g} mm"
        )
    index = float(np.interp(cut.position_mm, positions_mm[order], np.arange(len(order))))
    below, above, share = order[int(index)], order[min(int(index) + 1, len(order) - 1)], index % 1
    plane: Floats = slices[below] * (1 - share) + slices[above] * share
    return plane


def _pitch_mm(positions_mm: Floats) -> float:
    if len(positions_mm) < 2:
        raise Unusable("it is a single plane, and cannot be cut along another axis")
    even, pitch = np.linspace(positions_mm[0], positions_mm[-1], len(positions_mm), retstep=True)
    if pitch == 0 or np.abs(positions_mm - even).max() > 0.05:
        raise Unusable("its frames are unevenly spaced: export it on an even grid, or export the plane")
    return float(pitch)


def _corner_markers(values: Floats) -> Mask | None:
    """Eclipse can burn markers into a plane's corners, at thousands of times any dose."""
    reach = min(8, min(values.shape) // 3)
    if reach == 0:
        return None
    corners = np.zeros(values.shape, bool)
    for rows in (slice(reach), slice(-reach, None)):
        corners[rows, :reach] = corners[rows, -reach:] = True
    markers: Mask = corners & (values > max(10 * values[~corners].max(), 100.0))
    return markers if markers.any() else None
