"""Hashes of everything that a result rests on, by which a batch knows what it need not do again."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache
from importlib import metadata
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType

import numpy as np

import epidverify
from epidverify.core.errors import InputError
from epidverify.formats.files import list_files
from epidverify.report.folder import is_report

RECEIPT = ".receipt"
_NUMERICS = ("numba", "numpy", "onnxruntime", "pydicom", "scipy")


class Fingerprints:
    """Takes an object apart as it would be for sending, so a field that is added later counts by itself.

    With `read_paths`, a path stands for its name and all that lies under it. Otherwise it is only a name.
    Objects must not change while this is in use, since a part that several share is hashed once.
    """

    def __init__(self, read_paths: bool = False) -> None:
        self._read_paths = read_paths
        self._known: dict[int, tuple[object, str]] = {}

    def of(self, value: object) -> str:
        if value is None or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        if id(value) not in self._known:
            parts = (type(value).__qualname__, *self._parts(value))
            # Keeping the object keeps its id from being used again.
            self._known[id(value)] = value, hashlib.sha256(repr(parts).encode()).hexdigest()
        return self._known[id(value)][1]

    def _parts(self, value: object) -> Sequence[str]:
        if isinstance(value, PurePath):
            return [value.as_posix(), *([contents_of(Path(value))] if self._read_paths else [])]
        if isinstance(value, np.ndarray):
            return [f"{value.dtype}{value.shape}", hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, Mapping):
            return sorted(f"{self.of(key)}: {self.of(item)}" for key, item in value.items())
        if isinstance(value, Set):
            return sorted(map(self.of, value))
        if isinstance(value, list | tuple | Iterator):
            return [self.of(item) for item in value]
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            if "<" in value.__qualname__:
                raise TypeError(f"what {value.__qualname__} depends on cannot be known")
            return [f"{value.__module__}.{value.__qualname__}"]
        return [self.of(value.__reduce_ex__(4))]


def contents_of(path: Path) -> str:
    """The hash of the names and bytes of all files under the path, which may be missing.

    What a batch writes is left out, as its reports may lie among its references.
    """
    files = list_files([path]) if path.exists() else []
    return _digest(path, [file for file in files if not is_report(file) and file.suffix != RECEIPT])


@cache
def software() -> str:
    """The package's own files count, since installs from a repository share their version."""
    package = Path(epidverify.__file__).parent
    own = [file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    return " ".join([_digest(package, own), *map(metadata.version, _NUMERICS)])


def file_sha256(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}") from error


def _digest(root: Path, files: Sequence[Path]) -> str:
    hashes = sorted(
        (file.relative_to(root).as_posix(), file.exists() and file_sha256(file)) for file in files
    )
    return hashlib.sha256(repr(hashes).encode()).hexdigest()
