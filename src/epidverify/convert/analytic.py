"""The analytic converter: undo the panel's response and kernel, then apply water's."""

from dataclasses import dataclass

import numpy as np

from epidverify.convert.cleaning import CleanImage, clean
from epidverify.convert.converter import Conversion
from epidverify.core.arrays import Floats
from epidverify.core.filtering import convolve
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition, PortalImage
from epidverify.core.planes import Dose
from epidverify.core.resample import area_average, interpolate
from epidverify.machine.arm import arm_scatter
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.machine.panel import PanelKernel, PanelModel
from epidverify.machine.water import WaterKernel

SPACING_MM = 0.5
_COARSE_MM = 4.0


@dataclass(frozen=True)
class _Exchange:
    panel: PanelKernel
    water: WaterKernel

    def transfer(self, k_per_mm: Floats) -> Floats:
        return self.water.transfer(k_per_mm) / self.panel.transfer(k_per_mm)


@dataclass(frozen=True)
class _Inverse:
    panel: PanelKernel

    def transfer(self, k_per_mm: Floats) -> Floats:
        return 1 / self.panel.transfer(k_per_mm)


@dataclass(frozen=True)
class AnalyticConverter:
    """Of the beam model it uses the water kernel and the scale to Gy, and nothing that shapes a field."""

    beam: BeamModel
    panel: PanelModel
    name: str = "analytic"

    def convert(self, image: PortalImage) -> Conversion:
        cleaned = clean(image)
        dose = self.dose_of(cleaned, image.acquisition)
        return Conversion(dose, cleaned.repaired_pixels, cleaned.masked_pixels)

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        pixels = cleaned.signal.grid
        signal = cleaned.rebinned(SPACING_MM, self.panel.rotation_deg)
        grid, kernel = signal.grid, self.panel.kernel(acquisition)
        per_signal = 1 / self.panel.response(grid, acquisition, pixels)
        spread = signal.values * per_signal
        if self.panel.arm_backscatter:
            measured = spread
            for _ in range(2):
                spread = measured - self.panel.arm_backscatter * arm_scatter(
                    spread, grid, acquisition, pixels
                )
        spread -= _common_offset(spread, per_signal, grid, kernel, cleaned.band_range) * per_signal
        exchange = _Exchange(kernel, self.beam.water.kernel(DEPTH_MM))
        gy = _filtered(spread, grid, exchange) * self.beam.gy_per_fluence_mu
        return Dose(grid, gy, signal.masked)


def _filtered(spread: Floats, grid: Grid, kernel: _Exchange | _Inverse) -> Floats:
    """Past the panel's edge the signal is taken to fade, rather than to stop, which would ring."""
    wide, inner = grid.extended_to(grid.box.grown(30))
    fade_y, fade_x = (
        np.exp(-(((mm - np.clip(mm, own[0], own[-1])) / 18) ** 2)).astype(np.float32)
        for mm, own in ((wide.y_mm, grid.y_mm), (wide.x_mm, grid.x_mm))
    )
    return convolve(interpolate(spread, grid, wide) * fade_y[:, None] * fade_x, wide, kernel)[inner]


def _common_offset(
    spread: Floats, per_signal: Floats, grid: Grid, kernel: PanelKernel, band_range: float
) -> float:
    """The read-out offset that all blocks share, which steps between them cannot show.

    It leaves fluence where the image is darkest. It is held within the range of the bands themselves, so
    a steady panel, or one with no dark place, loses no real signal.
    """
    if band_range == 0:
        return 0.0
    coarse = Grid.covering(grid.box.grown(-2 * _COARSE_MM), _COARSE_MM)
    fluence, of_unit_offset = (
        _filtered(area_average(values, grid, coarse), coarse, _Inverse(kernel))
        for values in (spread, per_signal)
    )
    return float(np.clip(np.quantile(fluence / of_unit_offset, 0.05), -band_range, band_range))
