"""Files on disk and inside archives, behind one handle."""

import mmap
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO

from epidverify.core.errors import InputError
from epidverify.formats import limits
from epidverify.formats.archives import (
    READ_ERRORS,
    Member,
    UnsupportedPacking,
    members_of,
    open_member,
    packing_after_program,
    packing_of,
    ranged_stream,
)

HEAD_BYTES = 8192
_UNREADABLE = (*READ_ERRORS, UnsupportedPacking)
# Each archive may be compressed as a whole too, as a tar.gz is.
_MOST_LAYERS = 2 * limits.ZIP_DEPTH


@dataclass(frozen=True)
class InputFile:
    """A file that can be read. `members` leads from the file at `path` through nested archives.

    `path` stays as the user typed it, since results show it. A worker finds it from `typed_in`.
    """

    path: Path
    members: tuple[Member, ...] = ()
    typed_in: Path = field(default_factory=Path.cwd)

    @property
    def location(self) -> Path:
        return self.typed_in / self.path

    @property
    def name(self) -> str:
        return "/".join([str(self.path), *(member.name for member in self.members if member.name)])

    def unpacked_name(self, name_on_disk: str | None = None) -> str:
        """The name without folders that unpacking would give it: `RI.dcm` for what `RI.dcm.gz` holds."""
        name = self.path.name if name_on_disk is None else name_on_disk
        for member in self.members:
            name = re.sub(r"(?i)\.tgz$", ".tar.gz", name)
            name = PurePosixPath(member.name).name if member.name else PurePosixPath(name).stem
        return name

    def head(self) -> bytes:
        """The first bytes, by which a file is recognised."""
        try:
            with _opened(self) as stream:
                return stream.read(HEAD_BYTES)
        except _UNREADABLE as error:
            raise _unreadable(self, error) from error

    def read(self, limit_bytes: int) -> bytes:
        try:
            if self.location.exists() and not self.location.is_file():
                raise InputError(f"{self.name}: this is not a file: name one file")
            size = self.members[-1].size if self.members else self.location.stat().st_size
            if size is None or size <= limit_bytes:
                with _opened(self) as stream:
                    content = stream.read((limit_bytes if size is None else size) + 1)
                if len(content) <= limit_bytes:
                    return content
        except _UNREADABLE as error:
            raise _unreadable(self, error) from error
        amount = "it" if size is None else f"{size / limits.MIB:.0f} MiB"
        raise InputError(
            f"{self.name}: {amount} is past the limit of {limit_bytes / limits.MIB:.0f} MiB for such a file"
        )


@contextmanager
def _opened(file: InputFile) -> Iterator[IO[bytes]]:
    if not file.members:
        with file.location.open("rb") as stream:
            yield stream
        return
    with (
        _opened_archive(replace(file, members=file.members[:-1])) as archive,
        open_member(archive, file.members[-1]) as stream,
    ):
        yield stream


def _opened_archive(file: InputFile) -> IO[bytes]:
    """The archive as a stream in which any member can be reached without unpacking those before it."""
    if not file.members:
        return file.location.open("rb")
    status = file.location.stat()
    copy = _unpacked_copy(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return ranged_stream(lambda start, stop: copy[start:stop], len(copy))


@lru_cache(maxsize=_MOST_LAYERS)
def _unpacked_copy(file: InputFile, stamp: object) -> mmap.mmap:
    """An inner archive, in a temporary file that the system removes however the process ends."""
    with _opened(file) as stream, tempfile.TemporaryFile() as copy:
        while block := stream.read(limits.MIB):
            copy.write(block)
            if copy.tell() > limits.ZIP_BYTES:
                raise _too_large(file)
        copy.flush()
        return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)


def drop_unpacked_copies() -> None:
    """Free the disk space that inner archives take. A process that runs for months calls this."""
    _unpacked_copy.cache_clear()


def _check_stray_member(file: InputFile, stream: IO[bytes]) -> None:
    """A damaged image unpacks to what looks like a stray file. Only the checksum at its end tells."""
    if file.members and file.members[-1].packing != "tar":
        largest = limits.FILE_BYTES["image"]
        if (file.members[-1].size or 0) <= largest:
            for _ in range(largest // limits.MIB):
                if not stream.read(limits.MIB):
                    return


def _unreadable(file: InputFile, error: Exception) -> InputError:
    if isinstance(error, UnsupportedPacking):
        return InputError(f"{file.name}: {error}: unpack it yourself")
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"{file.name}: cannot be read: {error.strerror}")
    return InputError(f"{file.name}: the archive is damaged or cut short: make it again, or remove it")


