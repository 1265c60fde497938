"""Places where gamma fails badly, which a pass rate over the whole field can hide."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from epidverify.compare.gamma import GammaMap

# A patch counts where gamma exceeds the first figure over at least that many mm².
_LIMITS = ((3.0, 25.0), (1.5, 150.0))


@dataclass(frozen=True)
class FailingPatch:
    x_mm: float
    y_mm: float
    area_mm2: float
    above_gamma: float


def worst_patch(gamma: GammaMap) -> FailingPatch | None:
    grid = gamma.grid
    for level, least_mm2 in _LIMITS:
        labels, count = ndimage.label(gamma.values > level)
        if count:
            sizes = np.bincount(labels.ravel())[1:]
            if (area_mm2 := float(sizes.max() * grid.dx_mm * grid.dy_mm)) >= least_mm2:
                rows, columns = np.nonzero(labels == sizes.argmax() + 1)
                return FailingPatch(
                    float(grid.x_mm[columns].mean()), float(grid.y_mm[rows].mean()), area_mm2, level
                )
    return None
