"""Backscatter from the support arm, which lies behind the gantry half of older Varian panels."""

from dataclasses import dataclass

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.resample import area_average, interpolate

_SPREAD_MM = 25.0


@dataclass(frozen=True)
class Arm:
    """The share of the beam that comes back is `strength` times one value of each list.

    `along` runs in even steps from the panel's target edge to its gantry edge, and `across` from its
    middle to either side.
    """

    strength: float
    along: tuple[float, ...]
    across: tuple[float, ...]

    def added_to(self, fluence: Floats, grid: Grid, acquisition: Acquisition, panel: Grid) -> Floats:
        return fluence + self.scatter(fluence, grid, acquisition, panel) if self.strength else fluence

    def scatter(self, fluence: Floats, grid: Grid, acquisition: Acquisition, panel: Grid) -> Floats:
        coarse, box = Grid.covering(grid.box, 6.0), panel.box
        along = np.interp(coarse.y_mm, np.linspace(box.y_min_mm, box.y_max_mm, len(self.along)), self.along)
        aside = np.abs(coarse.x_mm - panel.x_mm.mean()) / (panel.nx * panel.dx_mm / 2)
        across = np.interp(aside, np.linspace(0, 1, len(self.across)), self.across)
        share = (self.strength * np.outer(along, across)).astype(np.float32)
        spread_mm = _SPREAD_MM * acquisition.sad_mm / acquisition.sid_mm
        returned = area_average(area_average(fluence, grid, coarse) * share, coarse, coarse, spread_mm)
        return interpolate(returned, coarse, grid)
