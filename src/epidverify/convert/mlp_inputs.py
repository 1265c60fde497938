"""The nine inputs of the network of Mahdavi et al., from a portal image."""

from dataclasses import dataclass

import numpy as np

from epidverify.convert.cleaning import CleanImage
from epidverify.convert.dark_level import dark_level
from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.resample import area_average, interpolate
from epidverify.machine.panel import PanelModel

INPUTS = 9
SPACING_MM = 0.5
# Panel and water differ mostly in what they scatter over centimetres, so the neighbours are that large.
NEIGHBOUR_DISTANCE_MM, NEIGHBOUR_SIGMA_MM = 25.0, 15.0
_HALO_SIGMA_MM = 2.0
_HALO_SPACING_MM, _NEIGHBOUR_SPACING_MM = 1.0, 4.0
_POSITION_UNIT_MM = 150.0


@dataclass(frozen=True, eq=False)
class Intensities:
    """The signal as a centred panel at the isocentre's distance reads it: `sharp`, and widely blurred."""

    grid: Grid
    sharp: Floats
    masked: Mask | None
    wide_grid: Grid
    wide: Floats

    @classmethod
    def of(
        cls, cleaned: CleanImage, acquisition: Acquisition, panel: PanelModel, spacing_mm: float
    ) -> "Intensities":
        signal = cleaned.rebinned(spacing_mm, panel.rotation_deg, panel.enlargement)
        grid, pixels = signal.grid, cleaned.signal.grid
        sharp = signal.values - np.float32(dark_level(cleaned, panel, acquisition))
        sharp *= (acquisition.sid_mm / acquisition.sad_mm) ** 2
        x_mm, y_mm = pixels.x_mm.mean(), pixels.y_mm.mean()
        if max(abs(x_mm), abs(y_mm)) > 2:
            # The flood field's pattern moves with the panel, and the network learns it in one place.
            centred = panel.response(grid, acquisition, pixels.shifted(-x_mm, -y_mm))
            sharp *= centred / panel.response(grid, acquisition, pixels)
        wide_grid = Grid.covering(grid.box, _NEIGHBOUR_SPACING_MM)
        return cls(
            grid, sharp, signal.masked, wide_grid, _blurred(sharp, grid, wide_grid, NEIGHBOUR_SIGMA_MM)
        )

    def halo(self) -> Floats:
        """The signal with the blur that water's penumbra has beyond a bare panel's."""
        coarse = Grid.covering(self.grid.box, _HALO_SPACING_MM)
        return interpolate(_blurred(self.sharp, self.grid, coarse, _HALO_SIGMA_MM), coarse, self.grid)

    def neighbours(self, points: Grid) -> Floats:
        """Toward −x, +x, −y and +y of each point, along a new first axis."""
        steps_mm = NEIGHBOUR_DISTANCE_MM * np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
        return np.stack([interpolate(self.wide, self.wide_grid, points.shifted(*step)) for step in steps_mm])


def network_inputs(x_mm: Floats, y_mm: Floats, pixel: Floats, neighbours: Floats) -> tuple[Floats, Floats]:
    """The inputs along a new first axis, and the local level that the network's output is a multiple of.

    Intensities enter as shares of that level. So the dose is proportional to the signal whatever the
    weights are, and no beam is strong enough to saturate a node.
    """
    pixel, neighbours = np.maximum(pixel, 0), np.maximum(neighbours, 0)
    level = pixel + neighbours.mean(axis=0)
    per_level = np.divide(1, level, out=np.zeros_like(level), where=level > 1e-30)
    x, y = x_mm / _POSITION_UNIT_MM, y_mm / _POSITION_UNIT_MM
    inputs = np.empty((INPUTS, *level.shape), level.dtype)
    inputs[0], inputs[1], inputs[2], inputs[3] = x, y, np.abs(x), np.abs(y)
    # Each is a half in a wide, even field.
    inputs[4], inputs[5:] = pixel * per_level - 0.5, neighbours * per_level - 0.5
    return inputs, level


def _blurred(values: Floats, grid: Grid, onto: Grid, sigma_mm: float) -> Floats:
    """A mean over what lies on the panel, so that its edge does not look like a field's."""
    on_panel = area_average(np.ones(grid.shape, np.float32), grid, onto, sigma_mm)
    return area_average(values, grid, onto, sigma_mm) / on_panel
