"""What the rays from the source to the panel pass through: a patient on a couch, or slabs of solid water."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from epidverify.core.arrays import Floats, read_only
from epidverify.core.compiled import compiled
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.patient.body import VOXEL_MM, Body, Density
from epidverify.patient.fan import outline_box
from epidverify.patient.geometry import BeamView, couch_axes
from epidverify.patient.transport import between_voxels

# Carbon couch tops are about this wide and deep. Commissioning measures only what a top holds of water.
COUCH_WIDTH_MM, COUCH_DEPTH_MM = 520.0, 50.0
# A real top is a shell, so a plate is a poor model for a ray that crosses this many times its depth.
_GRAZING = 2.5
# Where the body is unknown is kept in blocks of so many voxels, and for so far beyond a cut end.
_BLOCK, _BEYOND_CUT_MM = 2, 400.0
_MOMENTS = 4


@dataclass(frozen=True, eq=False)
class Rays:
    """One ray for each pixel. `moments[0]` is its thickness, and `moments[3]` the part before the isocentre.

    `moments[1]` and `moments[2]` weight the thickness by the distance past the isocentre and by its square.
    Moments can be added and averaged, which the mean and the spread of that distance cannot.
    """

    grid: Grid
    moments: Floats

    @property
    def thickness_mm(self) -> Floats:
        return np.asarray(self.moments[0])

    @property
    def upstream_mm(self) -> Floats:
        return np.asarray(self.moments[3])

    @property
    def centre_mm(self) -> Floats:
        """How far past the isocentre the ray's centre of mass lies."""
        return np.asarray(self.moments[1] / np.maximum(self.moments[0], 1e-3))

    @property
    def half_length_mm(self) -> Floats:
        """Half the length of an even path whose mass is spread as this ray's is."""
        variance = self.moments[2] / np.maximum(self.moments[0], 1e-3) - self.centre_mm**2
        return np.asarray(np.sqrt(3 * np.maximum(variance, 0)))


class Absorber(Protocol):
    """Whatever lies in the beam."""

    def rays(self, gantry_deg: float, grid: Grid) -> Rays: ...

    def unsure(self, gantry_deg: float, grid: Grid) -> dict[str, Floats]:
        """By the code of each doubt, 1 for the rays that it concerns and 0 for the others."""

    def axes(self, gantry_deg: float) -> Floats:
        """Rows of the gantry frame's x and y and of the beam's direction, in the absorber's own frame."""


def _even_path(enters_mm: Floats, leaves_mm: Floats, density: Floats) -> Floats:
    """The moments between two distances past the isocentre. `density` holds the ray's slant too."""
    leaves_mm = np.maximum(leaves_mm, enters_mm)
    powers = [(leaves_mm**n - enters_mm**n) / n for n in (1, 2, 3)]
    upstream_mm = np.minimum(leaves_mm, 0) - np.minimum(enters_mm, 0)
    return np.asarray(density * np.array([*powers, upstream_mm]), np.float32)


def _through_box(
    source_mm: Floats, axes: Floats, sad_mm: float, grid: Grid, low_mm: Floats, high_mm: Floats
) -> Floats:
    """The moments of a box of water, in whose frame the source and the beam's axes are given."""
    slopes_x, slopes_y = grid.x_mm / sad_mm, grid.y_mm[:, None] / sad_mm
    enters_mm, leaves_mm = np.zeros(grid.shape), np.full(grid.shape, 2 * sad_mm)
    for axis in range(3):
        along = slopes_x * axes[0, axis] + slopes_y * axes[1, axis] + axes[2, axis]
        along = np.where(along == 0, 1e-12, along)
        first, second = ((mm[axis] - source_mm[axis]) / along for mm in (low_mm, high_mm))
        enters_mm = np.clip(np.minimum(first, second), enters_mm, 2 * sad_mm)
        leaves_mm = np.minimum(leaves_mm, np.maximum(first, second))
    return _even_path(enters_mm - sad_mm, leaves_mm - sad_mm, np.sqrt(1 + slopes_x**2 + slopes_y**2))


