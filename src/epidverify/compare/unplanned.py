"""Dose where none was planned, which gamma on the reference's points would never see."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from epidverify.compare.gamma_points import known_maximum_gy, threshold_gy, without_gaps
from epidverify.core.arrays import Floats, Mask
from epidverify.core.criteria import GammaCriteria, PatchLimits, Record
from epidverify.core.planes import Dose
from epidverify.core.resample import interpolate

EDGE_SHIFT_MM = 3.0  # an edge that moved this far is for gamma to judge
FIELD_SHARE = 0.2  # of the maximum: leakage stays below this, though it may be over the threshold
MODEL_ERROR_OF_LEAKAGE = 0.1  # of the local dose: a chosen allowance, as leakage is modelled only roughly
_FEWEST_PIXELS = 2  # one pixel alone is a fault of the detector, however coarse the grid
USUAL_PATCHES = PatchLimits()


class UnplannedPatch(Record):
    """`x_mm` and `y_mm` are its centre, and `peak_percent` is of the reference's maximum."""

    x_mm: float
    y_mm: float
    area_mm2: float
    peak_gy: float
    peak_percent: float


@dataclass(frozen=True, eq=False)
class UnplannedDose:
    """The patches, largest first, and their pixels on the evaluated grid."""

    patches: tuple[UnplannedPatch, ...]
    pixels: Mask


def find_unplanned(
    reference: Dose, evaluated: Dose, criteria: GammaCriteria, limits: PatchLimits = USUAL_PATCHES
) -> UnplannedDose:
    """Patches of evaluated dose over the threshold, outside the field, and above what leakage explains.

    Beyond its grid and under its mask the reference is taken to keep its nearest value. So a reference that
    is cropped outside the field still reveals a patch, and one cropped through the field invents none.
    """
    grid = evaluated.grid
    maximum_gy, lowest_gy = known_maximum_gy(reference, "reference"), threshold_gy(reference, criteria)
    nearby_gy = interpolate(_highest_nearby_gy(reference), reference.grid, grid)
    explained_gy = (1 + MODEL_ERROR_OF_LEAKAGE) * nearby_gy + limits.unplanned_percent / 100 * maximum_gy
    suspect = (evaluated.gy > lowest_gy) & (evaluated.gy > explained_gy)
    suspect &= nearby_gy <= max(lowest_gy, FIELD_SHARE * maximum_gy)
    if evaluated.masked is not None:
        suspect &= ~evaluated.masked
    if not suspect.any():
        return UnplannedDose((), suspect)

    labels, _ = ndimage.label(suspect, np.ones((3, 3)))
    pixel_mm2 = grid.dx_mm * grid.dy_mm
    is_patch = np.bincount(labels.ravel()) >= max(_FEWEST_PIXELS, limits.unplanned_area_mm2 / pixel_mm2)
    is_patch[0] = False
    patches = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
        if is_patch[label]:
            iy, ix = np.nonzero(labels[rows, columns] == label)
            peak_gy = float(evaluated.gy[rows, columns][iy, ix].max())
            patches.append(
                UnplannedPatch(
                    x_mm=grid.x0_mm + grid.dx_mm * (columns.start + ix.mean()),
                    y_mm=grid.y0_mm + grid.dy_mm * (rows.start + iy.mean()),
                    area_mm2=len(ix) * pixel_mm2,
                    peak_gy=peak_gy,
                    peak_percent=100 * peak_gy / maximum_gy,
                )
            )
    return UnplannedDose(tuple(sorted(patches, key=lambda patch: -patch.area_mm2)), is_patch[labels])


def _highest_nearby_gy(dose: Dose) -> Floats:
    size = [2 * math.ceil(EDGE_SHIFT_MM / step_mm) + 1 for step_mm in (dose.grid.dy_mm, dose.grid.dx_mm)]
    highest: Floats = ndimage.maximum_filter(without_gaps(dose), size, mode="nearest")
    return highest
