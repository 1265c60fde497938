"""Values in three dimensions, in DICOM patient coordinates.

Arrays are indexed `[iz, iy, ix]`, and each axis ascends. The steps along an axis need not be even.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.compiled import compiled


@dataclass(frozen=True, eq=False)
class Voxels:
    """The centres of a volume's voxels along each patient axis."""

    x_mm: Floats
    y_mm: Floats
    z_mm: Floats

    def __post_init__(self) -> None:
        for name in ("x_mm", "y_mm", "z_mm"):
            mm = read_only(getattr(self, name))
            if mm.ndim != 1 or len(mm) < 2 or not np.isfinite(mm).all() or not (np.diff(mm) > 0).all():
                raise ValueError(f"{name} does not ascend over at least two voxels")
            object.__setattr__(self, name, mm)

    @classmethod
    def covering(cls, low_mm: Floats, high_mm: Floats, spacing_mm: float) -> "Voxels":
        """Even voxels between two corners (x, y, z), whose centres are multiples of the spacing."""
        first, last = np.floor(np.divide(low_mm, spacing_mm)), np.ceil(np.divide(high_mm, spacing_mm))
        return cls(*(spacing_mm * np.arange(a, max(b, a + 1) + 1) for a, b in zip(first, last, strict=True)))

    @property
    def axes_mm(self) -> tuple[Floats, Floats, Floats]:
        return self.x_mm, self.y_mm, self.z_mm

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.z_mm), len(self.y_mm), len(self.x_mm)

    def is_like(self, other: "Voxels") -> bool:
        pairs = zip(self.axes_mm, other.axes_mm, strict=True)
        return self.shape == other.shape and all(np.allclose(a, b, rtol=0, atol=0.01) for a, b in pairs)

    def points_mm(self, chosen: Mask) -> Floats:
        """One row (x, y, z) for each chosen voxel, in the order of `values[chosen]`."""
        iz, iy, ix = np.nonzero(chosen)
        return np.column_stack([self.x_mm[ix], self.y_mm[iy], self.z_mm[iz]])


def edges_of(centres_mm: Floats) -> Floats:
    """Halfway between the voxels, and as far beyond the outermost."""
    middles_mm = (centres_mm[:-1] + centres_mm[1:]) / 2
    return np.hstack([2 * centres_mm[0] - middles_mm[0], middles_mm, 2 * centres_mm[-1] - middles_mm[-1]])


@dataclass(frozen=True, eq=False)
class DoseVolume:
    """Dose in a patient: `gy[iz, iy, ix]` at the places that `voxels` gives."""

    voxels: Voxels
    gy: Floats

    def __post_init__(self) -> None:
        gy = read_only(self.gy, np.float32)
        if gy.shape != self.voxels.shape:
            raise ValueError(f"{gy.shape} values on voxels of {self.voxels.shape}")
        if not np.isfinite(gy).all():
            raise ValueError("a dose holds values that are not finite")
        object.__setattr__(self, "gy", gy)

    def scaled(self, factor: float) -> "DoseVolume":
        return DoseVolume(self.voxels, self.gy * np.float32(factor))


@dataclass(frozen=True, eq=False)
class CtVolume:
    voxels: Voxels
    hu: NDArray[np.int16]

    def __post_init__(self) -> None:
        if self.hu.shape != self.voxels.shape:
            raise ValueError(f"{self.hu.shape} values on voxels of {self.voxels.shape}")
        object.__setattr__(self, "hu", read_only(self.hu, np.int16))


def _places(centres_mm: Floats, wanted_mm: Floats) -> Floats:
    """Fractional indices. The outermost values hold to the voxels' edges, and beyond those is NaN."""
    edges_mm, last = edges_of(centres_mm), len(centres_mm) - 1
    knots_mm, indices = np.r_[edges_mm[0], centres_mm, edges_mm[-1]], np.r_[0, np.arange(last + 1), last]
    return np.asarray(np.interp(wanted_mm, knots_mm, indices, np.nan, np.nan))


def values_at(values: Floats, voxels: Voxels, points_mm: Floats) -> Floats:
    """Trilinear values at rows of (x, y, z), and NaN outside the volume."""
    places = [_places(mm, points_mm[:, axis]) for axis, mm in enumerate(voxels.axes_mm)]
    return _trilinear(read_only(values, np.float32), *places)


@compiled
def _trilinear(values: Floats, xs: Floats, ys: Floats, zs: Floats) -> Floats:
    nz, ny, nx = values.shape
    found = np.full(len(xs), np.nan, np.float32)
    for point in range(len(xs)):
        x, y, z = xs[point], ys[point], zs[point]
        if np.isnan(x + y + z):
            continue
        ix, iy, iz = min(int(x), nx - 2), min(int(y), ny - 2), min(int(z), nz - 2)
        x, y, z, total = x - ix, y - iy, z - iz, 0.0
        for up in range(2):
            near = (1 - x) * values[iz + up, iy, ix] + x * values[iz + up, iy, ix + 1]
            far = (1 - x) * values[iz + up, iy + 1, ix] + x * values[iz + up, iy + 1, ix + 1]
            total += (z if up else 1 - z) * ((1 - y) * near + y * far)
        found[point] = total
    return found


def resampled(values: Floats, voxels: Voxels, onto: Voxels) -> Floats:
    """Trilinear values at other voxels, and 0 outside the volume."""
    return _on_grid(read_only(values, np.float32), *map(_places, voxels.axes_mm, onto.axes_mm))


@compiled
def _on_grid(values: Floats, xs: Floats, ys: Floats, zs: Floats) -> Floats:
    nz, ny, nx = values.shape
    found, line = np.zeros((len(zs), len(ys), len(xs)), np.float32), np.empty(nx, np.float32)
    for plane in np.flatnonzero(~np.isnan(zs)):
        iz = min(int(zs[plane]), nz - 2)
        for row in range(len(ys)):
            if np.isnan(ys[row]):
                continue
            iy = min(int(ys[row]), ny - 2)
            y, z = ys[row] - iy, zs[plane] - iz
            a, b, c, d = values[iz, iy], values[iz, iy + 1], values[iz + 1, iy], values[iz + 1, iy + 1]
            for ix in range(nx):
                line[ix] = (1 - z) * ((1 - y) * a[ix] + y * b[ix]) + z * ((1 - y) * c[ix] + y * d[ix])
            for column in range(len(xs)):
                if not np.isnan(xs[column]):
                    ix = min(int(xs[column]), nx - 2)
                    found[plane, row, column] = line[ix] + (xs[column] - ix) * (line[ix + 1] - line[ix])
    return found
