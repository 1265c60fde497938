"""Backscatter from the support arm, which lies behind the gantry half of older Varian panels."""

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.resample import area_average, interpolate

_SPREAD_MM = 25.0


def arm_scatter(fluence: Floats, grid: Grid, acquisition: Acquisition, panel: Grid) -> Floats:
    """What the arm sends back, for a strength of 1 at the panel's gantry edge."""
    coarse = Grid.covering(grid.box, 6.0)
    toward_gantry = (coarse.y_mm - panel.y_mm.mean()) / (panel.ny * panel.dy_mm / 2)
    on_arm = area_average(fluence, grid, coarse) * np.clip(toward_gantry, 0, 1)[:, None].astype(np.float32)
    spread_mm = _SPREAD_MM * acquisition.sad_mm / acquisition.sid_mm
    return interpolate(area_average(on_arm, coarse, coarse, spread_mm), coarse, grid)