@dataclass(frozen=True)
class Slabs:
    """Square slabs of water across the beam, whose lower face is `bottom_mm` past the isocentre.

    They lie on a couch that holds `couch_mm` of water.
    """

    thickness_mm: float
    bottom_mm: float
    side_mm: float = 300.0
    couch_mm: float = 0.0
    sad_mm: float = 1000.0

    def rays(self, gantry_deg: float, grid: Grid) -> Rays:
        def layer(side_mm: float, top_mm: float, depth_mm: float) -> Floats:
            low_mm = np.array([-side_mm / 2, -side_mm / 2, top_mm])
            high_mm = low_mm + np.array([side_mm, side_mm, depth_mm])
            return _through_box(np.array([0, 0, -self.sad_mm]), np.eye(3), self.sad_mm, grid, low_mm, high_mm)

        water = layer(self.side_mm, self.bottom_mm - self.thickness_mm, self.thickness_mm)
        couch = layer(COUCH_WIDTH_MM, self.bottom_mm, COUCH_DEPTH_MM)
        return Rays(grid, water + couch * np.float32(self.couch_mm / COUCH_DEPTH_MM))

    def unsure(self, gantry_deg: float, grid: Grid) -> dict[str, Floats]:
        return {}

    def axes(self, gantry_deg: float) -> Floats:
        return np.eye(3)


@dataclass(frozen=True, eq=False)
class PlacedBody:
    """A body where a beam's isocentre puts it. A plate that holds `couch_mm` of water lies under it."""

    beam: Beam
    body: Body
    density: Density
    couch_mm: float = 0.0

    def axes(self, gantry_deg: float) -> Floats:
        return BeamView.of(self.beam, gantry_deg).axes

    def rays(self, gantry_deg: float, grid: Grid) -> Rays:
        view = BeamView.of(self.beam, gantry_deg)
        outline_box(view, self.density)  # It refuses an isocentre that is far from the body.
        distances_mm = view.seen(self.density.hull_mm)[:, 2]
        first_mm = np.array([mm[0] for mm in self.density.voxels.axes_mm])
        moments = _traced(
            self.density.attenuating, first_mm, VOXEL_MM, view, grid, distances_mm.min(), distances_mm.max()
        )
        if self.couch_mm:
            moments += self._through_couch(view, grid) * np.float32(self.couch_mm / COUCH_DEPTH_MM)
        return Rays(grid, moments)

    def unsure(self, gantry_deg: float, grid: Grid) -> dict[str, Floats]:
        view, found = BeamView.of(self.beam, gantry_deg), {}
        for code, (blocks, first_mm) in self._unknown.items():
            step_mm = _BLOCK * VOXEL_MM
            found[code] = _traced(blocks, first_mm, step_mm, view, grid, 0, 2 * view.sad_mm)[0] > step_mm
        if self.couch_mm:
            found["along_couch"] = self._through_couch(view, grid)[0] > _GRAZING * COUCH_DEPTH_MM
        return {code: rays.astype(np.float32) for code, rays in found.items()}

    @cached_property
    def _couch_corners_mm(self) -> tuple[Floats, Floats]:
        """Under the middle of the body, touching its lowest point."""
        held, axes = self.body.inside >= 0.5, couch_axes(self.beam)
        filled = held.any(axis=(0, 1)), held.any(axis=(0, 2)), held.any(axis=(1, 2))
        ends_mm = [mm[part][[0, -1]] for mm, part in zip(self.density.voxels.axes_mm, filled, strict=True)]
        across_mm, along_mm, up_mm = axes @ np.array(ends_mm)
        middle_mm = np.array(
            [across_mm.mean(), along_mm.mean(), up_mm.min() - (VOXEL_MM + COUCH_DEPTH_MM) / 2]
        )
        half_mm = np.array([COUCH_WIDTH_MM, 10 * COUCH_WIDTH_MM, COUCH_DEPTH_MM]) / 2
        return middle_mm - half_mm, middle_mm + half_mm

    def _through_couch(self, view: BeamView, grid: Grid) -> Floats:
        axes = couch_axes(self.beam)
        return _through_box(
            axes @ view.source_mm, view.axes @ axes.T, view.sad_mm, grid, *self._couch_corners_mm
        )

    @cached_property
    def _unknown(self) -> dict[str, tuple[Floats, Floats]]:
        """Coarse volumes of where the patient may be unseen, each with its first voxel's place."""
        step_mm, every = _BLOCK * VOXEL_MM, (slice(None, None, _BLOCK),) * 3
        first_mm, found = np.array([mm[0] for mm in self.density.voxels.axes_mm]), {}
        if self.body.unseen is not None:
            grown = self.body.unseen | np.roll(self.body.unseen, 1, 1) | np.roll(self.body.unseen, 1, 2)
            found["beyond_field_of_view"] = np.pad(grown[every], 1), first_mm - step_mm
        if any(self.body.cut_ends):
            inside, more = self.body.inside[every] >= 0.5, round(_BEYOND_CUT_MM / step_mm)
            planes = np.flatnonzero(inside.any(axis=(1, 2)))
            beyond = np.zeros((len(inside) + 2 * more, *inside.shape[1:]), bool)
            beyond[: more + planes[0]] = self.body.cut_ends[0] & inside[planes[:2]].any(axis=0)
            beyond[more + planes[-1] + 1 :] = self.body.cut_ends[1] & inside[planes[-2:]].any(axis=0)
            found["beyond_length"] = np.pad(beyond, 1), first_mm - step_mm * np.array([1, 1, 1 + more])
        return {code: (read_only(blocks, np.float32), mm) for code, (blocks, mm) in found.items()}


