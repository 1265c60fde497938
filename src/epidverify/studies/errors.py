"""The errors that the sensitivity study makes, and what counts as naming each rightly."""

from dataclasses import dataclass

import numpy as np

from epidverify.core.plan import Beam
from epidverify.predict.leaf_map import exposed_share
from epidverify.simulate.faults import Fault
from epidverify.verify.result import Finding


@dataclass(frozen=True)
class Condition:
    kind: str
    size: float = 0.0
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.size:g} {self.unit}" if self.size else self.kind


NO_ERROR = Condition("none")
# Each at the size of its tolerance.
HEADLINE = (
    NO_ERROR,
    Condition("output", 2, "%"),
    Condition("leaf_gap", 0.5, "mm"),
    Condition("leaf", 1, "mm"),
    Condition("collimator", 1, "°"),
)
CONDITIONS = (
    NO_ERROR,
    *(Condition("output", size, "%") for size in (2, 4)),
    *(Condition("leaf_gap", size, "mm") for size in (0.5, 1)),
    *(Condition("leaf", size, "mm") for size in (1, 3)),
    *(Condition("collimator", size, "°") for size in (1, 2)),
    Condition("bank", 1, "mm"),
    Condition("jaw", 3, "mm"),
    Condition("shift", 3, "mm"),
    Condition("stuck_leaf"),
    Condition("dropped_segment"),
    Condition("incomplete", 5, "%"),
)
FURTHER = tuple(condition for condition in CONDITIONS if condition not in HEADLINE)


def fault_for(condition: Condition, beam: Beam, technique: str, random: np.random.Generator) -> Fault | None:
    """An error of random sign and place. None where this beam cannot have one of that kind."""
    kind, value = condition.kind, condition.size * float(random.choice([-1, 1]))
    side = int(random.integers(2))
    match kind:
        case "leaf" | "stuck_leaf":
            pairs = _exposed_pairs(beam, side, moving=kind == "stuck_leaf")
            if not len(pairs):
                return None
            where = {"pair": int(random.choice(pairs)) + 1, "side": f"X{side + 1}"}
            return Fault.model_validate({"kind": kind, "value": value or None} | where)
        case "bank":
            return Fault(kind=kind, value=value, side="X2" if side else "X1")
        case "jaw":
            # Inward, since a jaw that opens further often stays hidden behind the leaves.
            return Fault(
                kind=kind, value=-condition.size if side else condition.size, side="Y2" if side else "Y1"
            )
        case "shift":
            return Fault(kind=kind, value=value * side, y=value * (1 - side))
        case "dropped_segment":
            segments = np.count_nonzero(beam.step_mu)
            if technique != "step-and-shoot" or segments < 2:
                return None
            return Fault(kind=kind, value=int(random.integers(segments)) + 1)
        case "incomplete":
            return Fault(kind=kind, value=condition.size)
    return Fault(kind=kind, value=value)


def _exposed_pairs(beam: Beam, side: int, moving: bool) -> np.ndarray:
    """Pairs that are open by 3 mm, with this leaf's tip between the jaws, for half of the MU or more."""
    layer = beam.layers[0]
    gap_mm = layer.bank2_mm - layer.bank1_mm
    open_share = beam.step_mu @ ((gap_mm[:-1] + gap_mm[1:]) / 2 > 3) / beam.meterset_mu
    travel_mm = np.ptp((layer.bank1_mm, layer.bank2_mm)[side], axis=0)
    return np.flatnonzero((open_share + exposed_share(beam)[side] >= 1.5) & (travel_mm >= 10 * moving))


def names_the_fault(finding: Finding, fault: Fault) -> bool:
    """The same kind, and the same leaf, bank or jaw."""
    return (finding.kind, finding.leaf_pair, finding.bank) == (fault.kind, fault.pair, fault.side)
