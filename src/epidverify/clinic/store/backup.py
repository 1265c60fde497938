"""A data folder as one zip archive, and back."""

import json
import os
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from epidverify import __version__
from epidverify.clinic.store.database import Store, disk_errors_as
from epidverify.clinic.store.folder import DATABASE, DataFolder, flush_all, move_flushed
from epidverify.core.errors import InputError

_FORMAT_VERSION = 1
_MANIFEST = "backup.json"
_FOLDERS = ("files", "results", "machines", "commissioning", "drafts", "refused", "predictions")


@dataclass(frozen=True)
class Contents:
    """How many received files the database lists, and the numbers of those that are lost or changed."""

    files: int
    lost: tuple[int, ...]


def back_up(data: Path, archive: Path) -> Contents:
    """The service may be running. A file that the disk has lost does not stop the rest from being saved.

    The database is copied first. All that it mentions was on disk before it said so, and never changes.
    """
    if archive.exists():
        raise InputError(f"{archive}: it exists already: choose a new name")
    with (
        Store(data, create=False) as store,
        disk_errors_as(f"{archive}: cannot be written"),
        tempfile.TemporaryDirectory(prefix=".epidverify-", dir=archive.resolve().parent) as scratch,
    ):
        root, database, staged = store.folder.root, Path(scratch, DATABASE), Path(scratch, "backup.zip")
        store.copy_database(database)
        contents = _contents(database, store.folder, data)
        staged.touch(0o600)
        with staged.open("wb") as stream:
            with zipfile.ZipFile(
                stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
            ) as packed:
                manifest = {"format_version": _FORMAT_VERSION, "software_version": __version__}
                packed.writestr(_MANIFEST, json.dumps(manifest))
                packed.write(database, DATABASE)
                for file in (file for name in _FOLDERS for file in _files_under(root / name)):
                    packed.write(file, file.relative_to(root))
            stream.flush()
            os.fsync(stream.fileno())
        move_flushed(staged, archive.resolve())
    return contents


def _files_under(folder: Path) -> Iterator[Path]:
    """rglob would pass over a linked folder, and one that it may not read, without a word."""
    for path in sorted(folder.iterdir()) if folder.exists() else ():
        # A machine's lock files hold nothing, and Windows cannot read one that is in use.
        # What is still being written may be gone in a moment.
        if path.suffix != ".lock" and not path.name.startswith(".epidverify-"):
            yield from _files_under(path) if path.is_dir() else [path]


def restore(archive: Path, data: Path) -> Contents:
    """Into a new or empty folder, which appears only once all has been checked. Sessions are not kept."""
    with disk_errors_as(f"{archive} cannot be restored to {data}"):
        if data.exists() and any(data.iterdir()):
            raise InputError(f"{data}: it is not empty, and nothing is overwritten: name a new folder")
        data.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".epidverify-", dir=data.resolve().parent) as scratch:
            staged = DataFolder(Path(scratch, "data"))
            staged.root.mkdir(0o700)
            try:
                _unpack(archive, staged.root)
                contents = _contents(staged.database, staged, archive)
                with closing(sqlite3.connect(staged.database)) as database, database:
                    database.execute("DELETE FROM logins")
            except (zipfile.BadZipFile, zlib.error, sqlite3.Error, EOFError, KeyError, ValueError) as error:
                raise InputError(f"{archive}: it is damaged, or is not a backup by epidverify") from error
            flush_all(staged.root)
            if data.exists():
                data.resolve().rmdir()
            move_flushed(staged.root, data.resolve())
    return contents


def _unpack(archive: Path, root: Path) -> None:
    with zipfile.ZipFile(archive) as packed:
        if json.loads(packed.read(_MANIFEST))["format_version"] != _FORMAT_VERSION:
            raise InputError(f"{archive}: it is from a later epidverify: upgrade to restore it")
        packed.extractall(root)
    (root / _MANIFEST).unlink()


def _contents(database: Path, folder: DataFolder, name: Path) -> Contents:
    with closing(sqlite3.connect(database)) as connection:
        if connection.execute("PRAGMA integrity_check").fetchone() != ("ok",):
            raise InputError(f"{name}: its database is damaged")
        files = connection.execute("SELECT id, sha256 FROM files WHERE kind != 'ignored'").fetchall()
    return Contents(len(files), tuple(number for number, sha256 in files if not folder.is_intact(sha256)))
