"""The machine folder: `machine.toml`, the commissioning reports, and earlier versions under `history/`."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from epidverify.core.errors import InputError, MachineError
from epidverify.core.source import SourceFile
from epidverify.machine.machine import Machine
from epidverify.machine.seal import Damaged
from epidverify.machine.settings import read_settings, settings_text
from epidverify.storage import staged_folder

MACHINE_FILE, HISTORY = "machine.toml", "history"
_MOST_BYTES = 5_000_000
# Writers hold the folder only while they save, which takes a moment.
_LONGEST_WAIT_S = 30.0


@dataclass(frozen=True)
class StoredMachine:
    machine: Machine
    source: SourceFile


def load_machine(folder: Path) -> StoredMachine:
    """Read a machine folder. A file that is cut, mistyped or edited where it is sealed is refused."""
    path = folder / MACHINE_FILE
    if not path.is_file():
        raise MachineError(f"{folder}: not a machine folder, as it has no {MACHINE_FILE}: run `commission`")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise MachineError(f"{path}: larger than the limit of {_MOST_BYTES // 10**6} MB")
        # Listed first: a commissioning that ends meanwhile then adds no report that the text lacks.
        reports = [report.name for report in folder.glob("*.html")]
        content = path.read_bytes()
        machine = read_settings(content.decode("utf-8-sig"), reports)
    except UnicodeDecodeError as error:
        raise MachineError(f"{path}: not UTF-8 text: save it as UTF-8") from error
    except Damaged as error:
        raise MachineError(
            f"{path}: damaged: {error}. Put back a whole copy, run `restore-machine` for an earlier version, "
            "or commission into a new folder"
        ) from error
    except (OSError, InputError) as error:
        raise MachineError(f"{path}: {error}") from error
    return StoredMachine(machine, SourceFile(str(folder), hashlib.sha256(content).hexdigest()))


def save_machine(machine: Machine, folder: Path, reports: Mapping[str, bytes | None] | None = None) -> None:
    """Write the machine and its reports, by file name. The files that they replace go to `history/`.

    A report given as None only goes there. To change a stored machine, load and save it within `locked`.
    """
    files = {**(reports or {}), MACHINE_FILE: settings_text(machine).encode()}
    with staged_folder(folder) as stage:
        earlier = history_folder(stage)
        # A page's PDF would describe a fit that is gone. It goes first, as a viewer may be holding it.
        for name in reports or ():
            (folder / name).with_suffix(".pdf").unlink(missing_ok=True)
        for name, content in files.items():
            if (folder / name).is_file():
                earlier.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / name, earlier / name)
            if content is not None:
                (stage / name).write_bytes(content)
    for name, content in files.items():
        if content is None:
            (folder / name).unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, task: str = "saving", wait_s: float = _LONGEST_WAIT_S) -> Iterator[None]:
    """Keep other runs from doing the same task in a machine folder.

    The operating system holds the lock, so it ends with the process, however that ends.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(folder / f".{task.replace(' ', '-')}.lock", timeout=wait_s)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise MachineError(f"{folder}: another run is {task} there: try again when it has ended") from None
    except OSError as error:
        raise InputError(f"{folder}: cannot write there: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def history_folder(machine: Path) -> Path:
    """Where the files go that are replaced now."""
    return machine / HISTORY / datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
