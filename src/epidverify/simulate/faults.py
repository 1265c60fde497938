"""Delivery errors on request. Values are delivered minus planned, and leaf positions are along +x."""

from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import ValidationError, model_validator

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam

# For each kind: the range of its value, and the other fields that it needs.
_KINDS: dict[str, tuple[float, float, set[str]]] = {
    "output": (-99, 100, set()),
    "leaf_gap": (-100, 100, set()),
    "bank": (-100, 100, {"side"}),
    "leaf": (-100, 100, {"side", "pair"}),
    "stuck_leaf": (-200, 200, {"side", "pair"}),
    "jaw": (-200, 200, {"side"}),
    "collimator": (-180, 180, set()),
    "dropped_segment": (1, 10_000, set()),
    "incomplete": (0, 99, set()),
    "shift": (-50, 50, set()),
}


class Fault(Record):
    """One error, on the beam with the number `beam` or else on every beam.

    | kind | value |
    |---|---|
    | output | % |
    | leaf_gap | mm wider, half on each bank |
    | bank, leaf, jaw | mm that `side` moves; for a leaf, in `pair`, counted from 1 |
    | stuck_leaf | mm at which it stays; without a value, where it starts |
    | collimator | degrees |
    | dropped_segment | which of the steps that carry MU is left out, counted from 1 |
    | incomplete | % of the MU left undelivered when the beam stops |
    | shift | mm that the field appears moved in x on a misplaced panel, and `y` likewise |
    """

    kind: str
    value: float | None = None
    side: Literal["X1", "X2", "Y1", "Y2"] | None = None
    pair: int | None = None
    y: float | None = None
    beam: int | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind not in _KINDS:
            raise ValueError(f"the kinds are {', '.join(_KINDS)}")
        low, high, needs = _KINDS[self.kind]
        given = {name for name in ("side", "pair", "y") if getattr(self, name) is not None}
        if missing := needs - given:
            raise ValueError(f"it needs {' and '.join(sorted(missing))}")
        if extra := given - needs - ({"y"} if self.kind == "shift" else set()):
            raise ValueError(f"it takes no {' or '.join(sorted(extra))}")
        if self.value is None and self.kind != "stuck_leaf":
            raise ValueError(f"it needs a value, as in {self.kind}=2")
        if not all(low <= value <= high for value in (self.value, self.y) if value is not None):
            raise ValueError(f"its value must be from {low} to {high}")
        if self.kind == "dropped_segment" and (self.value or 0) % 1:
            raise ValueError("segments have whole numbers")
        if self.kind != "jaw" and self.side in ("Y1", "Y2"):
            raise ValueError("the banks are X1 and X2")
        return self

    @classmethod
    def parse(cls, text: str) -> "Fault":
        """Read `output=3` or `leaf=-2,pair=30,side=X1,beam=2`."""
        (kind, _, value), *rest = (part.partition("=") for part in text.split(","))
        fields = {name.strip().lower(): setting.strip().upper() for name, _, setting in rest}
        if len(fields) < len(rest) or fields.keys() - {"side", "pair", "y", "beam"}:
            raise InputError(f"error '{text}': after the value, give side=, pair=, y= or beam=, each once")
        try:
            return cls.model_validate({"kind": kind.strip().lower(), "value": value.strip() or None} | fields)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            raise InputError(f"error '{text}': {cause}") from error


def _with_leaf_fault(beam: Beam, fault: Fault) -> Beam:
    """A single leaf is one of the first layer."""
    if not beam.layers or (fault.pair is not None and not 1 <= fault.pair <= beam.layers[0].pairs):
        pairs = beam.layers[0].pairs if beam.layers else 0
        raise InputError(
            f"beam {beam.number} has {pairs} leaf pairs, so that {fault.kind} error cannot be made"
        )
    layers = list(beam.layers)
    for index, layer in enumerate(layers if fault.pair is None else layers[:1]):
        banks = np.stack([layer.bank1_mm, layer.bank2_mm])
        moved = banks[int(fault.side == "X2")][:, slice(None) if fault.pair is None else fault.pair - 1]
        if fault.kind == "leaf_gap":
            banks += np.reshape([-0.5, 0.5], (2, 1, 1)) * (fault.value or 0)
        elif fault.kind == "stuck_leaf":
            moved[:] = moved[0] if fault.value is None else fault.value
        else:
            moved += fault.value or 0
        # Leaves cannot pass each other: the one at fault holds its opposite back.
        meeting = banks.mean(axis=0) if fault.side is None else banks[int(fault.side == "X2")]
        bank1_mm, bank2_mm = np.where(banks[0] > banks[1], meeting, banks)
        layers[index] = replace(layer, bank1_mm=bank1_mm, bank2_mm=bank2_mm)
    return replace(beam, layers=tuple(layers))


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


def _stopped_at(beam: Beam, mu: float) -> Beam:
    after = int(np.searchsorted(beam.cumulative_mu, mu))
    progress = (mu - beam.cumulative_mu[after - 1]) / beam.step_mu[after - 1]

    def cut(values: Floats) -> Floats:
        last = values[after - 1] + progress * (values[after] - values[after - 1])
        return np.concatenate([values[:after], [last]])

    return replace(
        beam,
        cumulative_mu=cut(beam.cumulative_mu),
        gantry_deg=cut(beam.gantry_deg),
        collimator_deg=cut(beam.collimator_deg),
        jaws_x_mm=None if beam.jaws_x_mm is None else cut(beam.jaws_x_mm),
        jaws_y_mm=None if beam.jaws_y_mm is None else cut(beam.jaws_y_mm),
        layers=tuple(replace(a, bank1_mm=cut(a.bank1_mm), bank2_mm=cut(a.bank2_mm)) for a in beam.layers),
    )


def with_fault(beam: Beam, fault: Fault) -> Beam:
    """The beam as it is then delivered. Errors of output and of the panel leave it as it is."""
    value = fault.value or 0.0
    match fault.kind:
        case "leaf_gap" | "bank" | "leaf" | "stuck_leaf":
            return _with_leaf_fault(beam, fault)
        case "jaw":
            return _with_jaw_fault(beam, str(fault.side), value)
        case "collimator":
            return replace(beam, collimator_deg=beam.collimator_deg + value)
        case "dropped_segment":
            return _without_segment(beam, int(value))
        case "incomplete":
            return _stopped_at(beam, beam.meterset_mu * (1 - value / 100))
    return beam
