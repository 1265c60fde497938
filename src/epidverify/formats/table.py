"""Tables that people type or save from a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from epidverify.core.errors import InputError
from epidverify.formats.files import InputFile

MOST_BYTES = 5 * 2**20
_MOST_TITLE_LINES = 20
_UNREAD_COLUMNS = ("remarks", "comment", "notes")
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class Row:
    """`decimal_mark` is the one that the table uses, or "" where it does not show which."""

    file: str
    line: int
    cells: Mapping[str, str]
    decimal_mark: str

    def text(self, name: str) -> str:
        """The cell without its outer spaces; "" for an optional column that is empty or absent."""
        return self.cells.get(name, "")

    def number(self, name: str) -> float:
        written = self.text(name).replace("−", "-")
        if not _NUMBER.fullmatch(written) or not math.isfinite(value := float(written.replace(",", "."))):
            raise self.error(f"{name} is {written[:40]!r}: write a plain number, with no unit or grouping")
        if _MAYBE_THOUSANDS.fullmatch(written) and written[-4] != self.decimal_mark:
            raise self.error(
                f"{name} is {written}, which may be {value:g} or {value * 1000:.0f}: "
                "write it with no grouping, or with a fourth decimal"
            )
        return value

    def error(self, cause: str) -> InputError:
        """An error to raise, which names the file and this line."""
        return InputError(f"{self.file}, line {self.line}: {cause}")


def read_table(path: Path | InputFile, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The rows under the header, which is the first line that names every required column.

    Titles above the header, empty rows and rows that start with # are passed over. Column names match
    whatever their case, spaces and punctuation: `Field X (mm)` is `field_x_mm`.
    """
    file = path if isinstance(path, InputFile) else InputFile(path)
    try:
        content = file.read(MOST_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file.name}: not UTF-8 text: save it as CSV UTF-8") from None
    lines = io.StringIO(content, newline=None).readlines()
    try:
        start, separator = _find_header(file.name, lines, required)
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        header, *body = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{file.name}: not a readable table ({error}): check its quotation marks") from None
    columns = _columns(file.name, header[1], [*required, *optional, *_UNREAD_COLUMNS])
    body = [(line, cells) for line, cells in body if any(cells) and not cells[0].startswith("#")]
    if not body:
        raise InputError(f"{file.name}: the table has no rows under its header")
    mark = _decimal_mark([cell for _, cells in body for cell in cells], separator)
    rows = []
    for line, cells in body:
        named = {columns[index]: cell for index, cell in enumerate(cells) if index in columns}
        row = Row(file.name, line, named, mark)
        if any(cell and index not in columns for index, cell in enumerate(cells)):
            raise row.error(
                "there is a value under no column's name: remove it or, "
                "if numbers have a decimal comma, separate the columns with semicolons"
            )
        if len(cells) <= max(columns) and separator == ",":
            # With a cell left out, a decimal comma would shift the others into the wrong columns unseen.
            raise row.error(f"it has {len(cells)} of {max(columns) + 1} cells: keep the commas of empty ones")
        if empty := [name for name in required if not row.text(name)]:
            raise row.error(f"{empty[0]} is empty: fill it in, or remove the row")
        rows.append(row)
    return rows


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _find_header(name: str, lines: Sequence[str], required: Sequence[str]) -> tuple[int, str]:
    wanted = {_key(column): column for column in required}
    closest = list(required)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    for index in filled[: _MOST_TITLE_LINES + 1]:
        for separator in _SEPARATORS:
            keys = {_key(cell) for cell in lines[index].split(separator)}
            absent = [column for key, column in wanted.items() if key not in keys]
            if not absent:
                return index, separator
            closest = min(closest, absent, key=len)
    raise InputError(
        f"{name}: there is no column {closest[0]}: start the table with the line {','.join(required)}"
    )


def _columns(name: str, header: Sequence[str], known: Sequence[str]) -> dict[int, str]:
    by_key = {_key(column): column for column in known}
    columns: dict[int, str] = {}
    for index, cell in enumerate(header):
        if not cell:
            continue
        column = by_key.get(_key(cell))
        if column is None:
            raise InputError(f"{name}: unknown column {cell[:40]!r}: the columns are {', '.join(known)}")
        if column in columns.values():
            raise InputError(f"{name}: there are two columns {column}: remove one")
        columns[index] = column
    return columns


def _decimal_mark(cells: Sequence[str], separator: str) -> str:
    """1,234 and 1.234 could each be a thousand; other numbers, or else the separator, settle it."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    plain = [number for number in numbers if not _MAYBE_THOUSANDS.fullmatch(number)]
    shown = {mark for mark in ".," if any(mark in number for number in plain)}
    if shown:
        return shown.pop() if len(shown) == 1 else ""
    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    return "," if separator == ";" else "."
