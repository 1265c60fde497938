"""Finding a command's input, with the tables that the user typed for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

from epidverify.core.errors import InputError
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import Inventory, discover
from epidverify.formats.files import InputFile
from epidverify.formats.options import ReadOptions, entry_for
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
    paths: Sequence[Path],
    options: ReadOptions,
    progress: Progress = silent,
    sharing_table: Sequence[Path] = (),
) -> tuple[Inventory, ReadOptions]:
    """What the paths hold, and the options that it was read with.

    Unless the options hold a table of scale factors, each `scale-factors.csv` serves the images beside it.
    Every row must name an image. In the options' table, that may also be one under `sharing_table`.
    """
    inventory, read = find_further_inputs(paths, options, progress)
    if unused := _unused_rows(options.scale_factors, inventory, paths):
        others = discover(sharing_table, options)
        _refuse_any(unused & _unused_rows(options.scale_factors, others, sharing_table), "")
    return inventory, read


def find_further_inputs(
    paths: Sequence[Path], options: ReadOptions, progress: Progress = silent
) -> tuple[Inventory, ReadOptions]:
    """As `find_inputs`, for paths that it was given as `sharing_table`: it has checked the options' table."""
    inventory = discover(paths, options, progress)
    tables: dict[str, dict[str, float]] = {}
    for file in () if options.scale_factors else (*inventory.strays, *_files_beside(paths)):
        place = PurePosixPath(file.name.replace("\\", "/"))
        if place.name.casefold() == SCALE_TABLE_NAME:
            rows = read_scale_factors(file).items()
            tables[file.name] = {str(place.parent / name): value for name, value in rows}
    if not tables:
        return inventory, options
    options = replace(
        options, scale_factors={name: value for rows in tables.values() for name, value in rows.items()}
    )
    inventory = discover(paths, options, progress)
    for name, factors in tables.items():
        _refuse_any(_unused_rows(factors, inventory, paths), f"{name}: ")
    return inventory, options


def _files_beside(paths: Sequence[Path], pattern: str = "*.[cC][sS][vV]") -> list[InputFile]:
    """For images that were named one by one, so that their folder was not searched."""
    folders = dict.fromkeys(path.parent for path in paths if path.is_file())
    return [InputFile(file) for folder in folders for file in folder.glob(pattern)]


def _unused_rows(factors: Mapping[str, float], inventory: Inventory, paths: Sequence[Path]) -> set[str]:
    """The rows that name no image. A folder's table also lists images that this command was not given."""
    names = [image.acquisition.source.name for image in inventory.images]
    names += [problem.name for problem in inventory.problems] + [copy for copy, _ in inventory.duplicates]
    unused = set(factors).difference(entry_for(name, factors) for name in names)
    for pattern in ("*", "*/*") if unused else ():
        unused.difference_update(entry_for(file.name, factors) for file in _files_beside(paths, pattern))
    return unused


def _refuse_any(unused_rows: set[str], table: str) -> None:
    """The image that a mistyped row was meant for would take another factor, and so another dose."""
    if unused_rows:
        raise InputError(
            f"{table}the scale factor for {min(unused_rows)} names no image among the files: "
            "correct the name, or remove the row"
        )


def no_plan_error(paths: Sequence[Path], inventory: Inventory) -> InputError:
    if damaged := [problem for problem in inventory.problems if problem.kind in ("plan", "unknown")]:
        return InputError(str(damaged[0]))
    return InputError(
        f"{', '.join(map(str, paths)) or 'the inputs'}: there is no RT Plan: export the plan too"
    )
