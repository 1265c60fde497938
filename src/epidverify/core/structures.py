"""Contoured structures, the space that they fill, and the densities that a user gives to a body.

Each plane of contours stands for a slab that reaches halfway to the next slice, also at a structure's ends.
Within a plane, a point is inside if an odd number of contours surround it, so holes and islands need no mark.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.compiled import compiled
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient
from epidverify.core.source import SourceFile
from epidverify.core.volumes import Voxels, edges_of

# Planning systems round a slice's place differently from contour to contour, by less than this.
SAME_PLANE_MM = 0.06
# A step this many times as long as its neighbours has passed over a slice.
SKIPPED_SLICE = 1.5
# No planning CT has slices further apart.
WIDEST_SLICE_MM = 10.5
# For a set that is all in one plane, and so shows no spacing.
_LONE_SLICE_MM = 2.0
_LINES_IN_A_PIXEL = 4
# No element is this many times as dense as water.
DENSEST = 25.0


@dataclass(frozen=True, eq=False)
class ContourSlab:
    """The contours of one plane, each with rows of (x, y), and the range of z that they stand for."""

    z_mm: float
    low_mm: float
    high_mm: float
    contours_mm: tuple[Floats, ...]

    def cover(self, x_edges_mm: Floats, y_edges_mm: Floats) -> Floats:
        """The share of each pixel `[iy, ix]` that is inside. The pixels are of even size."""
        origin, pitch = (
            (x_edges_mm[0], y_edges_mm[0]),
            (np.diff(x_edges_mm[:2])[0], np.diff(y_edges_mm[:2])[0]),
        )
        starts = np.concatenate(self.contours_mm)
        ends = np.concatenate([part for mm in self.contours_mm for part in (mm[1:], mm[:1])])
        return _cover(
            (starts - origin) / pitch, (ends - origin) / pitch, len(y_edges_mm) - 1, len(x_edges_mm) - 1
        )


@dataclass(frozen=True, eq=False)
class Structure:
    """`kind` is DICOM's RTROIInterpretedType. `density` overrides the electron density, relative to water."""

    number: int
    name: str
    kind: str
    slabs: tuple[ContourSlab, ...]
    density: float | None = None

    @property
    def corners_mm(self) -> tuple[Floats, Floats]:
        """The lowest and the highest (x, y, z)."""
        points_mm = np.concatenate([mm for slab in self.slabs for mm in slab.contours_mm])
        low_mm, high_mm = self.slabs[0].low_mm, self.slabs[-1].high_mm
        return np.r_[points_mm.min(axis=0), low_mm], np.r_[points_mm.max(axis=0), high_mm]

    def cover(self, voxels: Voxels) -> Floats:
        """The share of each voxel that is inside. The voxels are of even size in x and y."""
        x_edges_mm, y_edges_mm, z_edges_mm = map(edges_of, voxels.axes_mm)
        shares = np.zeros(voxels.shape, np.float32)
        for slab in self.slabs:
            along_z = np.diff(np.clip(z_edges_mm, slab.low_mm, slab.high_mm)) / np.diff(z_edges_mm)
            if along_z.any():
                plane = slab.cover(x_edges_mm, y_edges_mm)
                for iz in np.flatnonzero(along_z):
                    shares[iz] += np.float32(along_z[iz]) * plane
        return np.minimum(shares, 1)


@dataclass(frozen=True, eq=False)
class StructureSet:
    """`structures` holds those that have a volume. `unread` gives the name of each bad one, with its cause.

    `ct_series_uid` and `ct_slice_uids` name the images that it was drawn on, as far as it states them.
    """

    source: SourceFile
    uid: str
    patient: Patient
    frame_of_reference: str
    structures: tuple[Structure, ...] = ()
    unread: tuple[tuple[str, str], ...] = ()
    ct_series_uid: str = ""
    ct_slice_uids: frozenset[str] = frozenset()


@dataclass(frozen=True)
class DensityTable:
    """Electron density, relative to water, at ascending CT numbers. The end values hold beyond them."""

    hu: tuple[float, ...]
    density: tuple[float, ...]
    name: str

    def __post_init__(self) -> None:
        if len(self.hu) != len(self.density) or len(self.hu) < 2 or not (np.diff(self.hu) > 0).all():
            raise InputError(f"{self.name} needs one density for each of two or more ascending CT numbers")
        _check_densities(self.density)

    def at(self, hu: float) -> float:
        return float(np.interp(hu, self.hu, self.density))


def _check_densities(densities: Iterable[float]) -> None:
    for density in densities:
        if not 0 <= density <= DENSEST:
            raise InputError(f"a density is {density:g}: give it relative to water, which has 1")


# Air, water, soft tissue, cortical bone (ICRU 44) and the end of the usual scale, at about 120 kV.
DEFAULT_TABLE = DensityTable(
    (-1000, 0, 100, 1500, 3071), (0, 1, 1.07, 1.78, 2.6), "the default table for 120 kV"
)


@dataclass(frozen=True)
class BodyOptions:
    """What the user says of the patient.

    Attributes
    ----------
    body
        The name of the structure that is the body.
    densities
        Electron densities relative to water, by the structure's name. They override the CT and the files.
    table
        The clinic's conversion of CT numbers to electron density.
    """

    body: str | None = None
    densities: Mapping[str, float] = field(default_factory=dict)
    table: DensityTable = DEFAULT_TABLE

    def __post_init__(self) -> None:
        _check_densities(self.densities.values())


