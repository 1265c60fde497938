"""One delivery that is tried against the measurement."""

from collections.abc import Sequence
from dataclasses import dataclass

from epidverify.core.arrays import Floats
from epidverify.core.beams import between_mu
from epidverify.core.plan import Beam
from epidverify.diagnose.causes import (
    INCOMPLETE,
    SHIFT_X,
    SHIFT_Y,
    Cause,
    Values,
    delivered,
)
from epidverify.diagnose.effects import effects
from epidverify.diagnose.fit_data import FitData
from epidverify.diagnose.regression import Evidence
from epidverify.machine.spread import Spread

# Jaws track or they do not, so their whole effect is taken.
_MOTION_STEPS = {"leaf_lag": 0.1, "jaw_tracking": -1.0}


@dataclass(frozen=True, eq=False)
class Trial:
    """The plan with `values` applied, and its weighted difference from the measurement."""

    values: dict[Cause, float]
    data: FitData
    beam: Beam
    gy: Floats
    difference: Floats

    @classmethod
    def of(cls, data: FitData, values: dict[Cause, float], stuck_mm: Values | None = None) -> "Trial":
        beam = delivered(data.beam, values, stuck_mm)
        moved = data.moved(values.get(SHIFT_X, 0), values.get(SHIFT_Y, 0))
        gy = moved.dose(beam)
        return cls(values, moved, beam, gy, data.weighted(data.measured - gy))

    @property
    def misfit(self) -> float:
        return float(self.difference @ self.difference)

    def evidence(self, spread: Spread, events: Sequence[Cause] = ()) -> Evidence:
        linear, planned = effects(self.data, self.beam), self.data.beam
        for cause in events:
            if cause == INCOMPLETE:
                linear.of_causes[cause] = self.last_mu_effect()
            elif cause.kind in _MOTION_STEPS:
                linear.of_causes[cause] = self._slope(cause, _MOTION_STEPS[cause.kind])
            elif cause.kind == "dropped_segment":
                segment = between_mu(planned, *planned.cumulative_mu[cause.index : cause.index + 2])
                linear.of_causes[cause] = self._per_mu(segment)
        applied = sum(value * linear.of_causes.get(cause, 0) for cause, value in self.values.items())
        return Evidence(self.data, linear, spread, self.difference + applied)

    def last_mu_effect(self) -> Floats:
        return self._per_mu(between_mu(self.beam, max(self.beam.meterset_mu - 0.5, 0), self.beam.meterset_mu))

    def _slope(self, cause: Cause, step: float) -> Floats:
        other = delivered(self.data.beam, self.values | {cause: self.values.get(cause, 0) + step})
        return self.data.weighted(self.data.dose(other) - self.gy) / step

    def _per_mu(self, part: Beam) -> Floats:
        return self.data.weighted(self.data.dose(part)) / part.meterset_mu
