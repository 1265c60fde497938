"""How the panel turns one beam quality's fluence into signal."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from scipy import special

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.machine.arm import Arm
from epidverify.machine.beam import BeamModel
from epidverify.machine.curves import RadialCurve
from epidverify.machine.spectrum import SpectralResponse

# Glare that is narrower than this is lost only at the panel's rim, where no field is judged.
_WIDE_GLARE_MM = 10.0
MOST_GHOSTING_MU = 0.6
# The traps fill within a few MU, and the calibration holds for a beam of 100.
_FILLING_MU, _CALIBRATED_MU = 5.0, 100.0


def ghosting_shape(mu: Floats) -> Floats:
    """The share of the signal that 1 MU of ghosting takes, beyond what it takes at the calibration."""
    mu = np.maximum(mu, 0.01)
    return np.asarray(-np.expm1(-mu / _FILLING_MU) / mu - 1 / _CALIBRATED_MU)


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


class PanelLayout(Record):
    """What makes the response depend on more than the distance from the panel's centre.

    The flood field that calibrated the pixels held the arm's backscatter, and lacked glare toward the
    panel's edges: `flood_edge_loss` is 1 for as much as the kernel implies. Both are divided into every
    image. `arm_along` and `arm_across` shape the arm, as in `Arm`. `block_gains` are those of equal read-out
    blocks, in rows from −y.
    """

    flood_edge_loss: float = Field(default=1.0, ge=0, le=2)
    arm_along: tuple[NonNegativeFloat, ...] = Field(default=(0.0, 0.0, 1.0), min_length=2)
    arm_across: tuple[NonNegativeFloat, ...] = Field(default=(1.0,), min_length=1)
    block_gains: tuple[tuple[PositiveFloat, ...], ...] = ((1.0,),)

    @model_validator(mode="after")
    def _blocks_are_whole(self) -> Self:
        if len({len(row) for row in self.block_gains}) != 1 or not self.block_gains[0]:
            raise ValueError("block_gains needs rows of one length")
        return self

    def block_gain(self, grid: Grid, panel: Grid) -> Floats:
        gains, box = np.array(self.block_gains, np.float32), panel.box
        rows = np.digitize(grid.y_mm, np.linspace(box.y_min_mm, box.y_max_mm, gains.shape[0] + 1)[1:-1])
        columns = np.digitize(grid.x_mm, np.linspace(box.x_min_mm, box.x_max_mm, gains.shape[1] + 1)[1:-1])
        return gains[rows][:, columns]


class PanelModel(Record):
    """Lengths are measured on the panel.

    `signal_per_mu` holds at the isocentre's distance. The response fixed to the panel, about its centre, is
    the expected `flood` times the fitted `flood_correction` and `tilt_per_100_mm`. `softening` is the
    over-response 150 mm off axis at the isocentre, which stays with the beam when the panel moves.
    `arm_backscatter` is the extra signal at the panel's gantry edge from the support arm, for a beam that
    covers it. Fields appear turned counter-clockwise by `rotation_deg`, and larger by `enlargement`
    because the sensitive layer is not quite at the distance that the header states. Without a `spectrum`,
    the panel is taken to see the beam as water does. `ghosting_mu` is the signal that each beam loses while
    the panel's traps fill.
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
    layout: PanelLayout | None = None
    spectrum: SpectralResponse | None = None
    ghosting_mu: float | None = Field(default=None, ge=0, le=MOST_GHOSTING_MU)

    @model_validator(mode="after")
    def _kernel_is_whole(self) -> Self:
        if len(self.kernel_sigmas_mm) != len(self.kernel_weights):
            raise ValueError("kernel_sigmas_mm and kernel_weights differ in length")
        return self

    @property
    def fluence_scale(self) -> float:
        """Takes the fluence that the panel saw to water's, in the 100 mm field."""
        return self.spectrum.scale if self.spectrum else 1.0

    def seen(self, beam: BeamModel, mu: float) -> BeamModel:
        """The beam as this panel sees it in a delivery of so many MU."""
        seen = self.spectrum.seen(beam) if self.spectrum else beam
        kept = float(self.kept(np.array(mu)))
        return seen.model_copy(update={"gy_per_fluence_mu": seen.gy_per_fluence_mu * kept})

    def kept(self, mu: Floats) -> Floats:
        """The share of the signal that is left by half of the ghosting.

        One half depends on the beam's MU, and one on each pixel's. Open fields cannot tell the two apart.
        """
        return 1 - (self.ghosting_mu or 0.0) / 2 * ghosting_shape(mu)

    def open_signal_per_mu(self, acquisition: Acquisition) -> float:
        return self.signal_per_mu * (acquisition.sad_mm / acquisition.sid_mm) ** 2

    def without_pixel_ghosting(self, signal: Floats, acquisition: Acquisition) -> Floats:
        if not self.ghosting_mu:
            return signal
        return signal / self.kept(signal / self.open_signal_per_mu(acquisition))

    def kernel(self, acquisition: Acquisition) -> PanelKernel:
        """Scaled to the isocentre."""
        shrink = acquisition.sad_mm / acquisition.sid_mm
        return PanelKernel(tuple(sigma * shrink for sigma in self.kernel_sigmas_mm), self.kernel_weights)

    @property
    def arm(self) -> Arm:
        layout = self.layout or PanelLayout()
        return Arm(self.arm_backscatter, layout.arm_along, layout.arm_across)

    def response(self, grid: Grid, acquisition: Acquisition, panel: Grid) -> Floats:
        """Signal for each MU of spread fluence, on `grid`, for a panel whose pixels are `panel`."""
        magnification = acquisition.sid_mm / acquisition.sad_mm
        u_mm = (grid.x_mm - panel.x_mm.mean()) * magnification
        v_mm = (grid.y_mm[:, None] - panel.y_mm.mean()) * magnification
        on_panel = grid.shifted(-panel.x_mm.mean(), -panel.y_mm.mean()).scaled(magnification)
        x_mm, y_mm, u_mm, v_mm = (mm.astype(np.float32) for mm in (grid.x_mm, grid.y_mm[:, None], u_mm, v_mm))
        tilt = (1 + self.tilt_per_100_mm[0] / 100 * u_mm) + self.tilt_per_100_mm[1] / 100 * v_mm
        # The fitted flood curve already holds the softening of a centred panel.
        shrink = acquisition.sad_mm / self.flood_distance_mm
        moved = self._softened(x_mm, y_mm) / self._softened(shrink * u_mm, shrink * v_mm)
        flood = self.flood.on(on_panel) * self.flood_correction.on(on_panel)
        response = self.signal_per_mu / magnification**2 * tilt * flood * moved
        if self.layout:
            in_flood = self._flood_field(self.layout.flood_edge_loss, grid, acquisition, panel)
            response *= self.layout.block_gain(grid, panel) / in_flood
        return np.asarray(response, np.float32)

    def _flood_field(self, edge_loss: float, grid: Grid, acquisition: Acquisition, panel: Grid) -> Floats:
        """The signal of an even beam over the whole panel, relative to its glare at the centre."""
        kernel, box = self.kernel(acquisition), panel.box
        wide = np.array(self.kernel_sigmas_mm) > _WIDE_GLARE_MM
        sigmas_mm, weights = np.array(kernel.sigmas_mm)[wide, None], np.array(kernel.weights)[wide]

        def on_panel(mm: Floats, low_mm: float, high_mm: float) -> Floats:
            """The share of each Gaussian that is lit, at each place and then at the centre."""
            mm = np.append(np.clip(mm, low_mm, high_mm), (low_mm + high_mm) / 2)
            lit = special.ndtr((high_mm - mm) / sigmas_mm) - special.ndtr((low_mm - mm) / sigmas_mm)
            return np.asarray(lit, np.float32)

        along_x = on_panel(grid.x_mm, box.x_min_mm, box.x_max_mm)
        glare = (on_panel(grid.y_mm, box.y_min_mm, box.y_max_mm).T * weights.astype(np.float32)) @ along_x
        at_centre = float(1 + sum(kernel.weights) - weights.sum() + glare[-1, -1])
        signal = np.exp(edge_loss * np.log1p((glare[:-1, :-1] - glare[-1, -1]) / at_centre))
        return self.arm.added_to(signal, grid, acquisition, panel)

    def _softened(self, x_mm: Floats, y_mm: Floats) -> Floats:
        per_mm = self.softening / (math.hypot(150, 50) - 50)
        return np.asarray(1 + per_mm * (np.sqrt(x_mm**2 + (y_mm**2 + 50**2)) - 50))
