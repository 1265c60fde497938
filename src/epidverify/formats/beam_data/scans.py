"""What the readers of tank scans share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import BeamData, BrokenError, LeftOutError, Measurement

MOST_SCANS = 2000
_FEWEST_POINTS = 8


@dataclass
class Block:
    """One scan as it is written, and the line where it starts."""

    line: int
    header: dict[str, str] = field(default_factory=dict)
    rows: list[list[str]] = field(default_factory=list)

    def number(self, key: str, default: float | None = None) -> float:
        if self.header.get(key):
            return as_number(self.header[key], key)
        if default is None:
            raise BrokenError(f"{key} is missing")
        return default

    def columns(self, count: int) -> Floats:
        if len(self.rows) < _FEWEST_POINTS:
            raise BrokenError(f"it has only {len(self.rows)} points")
        if min(map(len, self.rows)) < count:
            raise BrokenError(f"a point has fewer than {count} numbers")
        return np.array([[as_number(cell, "a point") for cell in row[:count]] for row in self.rows]).T


def as_number(written: str, name: str) -> float:
    try:
        value = float(written.replace(",", "."))
    except ValueError:
        value = np.nan
    if not abs(value) < 1e12:
        raise BrokenError(f"{name} is {written[:30]!r}, which is not a usable number")
    return value


def ascending(position_mm: Floats, values: Floats) -> tuple[Floats, Floats]:
    """In order of position, with the mean of readings that share one."""
    if np.abs(position_mm).max() > 1000:
        raise BrokenError("a position lies more than 1000 mm from the axis or the surface")
    unique_mm, index, counts = np.unique(position_mm.round(3), return_inverse=True, return_counts=True)
    if len(unique_mm) < _FEWEST_POINTS or values.max() < 1e-20:
        raise BrokenError("its points do not make a curve")
    return unique_mm, np.bincount(index, values) / counts


def read_blocks(
    source: SourceFile, blocks: Sequence[Block], read: Callable[[SourceFile, Block], Measurement]
) -> BeamData:
    if not 1 <= len(blocks) <= MOST_SCANS:
        raise InputError(f"{source.name}: it holds {len(blocks)} scans: export 1 to {MOST_SCANS} in a file")
    measurements, notes = [], []
    for block in blocks:
        try:
            measurements.append(read(source, block))
        except LeftOutError as reason:
            notes.append(f"{source.name}: a scan was left out: {reason}")
        except BrokenError as error:
            raise InputError(
                f"{source.name}, the scan at line {block.line}: {error}: export it again, or remove it"
            ) from None
    return BeamData(tuple(measurements), tuple(dict.fromkeys(notes)))


def stripped_lines(content: bytes) -> Iterable[tuple[int, str]]:
    """Only names and comments can hold other characters than ASCII, and none of them is shown."""
    return enumerate(map(str.strip, content.decode("utf-8-sig", errors="replace").splitlines()), 1)


def cut_short(source: SourceFile) -> InputError:
    return InputError(f"{source.name}: the file is cut short or damaged: export it again")
