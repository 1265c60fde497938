"""Faultless deliveries: how well prediction, measurement and the simulator's true dose agree."""

from collections.abc import Iterator, Sequence
from statistics import mean, median

from epidverify.compare.statistics import GammaStatistics, compare
from epidverify.core.criteria import GammaCriteria, Record, Verdict
from epidverify.predict.heads import head_of
from epidverify.studies.linacs import CommissionedLinac, StudyBeam
from epidverify.studies.tables import markdown_table
from epidverify.studies.trials import BeamOutcome


class Agreement(Record):
    """`usual` is at 3 %/2 mm, and the others at 2 %/2 mm."""

    linac: str
    beam: str
    outcome: BeamOutcome
    usual: GammaStatistics
    measured_to_predicted: GammaStatistics
    predicted_to_true: GammaStatistics
    measured_to_true: GammaStatistics


def agreement_of(linac: CommissionedLinac, case: StudyBeam) -> list[Agreement]:
    delivery = linac.deliver(case)
    result, checked = linac.verified(case, delivery, delivery.image.acquisition)
    predicted, measured, tight = (
        checked.doses.predicted,
        checked.doses.measured,
        GammaCriteria(dose_percent=2),
    )
    return [
        Agreement(
            linac=f"{linac.linac.model} {case.quality}"
            if not case.name
            else f"{linac.linac.model}, {head_of(case.beam.layers).name}",
            beam=case.name,
            outcome=BeamOutcome.of(result),
            usual=checked.comparison.statistics,
            measured_to_predicted=compare(predicted, measured, tight).statistics,
            predicted_to_true=compare(delivery.dose, predicted, tight).statistics,
            measured_to_true=compare(delivery.dose, measured, tight).statistics,
        )
    ]


def accuracy_tables(agreements: Sequence[Agreement]) -> str:
    heads = ("Faultless beams", "Beams", "Do not pass", "Have a finding")
    groups = {
        "On the panel": [each.outcome for each in agreements if each.outcome.is_covered],
        "Run off the panel": [each.outcome for each in agreements if not each.outcome.is_covered],
    }
    counts = (
        (name, len(own), sum(o.verdict != Verdict.PASS for o in own), sum(bool(o.findings) for o in own))
        for name, own in groups.items()
        if own
    )
    tables = markdown_table(heads, (list(map(str, row)) for row in counts))
    return "\n".join([tables, _true_dose_table(agreements), _agreement_table(agreements)])


def _true_dose_table(agreements: Sequence[Agreement]) -> str:
    heads = ("Against the true dose", "Beams", "Within 1 %", "Within 2 %", "Median, %", "Range, %")
    rows = []
    for name in ("predicted", "measured"):
        ratios = (getattr(each, f"{name}_to_true").dose_ratio for each in agreements)
        percents = [100 * (ratio - 1) for ratio in ratios if ratio is not None]
        within = (str(sum(abs(percent) <= limit for percent in percents)) for limit in (1, 2))
        spread = f"{median(percents):+.2f}", f"{min(percents):+.1f} to {max(percents):+.1f}"
        rows.append([name.capitalize(), str(len(percents)), *within, *spread])
    return markdown_table(heads, rows)


def _agreement_table(agreements: Sequence[Agreement]) -> str:
    heads = (
        "Virtual linac",
        "Beams",
        "Comparison",
        "Pass %, mean",
        "Pass %, worst",
        "Mean γ",
        "Dose ratio, range",
    )
    return markdown_table(heads, _rows(agreements))


def _rows(agreements: Sequence[Agreement]) -> Iterator[Sequence[str]]:
    for linac in sorted({each.linac for each in agreements}):
        own = [each for each in agreements if each.linac == linac]
        for field, name in (
            ("usual", "measured against predicted, 3 %/2 mm"),
            ("measured_to_predicted", "measured against predicted, 2 %/2 mm"),
            ("predicted_to_true", "predicted against true, 2 %/2 mm"),
            ("measured_to_true", "measured against true, 2 %/2 mm"),
        ):
            statistics: list[GammaStatistics] = [getattr(each, field) for each in own]
            rates = [each.pass_rate_percent for each in statistics]
            ratios = [each.dose_ratio for each in statistics if each.dose_ratio is not None]
            gamma = mean(each.mean_gamma for each in statistics)
            figures = f"{mean(rates):.1f}", f"{min(rates):.1f}", f"{gamma:.2f}"
            yield linac, str(len(own)), name, *figures, f"{min(ratios):.3f}–{max(ratios):.3f}"
