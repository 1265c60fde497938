"""The one function that turns checks into a verdict."""

from collections.abc import Iterable

from epidverify.core.checks import IMAGE, PLAN, Check, Outcome
from epidverify.core.criteria import Verdict


def decide(checks: Iterable[Check]) -> tuple[Verdict, tuple[str, ...]]:
    """The verdict of the worst check, and the reasons against a pass with the gravest first."""
    checks = sorted(checks, key=lambda check: list(Verdict).index(verdict_of(check)), reverse=True)
    if against := [check for check in checks if verdict_of(check) != Verdict.PASS]:
        return verdict_of(against[0]), tuple(dict.fromkeys(check.reason for check in against))
    if not any(check.outcome == Outcome.PASSED for check in checks):
        return Verdict.NOT_EVALUATED, ("nothing was checked: give a plan and its images",)
    return Verdict.PASS, ()


def verdict_of(check: Check) -> Verdict:
    """The best verdict that this check leaves possible."""
    if check.outcome == Outcome.NOT_CHECKED and check.name in (PLAN.name, IMAGE.name):
        return Verdict.NOT_EVALUATED
    return {Outcome.REVIEW: Verdict.REVIEW, Outcome.FAILED: Verdict.FAIL}.get(check.outcome, Verdict.PASS)
