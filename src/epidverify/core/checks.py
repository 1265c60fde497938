"""Checks, of which every result is made. docs/result.md lists their names and codes."""

from dataclasses import dataclass
from enum import StrEnum

from pydantic import Field

from epidverify.core.criteria import Record

Value = bool | int | float | str | tuple[int, ...] | tuple[str, ...] | None


class Outcome(StrEnum):
    PASSED = "passed"
    NOT_CHECKED = "not_checked"
    REVIEW = "review"
    FAILED = "failed"


class Check(Record):
    """One question about a delivery, and its answer.

    Programs read `outcome`, `code` and `values`. `text` and `next_step` are for people, and may be reworded.
    """

    name: str
    outcome: Outcome
    code: str
    values: dict[str, Value] = Field(default_factory=dict)
    text: str
    next_step: str = ""

    @property
    def is_objection(self) -> bool:
        """Whether it asks for a review, or failed."""
        return self.outcome in (Outcome.REVIEW, Outcome.FAILED)

    @property
    def reason(self) -> str:
        return f"{self.text}: {self.next_step}" if self.next_step else self.text


@dataclass(frozen=True)
class CheckKind:
    """One kind of check, by its name. Each method makes a `Check` of that name, with one outcome."""

    name: str

    def passed(self, code: str, text: str, /, **values: Value) -> Check:
        return self._answer(Outcome.PASSED, code, text, "", values)

    def not_checked(self, code: str, text: str, next_step: str = "", /, **values: Value) -> Check:
        return self._answer(Outcome.NOT_CHECKED, code, text, next_step, values)

    def review(self, code: str, text: str, next_step: str, /, **values: Value) -> Check:
        return self._answer(Outcome.REVIEW, code, text, next_step, values)

    def failed(self, code: str, text: str, next_step: str, /, **values: Value) -> Check:
        return self._answer(Outcome.FAILED, code, text, next_step, values)

    def _answer(self, outcome: Outcome, code: str, text: str, step: str, values: dict[str, Value]) -> Check:
        return Check(name=self.name, outcome=outcome, code=code, values=values, text=text, next_step=step)


# Nothing can be said without these two, so that one of them which is not checked leaves no verdict.
PLAN, IMAGE = CheckKind("plan"), CheckKind("image")
