"""The analytic converter: undo the panel's response and kernel, then apply water's."""

from dataclasses import dataclass, replace

from epidverify.convert.cleaning import CleanImage
from epidverify.convert.dark_level import dark_level
from epidverify.convert.deconvolution import InverseKernel, filtered
from epidverify.core.arrays import Floats
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose, Fluence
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
        spread = self._spread_fluence(cleaned, acquisition)
        exchange = _Exchange(self.panel.kernel(acquisition), self.beam.water.kernel(DEPTH_MM))
        gy = filtered(spread.mu, spread.grid, exchange) * self.beam.gy_per_fluence_mu
        return Dose(spread.grid, gy, spread.masked)

    def fluence_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Fluence:
        """The fluence that reached the panel, on the dose's points and in the panel's frame."""
        spread = self._spread_fluence(cleaned, acquisition)
        return replace(
            spread, mu=filtered(spread.mu, spread.grid, InverseKernel(self.panel.kernel(acquisition)))
        )

    def _spread_fluence(self, cleaned: CleanImage, acquisition: Acquisition) -> Fluence:
        """The fluence as the panel's kernel has spread it."""
        pixels = cleaned.signal.grid
        signal = cleaned.rebinned(SPACING_MM, self.panel.rotation_deg, self.panel.enlargement)
        grid = signal.grid
        above_dark = signal.values - dark_level(cleaned, self.panel, acquisition)
        above_dark = self.panel.without_pixel_ghosting(above_dark, acquisition)
        spread = above_dark / self.panel.response(grid, acquisition, pixels)
        if self.panel.arm_backscatter:
            measured = spread
            for _ in range(2):
                spread = measured - self.panel.arm.scatter(spread, grid, acquisition, pixels)
        return Fluence(grid, spread * self.panel.fluence_scale, signal.masked)