def planes_of(z_mm: Floats) -> Floats:
    """The distinct planes among these places, ascending."""
    ordered = np.sort(z_mm)
    return ordered[np.diff(ordered, prepend=-np.inf) > SAME_PLANE_MM]


def skips(planes_mm: Floats) -> Mask:
    """For each step between planes, whether it passes over slices. A change of spacing does not."""
    steps_mm = np.diff(planes_mm)
    beside_mm = np.maximum(np.r_[0, steps_mm[:-1]], np.r_[steps_mm[1:], 0])[: len(steps_mm)]
    return np.asarray(
        ((steps_mm > SKIPPED_SLICE * beside_mm) & (beside_mm > 0)) | (steps_mm > WIDEST_SLICE_MM)
    )


def slabs_of(contours: Sequence[tuple[float, Floats]], slices_mm: Floats) -> tuple[ContourSlab, ...]:
    """Stack contours, given with their z. `slices_mm` are the planes of the set's longest structure.

    Where a structure leaves out slices, it is in separate parts, and each part gets its own end caps.
    """
    z_mm = np.array([z for z, _ in contours])
    planes_mm = planes_of(z_mm)
    steps_mm, slice_steps_mm = np.diff(planes_mm), np.diff(slices_mm)[~skips(slices_mm)]
    # The spacing of the slices at each plane.
    spacing_mm = np.full(len(planes_mm), _LONE_SLICE_MM)
    if len(slice_steps_mm):
        spacing_mm = np.interp(planes_mm, slices_mm[:-1][~skips(slices_mm)], slice_steps_mm)
    if len(planes_mm) > 2 and steps_mm.min() <= WIDEST_SLICE_MM:
        spacing_mm = np.maximum(spacing_mm, steps_mm.min())
    is_long = steps_mm > SKIPPED_SLICE * np.maximum(spacing_mm[:-1], spacing_mm[1:])
    is_among_slices = (planes_mm[:-1] > slices_mm[0] - SAME_PLANE_MM) & (
        planes_mm[1:] < slices_mm[-1] + SAME_PLANE_MM
    )
    joined_mm = np.where(np.where(is_among_slices, is_long, skips(planes_mm)), np.nan, steps_mm)
    below_mm, above_mm = np.r_[np.nan, joined_mm], np.r_[joined_mm, np.nan]
    cap_mm = np.where(np.isnan(below_mm) & np.isnan(above_mm), spacing_mm, np.fmin(below_mm, above_mm))
    below_mm, above_mm = (np.where(np.isnan(mm), cap_mm, mm) / 2 for mm in (below_mm, above_mm))
    by_plane: list[list[Floats]] = [[] for _ in planes_mm]
    for plane, (_, points_mm) in zip(np.searchsorted(planes_mm, z_mm, "right") - 1, contours, strict=True):
        by_plane[plane].append(read_only(points_mm))
    # A contour that was exported twice would cancel itself.
    return tuple(
        ContourSlab(
            float(z), float(z - below), float(z + above), tuple({c.tobytes(): c for c in own}.values())
        )
        for z, below, above, own in zip(planes_mm, below_mm, above_mm, by_plane, strict=True)
    )


@compiled
def _cover(starts: Floats, ends: Floats, rows: int, columns: int) -> Floats:
    """Exact along x, on a few lines through each row. The sides' ends are in pixels from the first edge."""
    lines = rows * _LINES_IN_A_PIXEL
    begins, stops = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    first_of_line = np.zeros(lines + 1, np.int64)
    for side in range(len(starts)):
        low, high = min(starts[side, 1], ends[side, 1]), max(starts[side, 1], ends[side, 1])
        begins[side] = min(max(np.ceil(low * _LINES_IN_A_PIXEL - 0.5), 0), lines)
        stops[side] = min(max(np.ceil(high * _LINES_IN_A_PIXEL - 0.5), 0), lines)
        first_of_line[begins[side] + 1 : stops[side] + 1] += 1
    first_of_line = np.cumsum(first_of_line)
    crossings, filled = np.empty(first_of_line[-1]), first_of_line.copy()
    for side in range(len(starts)):
        for line in range(begins[side], stops[side]):
            share = ((line + 0.5) / _LINES_IN_A_PIXEL - starts[side, 1]) / (ends[side, 1] - starts[side, 1])
            x = min(max(starts[side, 0] + share * (ends[side, 0] - starts[side, 0]), 0.0), columns)
            place = filled[line]
            while place > first_of_line[line] and crossings[place - 1] > x:
                crossings[place] = crossings[place - 1]
                place -= 1
            crossings[place] = x
            filled[line] += 1
    shares = np.zeros((rows, columns), np.float32)
    for line in range(lines):
        row = shares[line // _LINES_IN_A_PIXEL]
        for place in range(first_of_line[line], first_of_line[line + 1] - 1, 2):
            left, right = crossings[place], crossings[place + 1]
            for column in range(int(left), min(int(right) + 1, columns)):
                row[column] += (min(right, column + 1) - max(left, column)) / _LINES_IN_A_PIXEL
    return shares
