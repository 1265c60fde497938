"""The analytic converter: undo the panel's response and kernel, then apply water's."""

from dataclasses import dataclass

from epidverify.convert.cleaning import CleanImage
from epidverify.convert.dark_level import dark_level
from epidverify.convert.deconvolution import filtered
from epidverify.core.arrays import Floats
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.machine.panel import PanelKernel, PanelModel
from epidverify.machine.water import WaterKernel

SPACING_MM = 0.5


@dataclass(frozen=True)
class _Exchange:
    panel: PanelKernel
    water: WaterKernel

    def transfer(self, k_per_mm: Floats) -> Floats:
        return self.water.transfer(k_per_mm) / self.panel.transfer(k_per_mm)


@dataclass(frozen=True)
class AnalyticConverter:
    """Of the beam model it uses the water kernel and the scale to Gy, and nothing that shapes a field."""

    beam: BeamModel
    panel: PanelModel
    name: str = "analytic"

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        pixels = cleaned.signal.grid
        signal = cleaned.rebinned(SPACING_MM, self.panel.rotation_deg, self.panel.enlargement)
        grid, kernel = signal.grid, self.panel.kernel(acquisition)
        above_dark = signal.values - dark_level(cleaned, self.panel, acquisition)
        spread = above_dark / self.panel.response(grid, acquisition, pixels)
        if self.panel.arm_backscatter:
            measured = spread
            for _ in range(2):
                spread = measured - self.panel.arm.scatter(spread, grid, acquisition, pixels)
        exchange = _Exchange(kernel, self.beam.water.kernel(DEPTH_MM))
        gy = filtered(spread, grid, exchange) * self.beam.gy_per_fluence_mu
        return Dose(grid, gy, signal.masked)
