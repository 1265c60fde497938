"""Places where gamma fails badly, which a pass rate over the whole field can hide."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from epidverify.compare.gamma import GammaMap
from epidverify.core.criteria import PatchLimits


@dataclass(frozen=True)
class FailingPatch:
    x_mm: float
    y_mm: float
    area_mm2: float
    above_gamma: float


def worst_patch(gamma: GammaMap, limits: PatchLimits) -> FailingPatch | None:
    grid = gamma.grid
    for level, least_mm2 in ((limits.severe_gamma, limits.severe_area_mm2), (limits.gamma, limits.area_mm2)):
        labels, count = ndimage.label(gamma.values > level)
        if count:
            sizes = np.bincount(labels.ravel())[1:]
            if (area_mm2 := float(sizes.max() * grid.dx_mm * grid.dy_mm)) >= least_mm2:
                rows, columns = np.nonzero(labels == sizes.argmax() + 1)
                return FailingPatch(
                    float(grid.x_mm[columns].mean()), float(grid.y_mm[rows].mean()), area_mm2, level
                )
    return None
