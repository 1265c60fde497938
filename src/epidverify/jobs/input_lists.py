"""The plain list of inputs that a plan's result rests on. A batch resumes a plan whose list is unchanged."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

import epidverify
from epidverify.core.errors import InputError
from epidverify.core.source import SourceFile
from epidverify.formats.files import list_files
from epidverify.match import PlanMatch
from epidverify.match.logged import LoggedBeam
from epidverify.report.folder import is_report

RECEIPT = ".receipt"
_NUMERICS = ("numba", "numpy", "onnxruntime", "pydicom", "scipy")


def program_inputs(machine: Path) -> list[str]:
    """The software and the trained models. A worker loads its own, and must find the same."""
    return [f"software {software()}", *files_under([machine / "models"])]


def match_inputs(match: PlanMatch) -> Iterator[str]:
    """The plan, each image and log with the beam and delivery that it went to, and what matching said."""
    yield source_line("plan", match.plan.source)
    for beam in match.beams:
        yield f"beam {beam.beam.number}: {beam.method} {beam.margin} {beam.checks} {beam.notes}"
        for place, delivery in enumerate((*beam.earlier, *filter(None, [beam.latest]))):
            for position, parts in enumerate(delivery.positions):
                yield from (
                    source_line(f"image {place}.{position}", part.acquisition.source) for part in parts
                )
            yield from _log_lines(f"log {place}", delivery.logs)
        yield from _log_lines("other log", beam.other_logs)
    yield f"unused {match.unused} {match.extra_images} {match.extra_logs}"


def _log_lines(role: str, givings: Sequence[LoggedBeam]) -> Iterator[str]:
    for index, logged in enumerate(givings):
        yield from (f"{role}.{index} {part.log.facts} {part.placement}" for part in logged.parts)


def source_line(role: str, source: SourceFile) -> str:
    return f"{role} {source.name} {source.sha256}"


def files_under(paths: Sequence[Path]) -> list[str]:
    """Each file with its hash, but not what a batch writes: its reports may lie among its references."""
    files = list_files([path for path in paths if path.exists()])
    kept = sorted(file for file in files if not is_report(file) and file.suffix != RECEIPT)
    return [f"file {file} {file.exists() and file_sha256(file)}" for file in kept]


def key_of(inputs: Iterable[str]) -> str:
    return hashlib.sha256(repr(list(inputs)).encode()).hexdigest()


@cache
def software() -> str:
    """The package's own files count, since installs from a repository share their version."""
    package = Path(epidverify.__file__).parent
    own = sorted(file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    code = key_of(f"{file.relative_to(package).as_posix()} {file_sha256(file)}" for file in own)
    return " ".join([code, *map(metadata.version, _NUMERICS)])


def file_sha256(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}") from error
