"""The one function that turns checks into a verdict."""

from collections.abc import Iterable

from epidverify.core.checks import IMAGE, PLAN, Check, Outcome
from epidverify.core.criteria import Verdict


def decide(checks: Iterable[Check]) -> tuple[Verdict, tuple[str, ...]]:
    """The verdict of the worst check, and the reasons against a pass with the worst first."""
    checks = sorted(checks, key=lambda check: verdict_of(check).severity, reverse=True)
    if against := [check for check in checks if verdict_of(check) != Verdict.PASS]:
        return verdict_of(against[0]), tuple(dict.fromkeys(check.reason for check in against))
    if not any(check.outcome == Outcome.PASSED for check in checks):
        return Verdict.NOT_EVALUATED, ("nothing was checked: give a plan and its images",)
    return Verdict.PASS, ()


def verdict_of(check: Check) -> Verdict:
    """The best verdict that this check leaves possible."""
    match check.outcome:
        case Outcome.FAILED:
            return Verdict.FAIL
        case Outcome.REVIEW:
            return Verdict.REVIEW
        case Outcome.NOT_CHECKED if check.name in (PLAN.name, IMAGE.name):
            # Without the plan or the image, there is nothing to compare.
            return Verdict.NOT_EVALUATED
        case Outcome.NOT_CHECKED | Outcome.PASSED:
            # Many headers never state an angle or the MU. The report's first page names what was not checked.
            return Verdict.PASS
