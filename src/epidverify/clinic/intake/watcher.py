"""The watched folder. It is only read: its files stay where they were put."""

import hashlib
import os
import time
from pathlib import Path

from sqlalchemy import select

from epidverify.clinic.intake.files import Origin, take_path
from epidverify.clinic.review.actions import set_aside
from epidverify.clinic.store.database import Store, count
from epidverify.clinic.store.tables import UNUSED_KINDS, File, Seen
from epidverify.core.errors import InputError
from epidverify.formats.files import list_files

SOURCE = "the watched folder"
# After this, a file of the same name is another export, not the rest of a copy.
_LONGEST_STALL_S = 3600


class Watcher:
    """A file is taken once it has stayed the same for `settle_s`, and again whenever it changes."""

    def __init__(self, store: Store, folder: Path, settle_s: float = 3.0) -> None:
        self._store, self._folder, self._settle_s = store, folder, settle_s
        self._changing: dict[str, tuple[str, float]] = {}
        with store.reading() as session:
            self._taken = {seen.path_sha256: seen.stamp for seen in session.scalars(select(Seen))}

    def scan(self) -> None:
        """What cannot be read is shown on every page, and tried again at the next scan."""
        failures, paths = [], []
        try:
            paths = list_files([self._folder])
        except InputError as error:
            failures.append(str(error))
        for path in paths:
            try:
                self._look_at(path)
            except InputError as error:
                failures.append(str(error))
        if failures:
            self._store.troubles["watched files"] = f"The watched folder may hold a delivery. {failures[0]}"
        else:
            self._store.troubles.pop("watched files", None)

    def _look_at(self, path: Path) -> None:
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        key = hashlib.sha256(os.fsencode(path)).hexdigest()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if self._taken.get(key) == stamp:
            return
        if self._changing.get(key, ("",))[0] != stamp:
            self._changing[key] = (stamp, time.monotonic())
        elif time.monotonic() - self._changing[key][1] >= self._settle_s:
            self._take(path, key, stamp)
            self._taken[key] = self._changing.pop(key)[0]

    def _take(self, path: Path, key: str, stamp: str) -> None:
        name = os.fsencode(path.name).decode(errors="replace")
        receipts = list(take_path(self._store, path, name, Origin(SOURCE)))
        with self._store.reading() as session:
            before = session.scalar(select(File).join(Seen).where(Seen.path_sha256 == key))
            # Two empty files are one stored file, and the other may never be finished.
            alone = before is not None and count(session, Seen, Seen.file_id == before.id) == 1
        if (
            before
            and alone
            and before.kind not in UNUSED_KINDS
            and before.id not in [receipt.file_id for receipt in receipts]
        ):
            self._drop_if_unfinished(before, path)
        with self._store.writing() as session:
            seen = session.scalar(select(Seen).filter_by(path_sha256=key)) or Seen(path_sha256=key)
            seen.stamp, seen.file_id = stamp, next((r.file_id for r in receipts[-1:] if r.problem), None)
            session.add(seen)

    def _drop_if_unfinished(self, unreadable: File, path: Path) -> None:
        """A copy that stalled was taken for a damaged file, and is the beginning of what is there now."""
        is_old = time.time() - unreadable.received_at > _LONGEST_STALL_S
        if is_old or unreadable.aside or unreadable.source != SOURCE:
            return
        beginning = self._store.folder.file(unreadable.sha256).read_bytes().rstrip(b"\0")
        with path.open("rb") as stream:
            if stream.read(len(beginning)) == beginning:
                set_aside(self._store, unreadable.id, "it was an unfinished copy", "")
