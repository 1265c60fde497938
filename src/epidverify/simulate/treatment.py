"""A course of treatment on the virtual linac: everyday variation, and what changes from some fraction on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.simulate.bodies import MOST_TISSUE_MM, Point, Side, VoxelBody
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.photons import BodyPose
from epidverify.simulate.transit import TransitDelivery, deliver_fraction

MOST_FRACTIONS = 100
# From day to day, as standard deviations: typical of a set-up along each axis, and of a linac's output.
SETUP_SD_MM, DAILY_OUTPUT_SD_PERCENT = 2.0, 0.5
_FARTHEST_MM = 200.0
# The range of each kind's value, if it takes one, and the other fields that it may have.
_KINDS: dict[str, tuple[tuple[float, float] | None, tuple[str, ...]]] = {
    "shift": ((-_FARTHEST_MM, _FARTHEST_MM), ("y", "z")),
    "tissue": ((-MOST_TISSUE_MM, MOST_TISSUE_MM), ("side",)),
    "gas": ((1, 150), ("x", "y", "z")),
    "no_bolus": (None, ()),
    "no_patient": (None, ()),
}


class PatientChange(Record):
    """One change of the patient. Lengths are in mm, and `x`, `y` and `z` run to the left, back and head."""

    kind: Literal["shift", "tissue", "gas", "no_bolus", "no_patient"]
    value: float | None = None
    side: Side | None = None
    x: float | None = Field(default=None, ge=-_FARTHEST_MM, le=_FARTHEST_MM)
    y: float | None = Field(default=None, ge=-_FARTHEST_MM, le=_FARTHEST_MM)
    z: float | None = Field(default=None, ge=-_FARTHEST_MM, le=_FARTHEST_MM)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        values, may_have = _KINDS[self.kind]
        if extra := self.model_dump(exclude_none=True).keys() - {"kind", "value", *may_have}:
            raise ValueError(f"it takes no {' or '.join(sorted(extra))}")
        if values is None and self.value is not None:
            raise ValueError("it takes no value")
        if values is not None and (self.value is None or not values[0] <= self.value <= values[1]):
            raise ValueError(f"it needs a value from {values[0]:g} to {values[1]:g} mm, as in {self.kind}=10")
        return self

    @classmethod
    def parse(cls, text: str) -> "PatientChange":
        """Read `no_bolus` or `tissue=-10,side=left`."""
        (kind, _, value), *rest = (part.partition("=") for part in text.lower().split(","))
        fields = {name.strip(): setting.strip() for name, _, setting in rest}
        if len(fields) < len(rest) or fields.keys() - {"side", "x", "y", "z"}:
            raise InputError(f"change '{text}': after the value, give side=, x=, y= or z=, each once")
        try:
            return cls.model_validate({"kind": kind.strip(), "value": value.strip() or None} | fields)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            raise InputError(f"change '{text}': {cause}") from error


@dataclass(frozen=True)
class Mishap:
    """A change of the patient or an error of the linac, in the fractions from `first` to `last`."""

    what: PatientChange | Fault
    first: int = 1
    last: int = MOST_FRACTIONS

    @classmethod
    def parse(cls, text: str, kind: type[PatientChange] | type[Fault]) -> "Mishap":
        """Read a change or an error, followed by `on=4` or by `from=3` and `to=5`, or by neither."""
        parts = [(part.partition("=")[0].strip().lower(), part) for part in text.split(",")]
        stated = [
            (name, part.partition("=")[2].strip()) for name, part in parts if name in ("on", "from", "to")
        ]
        when = {name: int(n) for name, n in stated if n.isdecimal() and len(n) <= len(str(MOST_FRACTIONS))}
        first, last = when.get("on", when.get("from", 1)), when.get("on", when.get("to", MOST_FRACTIONS))
        if len(when) < len(stated) or ("on" in when and len(when) > 1) or not 1 <= first <= last:
            raise InputError(f"'{text}': give its fractions as on=4, from=3 or from=3,to=5, counting from 1")
        return cls(kind.parse(",".join(part for name, part in parts if name not in when)), first, last)


@dataclass(frozen=True, eq=False)
class SimulatedFraction:
    """`setup_mm` and `output_percent` are the day's random variation, apart from what was asked for."""

    number: int
    changes: tuple[PatientChange, ...]
    setup_mm: Point
    output_percent: float
    deliveries: tuple[TransitDelivery, ...]


@dataclass(frozen=True, eq=False)
class Treatment:
    """A body under treatment. With `bolus_mm`, it wears a bolus on its front, above the isocentre."""

    body: VoxelBody
    fractions: int
    mishaps: Sequence[Mishap] = ()
    bolus_mm: float = 0.0
    setup_sd_mm: float = SETUP_SD_MM
    output_sd_percent: float = DAILY_OUTPUT_SD_PERCENT

    def __post_init__(self) -> None:
        if not 1 <= self.fractions <= MOST_FRACTIONS:
            raise InputError(f"a course has 1 to {MOST_FRACTIONS} fractions, not {self.fractions}")
        for mishap in self.mishaps:
            if mishap.first > self.fractions:
                raise InputError(
                    f"{mishap.what.kind} begins in fraction {mishap.first}, but there are {self.fractions}"
                )
            if mishap.what.kind == "no_bolus" and not self.bolus_mm:
                raise InputError("no bolus can be missing, since the patient has none: give one with --bolus")

    def body_with(self, changes: Sequence[PatientChange], isocentre_mm: Point) -> VoxelBody:
        """Without changes, the body as it was planned."""
        body, kinds, shift_mm = self.body, {change.kind for change in changes}, np.zeros(3)
        for change in changes:
            value, x_mm, y_mm, z_mm = (mm or 0.0 for mm in (change.value, change.x, change.y, change.z))
            if change.kind == "tissue":
                body = body.with_tissue(value, change.side or "all")
            elif change.kind == "gas":
                body = body.with_gas(value, tuple(np.add(isocentre_mm, (x_mm, y_mm, z_mm))))
            elif change.kind == "shift":
                shift_mm += value, y_mm, z_mm
        if self.bolus_mm and "no_bolus" not in kinds:
            body = body.with_bolus(self.bolus_mm, at_mm=isocentre_mm)
        return (body.absent() if "no_patient" in kinds else body).shifted(*shift_mm)

    def deliver(self, linac: VirtualLinac, plan: Plan, seed: int = 0) -> Iterator[SimulatedFraction]:
        """One fraction a day, from the day that the seed sets."""
        isocentre_mm = BodyPose.of(plan.beams[0]).isocentre_mm
        for number in range(1, self.fractions + 1):
            day = seed + number - 1
            today = [mishap.what for mishap in self.mishaps if mishap.first <= number <= mishap.last]
            changes = tuple(what for what in today if isinstance(what, PatientChange))
            faults = [what for what in today if isinstance(what, Fault)]
            spreads = [self.output_sd_percent, *[self.setup_sd_mm] * 3]
            percent, x_mm, y_mm, z_mm = (
                np.random.default_rng([linac.seed, 13, day]).normal(0, spreads).tolist()
            )
            body = self.body_with(changes, isocentre_mm).shifted(x_mm, y_mm, z_mm)
            deliveries = tuple(deliver_fraction(linac, plan, body, faults, day, percent))
            yield SimulatedFraction(number, changes, (x_mm, y_mm, z_mm), percent, deliveries)
