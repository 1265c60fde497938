"""Delivery errors on request. Values are delivered minus planned, and leaf positions are along +x."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from epidverify.core.arrays import Floats
from epidverify.core.beams import is_step_and_shoot
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.log import Origin
from epidverify.core.openings import CLOSED_GAP_MM
from epidverify.core.plan import Beam


@dataclass(frozen=True)
class _Kind:
    """The range of a kind's value, if it takes one, and the other fields that it needs or may have.

    `origin` is where such an error lies, unless the user says otherwise.
    """

    values: tuple[float, float] | None
    needs: tuple[str, ...] = ()
    may_have: tuple[str, ...] = ()
    origin: Origin = "calibration"


_SPELL = ("start", "end")
_OF_LEAVES = (*_SPELL, "origin")
_KINDS = {
    "output": _Kind((-99, 100), may_have=_SPELL),
    "meterset": _Kind((-99, 100), origin="plan"),
    "leaf_gap": _Kind((-100, 100), may_have=_OF_LEAVES),
    "bank": _Kind((-100, 100), ("side",), _OF_LEAVES),
    "leaf": _Kind((-100, 100), ("side", "pair"), _OF_LEAVES),
    "stuck_leaf": _Kind((-200, 200), ("side", "pair"), ("origin",), "motion"),
    "leaf_lag": _Kind((-1000, 1000), may_have=("side", "pair"), origin="motion"),
    "frozen_leaves": _Kind((0, 99), origin="motion"),
    "replanned": _Kind((0, 20), origin="plan"),
    "jaw": _Kind((-200, 200), ("side",), _SPELL),
    "jaw_tracking": _Kind(None, origin="plan"),
    "collimator": _Kind((-180, 180), may_have=_SPELL),
    "gantry": _Kind((-180, 180), origin="plan"),
    "gantry_lag": _Kind((-30, 30), may_have=_SPELL, origin="motion"),
    "parked_gantry": _Kind((0, 360), origin="plan"),
    "energy": _Kind((4, 20), origin="plan"),
    "tilt": _Kind((-30, 30), may_have=("y",)),
    "absorber": _Kind((0, 100), may_have=("x", "y")),
    "dropped_segment": _Kind((1, 10_000), origin="plan"),
    "incomplete": _Kind((0, 99), origin="motion"),
    "shift": _Kind((-50, 50), may_have=("y",)),
}
_FIELDS = ("side", "pair", "x", "y", *_OF_LEAVES)
_ABSORBER_RADIUS_MM = 20.0
# A gantry that lags starts and ends in its place, so that the image's header shows nothing.
_LAGS_FROM_PERCENT, _LAGS_TO_PERCENT = 5.0, 95.0


class Fault(Record):
    """One error, on the beam with the number `beam` or else on every beam. docs/simulator.md lists the kinds.

    With `start` and `end`, in % of the beam's MU, the error lasts only for that part of the beam.
    `origin` says whether the linac's log shows an error of the leaves: see `lies_in`.
    """

    kind: str
    value: float | None = None
    side: Literal["X1", "X2", "Y1", "Y2"] | None = None
    pair: int | None = None
    x: float | None = None
    y: float | None = None
    start: float | None = Field(default=None, ge=0, lt=100)
    end: float | None = Field(default=None, gt=0, le=100)
    beam: int | None = None
    origin: Origin | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind not in _KINDS:
            raise ValueError(f"the kinds are {', '.join(_KINDS)}")
        kind = _KINDS[self.kind]
        given = {name for name in _FIELDS if getattr(self, name) is not None}
        if missing := set(kind.needs) - given:
            raise ValueError(f"it needs {' and '.join(sorted(missing))}")
        if extra := given - {*kind.needs, *kind.may_have}:
            raise ValueError(f"it takes no {' or '.join(sorted(extra))}")
        if kind.values is None:
            if self.value is not None:
                raise ValueError("it takes no value")
            return self
        if self.value is None and self.kind != "stuck_leaf":
            raise ValueError(f"it needs a value, as in {self.kind}=2")
        low, high = kind.values
        sizes = (self.value,) if self.kind == "absorber" else (self.value, self.y)
        if not all(low <= size <= high for size in sizes if size is not None):
            raise ValueError(f"its value must be from {low} to {high}")
        if self.kind == "dropped_segment" and (self.value or 0) % 1:
            raise ValueError("segments have whole numbers")
        if self.kind != "jaw" and self.side in ("Y1", "Y2"):
            raise ValueError("the banks are X1 and X2")
        if (self.start or 0) >= (self.end or 100):
            raise ValueError("its start is not before its end")
        return self

    @property
    def lasts_throughout(self) -> bool:
        return self.start is None and self.end is None

    @property
    def lies_in(self) -> Origin:
        """The log expects an error of the plan, records one of motion, and lacks one of calibration."""
        usual = _KINDS[self.kind].origin
        # No calibration is wrong for only a part of a beam, but the monitor chamber's reading can be.
        return self.origin or (usual if self.lasts_throughout or self.kind == "output" else "motion")

    @classmethod
    def parse(cls, text: str) -> "Fault":
        """Read `output=3` or `leaf=-2,pair=30,side=X1,beam=2`."""
        (kind, _, value), *rest = (part.partition("=") for part in text.split(","))
        fields = {name.strip().lower(): setting.strip().upper() for name, _, setting in rest}
        if "origin" in fields:
            fields["origin"] = fields["origin"].lower()
        if len(fields) < len(rest) or fields.keys() - {*_FIELDS, "beam"}:
            names = ", ".join(f"{name}=" for name in _FIELDS)
            raise InputError(f"error '{text}': after the value, give {names} or beam=, each once")
        try:
            return cls.model_validate({"kind": kind.strip().lower(), "value": value.strip() or None} | fields)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            raise InputError(f"error '{text}': {cause}") from error


def at_points(values: Floats, points: Floats) -> Floats:
    """Values by control point, read at fractional control points."""
    points = np.clip(points, 0, len(values) - 1)
    before = np.minimum(points.astype(int), len(values) - 2)
    progress = (points - before).reshape(-1, *[1] * (values.ndim - 1))
    return np.asarray(values[before] * (1 - progress) + values[before + 1] * progress)


def _with_tracks(beam: Beam, track: Callable[[Callable[[Beam], Floats]], Floats]) -> Beam:
    """The beam with each of its tracks made anew. `track` is told how to read that track from a beam."""

    def bank(index: int, name: str) -> Floats:
        return track(lambda of: getattr(of.layers[index], name))

    def own(name: str) -> Floats:
        return track(lambda of: getattr(of, name))

    return replace(
        beam,
        cumulative_mu=own("cumulative_mu"),
        gantry_deg=own("gantry_deg"),
        collimator_deg=own("collimator_deg"),
        jaws_x_mm=None if beam.jaws_x_mm is None else own("jaws_x_mm"),
        jaws_y_mm=None if beam.jaws_y_mm is None else own("jaws_y_mm"),
        layers=tuple(
            replace(layer, bank1_mm=bank(index, "bank1_mm"), bank2_mm=bank(index, "bank2_mm"))
            for index, layer in enumerate(beam.layers)
        ),
    )


def _resampled(beam: Beam, points: Floats) -> Beam:
    return _with_tracks(beam, lambda read: at_points(read(beam), points))


def _point_at(beam: Beam, percent: float) -> float:
    """The fractional control point at which this share of the MU has been given."""
    mu = beam.meterset_mu * percent / 100
    after = max(int(np.searchsorted(beam.cumulative_mu, mu)), 1)
    return after - 1 + float((mu - beam.cumulative_mu[after - 1]) / (beam.step_mu[after - 1] or 1))


def _with_leaf_fault(beam: Beam, fault: Fault) -> Beam:
    """A single leaf is one of the first layer."""
    if not beam.layers or (fault.pair is not None and not 1 <= fault.pair <= beam.layers[0].pairs):
        pairs = beam.layers[0].pairs if beam.layers else 0
        raise InputError(
            f"beam {beam.number} has {pairs} leaf pairs, so that {fault.kind} error cannot be made"
        )
    layers, value = list(beam.layers), fault.value or 0.0
    points = np.arange(len(beam.cumulative_mu), dtype=float)
    for index, layer in enumerate(layers if fault.pair is None else layers[:1]):
        banks = np.stack([layer.bank1_mm, layer.bank2_mm])
        for side in (0, 1) if fault.side is None else (int(fault.side == "X2"),):
            moved = banks[side][:, slice(None) if fault.pair is None else fault.pair - 1]
            if fault.kind == "leaf_gap":
                moved += (side - 0.5) * value
            elif fault.kind == "stuck_leaf":
                moved[:] = moved[0] if fault.value is None else value
            elif fault.kind == "leaf_lag":
                moved[:] = at_points(moved, points - value)
            elif fault.kind == "frozen_leaves":
                moved[:] = at_points(moved, np.minimum(points, _point_at(beam, value)))
            else:
                moved += value
        # Leaves cannot pass each other: the one at fault holds its opposite back.
        meeting = banks.mean(axis=0) if fault.side is None else banks[int(fault.side == "X2")]
        bank1_mm, bank2_mm = np.where(banks[0] > banks[1], meeting, banks)
        layers[index] = replace(layer, bank1_mm=bank1_mm, bank2_mm=bank2_mm)
    return replace(beam, layers=tuple(layers))


def _replanned(beam: Beam, size_mm: float) -> Beam:
    """Another run of the optimiser: each open leaf is moved by this much as RMS, slowly along the beam."""
    if not beam.layers:
        raise InputError(f"beam {beam.number} has no leaves, so it cannot be planned anew")
    random, layers = np.random.default_rng(round(1000 * size_mm)), []
    turns = 2 * np.pi * beam.cumulative_mu[:, None] / beam.meterset_mu
    for layer in beam.layers:
        phases = random.uniform(0, 2 * np.pi, (2, 1, layer.pairs))
        is_open = layer.bank2_mm - layer.bank1_mm > CLOSED_GAP_MM
        # Leaves that stand during a segment still do.
        waves = np.sin(phases + (0 if is_step_and_shoot(beam) else turns))
        banks = np.stack([layer.bank1_mm, layer.bank2_mm]) + np.sqrt(2) * size_mm * waves * is_open
        bank1_mm, bank2_mm = np.where(banks[0] > banks[1], banks.mean(axis=0), banks)
        layers.append(replace(layer, bank1_mm=bank1_mm, bank2_mm=bank2_mm))
    return replace(beam, layers=tuple(layers))


def _with_gantry_lag(beam: Beam, fault: Fault) -> Beam:
    if not beam.is_arc:
        raise InputError(f"beam {beam.number} is no arc, so its gantry cannot lag")
    changes = {
        "kind": "gantry",
        "value": -np.sign(beam.gantry_deg[-1] - beam.gantry_deg[0]) * (fault.value or 0),
        "start": _LAGS_FROM_PERCENT if fault.lasts_throughout else fault.start,
        "end": _LAGS_TO_PERCENT if fault.lasts_throughout else fault.end,
    }
    return _for_a_spell(beam, fault.model_copy(update=changes))


def _with_jaw_fault(beam: Beam, side: str, value_mm: float) -> Beam:
    jaws_mm = beam.jaws_x_mm if side[0] == "X" else beam.jaws_y_mm
    if jaws_mm is None:
        raise InputError(f"beam {beam.number} has no {side[0]} jaws, so that jaw error cannot be made")
    jaws_mm = jaws_mm + value_mm * np.array([side[1] == "1", side[1] == "2"])
    if (jaws_mm[:, 0] > jaws_mm[:, 1]).any():
        raise InputError(f"beam {beam.number}: moved by {value_mm:g} mm, jaw {side} would pass its opposite")
    return replace(beam, jaws_x_mm=jaws_mm) if side[0] == "X" else replace(beam, jaws_y_mm=jaws_mm)


def _without_segment(beam: Beam, segment: int) -> Beam:
    step_mu, steps = beam.step_mu, np.flatnonzero(beam.step_mu)
    if len(steps) < 2 or segment > len(steps):
        raise InputError(
            f"beam {beam.number} has {len(steps)} segments, so segment {segment} cannot be dropped"
        )
    step_mu[steps[segment - 1]] = 0
    return replace(beam, cumulative_mu=np.append(0, step_mu.cumsum()))


def _stopped_at(beam: Beam, percent: float) -> Beam:
    last = _point_at(beam, percent)
    return _resampled(beam, np.append(np.arange(np.ceil(last)), last))


def _without_jaw_tracking(beam: Beam) -> Beam:
    """The jaws stand at their widest throughout."""

    def widest(jaws_mm: Floats | None) -> Floats | None:
        if jaws_mm is None:
            return None
        return np.tile([jaws_mm[:, 0].min(), jaws_mm[:, 1].max()], (len(jaws_mm), 1))

    return replace(beam, jaws_x_mm=widest(beam.jaws_x_mm), jaws_y_mm=widest(beam.jaws_y_mm))


def _for_a_spell(beam: Beam, fault: Fault) -> Beam:
    """Each end of the spell is two control points with no MU between them, one faulty and one not."""
    first, last = _point_at(beam, fault.start or 0), _point_at(beam, fault.end or 100)
    whole = np.arange(len(beam.cumulative_mu))
    before, after = np.append(whole[whole < first], first), np.append(last, whole[whole > last])
    during = np.concatenate([[first], whole[(whole > first) & (whole < last)], [last]])
    sound = _resampled(beam, np.concatenate([before, during, after]))
    step_mu, spell = sound.step_mu.clip(0), slice(len(before), len(before) + len(during))
    if fault.kind == "output":
        step_mu[spell] *= 1 + (fault.value or 0) / 100
    sound = replace(sound, cumulative_mu=np.append(0, step_mu.cumsum()))
    faulty = with_fault(sound, fault.model_copy(update={"start": None, "end": None}))
    return _with_tracks(
        sound,
        lambda read: np.concatenate(
            [read(sound)[: spell.start], read(faulty)[spell], read(sound)[spell.stop :]]
        ),
    )


def with_fault(beam: Beam, fault: Fault) -> Beam:
    """The beam as it is then delivered. Errors of the whole output, the profile and the panel leave it."""
    value = fault.value or 0.0
    if fault.kind == "gantry_lag":
        return _with_gantry_lag(beam, fault)
    if not fault.lasts_throughout:
        return _for_a_spell(beam, fault)
    match fault.kind:
        case "leaf_gap" | "bank" | "leaf" | "stuck_leaf" | "leaf_lag" | "frozen_leaves":
            return _with_leaf_fault(beam, fault)
        case "replanned":
            return _replanned(beam, value)
        case "meterset":
            return replace(beam, cumulative_mu=beam.cumulative_mu * (1 + value / 100))
        case "jaw":
            return _with_jaw_fault(beam, str(fault.side), value)
        case "jaw_tracking":
            return _without_jaw_tracking(beam)
        case "collimator":
            return replace(beam, collimator_deg=beam.collimator_deg + value)
        case "gantry":
            return replace(beam, gantry_deg=beam.gantry_deg + value)
        case "parked_gantry":
            return replace(beam, gantry_deg=np.full_like(beam.gantry_deg, value))
        case "energy":
            return replace(beam, quality=replace(beam.quality, energy_mv=value))
        case "dropped_segment":
            return _without_segment(beam, int(value))
        case "incomplete":
            return _stopped_at(beam, 100 - value)
    return beam


def fluence_factor(fault: Fault, grid: Grid) -> Floats | float:
    """What a mis-steered beam, or a disc left in the beam, multiplies the fluence by."""
    x_mm, y_mm, value = grid.x_mm, grid.y_mm[:, None], fault.value or 0.0
    if fault.kind == "tilt":
        return np.asarray(1 + (value * x_mm + (fault.y or 0) * y_mm) / 1e4).clip(0)
    if fault.kind == "absorber":
        behind = np.hypot(x_mm - (fault.x or 0), y_mm - (fault.y or 0)) < _ABSORBER_RADIUS_MM
        return np.asarray(1 - behind * value / 100)
    return 1.0
