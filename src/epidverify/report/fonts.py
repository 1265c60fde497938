"""The fonts of a PDF: DejaVu Sans, which matplotlib brings, and this computer's for the letters it lacks."""

from collections.abc import Set
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FaceFlags, FT2Font, LoadFlags, StyleFlags

from epidverify.report.text import JOINERS

REGULAR, BOLD = "DejaVuSans", "DejaVuSans-Bold"
# The beginnings of plain families' names on Linux, Windows and macOS. Any other font comes after these.
_PREFERRED = (
    *("Noto Sans CJK", "Noto Sans Thai", "Noto Sans Arabic", "Noto Sans"),
    *("Yu Gothic", "Microsoft YaHei", "Malgun Gothic", "Leelawadee", "Segoe UI", "Tahoma"),
    *("Hiragino Sans", "PingFang", "Apple SD Gothic Neo", "Thonburi", "Arial Unicode"),
)


def own_font(name: str) -> str:
    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"))


@cache
def letters_of(font: str) -> Set[str]:
    return frozenset(map(chr, FT2Font(font).get_charmap()))


@lru_cache(maxsize=1024)
def fonts_for(letters: frozenset[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """The fonts of this computer that together show the letters, and the letters that none shows.

    A letter comes with its marks.
    """
    chosen = []
    for file in _system_fonts() if letters else ():
        # A font may be damaged, or removed since it was listed.
        with suppress(OSError, RuntimeError):
            font = FT2Font(file)
            if shown := {letter for letter in letters if _shows(font, letter)}:
                chosen.append(file)
                letters -= shown
        if not letters:
            break
    return tuple(chosen), letters


def _shows(font: FT2Font, letter: str) -> bool:
    """Some fonts list letters that they leave blank."""
    if not all(font.get_char_index(ord(part)) for part in letter if part not in JOINERS):
        return False
    font.load_char(ord(letter[0]), LoadFlags.NO_HINTING)
    return len(font.get_path()[0]) > 0


@cache
def _system_fonts() -> list[str]:
    """The best first. matplotlib's own list would miss those installed since its first use."""
    from matplotlib.font_manager import findSystemFonts

    ranks = {}
    for file in findSystemFonts():
        with suppress(OSError, RuntimeError):
            font = FT2Font(file)
            # A last-resort font has one box for all the letters of a script.
            is_boxes = "lastresort" in font.family_name.replace(" ", "").casefold()
            if FaceFlags.SCALABLE in font.face_flags and not is_boxes:
                ranks[file] = _rank(font)
    return sorted(ranks, key=lambda file: (ranks[file], file))


def _rank(font: FT2Font) -> tuple[bool, int, bool]:
    places = (place for place, name in enumerate(_PREFERRED) if font.family_name.startswith(name))
    return font.style_flags != StyleFlags.NORMAL, next(places, len(_PREFERRED)), font.style_name != "Regular"
