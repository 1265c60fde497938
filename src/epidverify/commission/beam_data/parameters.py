"""What beam data may change in a model, and how far it is expected to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import PchipInterpolator

from epidverify.commission.beam_data.comparison import USUAL_RADIUS_MM
from epidverify.core.arrays import Floats
from epidverify.machine.beam import BeamModel

DETECTOR = "detector_radius_mm"
_KNOTS_MM = np.array([0.0, 15, 30, 50, 75, 100, 130, 160, 190, 215, 235, 250, 270])
_RADII_MM = np.arange(0.0, 281, 5)
# How much the off-axis curve may differ from its prior from one knot to the next. The last three
# are in the shadow of the primary collimator.
_KNOT_SIGMAS = np.array([0.008, 0.01, 0.015, 0.02, 0.02, 0.025, 0.025, 0.03, 0.04, 0.1, 0.4, 0.6])


@dataclass(frozen=True)
class BeamParameter:
    """`key` is its place in machine.toml, and `sigma` the spread expected between linacs."""

    key: str
    sigma: float
    low: float
    high: float


PARAMETERS = (
    BeamParameter("water.tpr_20_10", 0.006, 0.58, 0.81),
    # The electrons' range is the same on every linac of one energy, and a wide penumbra has other causes.
    BeamParameter("water.primary_range_scale", 0.04, 0.4, 2.5),
    BeamParameter("water.core_scale", 0.08, 0.3, 1.4),
    BeamParameter("water.scatter_weight_scale", 0.1, 0.4, 2.0),
    BeamParameter("water.scatter_range_scale", 0.15, 0.4, 2.5),
    BeamParameter("water.attenuation_per_m", 0.2, -2, 2),
    BeamParameter("water.off_axis_attenuation_per_m", 0.15, -1, 2),
    BeamParameter("water.scatter_growth_per_m", 0.6, -4, 4),
    BeamParameter("source_sigma_mm", 0.25, 0.2, 3),
    BeamParameter("jaws_x.blur_mm", 0.25, 0.1, 3),
    BeamParameter("jaws_y.blur_mm", 0.25, 0.1, 3),
    BeamParameter("jaws_x.offset_mm", 0.3, -2, 2),
    BeamParameter("jaws_y.offset_mm", 0.3, -2, 2),
    BeamParameter("leaves.gap_mm", 0.2, -2, 2.5),
    BeamParameter("leaves.travel_blur_mm", 0.3, 0.1, 3),
    BeamParameter("head_scatter.narrow_weight", 0.012, 0, 0.2),
    BeamParameter("head_scatter.narrow_sigma_mm", 2.0, 2, 16),
    BeamParameter("head_scatter.broad_weight", 0.015, 0, 0.2),
    BeamParameter("head_scatter.broad_sigma_mm", 4.0, 12, 50),
    BeamParameter("head_scatter.falloff", 0.15, 0, 2),
    BeamParameter("head_scatter.monitor_backscatter", 0.008, -0.02, 0.06),
    BeamParameter(DETECTOR, 1.0, 0.3, 5),
)


class Space:
    """Models as points whose coordinates count the prior's sigmas: the parameters, then the knots."""

    def __init__(self, prior: BeamModel, parameters: list[BeamParameter], off_axis_reach_mm: float) -> None:
        self.prior, self.parameters = prior, parameters
        self.sigmas = np.array([parameter.sigma for parameter in parameters])
        self.start = np.array([value_of(prior, parameter.key) for parameter in parameters])
        # Beyond the scans, the curve keeps the prior's shape.
        self.knots = int((_KNOTS_MM[:-1] + 0.6 * np.diff(_KNOTS_MM) <= off_axis_reach_mm).sum())
        self.size = len(parameters) + self.knots

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        low, high = (np.array([(p.low, p.high) for p in self.parameters]).T - self.start) / self.sigmas
        free = np.full(self.knots, 20.0)
        return np.r_[np.minimum(low, -1e-6), -free], np.r_[np.maximum(high, 1e-6), free]

    def values(self, point: Floats) -> dict[str, float]:
        values = self.start + self.sigmas * point[: len(self.parameters)]
        return {p.key: round(float(value), 5) + 0.0 for p, value in zip(self.parameters, values, strict=True)}

    def at(self, point: Floats) -> tuple[BeamModel, float]:
        """The model, and the radius of detectors that the files do not name."""
        settings, values = self.prior.model_dump(), self.values(point)
        radius_mm = values.pop(DETECTOR, USUAL_RADIUS_MM)
        for key, value in values.items():
            group, _, name = key.rpartition(".")
            (settings[group] if group else settings)[name] = value
        steps = np.pad(point[len(self.parameters) :], (0, len(_KNOT_SIGMAS) - self.knots))
        logs = np.r_[0, np.cumsum(steps * _KNOT_SIGMAS)]
        # Mirrored, so that the curve is level on the axis.
        smooth = PchipInterpolator(np.r_[-_KNOTS_MM[:0:-1], _KNOTS_MM], np.r_[logs[:0:-1], logs])
        curve = self.prior.off_axis.at(_RADII_MM) * np.exp(smooth(np.minimum(_RADII_MM, _KNOTS_MM[-1])))
        settings["off_axis"] = {"radii_mm": _RADII_MM.tolist(), "values": curve.clip(1e-3).round(5).tolist()}
        return BeamModel.model_validate(settings), radius_mm


def value_of(model: BeamModel, key: str) -> float:
    if key == DETECTOR:
        return USUAL_RADIUS_MM
    value: Any = model
    for name in key.split("."):
        value = getattr(value, name)
    return float(value)
