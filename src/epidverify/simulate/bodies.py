"""Bodies to take transit images of, and the ways in which one changes during a course.

Coordinates are DICOM's for the patient: x to the left, y to the back and z to the head.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats, read_only
from epidverify.core.errors import InputError
from epidverify.core.resample import rebinning
from epidverify.core.structures import DEFAULT_TABLE, DensityTable, Structure, slabs_of
from epidverify.core.volumes import CtVolume, Voxels, edges_of

Side = Literal["all", "anterior", "posterior", "left", "right"]
Point = tuple[float, float, float]

MOST_TISSUE_MM = 50.0
_OUTWARD = {"anterior": (0, -1), "posterior": (0, 1), "left": (1, 0), "right": (-1, 0)}
# A change on one side fades out over this width at the body's middle.
_FADE_MM = 20.0
_CT_VOXEL_MM = 2.5
_SLAB_WIDTH_MM = 300.0
# A couch top of carbon fibre around foam, typical of those for imaging: 7.7 mm of water from above.
_COUCH_WIDTH_MM, _COUCH_HEIGHT_MM, _SHELL_MM = 500.0, 50.0, 4.0
_SHELL_DENSITY, _FOAM_DENSITY = 0.7, 0.05


@dataclass(frozen=True, eq=False)
class VoxelBody:
    """A body as electron density relative to water, in voxels that are evenly spaced along each axis.

    What is denser than water is taken to be water mixed with cortical bone. `bolus` lies on the same voxels.
    `couch_mm` is the x of the couch's middle, the y of its top and the y of its underside.
    """

    voxels: Voxels
    tissue: Floats
    bolus: Floats | None = None
    couch_mm: Point | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tissue", read_only(self.tissue, np.float32))
        if self.tissue.shape != self.voxels.shape or not (self.tissue >= 0).all():
            raise ValueError("the densities do not fill their voxels, or one is negative or no number")
        if any(np.ptp(np.diff(mm)) > 1e-3 for mm in self.voxels.axes_mm):
            raise ValueError("the voxels are not evenly spaced")

    @classmethod
    def from_densities(cls, voxels: Voxels, electrons: Floats) -> "VoxelBody":
        """From any voxels, however fine or uneven. Each new voxel takes the mean of what it holds."""
        axes_mm = []
        for axis, mm in zip((2, 1, 0), voxels.axes_mm, strict=True):
            edges_mm = edges_of(mm)
            count = max(min(len(mm), round(np.ptp(edges_mm) / _CT_VOXEL_MM)), 2)
            even_mm = np.linspace(edges_mm[0], edges_mm[-1], count + 1)
            means = np.tensordot(rebinning(edges_mm, even_mm).toarray(), electrons, (1, axis))
            electrons = np.moveaxis(means, 0, axis)
            axes_mm.append((even_mm[1:] + even_mm[:-1]) / 2)
        return cls(Voxels(*axes_mm), np.maximum(electrons, 0))

    @classmethod
    def from_ct(cls, ct: CtVolume, table: DensityTable = DEFAULT_TABLE) -> "VoxelBody":
        """All that the CT shows, the scanner's couch too."""
        electrons = np.stack([np.interp(hu, table.hu, table.density).astype(np.float32) for hu in ct.hu])
        return cls.from_densities(ct.voxels, electrons)

    @property
    def spacing_mm(self) -> Floats:
        return np.array([mm[1] - mm[0] for mm in self.voxels.axes_mm])

    @cached_property
    def matter(self) -> tuple[Voxels, Floats]:
        """All that is in the beam's way: tissue, bolus and couch, with one voxel of air around it."""
        whole = self if self.couch_mm is None else self._holding(*_couch_corners_mm(self.couch_mm))
        electrons = whole.tissue if whole.bolus is None else whole.tissue + whole.bolus
        if self.couch_mm is not None:
            electrons = electrons + _couch(self.couch_mm, whole.voxels)
        filled = electrons > 0
        used = [np.flatnonzero(filled.any(axis=others)) for others in ((0, 1), (0, 2), (1, 2))]
        x, y, z = spans = [slice(each[0], each[-1] + 1) if len(each) else slice(0, 1) for each in used]
        axes_mm = (
            mm[0] + step_mm * np.arange(span.start - 1, span.stop + 1)
            for mm, step_mm, span in zip(whole.voxels.axes_mm, self.spacing_mm, spans, strict=True)
        )
        return Voxels(*axes_mm), read_only(np.pad(electrons[z, y, x], 1), np.float32)

    def ct(self) -> CtVolume:
        """`matter` as a scanner without noise shows it."""
        voxels, electrons = self.matter
        hu = np.interp(electrons, DEFAULT_TABLE.density, DEFAULT_TABLE.hu)
        return CtVolume(voxels, hu.round().astype(np.int16))

    def on_couch(self, prone: bool = False) -> "VoxelBody":
        """With a couch that touches the body's back, or its front. It is as long as the body."""
        _, y_mm, _ = self.voxels.axes_mm
        down = -1 if prone else 1
        densest = self.tissue.max(axis=(0, 2)).clip(0, 1)
        last = np.flatnonzero(densest > 0.1)[0 if prone else -1]
        top_mm = float(y_mm[last] + down * (densest[last] - 0.5) * self.spacing_mm[1])
        return replace(self, couch_mm=(self._centre_mm[0], top_mm, top_mm + down * _COUCH_HEIGHT_MM))

    def shifted(self, x_mm: float = 0.0, y_mm: float = 0.0, z_mm: float = 0.0) -> "VoxelBody":
        """Moved with its couch, to the patient's left, back and head. It is quickest as the last change."""
        moved = Voxels(*(mm + by for mm, by in zip(self.voxels.axes_mm, (x_mm, y_mm, z_mm), strict=True)))
        couch = self.couch_mm and (self.couch_mm[0] + x_mm, self.couch_mm[1] + y_mm, self.couch_mm[2] + y_mm)
        return replace(self, voxels=moved, couch_mm=couch)

    def with_tissue(self, mm: float, side: Side = "all") -> "VoxelBody":
        """The skin moved outward by this much within each slice, or inward if it is negative.

        All round, a ray through the middle meets twice as much more or less. What is gained is water.
        """
        if not abs(mm) <= MOST_TISSUE_MM:
            raise InputError(f"the skin can move by {MOST_TISSUE_MM:g} mm at most, not by {mm:g} mm")
        roomy, _ = self._below_skin
        before, after = self._inside(0.0), self._inside(mm * self._on_side(side))
        if mm > 0:
            return replace(roomy, tissue=roomy.tissue + (after - before))
        return replace(roomy, tissue=roomy.tissue * np.where(before > 0, after / before.clip(1e-6), 1))

    def with_bolus(
        self, mm: float = 10.0, side: Side = "anterior", width_mm: float = 150.0, at_mm: Point = (0, 0, 0)
    ) -> "VoxelBody":
        """With a square sheet of water on the skin, centred on a point as seen from that side."""
        if not 0 < mm <= MOST_TISSUE_MM or side == "all":
            raise InputError(f"a bolus lies on one side, and is up to {MOST_TISSUE_MM:g} mm thick")
        roomy, _ = self._below_skin
        x, y, z = (
            np.abs(axis_mm - centre_mm) <= width_mm / 2
            for axis_mm, centre_mm in zip(roomy.voxels.axes_mm, at_mm, strict=True)
        )
        covered = z[:, None, None] & (y[:, None] if side in ("left", "right") else x)
        return replace(roomy, bolus=covered * (self._inside(mm * self._on_side(side)) - self._inside(0.0)))

    def without_bolus(self) -> "VoxelBody":
        return replace(self, bolus=None)

    def with_gas(self, diameter_mm: float, at_mm: Point = (0, 0, 0)) -> "VoxelBody":
        """With a ball of gas in place of the tissue."""
        z, y, x = np.ix_(*(mm - at for mm, at in zip(self.voxels.axes_mm[::-1], at_mm[::-1], strict=True)))
        outside_mm = np.sqrt(x**2 + y**2 + z**2) - diameter_mm / 2
        return replace(self, tissue=self.tissue * np.clip(0.5 + outside_mm / self.spacing_mm.mean(), 0, 1))

    def absent(self) -> "VoxelBody":
        """No patient: only the couch is left, if there is one."""
        return replace(self, tissue=np.zeros_like(self.tissue), bolus=None)

    @cached_property
    def _centre_mm(self) -> tuple[float, float]:
        section = self.tissue.sum(axis=0, dtype=float) + 1e-9
        x_mm, y_mm, _ = self.voxels.axes_mm
        return float(np.average(x_mm, weights=section.sum(0))), float(
            np.average(y_mm, weights=section.sum(1))
        )

    def _holding(self, low_mm: Floats, high_mm: Floats) -> "VoxelBody":
        """On more voxels, which reach these corners (x, y)."""
        widths, axes_mm = [], []
        for mm, step_mm, low, high in zip(
            self.voxels.axes_mm, self.spacing_mm, low_mm, high_mm, strict=False
        ):
            before, after = (max(math.ceil(more / step_mm), 0) for more in (mm[0] - low, high - mm[-1]))
            widths.append((before, after))
            axes_mm.append(mm[0] + step_mm * np.arange(-before, len(mm) + after))
        padding = (0, 0), widths[1], widths[0]
        bolus = None if self.bolus is None else np.pad(self.bolus, padding)
        voxels = Voxels(axes_mm[0], axes_mm[1], self.voxels.z_mm)
        return replace(self, voxels=voxels, tissue=np.pad(self.tissue, padding), bolus=bolus)

    @cached_property
    def _below_skin(self) -> tuple["VoxelBody", Floats]:
        """The body with room to grow, and how far below the skin each of those voxels lies in its slice."""
        ends_mm = np.array([mm[[0, -1]] for mm in self.voxels.axes_mm[:2]]).T
        roomy = self._holding(ends_mm[0] - MOST_TISSUE_MM, ends_mm[1] + MOST_TISSUE_MM)
        depth_mm = np.full(roomy.tissue.shape, -2 * MOST_TISSUE_MM, np.float32)
        for iz, tissue in enumerate(roomy.tissue):
            inside = ndimage.binary_fill_holes(tissue >= 0.5)
            if not inside.any():
                continue
            rim = inside & ~ndimage.binary_erosion(inside)
            to_rim_mm, (iy, ix) = ndimage.distance_transform_edt(~rim, self.spacing_mm[1::-1], True, True)
            # How full the rim's voxels and their neighbours outside are says where the skin lies among them.
            beyond = ndimage.maximum_filter(np.where(inside, 0, tissue), 3)
            rim_mm = (tissue.clip(0, 1) + beyond - 0.5) * self.spacing_mm[:2].mean()
            depth_mm[iz] = np.where(inside, to_rim_mm, -to_rim_mm) + rim_mm[iy, ix]
        return roomy, depth_mm

    def _inside(self, outward_mm: Floats | float) -> Floats:
        """The share of each voxel of `_below_skin` that lies within a skin that has moved outward."""
        step_mm = np.float32(self.spacing_mm[:2].mean())
        return np.asarray(np.clip(0.5 + (self._below_skin[1] + np.float32(outward_mm)) / step_mm, 0, 1))

    def _on_side(self, side: Side) -> Floats | float:
        if side == "all":
            return 1.0
        (x, y), (x_mm, y_mm, _) = _OUTWARD[side], self._below_skin[0].voxels.axes_mm
        toward_mm = x * (x_mm - self._centre_mm[0]) + y * (y_mm[:, None] - self._centre_mm[1])
        return np.asarray(np.clip(0.5 + toward_mm / _FADE_MM, 0, 1))


