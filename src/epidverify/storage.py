"""Writes that either happen whole or leave nothing behind."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from epidverify.core.errors import InputError


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` only once the block has written them all.

    Each file is replaced atomically, and other files in `folder` stay.
    """
    folder = folder.resolve()
    # Staging on the target's own file system keeps the moves atomic.
    nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
    stage = nearest_existing / f".epidverify-{uuid.uuid4().hex}"
    try:
        stage.mkdir()
        yield stage
        for file in sorted(path for path in stage.rglob("*") if path.is_file()):
            target = folder / file.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    except OSError as error:
        raise InputError(f"{folder}: cannot write there: {error.strerror}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
