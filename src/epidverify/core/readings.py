"""Dose as detectors of some size read it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.resample import apply_separably, rebinning


@dataclass(frozen=True, eq=False)
class Readings:
    """Each unmasked point of `dose` is the mean over a square of `detector_mm` around it.

    The empty places of a chequerboard are masked. A calculated dose's detector is its pixel.
    """

    dose: Dose
    detector_mm: float

    def shifted(self, x_mm: float, y_mm: float) -> "Readings":
        return replace(self, dose=self.dose.shifted(x_mm, y_mm))

    def averaging(self, grid: Grid) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The matrices, along y and along x, that take values on `grid` to the detectors."""
        own = self.dose.grid
        return self._along(grid.y_edges_mm, own.y_mm), self._along(grid.x_edges_mm, own.x_mm)

    def read(self, values: Floats, grid: Grid) -> Floats:
        """What the detectors would read of these values. It is right for those that are `within` the grid."""
        along_y, along_x = self.averaging(grid)
        return apply_separably(along_y, values, along_x)

    def within(self, grid: Grid) -> Mask:
        """The detectors that hold a reading and lie wholly on `grid`."""
        own, box = self.dose.grid, grid.box.grown(1e-6 - self.detector_mm / 2)
        columns = (own.x_mm >= box.x_min_mm) & (own.x_mm <= box.x_max_mm)
        inside: Mask = columns & ((own.y_mm >= box.y_min_mm) & (own.y_mm <= box.y_max_mm))[:, None]
        return inside if self.dose.masked is None else inside & ~self.dose.masked

    def _along(self, edges_mm: Floats, centres_mm: Floats) -> sparse.csr_array:
        # Detectors may overlap, as a chequerboard's do along an axis, so each gets bins of its own.
        half_mm = self.detector_mm / 2
        stride = int(self.detector_mm / np.diff(centres_mm).min(initial=np.inf)) + 1
        parts = [centres_mm[first::stride] for first in range(min(stride, len(centres_mm)))]
        rows = [rebinning(edges_mm, (mm[:, None] + [-half_mm, half_mm]).ravel())[::2] for mm in parts]
        return sparse.csr_array(sparse.vstack(rows, "csr")[np.argsort(np.concatenate(parts))])