def water_slabs(thickness_mm: float) -> VoxelBody:
    """A stack of 300 mm squares of water, with the origin at its middle and its thickness along y."""
    if not 5 <= thickness_mm <= 500:
        raise InputError(f"slabs of water can be 5 to 500 mm thick, not {thickness_mm:g} mm")

    def centres_mm(length_mm: float) -> Floats:
        count = max(math.ceil(length_mm / 5), 2)
        return (np.arange(count) + 0.5 - count / 2) * length_mm / count

    voxels = Voxels(*map(centres_mm, (_SLAB_WIDTH_MM, thickness_mm, _SLAB_WIDTH_MM)))
    return VoxelBody(voxels, np.ones(voxels.shape, np.float32))


def _couch_corners_mm(couch_mm: Point, inset_mm: float = 0.0) -> tuple[Floats, Floats]:
    x_mm, *y_mm = couch_mm
    low_mm, high_mm = (x_mm - _COUCH_WIDTH_MM / 2, min(y_mm)), (x_mm + _COUCH_WIDTH_MM / 2, max(y_mm))
    return np.add(low_mm, inset_mm), np.subtract(high_mm, inset_mm)


def _couch(couch_mm: Point, voxels: Voxels) -> Floats:
    """Its density in one slice."""

    def cover(inset_mm: float) -> Floats:
        x, y = (
            np.diff(np.clip(edges_of(mm), low_mm, high_mm)) / (mm[1] - mm[0])
            for mm, low_mm, high_mm in zip(
                voxels.axes_mm, *_couch_corners_mm(couch_mm, inset_mm), strict=False
            )
        )
        return np.outer(y, x).astype(np.float32)

    return _SHELL_DENSITY * cover(0) + (_FOAM_DENSITY - _SHELL_DENSITY) * cover(_SHELL_MM)


def couch_structures(body: VoxelBody, first_number: int) -> tuple[Structure, ...]:
    """A body's couch as a planning system models one: a surface, and an interior that lies within it."""
    assert body.couch_mm is not None
    parts = ("Couch surface", 0.0, _SHELL_DENSITY), ("Couch interior", _SHELL_MM, _FOAM_DENSITY)
    structures, z_mm = [], body.voxels.z_mm
    for number, (name, inset_mm, density) in enumerate(parts, first_number):
        (left, top), (right, bottom) = _couch_corners_mm(body.couch_mm, inset_mm)
        outline_mm = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        slabs = slabs_of([(z, outline_mm) for z in z_mm], z_mm)
        structures.append(Structure(number, name, "SUPPORT", slabs, density))
    return tuple(structures)
