"""The model's answer to each measurement in a water tank."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam, LeafLayer
from epidverify.core.planes import Dose, Fluence
from epidverify.core.quality import BeamQuality
from epidverify.formats.beam_data import OpenField, Profile
from epidverify.machine.beam import BeamModel
from epidverify.predict.dose import MARGIN_MM, Phantom, dose_from_fluence
from epidverify.predict.fluence import predict_fluence
from epidverify.predict.heads import shaped_open_field

View = Literal["x", "y", "diagonal", "axis"]
# A cylindrical chamber blurs a profile like a Gaussian of about this share of its radius.
_SIGMA_PER_RADIUS = 0.75
_SMALL_RADIUS_MM = 1.0
_LINE_STEP_MM = 0.25
_FARTHEST_MM = 290.0


class Tank:
    """Keeps each field's fluence for the next question.

    A `quick` tank has pixels that are fine only along the line that is asked for. Otherwise the dose is
    that of `predict_dose`.
    """

    def __init__(
        self,
        model: BeamModel,
        quality: BeamQuality,
        layers: Sequence[LeafLayer],
        unknown_radius_mm: float,
        quick: bool = False,
    ) -> None:
        self.model, self.quality, self.layers = model, quality, layers
        self.unknown_radius_mm, self.quick = unknown_radius_mm, quick
        self._fluences: dict[tuple[OpenField, Grid], Fluence] = {}

    def varied(self, model: BeamModel, unknown_radius_mm: float) -> "Tank":
        """A tank for a slightly different model, which takes over what fluence it can."""
        tank = Tank(model, self.quality, self.layers, unknown_radius_mm, self.quick)
        if (
            model.model_copy(update={"water": self.model.water, "off_axis": self.model.off_axis})
            == self.model
        ):
            for key, fluence in self._fluences.items():
                if model.off_axis != self.model.off_axis:
                    # Head scatter does not follow the off-axis curve, but this is near enough for a slope.
                    change = model.off_axis.on(fluence.grid) / self.model.off_axis.on(fluence.grid)
                    fluence = replace(fluence, mu=fluence.mu * change)
                tank._fluences[key] = fluence
        return tank

    def axis_gy_per_mu(self, field: OpenField, depth_mm: float, ssd_mm: float) -> float:
        dose = self._dose(field, self._grid(field, "axis", 0), Phantom(depth_mm, ssd_mm))
        return float(dose.gy[dose.grid.ny // 2, dose.grid.nx // 2])

    def line(self, profile: Profile) -> tuple[Floats, Floats]:
        """Dense positions in the tank, and what the detector would read there, as a share of the axis's."""
        phantom = Phantom(profile.depth_mm, profile.ssd_mm)
        magnification = phantom.magnification(self._sad_mm(profile.field))
        reach_mm = float(np.abs(profile.position_mm).max()) + 5
        grid = self._grid(profile.field, profile.direction, reach_mm / magnification)
        gy = self._dose(profile.field, grid, phantom).gy
        along, pixel_mm = {
            "x": (gy[grid.ny // 2], grid.dx_mm),
            "y": (gy[:, grid.nx // 2], grid.dy_mm),
            "diagonal": (gy.diagonal(), grid.dx_mm * math.sqrt(2)),
        }[profile.direction]
        pixel_mm *= magnification
        steps = math.ceil(reach_mm / _LINE_STEP_MM)
        position_mm = np.arange(-steps, steps + 1) * _LINE_STEP_MM
        pixels = position_mm / pixel_mm + len(along) // 2
        values = ndimage.map_coordinates(along.astype(float), [pixels], order=3, mode="nearest")
        assumed_mm = _SMALL_RADIUS_MM if profile.field.is_small else self.unknown_radius_mm
        radius_mm = profile.detector_radius_mm or assumed_mm
        # The pixel's own width has done part of the blurring.
        sigma_mm = math.sqrt(max((_SIGMA_PER_RADIUS * radius_mm) ** 2 - pixel_mm**2 / 12, 1e-4))
        values = ndimage.gaussian_filter1d(values, sigma_mm / _LINE_STEP_MM, mode="nearest")
        return position_mm, values / np.interp(central_mm(profile), position_mm, values).mean()

    def _sad_mm(self, field: OpenField) -> float:
        return field.beam.sad_mm if field.beam else 1000.0

    def _beam(self, field: OpenField) -> Beam:
        if field.beam is None:
            return shaped_open_field(self.quality, field.x_mm, field.y_mm, self.layers)
        return replace(field.beam, cumulative_mu=field.beam.cumulative_mu / field.beam.meterset_mu)

    def _dose(self, field: OpenField, grid: Grid, phantom: Phantom) -> Dose:
        if (field, grid) not in self._fluences:
            self._fluences[field, grid] = predict_fluence(self._beam(field), self.model, grid)
        return dose_from_fluence(self._fluences[field, grid], self.model, phantom, self._sad_mm(field))

    def _grid(self, field: OpenField, view: View, reach_mm: float) -> Grid:
        sizes_mm = (field.x_mm, field.y_mm)
        if view == "diagonal":
            sizes_mm, reach_mm = (max(sizes_mm),) * 2, reach_mm / math.sqrt(2)
        axes = []
        for axis, size_mm in zip("xy", sizes_mm, strict=True):
            scanned = view in (axis, "diagonal")
            spacing_mm = 1.0
            if (self.quick or view == "axis") and view != axis:
                spacing_mm = float(
                    np.clip(size_mm / 14, 1 if scanned else 0.5, 3 if scanned else 10 if self.quick else 4)
                )
            # Rounded up, so that scans of different lengths share a grid.
            half_mm = max(
                size_mm / 2 + 2 * MARGIN_MM, min(_FARTHEST_MM, 60 * math.ceil(reach_mm / 60)) * scanned
            )
            axes.append((spacing_mm, math.ceil(half_mm / spacing_mm)))
        (dx_mm, half_x), (dy_mm, half_y) = axes
        return Grid(-half_x * dx_mm, -half_y * dy_mm, dx_mm, dy_mm, 2 * half_x + 1, 2 * half_y + 1)


def central_mm(profile: Profile) -> Floats:
    """Where a profile is normalised: a little more than the axis alone, to average its noise."""
    half_mm = min(3.0, min(profile.field.x_mm, profile.field.y_mm) / 20)
    return np.linspace(-half_mm, half_mm, 7).clip(profile.position_mm[0], profile.position_mm[-1])


def normalised(profile: Profile) -> Floats:
    return np.asarray(
        profile.values / np.interp(central_mm(profile), profile.position_mm, profile.values).mean()
    )
