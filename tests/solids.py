"""Solids of 24 mm on 2 mm slices in a linear dose, whose histograms are known (after Nelms et al. 2015)."""

from itertools import product

import numpy as np
from patients import box, circle

from epidverify.compare.dvh import DoseStatistics, StructureSamples
from epidverify.core.structures import Structure, slabs_of
from epidverify.core.volumes import DoseVolume, Voxels

SLICES_MM = np.arange(-12.0, 13, 2)
# These cut a lying cylinder 1 mm inside its top and its bottom, where SLICES_MM only touch it.
BETWEEN_MM = SLICES_MM[1:] - 1
# The radius at a place along the solid's own axis.
SHAPES = {
    "sphere": lambda along: np.sqrt(np.maximum(144 - along**2, 0)),
    "cylinder": lambda along: np.full_like(along, 12.0),
    "cone": lambda along: (12 - along) / 2,
}
CASES = [*product(SHAPES, "z", "yz"), *product(("cylinder", "cone"), "y", "yz")]
_CENTRE_GY, _GY_PER_MM = 16.0, 1.0


def _contour(shape, axis, z_mm):
    if axis == "z":
        return circle(SHAPES[shape](np.array(z_mm)), points=180)
    if shape == "cylinder":
        half_mm = np.sqrt(144 - z_mm**2)
        return box((-half_mm, half_mm), (-12, 12))
    y_mm = np.linspace(-12, 12 - 2 * abs(z_mm), 200)
    half_mm = np.sqrt(np.maximum(SHAPES[shape](y_mm) ** 2 - z_mm**2, 0))
    return np.column_stack([np.r_[half_mm, -half_mm[::-1]], np.r_[y_mm, y_mm[::-1]]])


def measured(shape, axis, gradient, slices_mm=SLICES_MM):
    """The volume in cm³, and the mean, D95 and D5."""
    contours = [(z, _contour(shape, axis, z)) for z in slices_mm]
    samples = StructureSamples.of(Structure(1, shape, "", slabs_of(contours, slices_mm)))
    voxels = Voxels.covering(np.full(3, -15), np.full(3, 15), 3.0)
    along_mm = np.ix_(*voxels.axes_mm[::-1])["zyx".index(gradient)]
    dose = DoseVolume(voxels, np.broadcast_to(_CENTRE_GY + _GY_PER_MM * along_mm, voxels.shape))
    found = DoseStatistics.of(samples.gy_in(dose), samples.cc)
    return np.array([samples.cc.sum(), found.mean_gy, found.d95_gy, found.d5_gy])


def analytic(shape, axis, gradient, within_mm=13):
    """From the smooth solid's sections. A flat end in a slice is half a slice longer.

    The solid is cut off `within_mm` of its middle, along the gradient.
    """
    along_mm = np.arange(-12.99, 13, 0.02)
    radii_mm = SHAPES[shape](np.clip(along_mm, -12, 12)) * ((np.abs(along_mm) < 12) | (axis == "z"))
    areas_mm2 = np.pi * radii_mm**2
    if gradient != axis:
        areas_mm2 = 0.02 * 2 * np.sqrt(np.maximum(radii_mm**2 - along_mm[:, None] ** 2, 0)).sum(axis=1)
    areas_mm2 = areas_mm2 * (np.abs(along_mm) < within_mm)
    gy, colder = _CENTRE_GY + _GY_PER_MM * along_mm, (np.cumsum(areas_mm2) - areas_mm2 / 2) / areas_mm2.sum()
    return np.array(
        [
            areas_mm2.sum() * 0.02 / 1000,
            np.average(gy, weights=areas_mm2),
            *np.interp([0.05, 0.95], colder, gy),
        ]
    )
