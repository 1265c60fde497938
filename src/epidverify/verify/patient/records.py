"""What a result says of the dose in the patient. docs/result.md describes the fields."""

import re
from typing import Literal

from pydantic import Field

from epidverify.compare.dvh import DoseStatistics
from epidverify.core.criteria import Record

Spread = Literal["one_angle", "log", "findings", "planned_fluence"]
# Planning systems type their rings and other aids as organs too, so only the name tells them apart.
_USUAL_ORGAN = re.compile(
    r"(?i)cord|spinal|stem|chiasm|optic|parotid|heart|lung|o?esophag|rect|bladder|bowel|kidney|liver|brain"
)


class PatientFile(Record):
    """A CT is named by its first slice, and its hash covers all of them."""

    role: Literal["dose", "structures", "ct"]
    file: str
    sha256: str


class Prescription(Record):
    target: str
    gy: float


class StructureDoses(Record):
    """The doses are of the part that lies in the body and the dose grid, which is `covered_percent` of it.

    `is_target` marks the targets that the plan treats, which the checks judge.
    """

    name: str
    kind: str
    is_target: bool
    volume_cc: float
    covered_percent: float
    planning: DoseStatistics | None = None
    recalculated: DoseStatistics | None = None
    delivered: DoseStatistics | None = None

    @property
    def is_usual_organ(self) -> bool:
        """Whether its name makes it one of those that are shown first. No verdict depends on this."""
        return bool(_USUAL_ORGAN.search(self.name))


class PatientDose(Record):
    """The planning system's dose, ours from the plan and ours as delivered, each for the whole course.

    `dose_ratio` is ours over the planning system's. With nominal Gy, both of ours were multiplied by `scale`
    to take its level. `spread` says, by beam, how the measured differences were shared among an arc's angles.
    Where the plan states no `fractions`, the doses are of one fraction.
    """

    format_version: Literal[1] = 1
    summary: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: tuple[PatientFile, ...] = ()
    body: str = ""
    has_ct: bool = False
    fractions: tuple[int, ...] = ()
    prescriptions: tuple[Prescription, ...] = ()
    dose_is_nominal: bool = False
    scale: float = 1.0
    dose_ratio: float | None = None
    pass_rate_percent: float | None = None
    mean_gamma: float | None = None
    points: int | None = None
    spread: dict[int, Spread] = Field(default_factory=dict)
    structures: tuple[StructureDoses, ...] = ()
