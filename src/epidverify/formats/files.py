"""Files on disk and inside zip archives, behind one handle."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from epidverify.core.errors import InputError
from epidverify.formats import limits

HEAD_BYTES = 8192
# zipfile raises RuntimeError for a password, and ValueError for a damaged offset or name.
_READ_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class InputFile:
    """`members` leads through nested archives: each member's position in its archive, and its name."""

    path: Path
    members: tuple[tuple[int, str], ...] = ()

    @property
    def name(self) -> str:
        return "/".join([str(self.path), *(name for _, name in self.members)])

    def read(self, limit_bytes: int) -> bytes:
        try:
            with ExitStack() as stack:
                if self.path.exists() and not self.path.is_file():
                    raise InputError(f"{self.name}: this is not a file: name one file")
                size = self.path.stat().st_size
                stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
                for index, _ in self.members:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    member = archive.infolist()[index]
                    size, stream = member.file_size, stack.enter_context(archive.open(member))
                if size > limit_bytes:
                    raise InputError(
                        f"{self.name}: {size / limits.MIB:.0f} MiB is past the limit of "
                        f"{limit_bytes / limits.MIB:.0f} MiB for such a file"
                    )
                return stream.read(size)
        except (*_READ_ERRORS, IndexError) as error:
            raise InputError(_unreadable(self, error)) from error


def _unreadable(file: InputFile, error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{file.name}: cannot be read: {error.strerror}"
    return f"{file.name}: the archive is damaged or has a password: unpack it yourself, or make it again"


def _too_many_files(path: Path) -> InputError:
    return InputError(f"{path}: past the limit of {limits.FILES:,} files: name a smaller folder or archive")


def list_files(paths: Sequence[Path]) -> list[Path]:
    """Every regular file under the paths. Links are followed, each folder once."""
    files: list[Path] = []
    visited: set[Path] = set()

    def refuse(error: OSError) -> None:
        # A folder that cannot be listed may hold the latest delivery.
        raise InputError(f"{error.filename}: cannot be searched: {error.strerror}") from error

    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a forbidden or overlong path)
            raise InputError(f"{path}: there is no such file or folder")
        if not path.is_dir():
            files.append(path)
            continue
        for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
            subfolders.sort()
            if (real := Path(folder).resolve()) in visited:
                subfolders.clear()
                continue
            visited.add(real)
            files += (Path(folder, name) for name in sorted(names))
            if len(files) > limits.FILES:
                raise _too_many_files(path)
    # Opening a pipe or a device would hang. A broken link stays, to be reported.
    return [file for file in dict.fromkeys(files) if os.path.isfile(file) or not os.path.exists(file)]  # noqa: PTH110, PTH113


class Opener:
    """Reads the first bytes of files and of archives' members, and keeps count against the limits."""

    def __init__(self) -> None:
        self._members = 0
        self._unpacked_bytes = 0

    def heads(self, path: Path) -> Iterator[tuple[InputFile, bytes | InputError]]:
        file = InputFile(path)
        try:
            with path.open("rb") as stream:
                yield from self._heads(file, stream)
        except _READ_ERRORS as error:
            yield file, InputError(_unreadable(file, error))

    def _heads(self, file: InputFile, stream: IO[bytes]) -> Iterator[tuple[InputFile, bytes | InputError]]:
        head = stream.read(HEAD_BYTES)
        if not head.startswith(b"PK\x03\x04") or head[128:132] == b"DICM":
            yield file, head
            return
        if len(file.members) >= limits.ZIP_DEPTH:
            raise InputError(f"{file.name}: past the limit of {limits.ZIP_DEPTH} nested archives: unpack it")
        with zipfile.ZipFile(stream) as archive:
            self._count(file, archive.infolist())
            for index, member in enumerate(archive.infolist()):
                if member.is_dir():
                    continue
                inner = InputFile(file.path, (*file.members, (index, member.filename)))
                # zipfile unpacks the other methods with no bound on memory.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    yield inner, InputError(f"{inner.name}: not packed with deflate: unpack it yourself")
                    continue
                try:
                    with archive.open(member) as inner_stream:
                        yield from self._heads(inner, inner_stream)
                except _READ_ERRORS as error:
                    yield inner, InputError(_unreadable(inner, error))

    def _count(self, file: InputFile, members: list[zipfile.ZipInfo]) -> None:
        self._members += len(members)
        self._unpacked_bytes += sum(member.file_size for member in members)
        if self._members > limits.FILES:
            raise _too_many_files(file.path)
        if self._unpacked_bytes > limits.ZIP_BYTES:
            raise InputError(
                f"{file.name}: unpacks to more than the limit of {limits.ZIP_BYTES // limits.MIB:,} MiB: "
                "pack only the plans and images"
            )
