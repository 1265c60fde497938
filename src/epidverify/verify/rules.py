"""The rules of the verdict. Each gives objections, and a beam passes only where there is none."""

import math
from collections.abc import Iterable, Iterator

from epidverify.compare.gamma import GammaMap
from epidverify.compare.patches import worst_patch
from epidverify.compare.statistics import GammaStatistics
from epidverify.compare.unplanned import UnplannedPatch
from epidverify.core.criteria import Criteria, Objection, Verdict
from epidverify.verify.result import Finding

_MOST_PATCHES = 5


def decide(objections: Iterable[Objection]) -> tuple[Verdict, tuple[str, ...]]:
    """The verdict, and its reasons with the gravest first."""
    ordered = sorted(objections, key=lambda objection: -list(Verdict).index(objection.verdict))
    reasons = tuple(dict.fromkeys(objection.reason for objection in ordered))
    return ordered[0].verdict if ordered else Verdict.PASS, reasons


def rate_text(percent: float) -> str:
    """Rounded down, so that 94.96 never reads as 95.0."""
    return f"{math.floor(percent * 10 + 1e-9) / 10:.1f}"


def gamma_objections(statistics: GammaStatistics, criteria: Criteria) -> Iterator[Objection]:
    rate = statistics.pass_rate_percent
    passing = f"{rate_text(rate)} % of points pass gamma"
    if rate < criteria.fail_below_percent:
        yield Objection(
            Verdict.FAIL, f"{passing}, under the action limit of {criteria.fail_below_percent:g} %"
        )
    elif rate < criteria.pass_percent:
        yield Objection(Verdict.REVIEW, f"{passing}, under the {criteria.pass_percent:g} % needed to pass")
    if statistics.coverage_percent < criteria.coverage_percent:
        yield Objection(
            Verdict.REVIEW,
            f"only {rate_text(statistics.coverage_percent)} % of the field is covered, and a pass needs "
            f"{criteria.coverage_percent:g} % coverage: the rest was not measured, or is masked",
        )


def patch_objections(gamma: GammaMap) -> Iterator[Objection]:
    if patch := worst_patch(gamma):
        place = f"around x = {round(patch.x_mm)}, y = {round(patch.y_mm)} mm"
        yield Objection(
            Verdict.REVIEW, f"gamma exceeds {patch.above_gamma:g} over {patch.area_mm2:.0f} mm² {place}"
        )


def finding_objections(findings: Iterable[Finding]) -> list[Objection]:
    return [Objection(Verdict.REVIEW, finding.text) for finding in findings if finding.past_tolerance]


def unplanned_findings(patches: tuple[UnplannedPatch, ...]) -> list[Finding]:
    """The largest patches. Any one keeps the beam from passing."""
    return [
        Finding(
            kind="unplanned_dose",
            value=patch.peak_percent,
            sigma=None,
            unit="%",
            text=f"dose where none was planned: {patch.area_mm2:.0f} mm² around x = {round(patch.x_mm)}, "
            f"y = {round(patch.y_mm)} mm, up to {patch.peak_percent:.0f} % of the predicted maximum",
            past_tolerance=True,
            place_mm=(patch.x_mm, patch.y_mm),
        )
        for patch in patches[:_MOST_PATCHES]
    ]
