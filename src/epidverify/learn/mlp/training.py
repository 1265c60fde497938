"""Fitting the network of Mahdavi et al. to detector readings."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.mlp import MlpConverter, MlpSettings
from epidverify.convert.mlp_inputs import SPACING_MM
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.learn.examples import Example, Fitted, TrainingRun
from epidverify.learn.mlp.chambers import THRESHOLD_PERCENT, Chambers, chambers_of
from epidverify.learn.mlp.levenberg import descend
from epidverify.learn.mlp.problem import WEIGHTS, DetectorProblem, first_weights, network_of
from epidverify.learn.splits import folds_by_plan, without
from epidverify.machine.trained import Epoch

MOST_EPOCHS = 70
LEAST_IMPROVEMENT = 1e-3
_FOLDS, _FEWEST_PLANS_TO_VALIDATE = 6, 4
_FEWEST_READINGS = 4 * WEIGHTS
_SPACINGS_MM = (0.25, 2.0)


def fit(examples: Sequence[Example], analytic: AnalyticConverter, run: TrainingRun) -> Fitted:
    """It takes seconds, so it keeps no checkpoints. Of `analytic` it uses only the panel's model."""
    spacing_mm, random = run.spacing_mm or SPACING_MM, np.random.default_rng(run.seed)
    if not _SPACINGS_MM[0] <= spacing_mm <= _SPACINGS_MM[1]:
        raise InputError(
            f"the mlp's pixels are from {_SPACINGS_MM[0]:g} to {_SPACINGS_MM[1]:g} mm, not {spacing_mm:g} mm"
        )
    read = {}
    for done, example in enumerate(examples):
        run.progress("Bringing the images to the detectors", done, len(examples))
        read[example] = chambers_of(example, analytic.panel, spacing_mm, random)
    held_out = _for_validation(examples, run)
    trained_on = without(examples, held_out)
    if (readings := sum(len(read[example].gy) for example in trained_on)) < _FEWEST_READINGS:
        raise InputError(
            f"the targets hold {readings} readings above {THRESHOLD_PERCENT:g} % to train on, and the mlp "
            f"needs {_FEWEST_READINGS}: add beams"
        )
    chambers = Chambers.joined([read[example] for example in trained_on])
    settings = _settings(chambers, spacing_mm)

    def problem_of(part: Sequence[Example]) -> DetectorProblem:
        joined = Chambers.joined([read[example] for example in part])
        return DetectorProblem.of(joined, settings.halo_share, settings.gy_per_level)

    validation = problem_of(held_out) if held_out else None
    weights, kept, history = _train(problem_of(trained_on), validation, first_weights(random), run)
    notes = (
        f"Fitted to {readings} readings of {len(trained_on)} beams, at x from {settings.x_mm[0]:.0f} to "
        f"{settings.x_mm[1]:.0f} mm and y from {settings.y_mm[0]:.0f} to {settings.y_mm[1]:.0f} mm. "
        "It has learnt nothing of the panel beyond.",
        f"Epoch {kept} of {len(history)} is kept: it is the best on {len(held_out)} beams of other plans."
        if held_out
        else f"No plans were set aside to choose an epoch, so the last of {len(history)} is kept.",
    )
    return Fitted(MlpConverter(network_of(weights), settings, analytic.panel).files(), history, notes)


def _for_validation(examples: Sequence[Example], run: TrainingRun) -> list[Example]:
    parts = folds_by_plan(examples, max(run.folds or 0, _FOLDS), run.seed)
    return min(parts, key=len) if len(parts) >= _FEWEST_PLANS_TO_VALIDATE else []


def _settings(chambers: Chambers, spacing_mm: float) -> MlpSettings:
    halo_share = chambers.best_halo_share()
    level = chambers.inputs(halo_share)[1].mean(axis=0)
    return MlpSettings(
        format_version=1,
        spacing_mm=spacing_mm,
        gy_per_level=float(chambers.gy.sum() / level.sum()),
        halo_share=halo_share,
        x_mm=(float(chambers.x_mm.min()), float(chambers.x_mm.max())),
        y_mm=(float(chambers.y_mm.min()), float(chambers.y_mm.max())),
    )


def _train(
    training: DetectorProblem, validation: DetectorProblem | None, start: Floats, run: TrainingRun
) -> tuple[Floats, int, tuple[Epoch, ...]]:
    """The best weights, their epoch counted from 1, and every epoch."""
    most_epochs = run.most_epochs or MOST_EPOCHS
    best, history = (np.inf, start, 0), list[Epoch]()
    for number, step in enumerate(islice(descend(training, start, LEAST_IMPROVEMENT), most_epochs), 1):
        run.progress("Training the mlp", number, most_epochs)
        error = validation.mean_squared_error(step.parameters) if validation else None
        history.append(
            Epoch(training_loss=training.mean_squared_error(step.parameters), validation_loss=error)
        )
        if error is None or error < best[0]:
            best = (error or 0.0, step.parameters, number)
    return best[1], best[2], tuple(history)
