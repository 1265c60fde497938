"""Finding a command's input, with the tables that the user typed for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

from epidverify.core.errors import InputError
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import Inventory, discover
from epidverify.formats.files import InputFile
from epidverify.formats.options import ReadOptions
from epidverify.formats.table import Row, read_table

SCALE_TABLE_NAME = "scale-factors.csv"
T = TypeVar("T")


def read_scale_factors(path: Path | InputFile) -> dict[str, float]:
    """Elekta's pixel scale factors, by file name."""

    def factor(row: Row) -> float:
        if (value := row.number("scale_factor")) <= 0:
            raise row.error(f"the scale factor is {value:g}: give a positive number")
        return value

    return _by_file(read_table(path, ["file", "scale_factor"]), factor)


def read_pairings(path: Path) -> dict[str, int]:
    """Beam numbers, by file name."""

    def beam(row: Row) -> int:
        if not (value := row.number("beam")).is_integer():
            raise row.error(f"beam is {value:g}: give the beam's number in the plan")
        return int(value)

    return _by_file(read_table(path, ["file", "beam"]), beam)


def _by_file(rows: Sequence[Row], value_of: Callable[[Row], T]) -> dict[str, T]:
    values: dict[str, T] = {}
    for row in rows:
        name, value = row.text("file").replace("\\", "/").casefold(), value_of(row)
        if values.setdefault(name, value) != value:
            raise row.error(f"{row.text('file')} is listed twice, with different values: remove one")
    return values


def find_inputs(
    paths: Sequence[Path], options: ReadOptions, progress: Progress = silent
) -> tuple[Inventory, ReadOptions]:
    """What the paths hold, and the options that it was read with.

    Unless the options hold a table of scale factors, each `scale-factors.csv` serves the images beside it.
    """
    inventory = discover(paths, options, progress)
    factors: dict[str, float] = {}
    for file in () if options.scale_factors else (*inventory.strays, *_tables_beside(paths)):
        place = PurePosixPath(file.name.replace("\\", "/"))
        if place.name.casefold() == SCALE_TABLE_NAME:
            factors |= {str(place.parent / name): value for name, value in read_scale_factors(file).items()}
    if not factors:
        return inventory, options
    options = replace(options, scale_factors=factors)
    return discover(paths, options, progress), options


def _tables_beside(paths: Sequence[Path]) -> list[InputFile]:
    """For images that were named one by one, so that their folder was not searched."""
    folders = dict.fromkeys(path.parent for path in paths if path.is_file())
    tables = (table for folder in folders for table in folder.glob("*.[cC][sS][vV]"))
    return [InputFile(table) for table in tables]


def no_plan_error(paths: Sequence[Path], inventory: Inventory) -> InputError:
    if damaged := [problem for problem in inventory.problems if problem.kind in ("plan", "unknown")]:
        return InputError(str(damaged[0]))
    return InputError(f"{', '.join(map(str, paths))}: there is no RT Plan: export the plan too")
