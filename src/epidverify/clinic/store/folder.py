"""The data folder's layout, and writes that survive a power cut."""

import hashlib
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epidverify.core.errors import InputError

DATABASE = "clinic.sqlite"
# What Windows forbids in a file's name or drops from its end, a hidden name, and Windows' names for devices.
_UNSAFE_IN_A_NAME = re.compile(
    r'(?i)[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))'
)
_LONGEST_NAME_BYTES = 200


@dataclass(frozen=True)
class DataFolder:
    """No name in it comes from a patient: files are named by their hash, and results at random."""

    root: Path

    @property
    def database(self) -> Path:
        return self.root / DATABASE

    @property
    def machines(self) -> Path:
        return self.root / "machines"

    @property
    def unfinished(self) -> Path:
        """What is not yet recorded. It is emptied at each start."""
        return self.root / "work"

    @property
    def refusals(self) -> Path:
        return self.root / "refused"

    def file(self, sha256: str) -> Path:
        return self.root / "files" / sha256[:2] / f"{sha256}.dcm"

    def is_intact(self, sha256: str) -> bool:
        file = self.file(sha256)
        return file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == sha256

    def pictures(self, name: str) -> Path:
        return self.root / "results" / name

    @property
    def predictions(self) -> Path:
        """Transit images as predicted, each named by the hash of all that it rests on."""
        return self.root / "predictions"

    def commissioning(self, name: str) -> Path:
        return self.root / "commissioning" / name

    def draft(self, name: str) -> Path:
        """The machine that a commissioning gave, until it is accepted."""
        return self.root / "drafts" / name

    def scratch(self, suffix: str = "") -> Path:
        return self.unfinished / f"{uuid.uuid4().hex}{suffix}"

    def create(self) -> None:
        if not self.database.exists():
            if (self.root / "files").exists():
                raise InputError(f"{self.root}: it has files but no {DATABASE}: restore a backup")
            if {path.name for path in self.root.glob("[!.]*")} - {"machines", "lost+found"}:
                raise InputError(
                    f"{self.root}: it holds other files: name a new or empty folder for the data"
                )
            self.root.mkdir(parents=True, exist_ok=True)
            self.root.chmod(0o700)
            self.database.touch()
        for folder in (self.machines, self.unfinished, self.refusals, self.predictions):
            folder.mkdir(exist_ok=True)


def safe_name(name: str) -> str:
    """A user's name for a file, changed no more than every file system needs."""
    short = name.encode(errors="replace")[-_LONGEST_NAME_BYTES:].decode(errors="ignore")
    return _UNSAFE_IN_A_NAME.sub("_", short) or "_"


def retitled(value: Any, titles: Mapping[str, str]) -> Any:
    """With each stored file's path replaced by what the pages call it."""
    if isinstance(value, dict):
        return {key: retitled(part, titles) for key, part in value.items()}
    if isinstance(value, list):
        return [retitled(part, titles) for part in value]
    for path, title in titles.items() if isinstance(value, str) and os.sep in value else ():
        value = value.replace(path, title)
    return value


def write_flushed(path: Path, content: bytes) -> None:
    with path.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def move_flushed(source: Path, target: Path) -> None:
    """Rename a file or folder whose content is already flushed, and flush the new name too."""
    new_folders = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    for path in (target, *new_folders):
        flush_folder(path.parent)
    if target.is_dir():
        flush_folder(target)


def flush_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_dir():
            flush_folder(path)
        else:
            with path.open("r+b") as stream:
                os.fsync(stream.fileno())


def flush_folder(folder: Path) -> None:
    # Windows cannot open a folder, and NTFS journals its names.
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
