"""Listing the members of zip, tar and compressed files, and opening one without listing them again."""

import bz2
import gzip
import io
import lzma
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Literal, cast

from epidverify.formats import limits

Packing = Literal["zip", "tar", "gzip", "bzip2", "xz"]

_MARKS: dict[Packing, tuple[bytes, ...]] = {
    "zip": (b"PK\x03\x04", b"PK\x05\x06"),
    "gzip": (b"\x1f\x8b\x08",),
    "bzip2": tuple(b"BZh%d" % level for level in range(1, 10)),
    "xz": (b"\xfd7zXZ\x00",),
}
_UNREAD_MARKS = {
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"Rar!\x1a\x07": "RAR",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\x04\x22\x4d\x18": "LZ4",
    b"MSCF\x00\x00\x00\x00": "cabinet",
    b"PK\x07\x08": "split zip",
    b"\x5d\x00\x00\x80\x00": "LZMA",
    b"LZIP\x01": "lzip",
    b"\x89LZO\x00": "lzop",
    b"\x1f\x9d\x90": "compress",
    b"MSWIM\x00": "WIM",
}
_DECOMPRESSORS: dict[Packing, Callable[[IO[bytes]], object]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}
# Endings by which an archive is known when its first bytes are lost, or say nothing, as a disc image's do.
SUFFIXES = (
    *(".zip", ".zipx", ".tar", ".tgz", ".taz", ".tbz", ".tbz2", ".tb2", ".txz", ".tlz", ".tzst", ".cpio"),
    *(".gz", ".bz2", ".xz", ".lzma", ".lz", ".lz4", ".lzo", ".z", ".zst", ".zstd", ".br"),
    *(
        ".7z",
        ".rar",
        ".cab",
        ".arj",
        ".lzh",
        ".ace",
        ".sit",
        ".sitx",
        ".iso",
        ".dmg",
        ".wim",
        ".vhd",
        ".vhdx",
    ),
)
_PROGRAM_MARKS = (b"MZ", b"\x7fELF", b"#!")
# A self-extracting archive follows its program, whose sections are padded to whole blocks.
_PROGRAM_BYTES, _PROGRAM_BLOCK_BYTES = 4 * limits.MIB, 512
_SELF_EXTRACTING = ("7z", "RAR")
# Signature, and the lengths of the name and the extra field (PKWARE's APPNOTE, 4.3.7).
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")
_TAR_PADDING_BYTES = 16 * limits.MIB
# zipfile raises ValueError for a damaged offset or name, and NotImplementedError for a later version.
READ_ERRORS = (
    *(OSError, EOFError, RuntimeError, ValueError, OverflowError, struct.error),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
)


class UnsupportedPacking(Exception):
    """An archive or a member is whole, but packed in a way that is not read."""


@dataclass(frozen=True)
class Member:
    """A file's place in its archive. What gzip, bzip2 or xz packed has no name, and its size is unknown.

    `refusal` says why the member cannot be opened, if so.
    """

    name: str
    packing: Packing
    offset: int = 0
    size: int | None = None
    packed_size: int = 0
    zip_method: int = zipfile.ZIP_STORED
    zip_crc: int = 0
    refusal: str = ""


def packing_of(head: bytes) -> Packing | None:
    """How a file is packed, by its first bytes. Raises UnsupportedPacking for other kinds of archive."""
    # A DICOM preamble may hold anything.
    if head[128:132] == b"DICM":
        return None
    for mark, name in _UNREAD_MARKS.items():
        if head.startswith(mark):
            raise UnsupportedPacking(f"{name} archives are not read")
    for packing, marks in _MARKS.items():
        if head.startswith(marks):
            return packing
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return None
    return "tar"


def packing_after_program(head: bytes, stream: IO[bytes]) -> Packing | None:
    """As `packing_of`, for a self-extracting archive. A viewer that lies beside the images is none."""
    if not head.startswith(_PROGRAM_MARKS) or head[128:132] == b"DICM":
        return None
    stream.seek(0)
    program = stream.read(_PROGRAM_BYTES)
    for start in range(0, len(program), _PROGRAM_BLOCK_BYTES):
        if program.startswith(_MARKS["zip"][0], start):
            return "zip"
        for mark, name in _UNREAD_MARKS.items():
            if name in _SELF_EXTRACTING and program.startswith(mark, start):
                raise UnsupportedPacking(f"self-extracting {name} archives are not read")
    return "zip" if zipfile.is_zipfile(stream) else None


