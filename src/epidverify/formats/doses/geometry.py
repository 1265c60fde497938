"""An RT Dose's voxels, or a plane of them, in the patient's coordinates."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats, Mask
from epidverify.core.planes import Dose
from epidverify.core.volumes import DoseVolume, Voxels
from epidverify.formats import limits
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    named,
    required,
    stored_pixels,
    within,
)
from epidverify.formats.pixel_layout import axis_of, place

Axis = Literal["x", "y", "z"]
_AXES: tuple[Axis, ...] = ("x", "y", "z")
_SAME_PLANE_MM = 0.01
_ROUNDING_MM = 0.05


@dataclass(frozen=True)
class Cut:
    """The plane at right angles to a patient axis, at a position along it."""

    axis: Axis
    position_mm: float


def plane_of(dataset: Dataset, frames: int, cut: Cut | None) -> tuple[Dose, Cut]:
    scaling = within(dataset, "DoseGridScaling", "the dose's scale", 1e-30, 1e6)[0]
    axes, positions = _voxel_positions(dataset, frames)
    if cut is None and frames > 1:
        raise Unusable(
            f"it is a volume of {frames} frames: export one plane, or choose one by its "
            "patient axis and position"
        )
    cut = cut or Cut(_AXES[axes[0]], float(positions[0][0]))
    across = axes.index(_AXES.index(cut.axis))
    volume = stored_pixels(dataset).reshape([len(along) for along in positions])
    values = _interpolated(np.moveaxis(volume, across, 0), positions[across], cut) * scaling
    (row_axis, rows_mm), (column_axis, columns_mm) = (
        (axes[index], positions[index]) for index in range(3) if index != across
    )
    if across != 0:
        values, rows_mm = _at_even_steps(values, rows_mm)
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
    return Dose(placement.grid, gy, markers), cut


def volume_of(dataset: Dataset, frames: int) -> DoseVolume:
    """The whole dose in its file's units, whichever way its axes run."""
    if frames < 2:
        raise Unusable("it is a single plane: export the dose as a volume")
    if frames * dataset.Rows * dataset.Columns > limits.VOLUME_VOXELS:
        raise Unusable(f"it is past the limit of {limits.VOLUME_VOXELS:,} voxels: export a coarser grid")
    scaling = within(dataset, "DoseGridScaling", "the dose's scale", 1e-30, 1e6)[0]
    axes, positions = _voxel_positions(dataset, frames)
    if np.diff(np.sort(positions[0])).min() < _SAME_PLANE_MM:
        raise Unusable(f"{named('GridFrameOffsetVector')} puts two frames in one place: {EXPORT_AGAIN}")
    values = stored_pixels(dataset).reshape([len(along) for along in positions])
    values = values[np.ix_(*map(np.argsort, positions))].transpose([axes.index(axis) for axis in (2, 1, 0)])
    voxels = Voxels(*(np.sort(positions[axes.index(axis)]) for axis in range(3)))
    return DoseVolume(voxels, values.astype(np.float32) * np.float32(scaling))


def maxima_along(dataset: Dataset, frames: int, axis: Axis) -> tuple[Floats, Floats]:
    axes, positions = _voxel_positions(dataset, frames)
    across = axes.index(_AXES.index(axis))
    volume = stored_pixels(dataset).reshape([len(along) for along in positions])
    return positions[across], np.moveaxis(volume, across, 0).max(axis=(1, 2)).astype(float)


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


def _at_even_steps(rows: Floats, positions_mm: Floats) -> tuple[Floats, Floats]:
    """Rows that come from a volume's frames, interpolated linearly if those are unevenly spaced.

    The new step is the largest that keeps every frame, or else a tenth of the smallest.
    """
    if len(positions_mm) < 2:
        raise Unusable("it is a single plane, and cannot be cut along another axis")
    order = np.argsort(positions_mm)
    rows, positions_mm = rows[order], positions_mm[order]
    smallest_mm, span_mm = np.diff(positions_mm).min(), np.ptp(positions_mm)
    if smallest_mm < _SAME_PLANE_MM:
        raise Unusable(f"{named('GridFrameOffsetVector')} puts two frames in one place: {EXPORT_AGAIN}")
    even_mm = np.linspace(positions_mm[0], positions_mm[-1], len(positions_mm))
    if np.abs(positions_mm - even_mm).max() <= _ROUNDING_MM:
        return rows, even_mm
    for parts in range(1, 11):
        steps = min(round(parts * span_mm / smallest_mm), limits.DOSE_SIDE - 1)
        places = (positions_mm - positions_mm[0]) * steps / span_mm
        if np.abs(places - places.round()).max() * span_mm / steps <= _ROUNDING_MM:
            break
    even_mm = np.linspace(positions_mm[0], positions_mm[-1], steps + 1)
    return np.column_stack([np.interp(even_mm, positions_mm, column) for column in rows.T]), even_mm


def _pitch_mm(even_mm: Floats) -> float:
    return float(even_mm[-1] - even_mm[0]) / (len(even_mm) - 1)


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
