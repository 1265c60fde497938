"""A linac's own record of a beam: where each part was meant to be, and was, against time and MU.

Angles are on the IEC 61217 scale and unwrapped. Jaws and leaves are in the collimator's frame, as in a plan.
Every array has one row for each sample.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats, Mask
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile

LogFormat = Literal["trajectory log", "Dynalog", "TRF", "treatment record"]
# What a log counts a beam's progress in. A Dynalog has no MU: it counts in shares of the beam, from 0 to 1,
# or for an arc in the degrees that the gantry has turned.
Meter = Literal["mu", "share", "gantry"]
# Why a delivery differed: the linac was told otherwise, did not do as told, or does not know where it is.
Origin = Literal["plan", "motion", "calibration"]
Rows = slice | Mask | NDArray[np.intp]

# No linac's jaw or leaf reaches further, so a larger value is damage.
_REACH_MM = 500.0
# Enough samples to tell one beam from another.
_OUTLINE_SAMPLES = 24


class ImpossibleLog(ValueError):
    """Samples that no linac could have written."""


@dataclass(frozen=True, eq=False)
class Positions:
    """The place of each part. One that the linac lacks, or does not record, is None.

    `leaves_mm` has the shape (samples, 2, pairs), with bank X1 first. The pairs of a second layer follow
    those of the first. `couch_mm` has the couch's three translations, from any origin.
    """

    gantry_deg: Floats | None = None
    collimator_deg: Floats | None = None
    couch_deg: Floats | None = None
    couch_mm: Floats | None = None
    jaws_x_mm: Floats | None = None
    jaws_y_mm: Floats | None = None
    leaves_mm: Floats | None = None

    def tracks(self) -> dict[str, Floats]:
        return {f.name: track for f in fields(self) if (track := getattr(self, f.name)) is not None}

    def mapped(self, change: Callable[[Floats], Floats]) -> "Positions":
        return Positions(**{name: change(track) for name, track in self.tracks().items()})


@dataclass(frozen=True)
class LogFacts:
    """What a log says of one beam. A value is None, or empty, where the format has none.

    `sources` are the file, or a Dynalog's two. `index` counts the beams of one file, from 0. `set_to` is the
    meter's reading at which the linac meant to end. `stopped` is true where the log says that it ended early.
    `untried` marks a version that is read from its description alone. `named_for` is what precedes the time
    in the file's name, which is the patient's ID, the plan and the beam unless the file was renamed.
    """

    sources: tuple[SourceFile, ...]
    format: LogFormat
    version: str = ""
    untried: bool = False
    index: int = 0
    meter: Meter = "mu"
    set_to: float | None = None
    stopped: bool = False
    patient_id: str = ""
    plan_uid: str | None = None
    beam_number: int | None = None
    beam_name: str = ""
    machine_name: str = ""
    quality: BeamQuality | None = None
    wedged: bool = False
    started_at: datetime | None = None
    time_from_name: bool = False
    named_for: str = ""
    simulated: bool = False

    @property
    def name(self) -> str:
        return self.sources[0].name

    @property
    def is_sampled(self) -> bool:
        """Whether it follows the motion. A treatment record holds only control points."""
        return self.format != "treatment record"


@dataclass(frozen=True, eq=False)
class BeamLog:
    """One beam as the linac recorded it.

    `meter` is what had been delivered. `expected_meter` is the reading to which the `expected` positions
    belong, give or take `meter_slack`. A part of which only one position is recorded has the same array in
    `expected` and `actual`. `layer_pairs` counts each layer's leaf pairs, and `leaf_edges_mm` has each pair's
    lower and upper edge, where the log tells which MLC it is of.
    """

    facts: LogFacts
    time_s: Floats
    meter: Floats
    expected_meter: Floats
    meter_slack: Floats
    beam_on: Mask
    held: Mask
    expected: Positions
    actual: Positions
    layer_pairs: tuple[int, ...] = ()
    leaf_edges_mm: Floats | None = None

    def __post_init__(self) -> None:
        own = {"time": self.time_s, "MU": self.meter, "expected MU": self.expected_meter}
        for name, track in (*own.items(), *self.expected.tracks().items(), *self.actual.tracks().items()):
            if not len(track) or len(track) != len(self.beam_on):
                raise ImpossibleLog("a value is missing at some sample")
            # The comparison is false for NaN.
            reach = _REACH_MM if name.startswith(("jaws", "leaves")) else 1e7
            if not (-reach <= track.min() and track.max() <= reach):
                raise ImpossibleLog(f"a value of the {name.split('_')[0]} is no number, or is out of range")

    @property
    def delivered(self) -> float:
        """In the units of the meter."""
        return float(self.meter[-1] - self.meter[0])

    @property
    def duration_s(self) -> float:
        return float(self.time_s[-1] - self.time_s[0])

    def at(self, rows: Rows) -> Self:
        """The log with only these samples."""
        taken: dict[int, Any] = {}

        def take(track: Any) -> Any:
            # One array that serves twice stays one array.
            if id(track) not in taken:
                taken[id(track)] = track[rows]
            return taken[id(track)]

        names = ("time_s", "meter", "expected_meter", "meter_slack", "beam_on", "held")
        return replace(
            self,
            **{name: take(getattr(self, name)) for name in names},
            expected=self.expected.mapped(take),
            actual=self.actual.mapped(take),
        )

    def outline(self) -> Self:
        """The first and the last sample, and a few between them with the beam on."""
        on = np.flatnonzero(self.beam_on)
        shares = (np.arange(_OUTLINE_SAMPLES) + 0.5) / _OUTLINE_SAMPLES
        picked = on[(shares * len(on)).astype(int)] if len(on) else on
        return self.at(np.unique([0, *picked, len(self.beam_on) - 1]))


@dataclass(frozen=True, eq=False)
class StoredLog:
    """A log whose samples stay on disk until `load` is called, which may raise InputError."""

    outline: BeamLog
    load: Callable[[], BeamLog]

    @property
    def facts(self) -> LogFacts:
        return self.outline.facts
