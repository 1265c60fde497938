"""Model against data, judged by tolerances after AAPM MPPG 5."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epidverify.commission.beam_data.tank import Tank, normalised
from epidverify.core.arrays import Floats
from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.formats.beam_data import BeamData, DepthDose, OpenField, Outputs, Profile
from epidverify.machine.beam import DEPTH_MM, BeamModel

FIELD_PERCENT, PENUMBRA_MM, TAIL_PERCENT = 2.0, 2.0, 3.0
DEPTH_DOSE_PERCENT = 2.0
OUTPUT_PERCENT = 1.0
SMALL_OUTPUT_PERCENT = 3.0
USUAL_RADIUS_MM = 2.0
# Where the dose is steeper than this, 2 mm is worth more than 2 %.
_PENUMBRA_PER_MM = FIELD_PERCENT / 100 / PENUMBRA_MM
_DEPTHS_MM = np.array([DEPTH_MM, 40, 75, 100, 150, 200, 250, 300])


@dataclass(frozen=True, eq=False)
class ProfileComparison:
    """Curves are 1 on the axis. The figures are each region's worst point, or 0 where it has none.

    `edge_mm` is the penumbra's median distance.
    """

    profile: Profile
    measured: Floats
    modelled: Floats
    field_percent: float
    penumbra_mm: float
    tail_percent: float
    edge_mm: float

    @property
    def passed(self) -> bool:
        in_dose = abs(self.field_percent) <= FIELD_PERCENT and abs(self.tail_percent) <= TAIL_PERCENT
        return in_dose and self.penumbra_mm <= PENUMBRA_MM

    def __str__(self) -> str:
        scan = self.profile
        return f"{scan.field} {scan.direction} profile, {scan.depth_mm:g} mm deep"


@dataclass(frozen=True, eq=False)
class DepthDoseComparison:
    """Curves are 1 at 50 mm."""

    scan: DepthDose
    depth_mm: Floats
    measured: Floats
    modelled: Floats

    @property
    def worst_percent(self) -> float:
        return _worst(100 * (self.modelled / self.measured - 1))

    @property
    def passed(self) -> bool:
        return abs(self.worst_percent) <= DEPTH_DOSE_PERCENT

    def __str__(self) -> str:
        return f"{self.scan.field} depth dose"


@dataclass(frozen=True, eq=False)
class OutputComparison:
    """One field of a series: in Gy/MU where `absolute`, else relative to the series' first field."""

    series: Outputs
    index: int
    measured: float
    modelled: float

    @property
    def field(self) -> OpenField:
        return self.series.fields[self.index]

    @property
    def absolute(self) -> bool:
        return self.series.gy_per_mu is not None

    @property
    def percent(self) -> float:
        return 100 * (self.modelled / self.measured - 1)

    @property
    def passed(self) -> bool:
        return abs(self.percent) <= (SMALL_OUTPUT_PERCENT if self.field.is_small else OUTPUT_PERCENT)

    def __str__(self) -> str:
        return f"{self.field} output, {self.series.depth_mm:g} mm deep"


@dataclass(frozen=True, eq=False)
class Comparisons:
    profiles: tuple[ProfileComparison, ...]
    depth_doses: tuple[DepthDoseComparison, ...]
    outputs: tuple[OutputComparison, ...]

    def __len__(self) -> int:
        return len(self.profiles) + len(self.depth_doses) + len(self.outputs)

    @property
    def misfits(self) -> list[str]:
        """Each curve or output that is out of tolerance, with its file."""
        named = [(item, item.series.source) for item in self.outputs if not item.passed]
        curves = [(item, item.profile.source) for item in self.profiles if not item.passed]
        depths = [(item, item.scan.source) for item in self.depth_doses if not item.passed]
        return [f"{item} ({source.name})" for item, source in [*named, *curves, *depths]]


def compare(
    data: BeamData,
    model: BeamModel,
    quality: BeamQuality,
    layers: Sequence[LeafLayer] = (),
    unknown_radius_mm: float = USUAL_RADIUS_MM,
) -> Comparisons:
    """Nothing is shifted or smoothed, and every measured point of a profile is judged."""
    tank = Tank(model, quality, layers, unknown_radius_mm)
    return Comparisons(
        tuple(compare_profile(tank, profile) for profile in data.every(Profile)),
        tuple(depth_dose(tank, scan, _DEPTHS_MM) for scan in data.every(DepthDose)),
        tuple(item for series in data.every(Outputs) for item in _outputs(tank, series)),
    )


def depth_dose(tank: Tank, scan: DepthDose, depths_mm: Floats) -> DepthDoseComparison:
    """At those of the depths that the scan reaches, relative to the first."""
    depths_mm = depths_mm[(depths_mm >= scan.depth_mm[0]) & (depths_mm <= scan.depth_mm[-1])]
    measured = np.interp(depths_mm, scan.depth_mm, scan.values)
    modelled = np.array([tank.axis_gy_per_mu(scan.field, mm, scan.ssd_mm) for mm in depths_mm])
    return DepthDoseComparison(scan, depths_mm, measured / measured[0], modelled / modelled[0])


def output_gy_per_mu(tank: Tank, series: Outputs) -> Floats:
    return np.array([tank.axis_gy_per_mu(field, series.depth_mm, series.ssd_mm) for field in series.fields])


def _outputs(tank: Tank, series: Outputs) -> list[OutputComparison]:
    modelled = output_gy_per_mu(tank, series)
    measured = series.factors * (series.gy_per_mu or 1)
    modelled = modelled if series.gy_per_mu else modelled / modelled[0]
    return [OutputComparison(series, i, float(measured[i]), float(modelled[i])) for i in range(len(measured))]


def compare_profile(tank: Tank, profile: Profile) -> ProfileComparison:
    line_mm, line = tank.line(profile)
    position_mm, measured = profile.position_mm, normalised(profile)
    modelled = np.interp(position_mm, line_mm, line)
    slope = np.abs(np.gradient(line, line_mm))
    steep = np.interp(position_mm, line_mm, slope) > _PENUMBRA_PER_MM
    # An unflattened beam is under half of its central dose well inside its edges.
    steepest_mm = abs(line_mm[slope.argmax()]) if slope.max() > _PENUMBRA_PER_MM else np.inf
    inside = (np.abs(position_mm) < steepest_mm) & (modelled > 0.2)
    difference = 100 * (modelled - measured)
    distances_mm = [_distance_mm(line_mm, line, *point) for point in np.c_[position_mm, measured][steep]]
    return ProfileComparison(
        profile,
        measured,
        modelled,
        field_percent=_worst((difference / np.maximum(measured, 0.01))[inside & ~steep]),
        penumbra_mm=_worst(np.array(distances_mm)),
        tail_percent=_worst(difference[~inside & ~steep] / measured.max()),
        edge_mm=float(np.median(distances_mm or [0])),
    )


def _distance_mm(line_mm: Floats, line: Floats, position_mm: float, value: float) -> float:
    """To the nearest place where the model has this dose, or to its peak or foot if it never has."""
    above = line - value
    crossings = np.flatnonzero((above[:-1] > 0) != (above[1:] > 0))
    if not len(crossings):
        return float(max(abs(line_mm[np.abs(above).argmin()] - position_mm), 2 * PENUMBRA_MM))
    share = above[crossings] / (above[crossings] - above[crossings + 1])
    return float(np.abs(line_mm[crossings] + share * np.diff(line_mm)[crossings] - position_mm).min())


def _worst(values: Floats) -> float:
    return float(values[np.abs(values).argmax()]) if len(values) else 0.0
