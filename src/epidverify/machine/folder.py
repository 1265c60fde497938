"""The machine folder: `machine.toml`, the commissioning reports, and earlier versions under `history/`."""

import hashlib
import re
import shutil
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from epidverify.core.errors import InputError, MachineError
from epidverify.core.source import SourceFile
from epidverify.machine.machine import FORMAT_VERSION, Machine, Mlc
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
        settings = _parsed(content.decode("utf-8-sig"))
        version = settings.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise MachineError(f"{path}: format {version} is from a later epidverify: upgrade to read it")
        _check_leaves(settings.get("mlc"))
        machine = Machine.model_validate(settings)
        _check_limits(machine)
    except UnicodeDecodeError as error:
        raise MachineError(f"{path}: not UTF-8 text: save it as UTF-8") from error
    except ValidationError as error:
        raise MachineError(f"{path}: {_explained(error)}") from error
    except (OSError, InputError) as error:
        raise MachineError(f"{path}: {error}") from error
    return StoredMachine(machine, SourceFile(str(folder), hashlib.sha256(content).hexdigest()))


def save_machine(machine: Machine, folder: Path, reports: Mapping[str, bytes] | None = None) -> None:
    """Write the machine and its reports, by file name. The files that they replace go to `history/`."""
    settings = tomli_w.dumps(machine.model_dump(exclude_none=True))
    files = {**(reports or {}), MACHINE_FILE: settings.encode()}
    with staged_folder(folder) as stage:
        earlier = history_folder(stage)
        for name, content in files.items():
            if (folder / name).is_file():
                earlier.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / name, earlier / name)
            (stage / name).write_bytes(content)


def history_folder(machine: Path) -> Path:
    """Where the files go that are replaced now."""
    return machine / "history" / datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")


def _parsed(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError("its brackets are nested too deeply") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:60] if place else ""
        raise InputError(
            f"{error}{f' in {line!r}' if line else ''}: write numbers with a decimal point and no unit, "
            "true and false in lower case, text in straight quotes, and # before a remark"
        ) from error


def _check_leaves(table: object) -> None:
    # What is wrong with the table's keys and types is told with the rest of the file's faults.
    with suppress(ValidationError):
        layers = Mlc.model_validate(table).boundaries_mm
        if not layers or any(len(mm) < 2 or list(mm) != sorted(set(mm)) for mm in layers):
            raise InputError("mlc.boundaries_mm needs one ascending list of leaf boundaries for each layer")


def _check_limits(machine: Machine) -> None:
    """A limit typed as a fraction, 0.95 for 95, would pass every delivery."""
    for key in ("pass_percent", "fail_below_percent", "coverage_percent"):
        if (value := getattr(machine.criteria, key)) <= 1:
            raise InputError(f"criteria.{key} is {value:g}: write it as a percentage, as in 95")


def _explained(error: ValidationError) -> str:
    problems = []
    for problem in error.errors()[:3]:
        key = ".".join(map(str, problem["loc"]))
        unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        problems.append(f"unknown key {key}" if unknown else f"{key}: {problem['msg']}".lstrip(": "))
    return "; ".join(problems)
