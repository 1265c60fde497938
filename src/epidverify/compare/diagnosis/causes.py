"""The things that can go wrong with a delivery, and the beam that results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from epidverify.core.delivery import at_moments
from epidverify.core.plan import Beam

Kind = Literal[
    "output",
    "leaf_gap",
    "leaf_offset",
    "jaw",
    "collimator",
    "shift",
    "leaf",
    "pair",
    "dropped_segment",
    "incomplete",
]


@dataclass(frozen=True)
class Cause:
    """One number about a delivery, as delivered minus planned.

    `side` is 0 for the jaw or bank at the negative end. `index` counts pairs, or control points, from 0.
    A `pair` moves both of its leaves alike. A dropped segment and an incomplete delivery are in MU.
    """

    kind: Kind
    axis: Literal["", "x", "y"] = ""
    side: int = 0
    index: int = 0
    layer: int = 0

    @property
    def is_of_one_pair(self) -> bool:
        return self.kind in ("leaf", "pair")


OUTPUT, GAP, OFFSET, COLLIMATOR = (
    Cause("output"),
    Cause("leaf_gap"),
    Cause("leaf_offset"),
    Cause("collimator"),
)
SHIFT_X, SHIFT_Y, INCOMPLETE = Cause("shift", "x"), Cause("shift", "y"), Cause("incomplete")
JAWS = (Cause("jaw", "x", 0), Cause("jaw", "x", 1), Cause("jaw", "y", 0), Cause("jaw", "y", 1))

Values = Mapping[Cause, float]
# A segment that lacks this share of its MU counts as dropped.
DROPPED_SHARE = 0.7


def delivered(beam: Beam, values: Values, stuck: Values | None = None) -> Beam:
    """The beam with these deviations. `stuck` gives the places where leaves stay. Shift is not the beam's."""
    layers = []
    for index, layer in enumerate(beam.layers):
        banks = np.stack([layer.bank1_mm, layer.bank2_mm])
        for cause, place_mm in (stuck or {}).items():
            if cause.layer == index:
                # It holds its opposite back.
                banks[:, :, cause.index] = (np.maximum, np.minimum)[cause.side](
                    banks[:, :, cause.index], place_mm
                )
                banks[cause.side, :, cause.index] = place_mm
        banks += values.get(OFFSET, 0) + values.get(GAP, 0) * np.reshape([-0.5, 0.5], (2, 1, 1))
        for cause, value in values.items():
            if cause.is_of_one_pair and cause.layer == index:
                banks[cause.side if cause.kind == "leaf" else slice(None), :, cause.index] += value
        layers.append(replace(layer, bank1_mm=banks[0], bank2_mm=banks[1]))
    moved_mm = np.reshape([values.get(jaw, 0.0) for jaw in JAWS], (2, 2))
    step_mu = beam.step_mu
    for cause, value in values.items():
        if cause.kind == "dropped_segment":
            step_mu[cause.index] = max(step_mu[cause.index] + value, 0)
    beam = replace(
        beam,
        cumulative_mu=np.append(0, step_mu.cumsum()),
        collimator_deg=beam.collimator_deg + values.get(COLLIMATOR, 0),
        jaws_x_mm=None if beam.jaws_x_mm is None else beam.jaws_x_mm + moved_mm[0],
        jaws_y_mm=None if beam.jaws_y_mm is None else beam.jaws_y_mm + moved_mm[1],
        layers=tuple(layers),
    )
    if values.get(INCOMPLETE, 0) < 0:
        beam = between_mu(beam, 0, max(beam.meterset_mu + values[INCOMPLETE], 0.01 * beam.meterset_mu))
    return replace(beam, cumulative_mu=beam.cumulative_mu * max(1 + values.get(OUTPUT, 0) / 100, 0.01))


def between_mu(beam: Beam, first_mu: float, last_mu: float) -> Beam:
    """The part of a beam between two readings of its meterset."""
    first, last = np.interp([first_mu, last_mu], beam.cumulative_mu, np.arange(len(beam.cumulative_mu)))
    return at_moments(beam, np.array([first, *range(int(first) + 1, int(np.ceil(last))), last]))
