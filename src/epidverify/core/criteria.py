"""What a delivery is judged by, and the verdicts. The defaults follow AAPM TG-218."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Record(BaseModel):
    """Base of everything stored as TOML or JSON: frozen, finite, and with no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class GammaCriteria(Record):
    dose_percent: float = Field(default=3.0, gt=0, le=100)
    distance_mm: float = Field(default=2.0, gt=0, le=20)
    threshold_percent: float = Field(default=10.0, ge=0, lt=100)
    local: bool = False

    def __str__(self) -> str:
        scope = "local" if self.local else "global"
        return f"{self.dose_percent:g} %/{self.distance_mm:g} mm, {scope}, above {self.threshold_percent:g} %"


class Tolerances(Record):
    """How far a fitted value may differ from the plan before the beam goes to review."""

    output_percent: float = Field(default=2.0, gt=0)
    leaf_gap_mm: float = Field(default=0.5, gt=0)
    leaf_mm: float = Field(default=1.0, gt=0)
    jaw_mm: float = Field(default=2.0, gt=0)
    collimator_deg: float = Field(default=1.0, gt=0)
    shift_mm: float = Field(default=2.0, gt=0)


class Criteria(Record):
    gamma: GammaCriteria = GammaCriteria()
    pass_percent: float = Field(default=95.0, gt=0, le=100)
    fail_below_percent: float = Field(default=90.0, gt=0, le=100)
    coverage_percent: float = Field(default=99.0, gt=0, le=100)
    tolerances: Tolerances = Tolerances()

    @model_validator(mode="after")
    def _limits_are_ordered(self) -> Self:
        if self.fail_below_percent > self.pass_percent:
            raise ValueError("fail_below_percent is above pass_percent")
        return self


class Verdict(StrEnum):
    """In order from best to worst."""

    PASS = "pass"
    REVIEW = "review"
    NOT_EVALUATED = "not_evaluated"
    FAIL = "fail"

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """Nothing judged is never a pass."""
        return max(verdicts, key=list(cls).index, default=cls.NOT_EVALUATED)

    @property
    def exit_code(self) -> int:
        return {Verdict.PASS: 0, Verdict.NOT_EVALUATED: 3}.get(self, 1)


@dataclass(frozen=True)
class Objection:
    """One reason why a delivery does not pass."""

    verdict: Verdict
    reason: str
