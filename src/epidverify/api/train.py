"""The `train` command."""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from epidverify import __version__
from epidverify.commission.images.pairing import whole_deliveries
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.remembering import RememberingConverter
from epidverify.convert.validity import range_of
from epidverify.core.errors import EpidVerifyError, InputError, MachineError
from epidverify.core.progress import Progress, silent
from epidverify.core.quality import BeamQuality
from epidverify.formats.inputs import find_inputs
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.learn.acceptance import is_accepted
from epidverify.learn.examples import Example, TrainingRun
from epidverify.learn.pairs import example_of
from epidverify.learn.scoring import Dropped, screen
from epidverify.learn.targets import TargetOptions, TargetRow, with_targets
from epidverify.learn.validation import Validated, mean_score, trainer_of, validate
from epidverify.machine.folder import load_machine, locked
from epidverify.machine.machine import Machine, QualityModel
from epidverify.machine.models import CARD_FILE, model_folder, save_model
from epidverify.machine.trained import FORMAT_VERSION, ModelName, TrainedModel, commissioning_sha256
from epidverify.report.model_card import Card, model_card
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import match_files
from epidverify.verify.measure import quality_of

CHECKPOINTS = ".checkpoints"
# Each takes about 12 MB of memory.
MOST_IMAGES = 500


@dataclass(frozen=True)
class Gathered:
    """The examples are of one beam quality, and their targets are the predicted doses."""

    machine: Machine
    quality: BeamQuality
    analytic: RememberingConverter
    examples: tuple[Example, ...]
    unused: tuple[Dropped, ...]


def gather_examples(
    paths: Sequence[Path],
    machine: Path,
    read: ReadOptions = NO_OPTIONS,
    pairings: Mapping[str, int] | None = None,
    progress: Progress = silent,
    sharing_table: Sequence[Path] = (),
) -> Gathered:
    """Every whole delivery of a planned beam, and every open field that its header describes."""
    config = Configuration(load_machine(machine).machine, read)
    inventory, _ = find_inputs(paths, read, progress, sharing_table)
    if len(inventory.images) > MOST_IMAGES:
        raise InputError(f"{len(inventory.images)} images: training takes at most {MOST_IMAGES}")
    progress("Matching images with beams", 0, 1)
    pairs, left = whole_deliveries(
        inventory, match_files(inventory, pairings or {}, config, equal_in_order=True)
    )
    unused = [Dropped(file.file, file.reason) for file in left]
    by_quality: dict[BeamQuality, list[Example]] = {}
    for done, pair in enumerate(pairs):
        progress("Predicting doses", done, len(pairs))
        name = pair.image.acquisition.source.name
        try:
            quality = quality_of(pair.beam, [pair.image], config)
            if read.quality and not quality.admits(read.quality):
                raise InputError(f"it is of {quality}")
            example = example_of(config.machine, quality, pair.plan_uid, pair.beam, pair.image.load())
            sources = [plan.source for plan in inventory.plans if plan.uid == pair.plan_uid]
            fitted = config.machine.qualities[str(quality)].input_sha256
            was_fitted = any(each.sha256 in fitted for each in (*sources, example.acquisition.source))
            by_quality.setdefault(quality, []).append(replace(example, in_commissioning=was_fitted))
        except EpidVerifyError as error:
            unused.append(Dropped(name, str(error).removeprefix(f"{name}: ")))
    if not by_quality:
        cause = f". {unused[0].name}: {unused[0].reason}" if unused else ""
        raise InputError(f"{', '.join(map(str, paths))}: there is no portal image to train on{cause}")
    if len(by_quality) > 1:
        raise MachineError(f"the images are of {' and '.join(map(str, by_quality))}: give --quality")
    ((quality, examples),) = by_quality.items()
    panel = config.machine.calibration(quality, examples[0].acquisition).panel
    analytic = RememberingConverter(config.machine.qualities[str(quality)].beam, panel)
    return Gathered(config.machine, quality, analytic, tuple(examples), tuple(unused))


