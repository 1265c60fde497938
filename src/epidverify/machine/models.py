"""A machine's learned converters on disk, each in `models/QUALITY/NAME`."""

import hashlib
import shutil
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from epidverify.core.errors import MachineError
from epidverify.core.quality import BeamQuality
from epidverify.machine.folder import history_folder
from epidverify.machine.format_1 import MODEL_FILE_COUNTS
from epidverify.machine.seal import SEAL, Damaged, check_seal, seal_of
from epidverify.machine.trained import FORMAT_VERSION, MODEL_NAMES, TrainedModel
from epidverify.storage import staged_folder

MODEL_FILE, CARD_FILE = "model.toml", "card.html"


@dataclass(frozen=True, eq=False)
class StoredModel:
    """`sha256` is of `model.toml`, which holds the hashes of the weights."""

    record: TrainedModel
    files: Mapping[str, bytes]
    sha256: str


def model_folder(machine: Path, quality: BeamQuality, name: str) -> Path:
    return machine / "models" / str(quality) / name


def load_models(machine: Path, quality: BeamQuality, only: str | None = None) -> list[StoredModel]:
    folders = (model_folder(machine, quality, name) for name in MODEL_NAMES if only in (None, name))
    return [_load(folder) for folder in folders if folder.is_dir()]


def save_model(
    machine: Path, quality: BeamQuality, record: TrainedModel, files: Mapping[str, bytes], card: str
) -> None:
    """Write a model, sealed. The model of that name which it replaces goes to `history/`."""
    place = model_folder(Path(), quality, record.name)
    values = record.model_dump(exclude_none=True) | {"format_version": FORMAT_VERSION}
    settings = tomli_w.dumps({SEAL: seal_of(values)} | values)
    with staged_folder(machine) as stage:
        if (machine / place).is_dir():
            shutil.copytree(machine / place, history_folder(stage) / place)
        (stage / place).mkdir(parents=True)
        for name, content in {**files, MODEL_FILE: settings.encode(), CARD_FILE: card.encode()}.items():
            (stage / place / name).write_bytes(content)


def _load(folder: Path) -> StoredModel:
    path, remedy = folder / MODEL_FILE, "train it again, or give --converter analytic"
    try:
        content = path.read_bytes()
        settings = tomllib.loads(content.decode("utf-8-sig"))
        if isinstance(version := settings.get("format_version"), int) and version > FORMAT_VERSION:
            raise MachineError(f"{path}: format {version} is from a later epidverify: upgrade to read it")
        if version != 1 or SEAL in settings:
            seal = settings.pop(SEAL, None)
            check_seal(settings, seal)
        record = TrainedModel.model_validate(settings)
        if version == 1 and len(record.file_sha256) < MODEL_FILE_COUNTS[record.name]:
            raise Damaged("the list of its files is cut short")
        files = {name: (folder / Path(name).name).read_bytes() for name in record.file_sha256}
    except OSError as error:
        raise MachineError(f"{error.filename}: {error.strerror}: {remedy}") from error
    except Damaged as error:
        raise MachineError(f"{path}: damaged: {error}: {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise MachineError(f"{path}: damaged: it is not as `train` wrote it: {remedy}") from error
    if record.name != folder.name:
        raise MachineError(f"{path}: it describes {record.name}, and not {folder.name}: {remedy}")
    for name, sha256 in record.file_sha256.items():
        if hashlib.sha256(files[name]).hexdigest() != sha256:
            raise MachineError(f"{folder / name}: damaged: it is not the file that was tested: {remedy}")
    return StoredModel(record, files, hashlib.sha256(content).hexdigest())
