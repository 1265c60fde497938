"""The study's trainings. Each reads the data from the study's folder, so that any worker can run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.learned import LearnedConverter
from epidverify.learn.examples import Example, TrainingRun
from epidverify.learn.paper.folds import MOST_EPOCHS, Fold, TrainedFold, split, train_fold
from epidverify.learn.paper.references import References, references_of
from epidverify.learn.validation import trainer_of
from epidverify.studies.unet.cases import Role, StudyImage, load_cases
from epidverify.studies.unet.scores import FoldScores, ModelScores, scores_of

PAPER_AMOUNTS = (18, 37, 56, 74, 93, 112, 130, 149, 168, 186)
FEW_BEAMS = 10


@dataclass(frozen=True)
class Data:
    """`dropped` names what the screening left out."""

    folder: Path
    analytic: AnalyticConverter
    dropped: frozenset[str]

    def cases(self, role: Role) -> list[StudyImage]:
        return [case for case in load_cases(self.folder, role) if case.example.name not in self.dropped]

    def examples(self, role: Role) -> list[Example]:
        return [case.example for case in self.cases(role)]

    def references(self, run: TrainingRun) -> References:
        """The control squares serve here alone, to normalise."""
        squares = [*self.examples("squares"), *self.examples("commissioning")]
        return references_of(squares, self.analytic.panel, run.spacing_mm)


def amounts_of(beams: int, asked: Sequence[int] = ()) -> list[int]:
    """The sizes asked for, up to all the beams, or else the paper's ten in proportion."""
    papers = (round(amount * beams / PAPER_AMOUNTS[-1]) for amount in PAPER_AMOUNTS)
    return sorted({min(amount, beams) for amount in asked or papers})


def trained_fold(data: Data, run: TrainingRun, number: int) -> TrainedFold:
    """Quick if the fold has run: its checkpoints are taken up."""
    fold = split(data.examples("training"), run)[number - 1]
    return train_fold(fold, data.references(run), data.analytic.panel, run)


def fold_job(data: Data, run: TrainingRun, number: int) -> FoldScores:
    cases = {case.example: case for case in data.cases("training")}
    fold = split(list(cases), run)[number - 1]
    return _scored(data, run, fold, [cases[example] for example in fold.test], data.cases("squares"))


def amount_job(data: Data, run: TrainingRun, beams: int, number: int) -> FoldScores:
    """Each fold draws its own beams. The cap on epochs grows as they shrink, to allow as many batches."""
    examples = data.examples("training")
    run = replace(run, most_epochs=round((run.most_epochs or MOST_EPOCHS) * len(examples) / beams))
    drawn = np.random.default_rng([run.seed, beams, number]).permutation(len(examples))[:beams]
    folds = split([examples[index] for index in sorted(drawn)], run)
    fold = replace(folds[(number - 1) % len(folds)], number=number)
    return _scored(data, run, fold, [], [])


def default_model_job(data: Data, run: TrainingRun, beams: int) -> ModelScores:
    """`unet`, from the commissioning images and the first `beams` training beams."""
    examples = [*data.examples("commissioning"), *data.examples("training")[:beams]]
    fitted = trainer_of("unet")(examples, data.analytic, run)
    converter = LearnedConverter.from_files("unet", fitted.files, data.analytic)
    control, squares = (scores_of(converter, data.cases(role)) for role in ("control", "squares"))
    return ModelScores(model=f"unet, {beams} beams", control=control, squares=squares)


def _scored(
    data: Data, run: TrainingRun, fold: Fold, test: Sequence[StudyImage], squares: Sequence[StudyImage]
) -> FoldScores:
    references = data.references(run)
    trained = train_fold(fold, references, data.analytic.panel, run)
    return FoldScores(
        number=fold.number,
        beams=len(fold.training) + len(fold.validation) + len(fold.test),
        training_beams=len(fold.training),
        validation_beams=len(fold.validation),
        spacing_mm=references.settings.frame.grid.dx_mm,
        test=scores_of(trained.modulated, test),
        control=scores_of(trained.modulated, data.cases("control")),
        squares=scores_of(trained.modulated, squares),
        history=trained.history,
    )
