"""Text in any script as a paragraph of a PDF, which is never read as markup.

ReportLab sets what DejaVu Sans shows letter by letter. It cannot mix fonts within text that runs from right
to left, nor embed fonts with PostScript outlines, such as Noto Sans CJK. So matplotlib, which has HarfBuzz
and the Unicode bidirectional algorithm, shapes all other text, and its outlines are drawn.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import groupby, pairwise
from typing import Any
from xml.sax.saxutils import escape

from matplotlib.ft2font import FT2Font, LoadFlags
from matplotlib.path import Path as Outline
from reportlab.lib.enums import TA_RIGHT
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import FILL_NON_ZERO
from reportlab.pdfgen.pathobject import PDFPathObject
from reportlab.platypus import Flowable, Paragraph

from epidverify.report.fonts import BOLD, REGULAR, fonts_for, letters_of, own_font
from epidverify.report.text import JOINERS, by_direction, is_right_to_left, printable

_LEFT_TO_RIGHT_MARK, _RIGHT_TO_LEFT_MARK = "\u200e", "\u200f"
_SEARCHABLE = "DejaVuSansMono"
_INVISIBLE = 3  # PDF's text rendering mode
_EM = 100  # the size at which text is shaped
_MOST_LETTERS_AN_EM = 3  # bounds the search for a line's end, as shaping a long text is slow
_THAI_AND_LAO_AM = "\u0e33\u0eb3"  # vowels that count as letters, yet put a ring on the letter before
_LAST_OF_16_BITS = "\uffff"  # ReportLab's map from a font to Unicode ends here


def paragraph(
    text: str, size: float = 9, bold: bool = False, bullet: str | None = None, **style: object
) -> Any:
    """A flowable that wraps. `style` takes the attributes of ReportLab's ParagraphStyle."""
    lettering = _Lettering.of(text, bold)
    font = {"fontName": lettering.name, "bulletFontName": REGULAR, "fontSize": size}
    whole = ParagraphStyle("", leading=1.3 * size, **font, **style)
    if lettering.is_simple:
        return Paragraph(escape(lettering.text), whole, bullet)
    return _Shaped(lettering, whole, bullet)


def width_of(text: str, size: float, bold: bool = False) -> float:
    """On one line, in points."""
    lettering = _Lettering.of(text, bold)
    if lettering.is_simple:
        return float(pdfmetrics.stringWidth(lettering.text, lettering.name, size))
    return size * lettering.ems(lettering.text)


def shortened(text: str, most: int) -> str:
    return text[:most] + "…" * (len(text) > most)


def shortened_to_fit(text: str, size: float, width: float) -> str:
    lengths = range(1, len(text) + 1)
    if width_of(text, size) <= width:
        return text
    return shortened(
        text, bisect_right(lengths, width, key=lambda most: width_of(shortened(text, most), size))
    )


@cache
def register_fonts() -> None:
    for name in (REGULAR, BOLD):
        pdfmetrics.registerFont(TTFont(name, own_font(name)))


@cache
def _searchable_font() -> str:
    """A font that accepts every letter, for the invisible text by which outlines are found and copied."""
    font = TTFont(_SEARCHABLE, own_font(_SEARCHABLE))
    font.face.charToGlyph = dict.fromkeys(range(ord(_LAST_OF_16_BITS) + 1), font.face.charToGlyph[ord(" ")])
    font.face.charWidths = {}
    pdfmetrics.registerFont(font)
    return _SEARCHABLE


@dataclass(frozen=True)
class _Lettering:
    """A text as it will be shown, with its fonts. `files` is empty where it needs no shaping."""

    text: str
    name: str
    files: tuple[str, ...] = ()

    @classmethod
    def of(cls, text: str, bold: bool) -> "_Lettering":
        register_fonts()
        text, name = " ".join(printable(text).split()), BOLD if bold else REGULAR
        if text.isascii():
            return cls(text, name)
        clusters, own = _clusters(text), letters_of(own_font(name))
        others, missing = fonts_for(frozenset(each for each in clusters if not set(each) <= own))
        text = _with_code_points(clusters, missing)
        return cls(text, name, (own_font(name), *others) if others or any(map(_needs_shaping, text)) else ())

    @property
    def is_simple(self) -> bool:
        return not self.files

    @cached_property
    def runs_right_to_left(self) -> bool:
        """By its beginning and most of its letters: a sentence of ours may begin with a user's name."""
        letters = [is_right_to_left(letter) for letter in self.text if letter.isalnum()]
        return 2 * sum(letters) > len(letters) and letters[0]

    def ems(self, line: str) -> float:
        font = self._font()
        font.set_text(self._directed(line), flags=LoadFlags.NO_HINTING)
        return float(font.get_width_height()[0] + font.get_bitmap_offset()[0]) / 64 / _EM

    def fill(self, canvas: Any, line: str, paths: dict[str, PDFPathObject]) -> None:
        """Draw the line from the origin, in units of `_EM`. `paths` keeps the glyphs for the next line."""
        from matplotlib.textpath import TextToPath

        placed, shapes, _ = TextToPath().get_glyphs_with_font(self._font(), self._directed(line))
        for glyph, x, y, _ in placed:
            if len(shapes[glyph][0]):
                if glyph not in paths:
                    paths[glyph] = _pdf_path(Outline(*shapes[glyph]))
                canvas.saveState()
                canvas.translate(x, y)
                canvas.drawPath(paths[glyph], stroke=0, fill=1, fillMode=FILL_NON_ZERO)
                canvas.restoreState()

    def _font(self) -> FT2Font:
        from matplotlib.font_manager import get_font

        font = get_font(self.files)
        font.set_size(_EM, 72)
        return font

    def _directed(self, line: str) -> str:
        if self.runs_right_to_left:
            return _RIGHT_TO_LEFT_MARK + line
        # Else an Arabic name would draw in the ID or the date after it, and reverse its groups of digits.
        return "".join(_LEFT_TO_RIGHT_MARK + part for part, _ in by_direction(line))


