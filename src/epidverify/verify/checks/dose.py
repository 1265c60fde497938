"""The checks of one dose against another: gamma, coverage, patches and the level of the dose."""

import math
from collections.abc import Iterator

from epidverify.compare.gamma import GammaMap
from epidverify.compare.patches import worst_patch
from epidverify.compare.statistics import Comparison, GammaStatistics
from epidverify.compare.unplanned import UnplannedPatch
from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Criteria, DoseLimit, PatchLimits
from epidverify.diagnose.records import Finding, place_text

GAMMA, COVERAGE, DOSE = CheckKind("gamma"), CheckKind("coverage"), CheckKind("dose")
PATCH, UNPLANNED = CheckKind("gamma_patch"), CheckKind("unplanned_dose")
UNCORRECTED = CheckKind("uncorrected_dose")
_MOST_PATCHES = 5
_LOOK = "look at the findings and the difference map before the plan is used"


def comparison_checks(
    comparison: Comparison, criteria: Criteria, gap_effect_percent: float = 0.0
) -> list[Check]:
    """`gap_effect_percent` is what the criteria's `dose.leaf_gap_mm` would do to this beam's dose."""
    ratios = comparison.statistics.dose_ratio, comparison.mean_dose_ratio
    return [
        *statistics_checks(comparison.statistics, criteria),
        dose_check(ratios, criteria.dose, gap_effect_percent),
        patch_check(comparison.gamma, criteria.patches),
        *_unplanned_checks(comparison.unplanned),
    ]


def rate_text(percent: float) -> str:
    """Rounded down, so that 94.96 never reads as 95.0."""
    return f"{math.floor(percent * 10 + 1e-9) / 10:.1f}"


def statistics_checks(statistics: GammaStatistics, criteria: Criteria) -> list[Check]:
    return [_gamma(statistics.pass_rate_percent, criteria), _coverage(statistics.coverage_percent, criteria)]


def _gamma(rate: float, criteria: Criteria) -> Check:
    passing = f"{rate_text(rate)} % of points pass gamma"
    if rate < (limit := criteria.fail_below_percent):
        text, step = (
            f"{passing}, under the action limit of {limit:g} %",
            "do not treat until the cause is found",
        )
        return GAMMA.failed("under_action_limit", text, step, pass_rate_percent=rate, limit_percent=limit)
    if rate < (limit := criteria.pass_percent):
        text = f"{passing}, under the {limit:g} % needed to pass"
        return GAMMA.review("under_pass_limit", text, _LOOK, pass_rate_percent=rate, limit_percent=limit)
    return GAMMA.passed("within_limit", passing, pass_rate_percent=rate, limit_percent=limit)


def _coverage(percent: float, criteria: Criteria) -> Check:
    covered, limit = f"{rate_text(percent)} % of the field is covered", criteria.coverage_percent
    if percent >= limit:
        return COVERAGE.passed("within_limit", covered, coverage_percent=percent, limit_percent=limit)
    return COVERAGE.review(
        "field_not_covered",
        f"only {covered}, and a pass needs {limit:g} % coverage",
        "measure the rest too, with the panel closer or moved under it",
        coverage_percent=percent,
        limit_percent=limit,
    )


def dose_check(ratios: tuple[float | None, ...], limits: DoseLimit, gap_effect_percent: float = 0.0) -> Check:
    """In a small or steep field, gamma's distance forgives almost any dose, and the fit is unsure of it."""
    errors = [100 * (ratio - 1) for ratio in ratios if ratio is not None]
    if not errors:
        text = "none of the field's high dose was measured"
        return DOSE.review("high_dose_not_covered", text, "measure it, with the panel moved under it")
    percent, limit = max(errors, key=abs), limits.widened_by(gap_effect_percent)
    text = f"the dose is {abs(percent):.1f} % too {'high' if percent > 0 else 'low'}"
    if abs(percent) <= limit:
        text = f"the dose differs by {percent:+.1f} %"
        return DOSE.passed("within_limit", text, difference_percent=percent, limit_percent=limit)
    return DOSE.review(
        "dose_differs",
        f"{text}, and the limit for this beam is {limit:.1f} %",
        "measure the linac's output with a chamber, and check the leaf gap",
        difference_percent=percent,
        limit_percent=limit,
    )


def uncorrected_dose_check(comparison: Comparison, drift_factor: float, limits: DoseLimit) -> Check:
    """A reference cannot tell the panel's drift from the linac's, so it never excuses more than the most."""
    ratios = comparison.statistics.dose_ratio, comparison.mean_dose_ratio
    errors = [100 * (ratio / drift_factor - 1) for ratio in ratios if ratio is not None]
    percent, limit = max(errors, key=abs, default=0.0), limits.most_percent
    text = f"without the correction for drift, the dose differs by {percent:+.1f} %"
    if abs(percent) <= limit:
        return UNCORRECTED.passed("within_limit", text, difference_percent=percent, limit_percent=limit)
    step = "measure the linac's output with a chamber"
    return UNCORRECTED.review("dose_differs", text, step, difference_percent=percent, limit_percent=limit)


def patch_check(gamma: GammaMap, limits: PatchLimits) -> Check:
    if (patch := worst_patch(gamma, limits)) is None:
        return PATCH.passed("none_found", "gamma fails badly nowhere")
    return PATCH.review(
        "gamma_fails_locally",
        f"gamma exceeds {patch.above_gamma:g} over {patch.area_mm2:.0f} mm² "
        f"{place_text(patch.x_mm, patch.y_mm)}",
        "look at that place on the difference map",
        above_gamma=patch.above_gamma,
        area_mm2=patch.area_mm2,
        x_mm=patch.x_mm,
        y_mm=patch.y_mm,
    )


def _unplanned_checks(patches: tuple[UnplannedPatch, ...]) -> Iterator[Check]:
    if not patches:
        yield UNPLANNED.passed("none_found", "there is no dose where none was planned")
    for patch, finding in zip(patches, unplanned_findings(patches), strict=False):
        step = "check the leaves and jaws that should shield that place"
        yield UNPLANNED.review("dose_not_planned", finding.text, step, **patch.model_dump())


def unplanned_findings(patches: tuple[UnplannedPatch, ...]) -> list[Finding]:
    """The largest patches. Any one keeps the beam from passing."""
    return [
        Finding(
            kind="unplanned_dose",
            value=patch.peak_percent,
            sigma=None,
            unit="%",
            text=f"dose where none was planned: {patch.area_mm2:.0f} mm² "
            f"{place_text(patch.x_mm, patch.y_mm)}, up to {patch.peak_percent:.0f} % "
            "of the predicted maximum",
            past_tolerance=True,
            place_mm=(patch.x_mm, patch.y_mm),
        )
        for patch in patches[:_MOST_PATCHES]
    ]