@dataclass(frozen=True)
class TrainOptions:
    """None leaves a choice to the model. `on_targets` is shown the pairing before the training starts."""

    read: ReadOptions = NO_OPTIONS
    pairings: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0
    spacing_mm: float | None = None
    most_epochs: int | None = None
    folds: int | None = None
    targets: Sequence[Path] = ()
    target_options: TargetOptions = field(default_factory=TargetOptions)
    on_targets: Callable[[Sequence[TargetRow]], None] | None = None


def train(
    paths: Sequence[Path],
    machine: Path,
    model: ModelName = "unet",
    options: TrainOptions | None = None,
    progress: Progress = silent,
) -> tuple[Card, Path]:
    """Train a model, test it, and store it in the machine. Returns what its card says, and the card's file.

    A run that was stopped resumes when it is started again with the same input. Different models may be
    trained at once.
    """
    options = options or TrainOptions()
    trainer_of(model)
    gathered = gather_examples(paths, machine, options.read, options.pairings, progress)
    # Two runs for one model would share their checkpoints, and the slower would replace the other's result.
    with locked(machine, f"training {model} for {gathered.quality}", wait_s=0):
        return _train(gathered, paths, machine, model, options, progress)


def _train(
    gathered: Gathered,
    paths: Sequence[Path],
    machine: Path,
    model: ModelName,
    options: TrainOptions,
    progress: Progress,
) -> tuple[Card, Path]:
    quality, analytic = gathered.quality, gathered.analytic
    examples, rows = list(gathered.examples), list[TargetRow]()
    if options.targets:
        if analytic.beam.dose_is_nominal:
            raise MachineError(
                f"the machine's Gy at {quality} are nominal, so a model in the targets' Gy would read "
                "every delivery wrongly: commission it with --reference-dose, or with beam data that has one"
            )
        progress("Pairing the targets with images", 0, 1)
        stated = replace(options.target_options, plans_in=paths, read=options.read)
        examples, rows = with_targets(examples, options.targets, stated)
        if options.on_targets:
            options.on_targets(rows)
    progress("Screening the pairs", 0, 1)
    examples, dropped = screen(examples, analytic)
    dropped += [Dropped(row.file or row.image or "", row.reason) for row in rows if row.reason]
    checkpoints = machine / CHECKPOINTS / f"{quality}-{model}"
    run = TrainingRun(
        options.seed, options.spacing_mm, options.most_epochs, options.folds, checkpoints, progress
    )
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
    if any(row.simulated for row in rows):
        record = record.model_copy(update={"simulated": True})
    pairing = tuple(_in_words(row) for row in rows if not row.reason)
    left_out, replaces = (*dropped, *gathered.unused), model_folder(machine, quality, model).is_dir()
    card = Card(gathered.machine.name, quality, record, validated, left_out, pairing, replaces)
    page = model_card(card)
    with locked(machine):
        present = load_machine(machine).machine.qualities.get(str(quality))
        if present is None or commissioning_sha256(present) != record.commissioning_sha256:
            raise MachineError(
                f"{machine}: {quality} was commissioned again during the training, so the model was not "
                "saved: train it again"
            )
        save_model(machine, quality, record, validated.fitted.files, page)
    shutil.rmtree(checkpoints, ignore_errors=True)
    return card, model_folder(machine, quality, model) / CARD_FILE


def _in_words(pair: TargetRow) -> str:
    stated = "".join(f"; on your word, {words}" for words in pair.stated_by_user)
    return f"{pair.file} (SHA-256 {pair.sha256}) with {pair.image}, paired by {pair.method}{stated}"


def _record(
    name: ModelName,
    validated: Validated,
    analytic: AnalyticConverter,
    commissioned: QualityModel,
    options: TrainOptions,
) -> TrainedModel:
    examples, held_out = validated.trained_on, validated.compared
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
        targets="supplied" if options.targets else "predicted",
        simulated=any(each.acquisition.simulated for each in examples),
        accepted=is_accepted(validated.transfers),
        beats_analytic=validated.is_fair and own.mean_gamma < plain.mean_gamma,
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
