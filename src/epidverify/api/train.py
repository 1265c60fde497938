"""The `train` command."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from epidverify import __version__
from epidverify.api.examples import gather_examples
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.validity import range_of
from epidverify.core.errors import InputError
from epidverify.core.progress import Progress, silent
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.learn.acceptance import is_accepted
from epidverify.learn.examples import Run
from epidverify.learn.scoring import screen
from epidverify.learn.validation import Validated, mean_score, trainer_of, validate
from epidverify.machine.machine import QualityModel
from epidverify.machine.models import CARD_FILE, model_folder, save_model
from epidverify.machine.trained import FORMAT_VERSION, ModelName, TrainedModel, commissioning_sha256
from epidverify.report.model_card import Card, model_card

CHECKPOINTS = ".checkpoints"


@dataclass(frozen=True)
class TrainOptions:
    """None leaves a choice to the model."""

    read: ReadOptions = NO_OPTIONS
    pairings: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0
    spacing_mm: float | None = None
    most_epochs: int | None = None
    folds: int | None = None


def train(
    paths: Sequence[Path],
    machine: Path,
    model: ModelName = "unet",
    options: TrainOptions | None = None,
    progress: Progress = silent,
) -> tuple[Card, Path]:
    """Train a model, test it, and store it in the machine. Returns what its card says, and the card's file.

    A run that was stopped resumes when it is started again with the same input.
    """
    options = options or TrainOptions()
    trainer_of(model)
    gathered = gather_examples(paths, machine, options.read, options.pairings, progress)
    quality, analytic = gathered.quality, gathered.analytic
    progress("Screening the pairs", 0, 1)
    examples, dropped = screen(gathered.examples, analytic)
    checkpoints = machine / CHECKPOINTS / f"{quality}-{model}"
    run = Run(options.seed, options.spacing_mm, options.most_epochs, options.folds, checkpoints, progress)
    try:
        validated = validate(model, examples, analytic, run)
    except InputError as error:
        left = [*dropped, *gathered.unused]
        why = (
            f". {len(left)} files were left out, the first being {left[0].name}: {left[0].reason}"
            if left
            else ""
        )
        raise InputError(f"{error}{why}") from error
    record = _record(model, validated, analytic, gathered.machine.qualities[str(quality)], options)
    card = Card(gathered.machine.name, quality, record, validated, (*dropped, *gathered.unused))
    save_model(machine, quality, record, validated.fitted.files, model_card(card))
    shutil.rmtree(checkpoints, ignore_errors=True)
    return card, model_folder(machine, quality, model) / CARD_FILE


def _record(
    name: ModelName,
    validated: Validated,
    analytic: AnalyticConverter,
    commissioned: QualityModel,
    options: TrainOptions,
) -> TrainedModel:
    examples, held_out = validated.trained_on, validated.held_out
    own, plain = (
        mean_score([each.model for each in held_out]),
        mean_score([each.analytic for each in held_out]),
    )
    images = [(analytic.dose_of(each.image, each.acquisition), each.acquisition) for each in examples]
    return TrainedModel(
        format_version=FORMAT_VERSION,
        name=name,
        trained_at=datetime.now(UTC),
        software_version=__version__,
        seed=options.seed,
        commissioning_sha256=commissioning_sha256(commissioned),
        targets="predicted",
        simulated=any(each.acquisition.simulated for each in examples),
        accepted=is_accepted(validated.transfers),
        beats_analytic=own.mean_gamma < plain.mean_gamma,
        held_out_beams=len(held_out),
        held_out=own,
        held_out_analytic=plain,
        transfers=validated.transfers,
        valid=range_of(images, scales_exactly=name == "unet"),
        most_disagreement=validated.most_disagreement,
        file_sha256={
            file: hashlib.sha256(content).hexdigest() for file, content in validated.fitted.files.items()
        },
        image_sha256=tuple(each.acquisition.source.sha256 for each in examples),
    )