def members_of(stream: IO[bytes], packing: Packing) -> Iterator[Member]:
    """The files in an archive. Raises one of READ_ERRORS if any part of its list may be lost."""
    stream.seek(0)
    if packing == "zip":
        yield from _zip_members(stream)
    elif packing == "tar":
        yield from _tar_members(stream)
    else:
        yield Member("", packing)


def _zip_members(stream: IO[bytes]) -> Iterator[Member]:
    starts_with_member = stream.read(4) == _MARKS["zip"][0]
    with zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
    # In a zip that is cut short, zipfile can find the directory of a zip inside it, and list only that.
    if starts_with_member and not any(entry.header_offset == 0 for entry in entries):
        raise zipfile.BadZipFile("the directory lacks the first member")
    for entry in entries:
        refusal = ""
        if entry.flag_bits & 1:
            refusal = "it has a password"
        elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # zipfile unpacks the other methods with no bound on memory.
            refusal = "not packed with deflate"
        if not entry.filename.endswith("/"):
            yield Member(
                name=entry.filename,
                packing="zip",
                offset=entry.header_offset,
                size=entry.file_size,
                packed_size=entry.compress_size,
                zip_method=entry.compress_type,
                zip_crc=entry.CRC,
                refusal=refusal,
            )


def _tar_members(stream: IO[bytes]) -> Iterator[Member]:
    names, links = set(), {}
    with tarfile.open(fileobj=stream, mode="r:", errors="replace") as archive:
        for entry in archive:
            name = posixpath.normpath(entry.name)
            names.add(name)
            if entry.size < 0:
                raise tarfile.ReadError("a negative size")
            if entry.issym():
                links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), entry.linkname))
            elif not (entry.isdir() or entry.islnk() or entry.isdev()):
                refusal = (
                    "" if entry.isfile() and not entry.issparse() else "it is not packed as a plain file"
                )
                yield Member(name, "tar", entry.offset_data, entry.size, refusal=refusal)
        stream.seek(archive.offset)
    # tarfile takes a damaged or missing header for the end. The real end is marked by zeros alone.
    end = stream.read(_TAR_PADDING_BYTES)
    if not tarfile.BLOCKSIZE <= len(end) < _TAR_PADDING_BYTES or end.strip(b"\0"):
        raise tarfile.ReadError("the end of the archive is not marked")
    for name, target in links.items():
        if target not in names:
            yield Member(name, "tar", refusal="it is a link to a file outside the archive")


def open_member(archive: IO[bytes], member: Member) -> IO[bytes]:
    """A member's content, as a stream that is valid while `archive` is open."""
    if member.refusal:
        raise UnsupportedPacking(member.refusal)
    archive.seek(member.offset)
    if member.packing == "tar":

        def read(start: int, stop: int) -> bytes:
            archive.seek(member.offset + start)
            return archive.read(stop - start)

        return ranged_stream(read, member.size or 0)
    if member.packing != "zip":
        return cast(IO[bytes], _DECOMPRESSORS[member.packing](archive))
    # ZipFile.open would need the whole directory read again, for each of thousands of members.
    mark, name_bytes, extra_bytes = _ZIP_LOCAL_HEADER.unpack(archive.read(_ZIP_LOCAL_HEADER.size))
    if mark != _MARKS["zip"][0]:
        raise zipfile.BadZipFile("a member's header is damaged")
    archive.seek(name_bytes + extra_bytes, io.SEEK_CUR)
    entry = zipfile.ZipInfo(member.name)
    entry.compress_type, entry.CRC = member.zip_method, member.zip_crc
    entry.compress_size, entry.file_size = member.packed_size, member.size or 0
    return cast(IO[bytes], zipfile.ZipExtFile(archive, "r", entry))


def ranged_stream(read: Callable[[int, int], bytes], size: int) -> IO[bytes]:
    """A stream with a position of its own over `size` bytes, which `read(start, stop)` fetches."""
    return io.BufferedReader(_Ranged(read, size))


class _Ranged(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the start")
        self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self._read(
            self._position, max(min(self._position + len(buffer), self._size), self._position)
        )
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
