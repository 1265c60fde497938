"""Dose-volume histograms. A structure is sampled as finely as its size needs, whatever the dose's grid."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.structures import Structure
from epidverify.core.volumes import DoseVolume, values_at

# About this many samples fill the boxes around a structure's contours, within limits on their spacing.
_SAMPLES, _FINEST_MM, _COARSEST_MM = 60_000, 0.1, 4.0
# Only a structure that is larger than any patient needs more.
_MOST_SAMPLES = 4_000_000
# Multiples of these fill a cube evenly: the powers of the root of x⁴ = x + 1.
_SCATTER = 1.2207440846 ** -np.arange(1.0, 4)
_BINS = 4000
CURVE_POINTS = 101
# The maximum that is reported is that of this volume, since one point's depends on the grid.
NEAR_MAXIMUM_CC = 0.03


@dataclass(frozen=True, eq=False)
class StructureSamples:
    """Rows of (x, y, z) that fill a structure, and the volume that each stands for."""

    points_mm: Floats
    cc: Floats

    @classmethod
    def of(cls, structure: Structure) -> "StructureSamples":
        planes_mm = [np.concatenate(slab.contours_mm) for slab in structure.slabs]
        areas_mm2 = np.array([np.ptp(mm, axis=0).prod() for mm in planes_mm])
        boxes_mm3 = areas_mm2 @ [slab.high_mm - slab.low_mm for slab in structure.slabs]
        pitch_mm = float(np.clip(np.cbrt(boxes_mm3 / _SAMPLES), _FINEST_MM, _COARSEST_MM))
        pitch_mm = max(
            pitch_mm, np.cbrt(boxes_mm3 / _MOST_SAMPLES), math.sqrt(areas_mm2.sum() / _MOST_SAMPLES)
        )
        points, volumes, count = [], [], 0
        for slab, plane_mm in zip(structure.slabs, planes_mm, strict=True):
            # The pixels end where the contours do, so that no straight side is cut through.
            x_mm, y_mm = (
                np.linspace(low, max(high, low + 1e-6), math.ceil((high - low) / pitch_mm + 1e-6) + 1)
                for low, high in zip(plane_mm.min(axis=0), plane_mm.max(axis=0), strict=True)
            )
            z_mm = np.linspace(
                slab.low_mm, slab.high_mm, math.ceil((slab.high_mm - slab.low_mm) / pitch_mm) + 1
            )
            cover = slab.cover(x_mm, y_mm)
            iy, ix = np.nonzero(cover)
            dx, dy, dz = (mm[1] - mm[0] for mm in (x_mm, y_mm, z_mm))
            corners = np.empty((len(z_mm) - 1, len(ix), 3))
            corners[..., 0], corners[..., 1], corners[..., 2] = x_mm[ix], y_mm[iy], z_mm[:-1, None]
            # Samples at their voxels' centres would lie in planes, and give a histogram in steps.
            within = np.arange(count, count := count + corners.size // 3)[:, None] * _SCATTER
            within -= np.floor(within)
            points.append(corners.reshape(-1, 3) + within * (dx, dy, dz))
            volumes.append(np.tile(cover[iy, ix] * dx * dy * dz / 1000, len(corners)))
        return cls(np.concatenate(points), np.concatenate(volumes))

    def gy_in(self, dose: DoseVolume) -> Floats:
        """NaN outside the dose's grid."""
        return values_at(dose.gy, dose.voxels, self.points_mm)


class DoseStatistics(Record):
    """One dose in one structure. `d95_gy` is the least dose in the 95 % of the volume that gets the most.

    `max_gy` is the least in the hottest 0.03 cm³. `volume_percent` is the cumulative histogram: the share of
    the volume that gets at least each of its evenly spaced doses, from 0 to `top_gy`.
    """

    mean_gy: float
    min_gy: float
    d98_gy: float
    d95_gy: float
    d50_gy: float
    d5_gy: float
    d2_gy: float
    max_gy: float
    top_gy: float
    volume_percent: tuple[float, ...]

    @classmethod
    def of(cls, gy: Floats, cc: Floats) -> Self | None:
        """Of the samples whose dose is known, and None if there are none."""
        known = ~np.isnan(gy)
        gy, cc = gy[known].astype(float), cc[known]
        if not (total_cc := float(cc.sum())):
            return None
        low_gy, top_gy = float(gy.min()), float(gy.max())
        edges_gy = np.linspace(low_gy, top_gy + 1e-9 * (1 + abs(top_gy)), _BINS + 1)
        in_bins = np.bincount(((gy - low_gy) / (edges_gy[1] - low_gy)).astype(int), cc, _BINS)[:_BINS]
        colder = np.r_[0, np.cumsum(in_bins)] / total_cc
        # Of a structure under 1.5 cm³, the hottest 2 % are taken.
        hottest = min(NEAR_MAXIMUM_CC / total_cc, 0.02)
        d98, d95, d50, d5, d2, most = np.interp([0.02, 0.05, 0.5, 0.95, 0.98, 1 - hottest], colder, edges_gy)
        curve = 100 * (1 - np.interp(np.linspace(0, top_gy, CURVE_POINTS), edges_gy, colder))
        return cls(
            mean_gy=float(gy @ cc) / total_cc,
            min_gy=low_gy,
            d98_gy=d98,
            d95_gy=d95,
            d50_gy=d50,
            d5_gy=d5,
            d2_gy=d2,
            max_gy=most,
            top_gy=top_gy,
            volume_percent=tuple((curve.round(2) + 0.0).tolist()),
        )
