"""The patient as the engine sees it: where the body is, and the electron density in and around it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
from scipy import ndimage, spatial

from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.errors import InputError
from epidverify.core.resample import apply_separably, rebinning
from epidverify.core.structures import SAME_PLANE_MM, BodyOptions, DensityTable, Structure, StructureSet
from epidverify.core.volumes import CtVolume, DoseVolume, Voxels, edges_of, resampled
from epidverify.patient import transport

VOXEL_MM = 2.5
# A whole body of 600 × 500 × 2000 mm.
MOST_VOXELS = 40_000_000
_BODY_NAMES = (
    "body",
    "external",
    "ext",
    "skin",
    "patient",
    "outline",
    "outercontour",
    "bodycontour",
    "corps",
)
# These kinds lie around the body. They count only for the beams that pass through them.
BOLUS, COUCH = "BOLUS", "SUPPORT"
SUPPORTS = (COUCH, "FIXATION")
# Without contours, the body is the largest piece of the CT that is denser than this, with its holes.
_TISSUE = 0.5
# A structure named Skin may be the body, or a rind that fills less than this share of its outline.
_SOLID_SHARE = 0.4
# A phantom that is cut off by the dose grid goes on for at least as far as scatter matters.
_BEYOND_GRID_MM = 60.0
# A round body may touch the sides of a grid that just holds it. One that fills more of a side is cut off.
_TOUCHING_SHARE = 0.25
# A body that ends with less than this share of its largest cross-section really ends, as a head does.
_NATURAL_END_SHARE = 0.15
# Tissue this near the edge of the CT's field of view probably goes on beyond it.
_NEAR_EDGE_MM = 4.0


@dataclass(frozen=True, eq=False)
class Density:
    """Electron density relative to water, in even voxels of VOXEL_MM. The outermost hold air."""

    voxels: Voxels
    values: Floats

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", read_only(self.values, np.float32))
        if self.values.shape != self.voxels.shape or not self.values.any():
            raise ValueError("the density does not fill its voxels, or is all air")

    @cached_property
    def attenuating(self) -> Floats:
        """The density of the water that attenuates as much."""
        return read_only(transport.attenuating(self.values), np.float32)

    @cached_property
    def hull_mm(self) -> Floats:
        """Corners (x, y, z) that surround all matter."""
        step = 4
        padded = np.pad(self.values > 0, [(0, -size % step) for size in self.values.shape])
        blocks = padded.reshape([n for size in padded.shape for n in (size // step, step)]).any(
            axis=(1, 3, 5)
        )
        corners = np.argwhere(blocks & ~ndimage.binary_erosion(blocks))[:, None, ::-1] * step
        corners = (corners + np.array(list(product((-1, step), repeat=3)))).reshape(-1, 3)
        first_mm = np.array([mm[0] for mm in self.voxels.axes_mm])
        return np.asarray(first_mm + VOXEL_MM * corners[spatial.ConvexHull(corners).vertices])


@dataclass(frozen=True, eq=False)
class Body:
    """`inside` is the share of each voxel that lies in the body. `notes` say what its density rests on.

    `couch` says what gave the density a couch, if anything did. `unseen` marks the body's voxels at or beyond
    the edge of the CT's field of view. `cut_ends` says whether the patient may go on below and above its z.
    """

    name: str
    inside: Floats
    density: Density
    notes: tuple[str, ...]
    has_densities: bool
    bolus: Mapping[int, Structure] = field(default_factory=dict)
    couch: Literal["structures", "ct"] | None = None
    unseen: Mask | None = None
    cut_ends: tuple[bool, bool] = (False, False)

    def holds(self, voxels: Voxels, margin_mm: float = 0.0) -> Mask:
        """The voxels whose centres lie at least this far inside the skin."""
        held = np.ones(voxels.shape, bool)
        for direction in product((-1, 0, 1), repeat=3) if margin_mm else [(0, 0, 0)]:
            offsets_mm = margin_mm * np.array(direction) / max(float(np.linalg.norm(direction)), 1)
            moved = Voxels(*(mm + offset for mm, offset in zip(voxels.axes_mm, offsets_mm, strict=True)))
            held &= resampled(self.inside, self.density.voxels, moved) >= 0.5
        return held

    def with_bolus(self, numbers: frozenset[int]) -> Density:
        if not numbers <= self.bolus.keys():
            raise InputError(
                "a beam has a bolus that is not among the structures: export them with the bolus"
            )
        if not numbers:
            return self.density
        values = self.density.values.copy()
        _override(
            values,
            self.inside.copy(),
            [self.bolus[number] for number in sorted(numbers)],
            self.density.voxels,
        )
        return Density(self.density.voxels, values)


def body_of(drawn: StructureSet, ct: CtVolume | None, options: BodyOptions) -> Body:
    """The outline from the structures. Inside it is the CT or else water, and then each override."""
    outline = _outline(drawn, options.body)
    stated = {named(drawn, name): density for name, density in options.densities.items()}
    dense = [replace(each, density=stated.get(each, each.density)) for each in drawn.structures]
    bolus = {
        s.number: replace(s, density=1.0 if s.density is None else s.density)
        for s in dense
        if s.kind == BOLUS
    }
    overrides = [each for each in dense if each.density is not None and each.kind != BOLUS]
    corners_mm = np.array([each.corners_mm for each in (outline, *bolus.values(), *overrides)])
    voxels = _voxels_around(corners_mm[:, 0].min(axis=0), corners_mm[:, 1].max(axis=0))
    inside = outline.cover(voxels)
    if not (inside >= 0.5).any():
        raise InputError(
            f"{drawn.source.name}: the body, {outline.name}, has no volume: name another structure"
        )
    is_guess = options.body is None and outline.kind != "EXTERNAL"
    if is_guess and inside.sum() < _SOLID_SHARE * _filled(inside > 0).sum():
        raise InputError(f"{drawn.source.name}: {outline.name} is hollow: name the body with --body")
    if ct is None:
        values, notes = inside.copy(), [f"there is no CT, so {outline.name} was filled with water"]
    else:
        values, notes = _within(outline, inside, ct, voxels, options.table)
    _override(values, inside.copy(), overrides, voxels)
    if not values.any():
        raise InputError(f"the densities leave nothing but air in {outline.name}: water has the density 1")
    sources = {each.number: "user" if each in stated else "file" for each in drawn.structures}
    notes += [
        f"{each.name} has the density {each.density:.3g}, from the {sources[each.number]}"
        for each in overrides
    ]
    notes += [
        f"{s.name} has no density, and was left out"
        for s in dense
        if s.kind in SUPPORTS and s.density is None
    ]
    return Body(
        outline.name,
        inside,
        Density(voxels, values),
        tuple(notes),
        ct is not None,
        bolus,
        "structures" if any(each.kind == COUCH and each.density for each in overrides) else None,
        _unseen(inside, voxels, ct, options.table) if ct else None,
        _cut_ends(inside, voxels, ct, options.table),
    )


def body_in_ct(ct: CtVolume, options: BodyOptions) -> Body:
    """Without structures, all that the CT shows is in the beams' way, the scanner's couch too."""
    corners_mm = np.array([edges_of(mm)[[0, -1]] for mm in ct.voxels.axes_mm]).T
    voxels = _voxels_around(*corners_mm)
    values, _ = _ct_density(ct, voxels, options.table)
    pieces, count = ndimage.label(values > _TISSUE)
    if not count:
        raise InputError("the CT shows no body: export the planning CT")
    largest = pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()
    inside = _filled(largest).astype(np.float32)
    notes = (
        "there are no structures, so the body was found in the CT",
        f"CT numbers follow {options.table.name}",
    )
    doubts = _unseen(inside, voxels, ct, options.table), _cut_ends(inside, voxels, ct, options.table)
    return Body("the body in the CT", inside, Density(voxels, values), notes, True, {}, "ct", *doubts)


def body_in_dose(dose: DoseVolume) -> Body | None:
    """The outline in a dose that is 0 outside the body, as some planning systems write it, or else None."""
    filled = _filled(dose.gy > 0)
    sides = filled[:, 0], filled[:, -1], filled[:, :, 0], filled[:, :, -1]
    if not filled.any() or max(side.mean() for side in sides) > _TOUCHING_SHARE:
        return None
    x_mm, y_mm, z_mm = dose.voxels.axes_mm
    longer = Voxels(x_mm, y_mm, np.r_[z_mm[0] - _BEYOND_GRID_MM, z_mm, z_mm[-1] + _BEYOND_GRID_MM])
    voxels = _voxels_around(*np.array([mm[[0, -1]] for mm in longer.axes_mm]).T)
    inside = resampled(np.pad(filled, [(1, 1), (0, 0), (0, 0)], "edge").astype(np.float32), longer, voxels)
    inside[[0, -1]] = 0
    note = "there are no structures and no CT, so the body is water wherever the dose is not 0"
    return Body(
        "the outline of the dose", inside, Density(voxels, inside), (note,), False, cut_ends=(True, True)
    )


def named(drawn: StructureSet, name: str) -> Structure:
    """The one structure of this name, in any case."""
    exact = [each for each in drawn.structures if each.name == name.strip()]
    found = exact or [each for each in drawn.structures if each.name.casefold() == name.strip().casefold()]
    if len(found) != 1:
        names = ", ".join(each.name for each in drawn.structures)
        count = "several structures are" if found else "no structure with a volume is"
        raise InputError(f"{drawn.source.name}: {count} named {name!r}: there are {names}")
    return found[0]


def _outline(drawn: StructureSet, chosen: str | None) -> Structure:
    if chosen is not None:
        return named(drawn, chosen)
    for found in _candidates(drawn.structures):
        if len(found) == 1:
            return found[0]
        if found:
            names = " and ".join(each.name for each in found)
            raise InputError(f"{drawn.source.name}: {names} may each be the body: choose one with --body")
    raise InputError(
        f"{drawn.source.name}: no structure is typed EXTERNAL or named as a body: name it with --body"
    )


def _candidates(structures: Sequence[Structure]) -> Iterator[list[Structure]]:
    yield [each for each in structures if each.kind == "EXTERNAL"]
    for name in _BODY_NAMES:
        yield [each for each in structures if re.sub(r"[\W_]", "", each.name.casefold()) == name]


def _filled(mask: Mask) -> Mask:
    return np.array([ndimage.binary_fill_holes(plane) for plane in mask])


def _voxels_around(low_mm: Floats, high_mm: Floats) -> Voxels:
    if np.prod((high_mm - low_mm) / VOXEL_MM + 6) > MOST_VOXELS:
        size = " × ".join(f"{mm:.0f}" for mm in high_mm - low_mm)
        raise InputError(f"the body and its couch span {size} mm, past the limit of {MOST_VOXELS:,} voxels")
    return Voxels.covering(low_mm - 2 * VOXEL_MM, high_mm + 2 * VOXEL_MM, VOXEL_MM)


def _ct_density(ct: CtVolume, voxels: Voxels, table: DensityTable) -> tuple[Floats, Floats]:
    """The mean density in each voxel, and the share of each column `[iy, ix]` that the CT shows."""
    to_x, to_y, to_z = (
        rebinning(edges_of(own), edges_of(mm))
        for own, mm in zip(ct.voxels.axes_mm, voxels.axes_mm, strict=True)
    )
    by_number = np.interp(np.arange(2**16, dtype=np.uint16).view(np.int16), table.hu, table.density)
    by_number = by_number.astype(np.float32)
    planes = np.array([apply_separably(to_y, by_number[hu.view(np.uint16)], to_x) for hu in ct.hu])
    values = (to_z @ planes.reshape(len(planes), -1)).reshape(voxels.shape).astype(np.float32)
    return np.maximum(values, 0), np.outer(to_y.sum(axis=1), to_x.sum(axis=1))


def _within(
    outline: Structure, inside: Floats, ct: CtVolume, voxels: Voxels, table: DensityTable
) -> tuple[Floats, list[str]]:
    """The CT inside the body. What it shows outside, such as the scanner's couch, is left out."""
    first_mm, last_mm = edges_of(ct.voxels.z_mm)[[0, -1]]
    low_mm, high_mm = outline.slabs[0].z_mm, outline.slabs[-1].z_mm
    if low_mm < first_mm - SAME_PLANE_MM or high_mm > last_mm + SAME_PLANE_MM:
        raise InputError(
            f"the CT runs from z = {ct.voxels.z_mm[0]:g} to {ct.voxels.z_mm[-1]:g} mm, "
            f"but {outline.name} from {low_mm:g} to {high_mm:g} mm: export the whole series"
        )
    values, shown = _ct_density(ct, voxels, table)
    notes = [f"CT numbers follow {table.name}"]
    unseen = inside * np.clip(1 - shown, 0, 1).round(3).astype(np.float32)
    if (unseen > 0.5).any():
        notes.append(f"{outline.name} is wider than the CT, and was filled with water there")
    # At the skin the CT already holds the share of air.
    values = values * np.minimum(2 * inside, 1) + unseen
    if values.sum() < 0.2 * inside.sum():
        raise InputError(f"the CT shows mostly air inside {outline.name}: export the CT that it was drawn on")
    return values, notes


