"""Files that a DICOM sender was refused, until they come again or someone dismisses the warning.

The usual cause is a full disk, on which the database cannot record anything. So each refusal is a file of
its own, which counts even if it is empty: making one needs no room.
"""

import hashlib
import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from epidverify.clinic.store.folder import flush_folder

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Refusal:
    """`name` follows from the file's SOP instance UID."""

    name: str
    at: float
    sender: str = "a DICOM sender"
    cause: str = "the disk was full or failing"


class Refusals:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        # Those for which not even an empty file could be made. Each look tries again.
        self._unwritten: dict[str, Refusal] = {}

    def add(self, uid: str, sender: str, cause: str) -> None:
        with self._lock:
            self._unwritten[name_of(uid)] = Refusal(name_of(uid), time.time(), sender, cause)
            self._write()

    def standing(self) -> list[Refusal]:
        """The oldest first."""
        with self._lock:
            self._write()
            stored = {file.name: _read(file) for file in self._folder.iterdir()}
            return sorted((stored | self._unwritten).values(), key=lambda refusal: refusal.at)

    def has(self, name: str) -> bool:
        return name in self._unwritten or (self._folder / name).exists()

    def remove(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._unwritten.pop(name, None)
                (self._folder / name).unlink(missing_ok=True)

    def _write(self) -> None:
        for refusal in list(self._unwritten.values()):
            with suppress(OSError):
                (file := self._folder / refusal.name).touch()
                facts = {"at": refusal.at, "sender": refusal.sender, "cause": refusal.cause}
                file.write_text(json.dumps({"format_version": _FORMAT_VERSION, **facts}), "utf-8")
                flush_folder(self._folder)
                del self._unwritten[refusal.name]


def name_of(uid: str) -> str:
    """Short, as a full disk leaves no room for the folder itself to grow."""
    return hashlib.sha256(uid.encode()).hexdigest()[:16]


def _read(file: Path) -> Refusal:
    try:
        facts = json.loads(file.read_bytes())
        return Refusal(file.name, facts["at"], facts["sender"], facts["cause"])
    except (ValueError, KeyError):
        return Refusal(file.name, file.stat().st_mtime)
