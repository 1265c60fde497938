"""The things that can go wrong with a delivery, and the beam that results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.beams import at_moments, between_mu
from epidverify.core.criteria import Tolerances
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
    "leaf_lag",
    "jaw_tracking",
]


@dataclass(frozen=True)
class Cause:
    """One number about a delivery, as delivered minus planned.

    `side` is 0 for the jaw or bank at the negative end. `index` counts pairs, or control points, from 0.
    A `pair` moves both of its leaves alike. A dropped segment and an incomplete delivery are in MU.
    Leaf lag is in control points. Jaw tracking is 1 for jaws that stood still: at their widest if `index` is
    0, and else where they began.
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
LAG, UNTRACKED = Cause("leaf_lag"), (Cause("jaw_tracking"), Cause("jaw_tracking", index=1))
JAWS = (Cause("jaw", "x", 0), Cause("jaw", "x", 1), Cause("jaw", "y", 0), Cause("jaw", "y", 1))

Values = Mapping[Cause, float]
# A segment that lacks this share of its MU counts as dropped.
DROPPED_SHARE = 0.7


def tolerance(cause: Cause, tolerances: Tolerances) -> float:
    """An event has none. That of leaf lag is on the distance that it makes, and not on its control points."""
    return {
        "output": tolerances.output_percent,
        "leaf_gap": tolerances.leaf_gap_mm,
        "leaf_offset": tolerances.leaf_mm,
        "leaf": tolerances.leaf_mm,
        "pair": tolerances.leaf_mm,
        "jaw": tolerances.jaw_mm,
        "collimator": tolerances.collimator_deg,
        "shift": tolerances.shift_mm,
    }.get(cause.kind, 0.0)


def delivered(beam: Beam, values: Values, stuck: Values | None = None) -> Beam:
    """The beam with these deviations. `stuck` gives the places where leaves stay. Shift is not the beam's."""
    layers, points = [], np.arange(len(beam.cumulative_mu))
    leaves_of = at_moments(beam, np.clip(points - values[LAG], 0, points[-1])) if LAG in values else beam
    for index, layer in enumerate(leaves_of.layers):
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
        jaws_x_mm=None if beam.jaws_x_mm is None else _tracking(beam.jaws_x_mm, values) + moved_mm[0],
        jaws_y_mm=None if beam.jaws_y_mm is None else _tracking(beam.jaws_y_mm, values) + moved_mm[1],
        layers=tuple(layers),
    )
    if values.get(INCOMPLETE, 0) < 0:
        beam = between_mu(beam, 0, max(beam.meterset_mu + values[INCOMPLETE], 0.01 * beam.meterset_mu))
    return replace(beam, cumulative_mu=beam.cumulative_mu * max(1 + values.get(OUTPUT, 0) / 100, 0.01))


def _tracking(jaws_mm: Floats, values: Values) -> Floats:
    widest_mm = np.array([jaws_mm[:, 0].min(), jaws_mm[:, 1].max()])
    for cause, still_mm in zip(UNTRACKED, (widest_mm, jaws_mm[0]), strict=True):
        jaws_mm = jaws_mm + min(values.get(cause, 0), 1) * (still_mm - jaws_mm)
    return jaws_mm
