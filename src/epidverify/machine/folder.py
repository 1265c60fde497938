"""The machine folder: `machine.toml`, the commissioning reports, and earlier versions under `history/`."""

import hashlib
import shutil
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import tomli_w
from pydantic import ValidationError

from epidverify.core.errors import InputError, MachineError
from epidverify.core.source import SourceFile
from epidverify.machine.machine import FORMAT_VERSION, Machine
from epidverify.storage import staged_folder

MACHINE_FILE = "machine.toml"
_MOST_BYTES = 5_000_000


@dataclass(frozen=True)
class StoredMachine:
    machine: Machine
    source: SourceFile


def load_machine(folder: Path) -> StoredMachine:
    path = folder / MACHINE_FILE
    if not path.is_file():
        raise MachineError(f"{folder}: not a machine folder, as it has no {MACHINE_FILE}: run `commission`")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise MachineError(f"{path}: larger than the limit of {_MOST_BYTES // 10**6} MB")
        content = path.read_bytes()
        settings = tomllib.loads(content.decode("utf-8-sig"))
        version = settings.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise MachineError(f"{path}: format {version} is from a later epidverify: upgrade to read it")
        machine = Machine.model_validate(settings)
    except UnicodeDecodeError as error:
        raise MachineError(f"{path}: not UTF-8 text: save it as UTF-8") from error
    except ValidationError as error:
        raise MachineError(f"{path}: {_explained(error)}") from error
    except (OSError, InputError, tomllib.TOMLDecodeError) as error:
        raise MachineError(f"{path}: {error}") from error
    return StoredMachine(machine, SourceFile(str(folder), hashlib.sha256(content).hexdigest()))


def save_machine(machine: Machine, folder: Path, reports: Mapping[str, bytes] | None = None) -> None:
    """Write the machine and its reports, by file name. The files that they replace go to `history/`."""
    settings = tomli_w.dumps(machine.model_dump(exclude_none=True))
    files = {**(reports or {}), MACHINE_FILE: settings.encode()}
    with staged_folder(folder) as stage:
        earlier = stage / "history" / datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        for name, content in files.items():
            if (folder / name).is_file():
                earlier.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / name, earlier / name)
            (stage / name).write_bytes(content)


def _explained(error: ValidationError) -> str:
    problems = []
    for problem in error.errors()[:3]:
        key = ".".join(map(str, problem["loc"]))
        unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        problems.append(f"unknown key {key}" if unknown else f"{key}: {problem['msg']}".lstrip(": "))
    return "; ".join(problems)
