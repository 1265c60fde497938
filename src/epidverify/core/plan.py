"""Treatment plans, reduced to what shapes the beam.

Jaw and leaf positions are in the collimator's frame, scaled to the isocentre. The collimator angle turns
that frame counter-clockwise, seen from the source. Every array has one row for each control point.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, time
from typing import Literal

import numpy as np

from epidverify.core.arrays import Floats, read_only
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile

Maker = Literal["Elekta", "Varian"]


@dataclass(frozen=True, eq=False)
class LeafLayer:
    """One layer of an MLC. Leaves travel along `axis`; pair 1 is column 0, at the most negative boundary.

    `maker` is the linac's. It is given where the plan shows it and the boundaries alone do not.
    """

    axis: Literal["x", "y"]
    boundaries_mm: Floats
    bank1_mm: Floats
    bank2_mm: Floats
    maker: Maker | None = None

    def __post_init__(self) -> None:
        for name in ("boundaries_mm", "bank1_mm", "bank2_mm"):
            object.__setattr__(self, name, read_only(getattr(self, name)))
        if self.pairs < 1 or not (np.diff(self.boundaries_mm) > 0).all():
            raise ValueError("the leaf boundaries do not ascend")
        if self.bank1_mm.shape != self.bank2_mm.shape or self.bank1_mm.shape[1:] != (self.pairs,):
            raise ValueError("the leaf positions do not match the leaf boundaries in number")
        if not all(np.isfinite(a).all() for a in (self.boundaries_mm, self.bank1_mm, self.bank2_mm)):
            raise ValueError("a leaf position is not a number")

    @property
    def pairs(self) -> int:
        return len(self.boundaries_mm) - 1


@dataclass(frozen=True, eq=False)
class Beam:
    """A photon beam. Everything moves linearly in MU between control points.

    `cumulative_mu` starts at 0. Angles are unwrapped, so that 359° is followed by 361° and the
    difference between two control points is the turn made. Jaws that the linac lacks are None.

    Three values place the beam in the patient: `isocentre_mm` in DICOM patient coordinates, `couch_deg` as
    the IEC 61217 patient support angle, and `patient_position` as DICOM's code, such as HFS. Each is None
    where the plan gives no single value for the whole beam.
    """

    number: int
    name: str
    machine_name: str
    quality: BeamQuality
    cumulative_mu: Floats
    gantry_deg: Floats
    collimator_deg: Floats
    jaws_x_mm: Floats | None
    jaws_y_mm: Floats | None
    layers: tuple[LeafLayer, ...] = ()
    sad_mm: float = 1000.0
    fraction_group: int = 1
    fractions: int | None = None
    isocentre_mm: tuple[float, float, float] | None = None
    couch_deg: float | None = None
    patient_position: str | None = None

    def __post_init__(self) -> None:
        points = len(self.cumulative_mu)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
            ("cumulative_mu", "gantry_deg", "collimator_deg"), (points,)
        )
        shapes |= {
            name: (points, 2) for name in ("jaws_x_mm", "jaws_y_mm") if getattr(self, name) is not None
        }
        for name, shape in shapes.items():
            values = read_only(getattr(self, name))
            if values.shape != shape or not np.isfinite(values).all():
                raise ValueError(f"{name} lacks a number at some control point")
            object.__setattr__(self, name, values)
        if self.isocentre_mm is not None and np.isfinite(self.isocentre_mm).tolist() != [True] * 3:
            raise ValueError("the isocentre is not three numbers")
        if self.couch_deg is not None and not np.isfinite(self.couch_deg):
            raise ValueError("the couch angle is not a number")
        if any(len(layer.bank1_mm) != points for layer in self.layers):
            raise ValueError("the leaves lack a position at some control point")
        if len({layer.axis for layer in self.layers}) > 1:
            raise ValueError("the MLC's layers travel along different axes")
        if points < 2 or self.cumulative_mu[0] != 0 or (self.step_mu < 0).any() or self.meterset_mu <= 0:
            raise ValueError("the meterset does not rise from 0 over at least two control points")

    @property
    def meterset_mu(self) -> float:
        return float(self.cumulative_mu[-1])

    @property
    def step_mu(self) -> Floats:
        """MU delivered between each control point and the next."""
        return np.diff(self.cumulative_mu)

    def mean_over_mu(self, track: Floats) -> float:
        """The mean of a value that is given at each control point, weighted by MU."""
        return float(np.average((track[:-1] + track[1:]) / 2, weights=self.step_mu))

    @property
    def is_arc(self) -> bool:
        return bool(np.ptp(self.gantry_deg) > 0.5)

    @property
    def is_modulated(self) -> bool:
        """Whether a leaf or a jaw moves during the beam."""
        leaves = [bank for layer in self.layers for bank in (layer.bank1_mm, layer.bank2_mm)]
        tracks = [*leaves, self.jaws_x_mm, self.jaws_y_mm]
        return any(np.ptp(track, axis=0).max() > 0.1 for track in tracks if track is not None)


@dataclass(frozen=True)
class ExcludedBeam:
    """A beam with no prediction: `skipped` if it treats nobody (setup, imaging), else unsupported."""

    number: int
    name: str
    reason: str
    skipped: bool


@dataclass(frozen=True)
class Patient:
    id: str = ""
    name: str = ""


@dataclass(frozen=True)
class PointDose:
    """The planning system's dose of one fraction of a beam, at a point in DICOM patient coordinates.

    `depths_mm` pairs each control point that states the point's depth with that depth.
    """

    gy: float
    point_mm: tuple[float, float, float]
    depths_mm: tuple[tuple[int, float], ...] = ()
    is_water_equivalent: bool = False


@dataclass(frozen=True)
class BeamPlanning:
    """`ssd_mm` is at the first control point. `bolus` holds numbers of structures."""

    ssd_mm: float | None = None
    bolus: frozenset[int] = frozenset()
    is_couch_tilted: bool = False
    point_dose: PointDose | None = None


@dataclass(frozen=True)
class Planning:
    """What a plan says of the dose in the patient. `beams` is by beam number.

    `prescriptions` pairs the name of each target, which may be empty, with its dose for the whole course.
    """

    frame_of_reference: str = ""
    structure_set_uid: str = ""
    prescriptions: tuple[tuple[str, float], ...] = ()
    beams: Mapping[int, BeamPlanning] = field(default_factory=dict)

    def of(self, beam: Beam) -> BeamPlanning:
        return self.beams.get(beam.number, BeamPlanning())


@dataclass(frozen=True, eq=False)
class Plan:
    """`changed_on` and `changed_time` date the plan's last change, as far as the file states it."""

    source: SourceFile
    uid: str
    label: str
    patient: Patient
    study_uid: str
    beams: tuple[Beam, ...]
    excluded: tuple[ExcludedBeam, ...] = ()
    changed_on: date | None = None
    changed_time: time | None = None
    planning: Planning = field(default_factory=Planning)
