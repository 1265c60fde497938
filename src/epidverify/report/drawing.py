"""Axes, maps and curves, drawn straight onto a picture.

matplotlib's axes take half a second for one beam's figure, which is longer than verifying the beam.
Places on the sheet are in inches from its lower left corner, and sizes of text and lines are in points.
"""

import cmath
import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
from matplotlib.colors import Colormap
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from epidverify.core.arrays import Floats
from epidverify.report.fonts import BOLD, REGULAR, own_font

DPI = 170
Span = tuple[float, float]
Place = tuple[float, float, float, float]  # left, bottom, width and height
Ticks = Sequence[tuple[float, str]]

_POINT = DPI / 72
_TICK, _GAP = round(2.5 * _POINT), round(2 * _POINT)
_TICK_SIZE, _LABEL_SIZE, _TITLE_SIZE = 7.0, 7.5, 8.5
# Pillow's lines are jagged, so curves are drawn this much larger and then reduced.
_FINER = 3


@cache
def _font(name: str, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(own_font(name), round(size * _POINT), layout_engine=ImageFont.Layout.BASIC)


def round_ticks(span: Span, most_steps: int) -> Ticks:
    values = np.asarray(MaxNLocator(most_steps, steps=[1, 2, 5, 10]).tick_values(*span))
    decimals = max(0, -int(np.floor(np.log10(values[1] - values[0]) + 1e-6)))
    slack = 1e-9 * (span[1] - span[0])
    inside = values[(values >= span[0] - slack) & (values <= span[1] + slack)]
    return [(value, f"{value:z.{decimals}f}".replace("-", "−")) for value in inside]


class Panel:
    """A rectangle of the sheet that shows x from left to right and y upward."""

    def __init__(self, sheet: Image.Image, place: Place, x: Span, y: Span) -> None:
        self._sheet, self._pen, self._x, self._y = sheet, ImageDraw.Draw(sheet), x, y
        left, bottom, self._width, self._height = (round(inches * DPI) for inches in place)
        self._width, self._height = max(self._width, 1), max(self._height, 1)
        self._left, self._right = left, left + self._width
        self._top, self._bottom = sheet.height - bottom - self._height, sheet.height - bottom

    @classmethod
    def to_scale(cls, sheet: Image.Image, room: Place, x: Span, y: Span) -> "Panel":
        """The largest panel in the room that has one scale along x and y."""
        scale = min(room[2] / (x[1] - x[0]), room[3] / (y[1] - y[0]))
        width, height = scale * (x[1] - x[0]), scale * (y[1] - y[0])
        left, bottom = room[0] + (room[2] - width) / 2, room[1] + (room[3] - height) / 2
        return cls(sheet, (left, bottom, width, height), x, y)

    def pixel(self, x: float, y: float) -> tuple[float, float]:
        """The column and row on the sheet."""
        return (
            self._left + self._width * (x - self._x[0]) / (self._x[1] - self._x[0]),
            self._bottom - self._height * (y - self._y[0]) / (self._y[1] - self._y[0]),
        )

    def image(self, values: Floats, colours: Colormap, limits: Span) -> None:
        """Fills the panel, with the first row at the bottom. What is transparent shows what was there."""
        rgba = colours((values[::-1] - limits[0]) / (limits[1] - limits[0]), bytes=True)
        # Smoothed in colour and not in value, so that a failing point is never averaged into a passing one.
        is_coarse = self._width > 3 * values.shape[1]
        method = Image.Resampling.NEAREST if is_coarse else Image.Resampling.HAMMING
        picture = Image.fromarray(rgba).resize((self._width, self._height), method)
        self._sheet.paste(picture, (self._left, self._top), picture)

    def curve(self, x: Floats, y: Floats, colour: str, width: float) -> None:
        """It has a gap wherever y is NaN, and ends at the panel's edges."""
        across = self._width * (x - self._x[0]) / (self._x[1] - self._x[0])
        down = self._height * (self._y[1] - y) / (self._y[1] - self._y[0])
        points = _FINER * np.column_stack([across, down])
        ink = Image.new("L", (_FINER * self._width, _FINER * self._height))
        pen, radius = ImageDraw.Draw(ink), _FINER * width * _POINT / 2
        for gap, next_gap in pairwise([-1, *np.flatnonzero(np.isnan(y)), len(y)]):
            known = points[gap + 1 : next_gap]
            pen.line(known.ravel().tolist(), 255, round(2 * radius))
            for column, row in known.tolist():
                pen.ellipse((column - radius, row - radius, column + radius, row + radius), 255)
        self._sheet.paste(colour, (self._left, self._top), ink.reduce(_FINER))

    def bar(self, x: Span, height: float, colour: str) -> None:
        """However low, a bar that is not empty shows above the frame."""
        (left, top), (right, bottom) = self.pixel(x[0], height), self.pixel(x[1], 0)
        if height > 0:
            self._pen.rectangle((left, min(top, bottom - 1), right, bottom), colour)

    def rule(self, x: float) -> None:
        self._pen.line([self.pixel(x, y) for y in self._y], "black")

    def cross_hairs(self, x: float, y: float) -> None:
        column, row = self.pixel(x, y)
        for left in range(self._left, self._right - 1, 4):
            self._pen.line((left, row, left + 1, row), "white")
        for top in range(self._top, self._bottom - 1, 4):
            self._pen.line((column, top, column, top + 1), "white")

    def marker(self, x: float, y: float, number: int) -> None:
        """The number in a circle, with an arrow to the point. A point off the panel gets none."""
        if not (self._x[0] <= x <= self._x[1] and self._y[0] <= y <= self._y[1]):
            return
        tip, radius = complex(*self.pixel(x, y)), 6 * _POINT
        # Each number stands to another side, so that those of nearby points do not hide each other.
        side = cmath.rect(_POINT, math.radians(-45 - 100 * (number - 1)))
        for end in (tip + 20 * side, tip + (4 + 2j) * side, tip + (4 - 2j) * side):
            self._pen.line((tip.real, tip.imag, end.real, end.imag), "black", 2)
        u, v = (tip + 22 * side).real, (tip + 22 * side).imag
        self._pen.ellipse((u - radius, v - radius, u + radius, v + radius), "white", "black", 2)
        self._pen.text((u, v), str(number), "black", _font(BOLD, _LABEL_SIZE), "mm")

    def legend(self, entries: Sequence[tuple[str, str, float]]) -> None:
        """In one row at the top. Each entry is a curve's name, colour and width."""
        font, line, row = _font(REGULAR, _LABEL_SIZE), 15 * _POINT, self._top + 7 * _POINT
        lengths = [2 * line + font.getlength(name) for name, _, _ in entries]
        left = (self._left + self._right - sum(lengths)) / 2 + line / 3
        for (name, colour, width), length in zip(entries, lengths, strict=True):
            self._pen.line((left, row, left + line, row), colour, round(width * _POINT))
            self._pen.text((left + 1.3 * line, row), name, "black", font, "lm")
            left += length

    def frame(self, title: str = "") -> None:
        self._pen.rectangle((self._left - 1, self._top - 1, self._right, self._bottom), outline="black")
        middle = (self._left + self._right) / 2
        self._pen.text((middle, self._top - 2 * _GAP), title, "black", _font(REGULAR, _TITLE_SIZE), "ms")

    def x_axis(self, ticks: Ticks, label: str) -> None:
        row = self._bottom + _TICK + _GAP
        for value, text in ticks:
            column = self.pixel(value, 0)[0]
            self._pen.line((column, self._bottom, column, self._bottom + _TICK), "black")
            self._pen.text((column, row), text, "black", _font(REGULAR, _TICK_SIZE), "mt")
        place = (self._left + self._right) / 2, row + _TICK_SIZE * _POINT
        self._pen.text(place, label, "black", _font(REGULAR, _LABEL_SIZE), "ma")

    def y_axis(self, ticks: Ticks, label: str = "", on_right: bool = False) -> None:
        edge, outward = (self._right, 1) if on_right else (self._left - 1, -1)
        font, column = _font(REGULAR, _TICK_SIZE), edge + outward * (_TICK + _GAP)
        for value, text in ticks:
            row = self.pixel(0, value)[1]
            self._pen.line((edge, row, edge + outward * _TICK, row), "black")
            self._pen.text((column, row), text, "black", font, "lm" if on_right else "rm")
        widest = max((font.getlength(text) for _, text in ticks), default=0)
        font = _font(REGULAR, _LABEL_SIZE)
        ink = Image.new("L", (round(font.getlength(label)) + 2, sum(font.getmetrics())))
        ImageDraw.Draw(ink).text((1, 0), label, 255, font)
        ink = ink.transpose(Image.Transpose.ROTATE_90)
        left = column + outward * (widest + _GAP) - (0 if on_right else ink.width)
        self._sheet.paste("black", (max(round(left), 0), (self._top + self._bottom - ink.height) // 2), ink)
