"""How the panel turns one beam quality's fluence into signal."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.machine.curves import RadialCurve


@dataclass(frozen=True)
class PanelKernel:
    """A point and Gaussians around it, with an integral of 1. Weights are relative to the point's."""

    sigmas_mm: tuple[float, ...]
    weights: tuple[float, ...]

    def transfer(self, k_per_mm: Floats) -> Floats:
        total, squared = np.ones_like(k_per_mm), k_per_mm**2
        for sigma_mm, weight in zip(self.sigmas_mm, self.weights, strict=True):
            # The floor keeps the exponential out of the slow subnormal range.
            total += weight * np.exp(np.maximum(-0.5 * sigma_mm**2 * squared, -30))
        return total / (1 + sum(self.weights))


class PanelModel(Record):
    """Lengths are measured on the panel.

    `signal_per_mu` holds at the isocentre's distance. The response fixed to the panel, about its centre, is
    the expected `flood` times the fitted `flood_correction` and `tilt_per_100_mm`. `softening` is the
    over-response 150 mm off axis at the isocentre, which stays with the beam when the panel moves.
    `arm_backscatter` is the extra signal at the panel's gantry edge from the support arm, for a beam that
    covers it. Fields appear turned counter-clockwise by `rotation_deg`, and larger by `enlargement`
    because the sensitive layer is not quite at the distance that the header states.
    """

    signal_per_mu: float = Field(gt=0)
    kernel_sigmas_mm: tuple[Annotated[float, Field(gt=0)], ...]
    kernel_weights: tuple[Annotated[float, Field(ge=0)], ...]
    flood: RadialCurve
    flood_correction: RadialCurve = RadialCurve()
    tilt_per_100_mm: tuple[float, float] = (0.0, 0.0)
    softening: float = Field(ge=0, lt=0.5)
    arm_backscatter: float = Field(default=0.0, gt=-0.3, lt=0.3)
    rotation_deg: float = Field(default=0.0, ge=-1, le=1)
    enlargement: float = Field(default=1.0, gt=0.98, lt=1.02)
    flood_distance_mm: float = Field(gt=0)

    @model_validator(mode="after")
    def _kernel_is_whole(self) -> Self:
        if len(self.kernel_sigmas_mm) != len(self.kernel_weights):
            raise ValueError("kernel_sigmas_mm and kernel_weights differ in length")
        return self

    def kernel(self, acquisition: Acquisition) -> PanelKernel:
        """Scaled to the isocentre."""
        shrink = acquisition.sad_mm / acquisition.sid_mm
        return PanelKernel(tuple(sigma * shrink for sigma in self.kernel_sigmas_mm), self.kernel_weights)

    def response(self, grid: Grid, acquisition: Acquisition, panel: Grid) -> Floats:
        """Signal for each MU of spread fluence, on `grid`, for a panel whose pixels are `panel`."""
        magnification = acquisition.sid_mm / acquisition.sad_mm
        u_mm = (grid.x_mm - panel.x_mm.mean()) * magnification
        v_mm = (grid.y_mm[:, None] - panel.y_mm.mean()) * magnification
        on_panel_mm = np.sqrt(u_mm**2 + v_mm**2)
        tilt = 1 + (self.tilt_per_100_mm[0] * u_mm + self.tilt_per_100_mm[1] * v_mm) / 100
        # The fitted flood curve already holds the softening of a centred panel.
        moved = self._softened(np.sqrt(grid.x_mm**2 + grid.y_mm[:, None] ** 2)) / self._softened(
            on_panel_mm * acquisition.sad_mm / self.flood_distance_mm
        )
        flood = self.flood.at(on_panel_mm) * self.flood_correction.at(on_panel_mm) * tilt
        response = self.signal_per_mu / magnification**2 * flood * moved
        return np.asarray(response.astype(np.float32))

    def _softened(self, radius_mm: Floats) -> Floats:
        return np.asarray(1 + self.softening * (np.hypot(radius_mm, 50) - 50) / (np.hypot(150, 50) - 50))