def _too_many_files(path: Path) -> InputError:
    return InputError(f"{path}: past the limit of {limits.FILES:,} files: name a smaller folder or archive")


def _too_large(file: InputFile) -> InputError:
    return InputError(
        f"{file.name}: unpacks to more than the limit of {limits.ZIP_BYTES // limits.MIB:,} MiB: "
        "pack only the plans and images"
    )


def list_files(paths: Sequence[Path]) -> list[Path]:
    """Every regular file under the paths. Links are followed, each folder once."""
    files: list[Path] = []
    visited: set[str] = set()
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a forbidden or overlong path)
            raise InputError(f"{path}: there is no such file or folder")
        for file in _files_under(path, visited) if path.is_dir() else [path]:
            files.append(file)
            if len(files) > limits.FILES:
                raise _too_many_files(path)
    # Opening a pipe or a device would hang. A broken link stays, to be reported.
    return [file for file in dict.fromkeys(files) if os.path.isfile(file) or not os.path.exists(file)]  # noqa: PTH110, PTH113


def _files_under(top: Path, visited: set[str]) -> Iterator[Path]:
    """Depth first and in order of name. os.walk recurses in Python 3.11, and fails 1,000 folders deep."""
    waiting = [(str(top), os.path.realpath(top))]
    while waiting:
        folder, real = waiting.pop()
        if real in visited:
            continue
        visited.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
            subfolders = {entry.path: _real_path(entry, real) for entry in entries if _is_folder(entry)}
        except OSError as error:
            # A folder that cannot be listed may hold the latest delivery.
            raise InputError(f"{folder}: cannot be searched: {error.strerror}") from error
        yield from (Path(entry.path) for entry in entries if entry.path not in subfolders)
        waiting += reversed(subfolders.items())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """`is_dir` raises for a link that loops, which is to be reported as a file."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _real_path(entry: os.DirEntry[str], real_parent: str) -> str:
    """Resolving a path takes a look at each of its folders, so only links and junctions are resolved."""
    is_link = entry.is_symlink() or getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", False)
    return os.path.realpath(entry) if is_link else os.path.join(real_parent, entry.name)  # noqa: PTH118


class Opener:
    """Reads the first bytes of files and of archives' members, and keeps count against the limits."""

    def __init__(self) -> None:
        self._members = 0
        self._unpacked_bytes = 0

    def heads(self, path: Path) -> Iterator[tuple[InputFile, bytes | InputError]]:
        """Each file's first bytes, or why it cannot be read. An empty archive comes back as a file."""
        return self._heads(InputFile(path))

    def _heads(self, file: InputFile) -> Iterator[tuple[InputFile, bytes | InputError]]:
        try:
            with _opened(file) as stream:
                head = stream.read(HEAD_BYTES)
                packing = packing_of(head) or packing_after_program(head, stream)
                members = self._counted(file, members_of(stream, packing)) if packing else []
                if not packing and head[128:132] != b"DICM":
                    _check_stray_member(file, stream)
            if members:
                # A failure to unpack is the archive's, and is not to be met again by each member.
                _opened_archive(file).close()
        except _UNREADABLE as error:
            yield file, _unreadable(file, error)
            return
        if not members:
            yield file, head
        for member in members:
            yield from self._heads(replace(file, members=(*file.members, member)))

    def _counted(self, file: InputFile, members: Iterator[Member]) -> list[Member]:
        counted = []
        depth = sum(bool(member.name) for member in file.members)
        for member in members:
            if depth + bool(member.name) > limits.ZIP_DEPTH or len(file.members) > _MOST_LAYERS:
                raise InputError(
                    f"{file.name}: past the limit of {limits.ZIP_DEPTH} nested archives: unpack it"
                )
            counted.append(member)
            self._members += 1
            self._unpacked_bytes += member.size or 0
            if self._members > limits.FILES:
                raise _too_many_files(file.path)
            if self._unpacked_bytes > limits.ZIP_BYTES:
                raise _too_large(file)
        return counted
