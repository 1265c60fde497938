"""Training `unet-paper`: the folds, and the choice among them."""

from collections.abc import Sequence

from epidverify.convert.analytic import AnalyticConverter
from epidverify.learn.examples import Example, Fitted, TrainingRun, modulated_beams
from epidverify.learn.paper.folds import FOLDS, mean_scores, split, train_fold
from epidverify.learn.paper.references import references_of


def fit(examples: Sequence[Example], analytic: AnalyticConverter, run: TrainingRun) -> Fitted:
    """The examples have been screened. Open fields give the units and the TDM, and are not trained on."""
    references = references_of(examples, analytic.panel, run.spacing_mm)
    folds = split(modulated_beams(examples), run)
    grid = references.settings.frame.grid
    notes = [*references.notes, f"The network works on {grid.nx}×{grid.ny} pixels of {grid.dx_mm:.3g} mm."]
    if len(folds) < (run.folds or FOLDS):
        notes.append(f"There are {len(folds)} plans, so there are only {len(folds)} folds.")
    ranked = []
    for fold in folds:
        trained = train_fold(fold, references, analytic.panel, run)
        mean_gamma, pass_rate_percent = mean_scores(trained.modulated, fold.test)
        ranked.append((mean_gamma, fold.number, trained))
        notes.append(
            f"Fold {fold.number}: {len(fold.training)} beams to train on and {len(fold.validation)} to "
            f"validate. On its {len(fold.test)} test beams, {pass_rate_percent:.2f} % of points pass and the "
            f"mean gamma is {mean_gamma:.3f}."
        )
    _, number, best = min(ranked)
    return Fitted(
        best.files(), best.history, (*notes, f"Fold {number} has the lowest mean gamma, and is kept.")
    )
