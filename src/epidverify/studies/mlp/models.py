"""Training the study's models, each kept so that a stopped run resumes."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from epidverify import __version__
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.converter import Converter
from epidverify.convert.learned import LearnedConverter
from epidverify.core.criteria import Record
from epidverify.core.progress import Progress
from epidverify.learn.examples import Example, TrainingRun
from epidverify.learn.validation import trainer_of
from epidverify.machine.trained import Epoch, ModelName
from epidverify.storage import staged_folder

# Staged files move in by name, so this one comes after the folder of the model's own.
_FILES, _RECORD = "files", "record.json"


class _Training(Record):
    history: tuple[Epoch, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class StudyModel:
    converter: Converter
    history: tuple[Epoch, ...]
    notes: tuple[str, ...]


def trained(
    name: ModelName,
    examples: Sequence[Example],
    analytic: AnalyticConverter,
    seed: int,
    out: Path,
    progress: Progress,
) -> StudyModel:
    folder = out / "models" / f"{name}-{_fingerprint(examples, analytic, seed)}"
    if not (folder / _RECORD).exists():
        checkpoints = folder / "checkpoints"
        fitted = trainer_of(name)(
            examples, analytic, TrainingRun(seed, checkpoints=checkpoints, progress=progress)
        )
        with staged_folder(folder) as stage:
            (stage / _FILES).mkdir()
            for file, content in fitted.files.items():
                (stage / _FILES / file).write_bytes(content)
            record = _Training(history=fitted.history, notes=fitted.notes)
            (stage / _RECORD).write_text(record.model_dump_json(), encoding="utf-8")
        shutil.rmtree(checkpoints, ignore_errors=True)
    record = _Training.model_validate_json((folder / _RECORD).read_bytes())
    files = {file.name: file.read_bytes() for file in (folder / _FILES).iterdir()}
    return StudyModel(LearnedConverter.from_files(name, files, analytic), record.history, record.notes)


def _fingerprint(examples: Sequence[Example], analytic: AnalyticConverter, seed: int) -> str:
    """A model is reused only for the same images, targets, machine and seed."""
    digest = hashlib.sha256(f"{__version__} {seed} {analytic.beam!r} {analytic.panel!r}".encode())
    for example in examples:
        digest.update(f"{example.acquisition.source.sha256} {example.target.dose.grid}".encode())
        digest.update(example.target.dose.gy.tobytes())
    return digest.hexdigest()[:12]
