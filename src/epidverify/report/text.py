"""Users' text, made fit for a page, a terminal or a file's name."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from itertools import count

_LONGEST_PART = 32
# The zero-width non-joiner and joiner are part of the spelling in Persian and in Indian scripts.
JOINERS = frozenset("\u200c\u200d")
# The zero-width space and the marks of direction, which keyboards put into ordinary Thai and Arabic text.
_HINTS = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u061c"))


def printable(text: str) -> str:
    """Without the codes that steer a terminal or turn the direction of writing."""
    return "".join(
        c if c.isprintable() or c in JOINERS else " " if c.isspace() else "\ufffd"
        for c in text.translate(_HINTS)
    )


def is_right_to_left(letter: str) -> bool:
    return unicodedata.bidirectional(letter) in ("R", "AL", "AN")


def by_direction(text: str) -> Iterator[tuple[str, bool]]:
    """The text in parts, each with whether it runs from right to left.

    Such a part ends with its last letter or with a number just after that, and leaves out what follows.
    """
    classes = {"L": "l", "EN": "1", "NSM": "m", "BN": "m", "WS": " "}
    kinds = "".join(
        "r" if is_right_to_left(c) else classes.get(unicodedata.bidirectional(c), ".") for c in text
    )
    for part in re.finditer(r"(r(?:[^l]*r)?m*(?: ?1+(?![1l]|\.1))?)|[^r]+", kinds):
        yield text[part.start() : part.end()], part[1] is not None


def spreadsheet_cell(cell: object) -> object:
    """A spreadsheet runs what begins like a formula, and may split a cell at a semicolon or a tab."""
    if not isinstance(cell, str):
        return cell
    text = " ".join(printable(cell).replace(";", ",").split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def file_stem(prefix: str, *parts: object) -> str:
    """Safe on every file system. The prefix keeps it clear of names that Windows reserves, such as CON."""
    plain = (unicodedata.normalize("NFKD", str(part)).encode("ascii", "ignore").decode() for part in parts)
    safe = (re.sub(r"[^A-Za-z0-9]+", "-", part)[:_LONGEST_PART].strip("-") for part in plain)
    return "_".join([prefix, *filter(None, safe)])


def fingerprint(*identity: str) -> str:
    """Tells apart, in a file's name, things whose names differ only in what `file_stem` drops."""
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


class UniqueNames:
    """Numbers a name that was already given out, in whatever letter case."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, stem: str) -> str:
        names = (stem if index == 1 else f"{stem}_{index}" for index in count(1))
        name = next(name for name in names if name.casefold() not in self._taken)
        self._taken.add(name.casefold())
        return name