def _needs_shaping(letter: str) -> bool:
    return _clings(letter) or is_right_to_left(letter) or letter > _LAST_OF_16_BITS


def _clusters(text: str) -> list[str]:
    """Each letter with its marks, which must all come from one font."""
    starts = [index for index, letter in enumerate(text) if index == 0 or not _clings(letter)]
    return [text[start:end] for start, end in pairwise([*starts, len(text)])]


def _with_code_points(clusters: Sequence[str], missing: Set[str]) -> str:
    runs = ((lacks, "".join(run)) for lacks, run in groupby(clusters, missing.__contains__))
    return "".join(
        f"[no font for {' '.join(f'U+{ord(letter):04X}' for letter in run)}]" if lacks else run
        for lacks, run in runs
    )


class _Shaped(Flowable):  # type: ignore[misc]
    """A paragraph drawn as outlines. `lines` are given for a part of one that was split between pages."""

    def __init__(
        self, lettering: _Lettering, style: ParagraphStyle, bullet: str | None, lines: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._lettering, self.style, self._bullet, self._given = lettering, style, bullet, lines
        self._lines: Sequence[str] = ()

    def wrap(self, width: float, height: float) -> tuple[float, float]:
        room = (width - self.style.leftIndent) / self.style.fontSize
        self._lines = self._given or _broken(self._lettering, room)
        self.width, self.height = width, len(self._lines) * self.style.leading
        return self.width, self.height

    def split(self, width: float, height: float) -> list["_Shaped"]:
        self.wrap(width, height)
        count = max(0, int(height / self.style.leading))
        parts = ((self._bullet, self._lines[:count]), (None, self._lines[count:]))
        return [_Shaped(self._lettering, self.style, *part) for part in parts if count and part[1]]

    def draw(self) -> None:
        style, canvas = self.style, self.canv
        canvas.setFillColor(style.textColor)
        top = self.height - style.fontSize
        if self._bullet:
            canvas.setFont(REGULAR, style.bulletFontSize)
            canvas.drawString(0, top, self._bullet)
        paths: dict[str, PDFPathObject] = {}
        is_long = len(self._lines) > 1
        at_right = style.alignment == TA_RIGHT or (is_long and self._lettering.runs_right_to_left)
        for index, line in enumerate(self._lines):
            width = self._lettering.ems(line) * style.fontSize
            canvas.saveState()
            canvas.translate(
                self.width - width if at_right else style.leftIndent, top - index * style.leading
            )
            _draw_searchable(canvas, line, style.fontSize, width)
            canvas.scale(style.fontSize / _EM, style.fontSize / _EM)
            self._lettering.fill(canvas, line, paths)
            canvas.restoreState()


@lru_cache(maxsize=256)
def _broken(lettering: _Lettering, room_ems: float) -> Sequence[str]:
    """At spaces, or else between any two letters: Chinese, Japanese and Thai have no spaces."""
    rest, lines = lettering.text, []
    while rest:
        most = min(len(rest), int(_MOST_LETTERS_AN_EM * room_ems))
        ends = [end for end in range(1, most + 1) if end == len(rest) or not _clings(rest[end])] or [1]
        fitting = bisect_right(ends, room_ems, key=lambda end: lettering.ems(rest[:end]))
        end = ends[max(0, fitting - 1)]
        if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > end / 3:
            end = space
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return tuple(lines)


def _clings(letter: str) -> bool:
    """Whether it belongs to the letter before it."""
    return letter in JOINERS or letter in _THAI_AND_LAO_AM or unicodedata.category(letter).startswith("M")


def _draw_searchable(canvas: Any, line: str, size: float, width: float) -> None:
    """A PDF's reader expects letters in the order in which they stand on the page."""
    ordered = "".join(
        "".join(reversed(re.findall(r"\d+|.", part))) if reverse else part
        for part, reverse in by_direction(line)
    )
    ordered = "".join(letter if letter <= _LAST_OF_16_BITS else "\ufffd" for letter in ordered)
    canvas.saveState()
    text = canvas.beginText()
    text.setFont(_searchable_font(), size)
    text.setTextRenderMode(_INVISIBLE)
    text.setHorizScale(100 * width / pdfmetrics.stringWidth(ordered, _searchable_font(), size))
    text.textLine(ordered)
    canvas.drawText(text)
    canvas.restoreState()


def _pdf_path(outline: Outline) -> PDFPathObject:
    path = PDFPathObject()
    curves: Any = outline.iter_bezier()  # matplotlib's stubs leave out the codes
    for curve, code in curves:
        points = curve.control_points
        if code == Outline.MOVETO:
            path.moveTo(*points[0])
        elif code == Outline.CURVE3:
            # PDF has only cubic curves.
            start, control, end = points
            path.curveTo(*(start + 2 * control) / 3, *(end + 2 * control) / 3, *end)
        elif code == Outline.CURVE4:
            path.curveTo(*points[1:].flat)
        else:
            path.lineTo(*points[-1])
    return path