def _unseen(inside: Floats, voxels: Voxels, ct: CtVolume, table: DensityTable) -> Mask | None:
    """The field of view of a square CT is the circle within it, unless its corners show tissue."""
    own = ct.voxels
    (half_x_mm, half_y_mm), pixel_mm = (
        (np.ptp(edges_of(mm)) / 2 for mm in own.axes_mm[:2]),
        np.diff(own.x_mm)[0],
    )
    is_tissue = np.interp(ct.hu.max(axis=0), table.hu, table.density) > _TISSUE

    def within_mm(at: Voxels, is_round: bool) -> Floats:
        x_mm, y_mm = np.abs(at.x_mm - own.x_mm.mean()), np.abs(at.y_mm - own.y_mm.mean())[:, None]
        # A scanner blurs the rim of its circle by about a pixel.
        in_circle_mm = half_x_mm - np.hypot(x_mm, y_mm) - pixel_mm
        return np.asarray(in_circle_mm if is_round else np.minimum(half_x_mm - x_mm, half_y_mm - y_mm))

    in_corners = within_mm(own, True) < -_NEAR_EDGE_MM
    is_round = abs(half_x_mm - half_y_mm) < pixel_mm and not is_tissue[in_corners].any()
    is_touched = is_tissue[within_mm(own, is_round) < 0.75 * pixel_mm].any()
    unseen: Mask = (inside >= 0.5) & (within_mm(voxels, is_round) < _NEAR_EDGE_MM * is_touched)
    return unseen if unseen.any() else None


