"""What was measured in water, whatever file it came from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile

Direction = Literal["x", "y", "diagonal"]


class BrokenError(Exception):
    """Part of a file makes no sense. The reader adds the file's name."""


class LeftOutError(Exception):
    """A sound measurement that the model has no use for, such as a wedge's."""


def checked(value: float, name: str, low: float, high: float, unit: str = " mm") -> float:
    if not low <= value <= high:
        raise BrokenError(f"{name} is {value:g}, outside {low:g} to {high:g}{unit}")
    return value


@dataclass(frozen=True)
class OpenField:
    """A centred rectangle, by its size at the isocentre. `beam` is given where a plan says what shaped it."""

    x_mm: float
    y_mm: float
    beam: Beam | None = None

    def __post_init__(self) -> None:
        for size_mm in (self.x_mm, self.y_mm):
            checked(size_mm, "the field size", 3, 440)

    @property
    def side_mm(self) -> float:
        """The side of the equivalent square."""
        return 2 * self.x_mm * self.y_mm / (self.x_mm + self.y_mm)

    @property
    def is_small(self) -> bool:
        """Under 30 mm, clinics change to small detectors, and detectors disagree by more than 1 %."""
        return min(self.x_mm, self.y_mm) < 30

    def __str__(self) -> str:
        return f"{self.x_mm:g}×{self.y_mm:g} mm"


@dataclass(frozen=True, eq=False)
class Measurement:
    """`quality` is None where the file does not state it."""

    source: SourceFile
    quality: BeamQuality | None
    ssd_mm: float

    def __post_init__(self) -> None:
        checked(self.ssd_mm, "the SSD", 600, 1500)


@dataclass(frozen=True, eq=False)
class Profile(Measurement):
    """A scan through the axis, on any scale. Positions are those in the tank, and ascend.

    `detector_radius_mm` is None where the file does not say what measured it.
    """

    field: OpenField
    depth_mm: float
    direction: Direction
    position_mm: Floats
    values: Floats
    detector_radius_mm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checked(self.depth_mm, "the depth", 0, 500)
        if not self.position_mm[0] <= 0 <= self.position_mm[-1]:
            raise LeftOutError("it does not reach the beam axis")
        if np.interp(0, self.position_mm, self.values) <= 0.5 * self.values.max():
            raise BrokenError("a profile has under half of its highest dose on the beam axis")


@dataclass(frozen=True, eq=False)
class DepthDose(Measurement):
    """Dose along the axis at a fixed SSD, on any scale. Depths ascend."""

    field: OpenField
    depth_mm: Floats
    values: Floats

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth_mm[0] > 50 or self.depth_mm[-1] < 100:
            raise LeftOutError("the depth dose does not span 50 to 100 mm")
        if np.interp(100, self.depth_mm, self.values) <= 0.2 * self.values.max():
            raise LeftOutError("the depth dose falls too fast for a photon beam")
        if (self.values[self.depth_mm > 20] <= 0).any():
            raise BrokenError("a depth dose falls to 0")


@dataclass(frozen=True, eq=False)
class Outputs(Measurement):
    """Dose on the axis at one depth, relative to that of `fields[0]`, which is `gy_per_mu` if known."""

    depth_mm: float
    fields: tuple[OpenField, ...]
    factors: Floats
    gy_per_mu: float | None = None
    calculated: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checked(self.depth_mm, "the depth", 10, 300)


@dataclass(frozen=True, eq=False)
class LeafReadings(Measurement):
    """The MLC as a chamber on the axis of the 100 mm field measures it. At least one value is given."""

    depth_mm: float
    transmission_percent: float | None
    dosimetric_gap_mm: float | None


Kept = TypeVar("Kept", bound=Measurement)


@dataclass(frozen=True, eq=False)
class BeamData:
    """`notes` says what was left out, and what was taken on the user's word."""

    measurements: tuple[Measurement, ...] = ()
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.measurements)

    def every(self, kind: type[Kept]) -> list[Kept]:
        return [item for item in self.measurements if isinstance(item, kind)]

    @property
    def qualities(self) -> list[BeamQuality]:
        return list(dict.fromkeys(item.quality for item in self.measurements if item.quality))

    @property
    def sources(self) -> list[SourceFile]:
        return list(dict.fromkeys(item.source for item in self.measurements))

    def of(self, quality: BeamQuality) -> "BeamData":
        return replace(self, measurements=tuple(m for m in self.measurements if m.quality == quality))

    def settled(self, word: BeamQuality | None, others: Iterable[BeamQuality] = ()) -> "BeamData":
        """Complete each quality by the user's word or, without it, by the only one that the inputs name."""
        named = (
            [word] if word else [q for q in dict.fromkeys([*self.qualities, *others]) if q.fff is not None]
        )
        measurements, notes = [], list(self.notes)
        for item in self.measurements:
            if item.quality is None or item.quality.fff is None:
                fitting = [q for q in named if item.quality is None or q.admits(item.quality)]
                if len(fitting) != 1:
                    unknown = "the beam quality" if item.quality is None else f"whether {item.quality} is FFF"
                    raise InputError(
                        f"{item.source.name}: it does not state {unknown}: "
                        "commission one quality at a time, and give --quality"
                    )
                notes.append(f"{item.source.name}: does not state its full quality; taken as {fitting[0]}")
                item = replace(item, quality=fitting[0])
            measurements.append(item)
        return BeamData(tuple(measurements), tuple(dict.fromkeys(notes)))
