"""Cross-validation by plan, and the two learning steps of one fold."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean

import numpy as np
import torch

from epidverify.convert.converter import Converter
from epidverify.convert.paper_unet import PaperUnetConverter
from epidverify.core.errors import ComparisonError, InputError
from epidverify.learn.examples import Example, TrainingRun
from epidverify.learn.export import onnx_of
from epidverify.learn.paper.network import PaperUnet
from epidverify.learn.paper.references import References, true_dose_modulation
from epidverify.learn.paper.samples import sample_of
from epidverify.learn.paper.step import Step, learn
from epidverify.learn.scoring import GAMMA_CAP, score
from epidverify.learn.splits import folds_by_plan, without
from epidverify.machine.panel import PanelModel
from epidverify.machine.trained import Epoch

FOLDS = 5
FEWEST_PLANS = 3
# The paper's steps ended after 40 epochs and about 20.
MOST_EPOCHS = 40
FIRST_STAGE, SECOND_STAGE = "U-net", "U-net with TDM"
_LEARNING_RATES = {FIRST_STAGE: 1e-3, SECOND_STAGE: 1e-4}


@dataclass(frozen=True)
class Fold:
    """`number` counts from 1."""

    number: int
    training: list[Example]
    validation: list[Example]
    test: list[Example]


@dataclass(frozen=True, eq=False)
class TrainedFold:
    """`plain` is the U-net after the first step, and `modulated` the finished model."""

    plain: PaperUnetConverter
    modulated: PaperUnetConverter
    network: PaperUnet
    history: tuple[Epoch, ...]

    def files(self) -> dict[str, bytes]:
        return self.modulated.files(onnx_of(self.network, 1))


def split(examples: Sequence[Example], run: TrainingRun) -> list[Fold]:
    """Each fold tests on a fifth of the plans and validates on a fifth of the rest, however few are run."""
    if (plans := len({example.plan for example in examples})) < FEWEST_PLANS:
        raise InputError(
            f"unet-paper needs modulated beams from at least {FEWEST_PLANS} plans, to train, validate and "
            f"test on, and has them from {plans}: add plans with their images, or train 'unet'"
        )
    folds = []
    for number, test in enumerate(folds_by_plan(examples, max(FOLDS, run.folds or 0), run.seed), 1):
        rest = without(examples, test)
        validation = folds_by_plan(rest, FOLDS, run.seed + number)[0]
        folds.append(Fold(number, without(rest, validation), validation, test))
    return folds[: run.folds or FOLDS]


def train_fold(fold: Fold, references: References, panel: PanelModel, run: TrainingRun) -> TrainedFold:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_flush_denormal(True)
    try:
        return _both_steps(fold, references, panel, run, device)
    finally:
        torch.set_flush_denormal(False)


def mean_scores(converter: Converter, examples: Sequence[Example]) -> tuple[float, float]:
    """Mean gamma and pass rate. A network that gives no dose fails at every point."""

    def scores(example: Example) -> tuple[float, float]:
        try:
            found = score(converter.dose_of(example.image, example.acquisition), example.target)
        except ComparisonError:
            return GAMMA_CAP, 0.0
        return found.mean_gamma, found.pass_rate_percent

    gammas, rates = zip(*map(scores, examples), strict=True)
    return mean(gammas), mean(rates)


def _both_steps(
    fold: Fold, references: References, panel: PanelModel, run: TrainingRun, device: torch.device
) -> TrainedFold:
    settings, square = references.settings, references.tdm_square
    seed, first_epochs = 1000 * run.seed + fold.number, run.most_epochs or MOST_EPOCHS
    network = PaperUnet(seed).to(device)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    training, validation = (
        [sample_of(example, settings, panel, device) for example in part]
        for part in (fold.training, fold.validation)
    )

    def learn_with(converter: PaperUnetConverter, stage: str, most_epochs: int) -> list[Epoch]:
        step = Step(
            stage=stage,
            learning_rate=_LEARNING_RATES[stage],
            tdm=torch.from_numpy(np.array(converter.tdm, np.float32)).to(device),
            training=training,
            validation=validation,
            seed=seed,
            most_epochs=most_epochs,
            checkpoints=run.checkpoints,
            gamma=partial(mean_scores, converter, fold.validation),
            progress=lambda done: run.progress(f"Fold {fold.number}: {stage}", done, most_epochs),
        )
        return learn(network, step)

    first = PaperUnetConverter(network.infer, np.ones(settings.frame.grid.shape, np.float32), settings, panel)
    history = learn_with(first, FIRST_STAGE, first_epochs)
    plain = replace(first, network=copy.deepcopy(network).infer)
    inferred = plain.dose_of(square.image, square.acquisition)
    modulated = replace(first, tdm=true_dose_modulation(square, inferred, settings.frame))
    history += learn_with(modulated, SECOND_STAGE, math.ceil(first_epochs / 2))
    return TrainedFold(plain, modulated, network, tuple(history))