def _cut_ends(inside: Floats, voxels: Voxels, ct: CtVolume | None, table: DensityTable) -> tuple[bool, bool]:
    """A blunt end is taken for a cut, unless the CT shows air beyond it, as it does for a phantom."""
    areas = inside.sum(axis=(1, 2))
    planes = np.flatnonzero(areas)

    def is_cut(last: int, outward: int) -> bool:
        whole = min(max(last - outward, planes[0]), planes[-1])
        if areas[whole] < _NATURAL_END_SHARE * areas.max():
            return False
        beyond = np.flatnonzero(outward * (ct.voxels.z_mm - voxels.z_mm[last]) > VOXEL_MM) if ct else ()
        if ct is None or not len(beyond):
            return True
        tissue = np.interp(ct.hu[beyond[0 if outward > 0 else -1]], table.hu, table.density) > _TISSUE
        pixel_mm2 = np.diff(ct.voxels.x_mm).mean() * np.diff(ct.voxels.y_mm).mean()
        return bool(tissue.sum() * pixel_mm2 > 0.5 * areas[whole] * VOXEL_MM**2)

    return is_cut(planes[0], -1), is_cut(planes[-1], 1)


def _override(values: Floats, taken: Floats, structures: Sequence[Structure], voxels: Voxels) -> None:
    """Give structures their density, the smaller last. `taken` is the share of each voxel that is filled."""
    for structure in sorted(structures, key=lambda each: -np.prod(np.diff(each.corners_mm, axis=0))):
        share = structure.cover(voxels)
        # What lies on the body fills a voxel's free part first. An organ replaces the body's part.
        is_outside = structure.kind in (BOLUS, *SUPPORTS)
        replaced = np.maximum(share + taken - 1, 0) if is_outside else np.minimum(share, taken)
        values *= 1 - replaced / np.maximum(taken, 1e-6)
        values += share * np.float32(structure.density or 0)
        taken += share - replaced
    np.maximum(values, 0, out=values)
