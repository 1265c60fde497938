"""The study's tables, beside those that Dal Bosco et al. published."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np
from scipy import stats

from epidverify.learn.scoring import CRITERIA, GAMMA_CAP, Dropped
from epidverify.studies.tables import markdown_table
from epidverify.studies.unet.scores import (
    ANALYTIC,
    MEASURES,
    MODULATED,
    PLAIN,
    Against,
    BeamScore,
    FoldScores,
    ModelScores,
    values,
)

Group = Literal["control", "squares"]
# The means of the paper's table 1, in the order of MEASURES.
PUBLISHED = {
    "control": {
        PLAIN: ("0.28", "98.69", "0.29", "0.40"),
        MODULATED: ("0.24", "99.29", "0.27", "0.38"),
        ANALYTIC: ("0.34", "98.02", "0.43", "0.58"),
    },
    "squares": {
        PLAIN: ("0.36", "92.69", "0.76", "0.50"),
        MODULATED: ("0.31", "98.83", "0.65", "0.52"),
        ANALYTIC: ("0.37", "96.24", "0.63", "0.53"),
    },
}
_PUBLISHED_AMOUNTS = {18: "0.43", 37: "0.27", 168: "0.25"}
_GROUPS: dict[Group, str] = {"control": "control beams", "squares": "squares"}


@dataclass(frozen=True)
class Results:
    simulated: bool
    plans: int
    folds: Sequence[FoldScores]
    selected: FoldScores
    amounts: Sequence[FoldScores]
    models: Sequence[ModelScores]
    dropped: Sequence[Dropped]
    notes: Sequence[str]


def summary(results: Results) -> str:
    return "\n".join(f"{part.rstrip()}\n" for part in _parts(results))


def paired_p(first: Sequence[float], second: Sequence[float]) -> float:
    """Wilcoxon's signed-rank test, two-sided."""
    return 1.0 if np.array_equal(first, second) else float(stats.wilcoxon(first, second).pvalue)


def _parts(results: Results) -> Iterator[str]:
    selected, models = results.selected, results.models
    yield "Simulated images. This is not clinical accuracy." if results.simulated else "Real images."
    yield (
        f"{selected.beams} training beams from {results.plans} plans, on a grid of "
        f"{selected.spacing_mm:.3g} mm. Gamma is at {CRITERIA}, on a 1 mm grid and capped at {GAMMA_CAP:g}."
    )
    yield from results.notes
    yield f"Left out: {len(results.dropped) or 'nothing'}."
    yield from (f"- {each.name}: {each.reason}" for each in results.dropped)
    ranked = sorted(models, key=lambda model: fmean(values(model.control, "mean_gamma")))
    yield f"Ranking by mean gamma on the control beams, best first: {'; '.join(m.model for m in ranked)}."
    references: dict[Against, str] = {"predicted": "the prediction", "true": "the true dose"}
    for group, name in _GROUPS.items():
        for against, reference in references.items():
            if beams := len(values(getattr(models[0], group), "mean_gamma", against)):
                yield f"## {beams} {name} against {reference}"
                yield _measures_table(models, group, against)
    if squares := models[0].squares:
        yield "## Error at the centre of each square, in % of the prediction"
        rows = [
            [model.model, *(f"{error:+.2f}" for error in values(model.squares, "centre_error_percent"))]
            for model in models
        ]
        yield markdown_table(["Model", *(each.name for each in squares)], rows)
    yield "## Folds"
    yield "Each fold's U-net with TDM: the mean γ, the mean pass rate in %, and the lowest in brackets."
    heads = ["Fold", "Training, validation, test beams", "Epochs in each step", "Its test beams"]
    yield markdown_table(
        [*heads, "Control beams", "Squares"], (_fold_row(fold, selected) for fold in results.folds)
    )
    if results.amounts:
        yield f"## Amount of data, on a grid of {results.amounts[0].spacing_mm:.3g} mm"
        heads = ["Beams", "Epochs of each fold", "Mean γ", "Pass %", "Published mean γ"]
        yield markdown_table(heads, _amount_rows(results.amounts))


def _spread(figures: Sequence[float], measure: str) -> str:
    places = 3 if measure == "mean_gamma" else 2
    return f"{fmean(figures):.{places}f} ± {np.std(figures, ddof=len(figures) > 1):.{places}f}"


def _measures_table(models: Sequence[ModelScores], group: Group, against: Against) -> str:
    paper = next(model for model in models if model.model == MODULATED)
    rows = []
    for index, (measure, title) in enumerate(MEASURES.items()):
        for model in models:
            own, papers = (values(getattr(each, group), measure, against) for each in (model, paper))
            p, published = paired_p(own, papers), PUBLISHED[group].get(model.model)
            row = [
                title if model is models[0] else "",
                model.model,
                _spread(own, measure),
                f"{min(own):.2f}–{max(own):.2f}",
                "" if model is paper else "< 0.001" if p < 0.001 else f"{p:.3f}",
            ]
            rows.append([*row, published[index] if published else ""] if against == "predicted" else row)
    heads = ("Measure", "Model", "Mean ± SD", "Range", f"p, against {MODULATED}", "Published mean")
    return markdown_table(heads[: len(rows[0])], rows)


def _epochs(fold: FoldScores) -> str:
    stages = [epoch.stage for epoch in fold.history]
    return " + ".join(str(stages.count(stage)) for stage in dict.fromkeys(stages))


def _gamma_cells(folds: Sequence[FoldScores]) -> list[str]:
    scores = [each for fold in folds for each in fold.control]
    return [_spread(values(scores, measure), measure) for measure in ("mean_gamma", "pass_rate_percent")]


def _brief(scores: Sequence[BeamScore]) -> str:
    gammas, rates = values(scores, "mean_gamma"), values(scores, "pass_rate_percent")
    return f"{fmean(gammas):.3f}, {fmean(rates):.2f} ({min(rates):.1f})" if scores else ""


def _fold_row(fold: FoldScores, selected: FoldScores) -> list[str]:
    return [
        f"{fold.number}, selected" if fold is selected else str(fold.number),
        f"{fold.training_beams}, {fold.validation_beams}, {len(fold.test)}",
        _epochs(fold),
        *map(_brief, (fold.test, fold.control, fold.squares)),
    ]


def _amount_rows(amounts: Sequence[FoldScores]) -> Iterator[list[str]]:
    for beams in sorted({fold.beams for fold in amounts}):
        own = [fold for fold in amounts if fold.beams == beams]
        yield [
            str(beams),
            ", ".join(map(_epochs, own)),
            *_gamma_cells(own),
            _PUBLISHED_AMOUNTS.get(beams, ""),
        ]
