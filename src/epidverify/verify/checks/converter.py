"""The analytic converter's say on a beam that a learned one converted. A network can hide a fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from epidverify.compare.statistics import compare
from epidverify.convert.choice import Conversion
from epidverify.core.checks import Check, CheckKind, Outcome
from epidverify.core.criteria import Criteria
from epidverify.core.planes import Dose
from epidverify.machine.trained import Disagreement
from epidverify.verify.checks.dose import COVERAGE, GAMMA, comparison_checks
from epidverify.verify.measure import ConvertedImage
from epidverify.verify.result import LearnedModelUsed

_CONVERTER = CheckKind("converter")
_NEXT_STEP = "verify with the analytic converter too, and compare the maps"


@dataclass(frozen=True)
class SecondOpinion:
    used: LearnedModelUsed | None
    checks: tuple[Check, ...]
    notes: tuple[str, ...]


def second_opinion(
    measurements: Sequence[ConvertedImage],
    reference: Dose,
    analytic_dose: Dose,
    criteria: Criteria,
    gap_effect_percent: float,
) -> SecondOpinion:
    """`measurements` are of one delivery's images, and `reference` is what it is judged against."""
    conversions = [each.conversion for each in measurements]
    notes = list(dict.fromkeys(each.note for each in conversions if each.note))
    model = next((each.model for each in conversions if each.model), None)
    if model is None:
        return SecondOpinion(None, (), tuple(notes))
    record, analytic = model.record, compare(reference, analytic_dose, criteria.gamma, criteria.patches)
    worst = _worst_disagreement(conversions)
    checks = [
        _CONVERTER.review("converters_differ", doubt, _NEXT_STEP) for doubt in doubts_about(conversions)
    ]
    for check in (
        check for check in comparison_checks(analytic, criteria, gap_effect_percent) if check.is_objection
    ):
        text = f"with the analytic converter, {check.text}"
        # A model that is shown to pass errors on may outvote the analytic converter, but only near the limit.
        if record.accepted and check.outcome == Outcome.REVIEW and check.name in (GAMMA.name, COVERAGE.name):
            notes.append(text)
        else:
            checks.append(_CONVERTER.review(check.code, text, _NEXT_STEP, **check.values))
    used = LearnedModelUsed(
        name=record.name,
        sha256=model.sha256,
        trained_at=record.trained_at,
        accepted=record.accepted,
        analytic_pass_rate_percent=analytic.statistics.pass_rate_percent,
        analytic_mean_gamma=analytic.statistics.mean_gamma,
        disagreement_rms_percent=worst.rms_percent,
        disagreement_peak_percent=worst.peak_percent,
    )
    if not record.accepted:
        notes.append(
            f"{record.name} failed its acceptance test, so the analytic converter must pass the beam too"
        )
    if any(each.image.sha256 in record.image_sha256 for each in measurements):
        notes.append(f"{record.name} was trained on this image, so agreement with it is no independent check")
    agreed = _CONVERTER.passed("converters_agree", f"{record.name} and the analytic converter agree")
    return SecondOpinion(used, tuple(checks or [agreed]), tuple(notes))


def _worst_disagreement(conversions: Sequence[Conversion]) -> Disagreement:
    apart = [each.disagreement for each in conversions]
    return Disagreement(
        rms_percent=max(each.rms_percent for each in apart),
        peak_percent=max(each.peak_percent for each in apart),
    )


def doubts_about(conversions: Sequence[Conversion]) -> Iterator[str]:
    """Where a model is further from the analytic converter than it was in its validation."""
    if (record := next((each.model.record for each in conversions if each.model), None)) is None:
        return
    name, found, most = record.name, _worst_disagreement(conversions), record.most_disagreement
    for where, percent, limit in (
        ("over the field", found.rms_percent, most.rms_percent),
        ("in one place", found.peak_percent, most.peak_percent),
    ):
        if percent > limit:
            yield (
                f"{name} and the analytic converter differ by {percent:.2f} % of the maximum {where}, "
                f"and its validation allows {limit:.2f} %"
            )