def _traced(
    values: Floats,
    first_mm: Floats,
    step_mm: float,
    view: BeamView,
    grid: Grid,
    near_mm: float,
    far_mm: float,
) -> Floats:
    """The moments of even voxels of `step_mm`, between two distances from the source."""
    first, stop = (math.floor((mm - view.sad_mm) / step_mm) for mm in (max(near_mm, 0), far_mm + 2 * step_mm))
    origin = (view.source_mm - first_mm) / step_mm
    slopes = grid.x_mm / view.sad_mm, grid.y_mm / view.sad_mm
    moments = _summed(values, origin, view.axes, *slopes, view.sad_mm / step_mm, first, stop)
    return np.asarray(
        moments * np.array([step_mm, step_mm**2, step_mm**3, step_mm], np.float32)[:, None, None]
    )


@compiled
def _summed(
    values: Floats,
    source: Floats,
    axes: Floats,
    slopes_x: Floats,
    slopes_y: Floats,
    sad: float,
    first: int,
    stop: int,
) -> Floats:
    """Lengths are in voxels. Sample k lies k + ½ past the isocentre, and the outermost voxels hold air."""
    nz, ny, nx = values.shape
    flat, sizes = values.reshape(-1), (nx, ny, nz)
    moments = np.zeros((_MOMENTS, len(slopes_y), len(slopes_x)), np.float32)
    start, step = np.empty(3, np.float32), np.empty(3, np.float32)
    for iy in range(len(slopes_y)):
        for ix in range(len(slopes_x)):
            enters, leaves = float(first), stop - 1.0
            for axis in range(3):
                along = slopes_x[ix] * axes[0, axis] + slopes_y[iy] * axes[1, axis] + axes[2, axis]
                start[axis], step[axis] = source[axis] + along * (sad + 0.5), along
                rate = step[axis] if step[axis] != 0 else 1e-12
                low, high = (0.01 - start[axis]) / rate, (sizes[axis] - 1.01 - start[axis]) / rate
                enters, leaves = max(enters, min(low, high)), min(leaves, max(low, high))
            if enters > leaves:
                continue
            total = weighted = squared = upstream = np.float32(0)
            for sample in range(int(np.ceil(enters)), int(np.floor(leaves)) + 1):
                k = np.float32(sample)
                x, y, z = start[0] + k * step[0], start[1] + k * step[1], start[2] + k * step[2]
                here, past = between_voxels(flat, nx, ny, x, y, z), k + np.float32(0.5)
                total, weighted, squared = total + here, weighted + here * past, squared + here * past * past
                upstream = total if sample < 0 else upstream
            slant = math.sqrt(1 + slopes_x[ix] ** 2 + slopes_y[iy] ** 2)
            for moment, value in enumerate((total, weighted, squared, upstream)):
                moments[moment, iy, ix] = value * slant
    return moments
