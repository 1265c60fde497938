"""Writes that either happen whole or leave nothing behind."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from epidverify.core.errors import InputError

_STAGE_OR_ITS_LOCK = re.compile(r"(\.epidverify-[0-9a-f]+)(\.lock)?")


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` only once the block has written them all.

    Each file is replaced atomically, and other files in `folder` stay.
    """
    folder = folder.resolve()
    with scratch_folder(folder) as stage:
        yield stage
        for file in sorted(path for path in stage.rglob("*") if path.is_file()):
            target = folder / file.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder, from which files move atomically into `folder`, and remove it after."""
    folder = folder.resolve()
    try:
        clear_abandoned_stages(folder)
        # Staging on the target's own file system keeps the moves atomic.
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        stage = nearest_existing / f".epidverify-{uuid.uuid4().hex}"
        with _stage_held(stage):
            stage.mkdir()
            yield stage
    except OSError as error:
        raise InputError(f"{folder}: cannot write there: {error.strerror}") from error


def clear_abandoned_stages(folder: Path) -> None:
    """Remove what killed runs had staged for `folder`, which lies in a parent if `folder` was new then."""
    folder = folder.resolve()
    for place in (folder, *folder.parents):
        names = []
        with suppress(OSError):
            names = os.listdir(place)  # noqa: PTH208  (a Path for each of a large folder's names is slow)
        for stage in {found[1] for found in map(_STAGE_OR_ITS_LOCK.fullmatch, names) if found}:
            # A live run's lock times out, and another user's cannot be opened.
            with suppress(OSError), _stage_held(place / stage, wait=False):
                pass


@contextmanager
def _stage_held(stage: Path, wait: bool = True) -> Iterator[None]:
    with locked(stage.with_name(f"{stage.name}.lock"), wait):
        try:
            yield
        finally:
            shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def locked(file: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes and threads out of the block. A killed process's lock is free at once.

    The file exists only meanwhile. Without `wait`, a lock that is taken raises TimeoutError.
    """
    from filelock import FileLock

    with FileLock(file, blocking=wait):
        try:
            yield
        finally:
            # filelock gives a waiter a new file. Windows refuses this, and filelock removes it there.
            with suppress(OSError):
                file.unlink()
