"""The errors that the sensitivity study makes, and what counts as naming each rightly."""

from dataclasses import dataclass

import numpy as np

from epidverify.core.plan import Beam
from epidverify.core.resample import rotation_matrix
from epidverify.diagnose.records import Finding
from epidverify.diagnose.visibility import visible_share
from epidverify.simulate.faults import Fault
from epidverify.simulate.panel import pixel_grid
from epidverify.simulate.parts import Panel
from epidverify.studies.linacs import StudyBeam

# The fit keeps 10 mm from the edge of a panel that may lie 2 mm off centre.
_PANEL_RIM_MM = 12.0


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
    Condition("leaf_lag", 2, "control points"),
    Condition("jaw_tracking"),
    Condition("output and gap"),
)
FURTHER = tuple(condition for condition in CONDITIONS if condition not in HEADLINE)
# Kinds of fault that the fit does not know, each of a random size.
UNMODELLED = tuple(
    Condition(kind)
    for kind in (
        "frozen leaves",
        "gap for a spell",
        "bank for a spell",
        "leaf for a spell",
        "jaw for a spell",
        "collimator for a spell",
        "output for a spell",
        "lag of one bank",
        "tilted profile",
        "absorber",
    )
)


def faults_for(
    condition: Condition, case: StudyBeam, panel: Panel, random: np.random.Generator
) -> list[Fault]:
    """Errors of random sign and place. There are none where this beam cannot have that kind."""
    if condition.kind == "output and gap":
        # Each is within its tolerance, but together they may not be.
        sign = float(random.choice([-1, 1]))
        return [
            Fault(kind="output", value=sign * random.uniform(1, 2)),
            Fault(kind="leaf_gap", value=sign * random.uniform(0.2, 0.5)),
        ]
    make = _unmodelled if condition in UNMODELLED else _modelled
    return [fault] if (fault := make(condition, case, panel, random)) else []


def _unmodelled(
    condition: Condition, case: StudyBeam, panel: Panel, random: np.random.Generator
) -> Fault | None:
    beam, technique = case.beam, case.technique
    sign, side, length = float(random.choice([-1, 1])), int(random.integers(2)), random.uniform(10, 35)
    start = random.uniform(0, 100 - length)
    spell = {"start": start, "end": start + length}
    fields: dict[str, object]
    match condition.kind:
        case "tilted profile":
            x, y = random.uniform(5, 12) * rotation_matrix(random.uniform(0, 360))[0]
            return Fault(kind="tilt", value=x, y=y)
        case "absorber":
            x_mm, y_mm = random.uniform(-20, 20, 2)
            return Fault(kind="absorber", value=random.uniform(4, 15), x=x_mm, y=y_mm)
        case _ if technique == "static":
            # In a field that never changes, a fault for a spell is a smaller fault throughout.
            return None
        case "frozen leaves":
            fields = {"kind": "frozen_leaves", "value": random.uniform(50, 90)}
        case "lag of one bank" if technique == "arc":
            fields = {"kind": "leaf_lag", "value": random.uniform(1, 4), "side": f"X{side + 1}"}
        case "leaf for a spell" if len(pairs := exposed_pairs(beam, panel, side, moving=False)):
            where = {"side": f"X{side + 1}", "pair": int(random.choice(pairs)) + 1}
            fields = {"kind": "leaf", "value": sign * random.uniform(5, 20), **where, **spell}
        case "gap for a spell":
            fields = {"kind": "leaf_gap", "value": sign * random.uniform(2, 5), **spell}
        case "bank for a spell":
            fields = {"kind": "bank", "value": sign * random.uniform(3, 8), "side": f"X{side + 1}", **spell}
        case "jaw for a spell" if beam.jaws_y_mm is not None:
            inward_mm = random.uniform(0.1, 0.3) * np.diff(beam.jaws_y_mm).min() * (1 - 2 * side)
            fields = {"kind": "jaw", "value": inward_mm, "side": f"Y{side + 1}", **spell}
        case "collimator for a spell":
            fields = {"kind": "collimator", "value": sign * random.uniform(8, 20), **spell}
        case "output for a spell":
            fields = {"kind": "output", "value": sign * random.uniform(15, 40), **spell}
        case _:
            return None
    return Fault.model_validate(fields)


def _modelled(
    condition: Condition, case: StudyBeam, panel: Panel, random: np.random.Generator
) -> Fault | None:
    beam, technique = case.beam, case.technique
    kind, value = condition.kind, condition.size * float(random.choice([-1, 1]))
    side = int(random.integers(2))
    match kind:
        case "leaf" | "stuck_leaf":
            pairs = exposed_pairs(beam, panel, side, moving=kind == "stuck_leaf")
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
        case "leaf_lag":
            return Fault(kind=kind, value=condition.size) if technique in ("arc", "sliding-window") else None
        case "jaw_tracking":
            jaws_mm = (mm for mm in (beam.jaws_x_mm, beam.jaws_y_mm) if mm is not None)
            return Fault(kind=kind) if any(np.ptp(mm, axis=0).max() > 10 for mm in jaws_mm) else None
        case "incomplete":
            return Fault(kind=kind, value=condition.size)
    return Fault(kind=kind, value=value)


def exposed_pairs(beam: Beam, panel: Panel, side: int, moving: bool) -> np.ndarray:
    """Pairs that are open by 3 mm, with this leaf's tip in sight and on the panel, for half of the MU."""
    layer, box = beam.layers[0], pixel_grid(panel).box.grown(-_PANEL_RIM_MM)
    tips_mm, centres_mm = (
        (layer.bank1_mm, layer.bank2_mm)[side],
        np.convolve(layer.boundaries_mm, [0.5] * 2, "valid"),
    )
    place = (tips_mm + 1j * centres_mm) * np.exp(1j * np.radians(beam.collimator_deg))[:, None]
    shows = (
        (layer.bank2_mm - layer.bank1_mm > 3)
        & (abs(place.real) < box.x_max_mm)
        & (abs(place.imag) < box.y_max_mm)
    )
    open_share = beam.step_mu @ (shows[:-1] & shows[1:]) / beam.meterset_mu
    return np.flatnonzero(
        (open_share + visible_share(beam)[side] >= 1.5) & (np.ptp(tips_mm, axis=0) >= 10 * moving)
    )


def names_the_fault(finding: Finding, fault: Fault) -> bool:
    """The same kind, and the same leaf, bank or jaw. A bank that is off also makes the gap wrong."""
    if (finding.kind, fault.kind) == ("leaf_gap", "bank"):
        return True
    return (finding.kind, finding.leaf_pair, finding.bank) == (fault.kind, fault.pair, fault.side)
