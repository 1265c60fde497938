"""What every PDF is made of: the page's frame, text, tables, banners and the place to sign."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from typing import Any

from reportlab import rl_config
from reportlab.lib.enums import TA_LEFT, TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.units import mm
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, KeepInFrame, KeepTogether, SimpleDocTemplate, Table

from epidverify.core.criteria import Verdict
from epidverify.report.columns import fit_columns
from epidverify.report.content import Column, Fact, Listing
from epidverify.report.page import DISCLAIMER
from epidverify.report.text import printable
from epidverify.report.typesetting import paragraph, shortened, shortened_to_fit, width_of

SOFT, RULE = "#5a6472", "#d9dee5"
# Text and background, as in base.html.
Colours = tuple[str, str]
COLOURS: dict[Verdict, Colours] = {
    Verdict.PASS: ("#17703a", "#e8f5ec"),
    Verdict.REVIEW: ("#975a00", "#fff4dc"),
    Verdict.NOT_EVALUATED: ("#5b4a8a", "#f0edf8"),
    Verdict.FAIL: ("#b3261e", "#fdeceb"),
}
GREY: Colours = (SOFT, "#eef0f3")
_MARGIN, _BOTTOM, _HEADER_TOP = 13 * mm, 14 * mm, 7.5 * mm
_FRAME_PADDING = 6  # on each side, in points
WIDTH = A4[0] - 2 * (_MARGIN + _FRAME_PADDING)
HEIGHT = A4[1] - _BOTTOM - 2 * _HEADER_TOP - 2 * _FRAME_PADDING
# The HTML and the JSON have the whole of a longer text.
_MOST_CHARACTERS = 700
MOST_OF_A_NAME = 200
_MOST_HEADER_HEIGHT = 25 * mm
_CELL_PADDING = 3
# A table is not split so that fewer rows stand alone on a page.
_FEWEST_ROWS = 3
_SHORT_FACT_BYTES = 400
# A sheet that is longer than a page by up to this factor is set smaller. The text stays above 6 points.
_MOST_SHRINKING = 1.2

# Pictures as text would be a quarter larger, and slow to encode.
rl_config.useA85 = 0


def document(
    story: Sequence[Flowable], title: str, header: str, footer: tuple[str, str, str], software_version: str
) -> bytes:
    """Each page has the `header`, which is never cut, and "Page x of y".

    `footer` is a text that may be cut, one to follow it that may not, and one for the right.
    """
    lines = [paragraph(header, 7.5)]
    header_height = min(lines[0].wrap(WIDTH, A4[1])[1], _MOST_HEADER_HEIGHT)
    name, kept, right = footer
    left = shortened_to_fit(name, 7, WIDTH - width_of(f"{kept} · {right}", 7) - 10) + kept
    parts = [
        (KeepInFrame(WIDTH, header_height, lines, fakeWidth=False), A4[1] - _HEADER_TOP - header_height),
        (text(left, 7, textColor=SOFT), 10.3 * mm),
        (text(right, 7, textColor=SOFT, alignment=TA_RIGHT), 10.3 * mm),
        (text(f"epidverify {software_version}. {DISCLAIMER}", 7, textColor=SOFT), 6.8 * mm),
    ]

    def frame(canvas: Any, _: object) -> None:
        for part, bottom in parts:
            part.wrapOn(canvas, WIDTH, header_height)
            part.drawOn(canvas, _MARGIN + _FRAME_PADDING, bottom)
        canvas.doForm(f"number{canvas.getPageNumber()}")

    file = BytesIO()
    sides = {"leftMargin": _MARGIN, "rightMargin": _MARGIN, "bottomMargin": _BOTTOM}
    template = SimpleDocTemplate(
        file,
        pagesize=A4,
        title=printable(title),
        author="epidverify",
        topMargin=_HEADER_TOP + header_height,
        **sides,
    )
    template.build(list(story), onFirstPage=frame, onLaterPages=frame, canvasmaker=_Numbered)
    return file.getvalue()


class _Numbered(Canvas):  # type: ignore[misc]
    """Each page refers to a form with its number, which is drawn once the count of pages is known."""

    def save(self) -> None:
        count = self.getPageNumber() - 1
        for page in range(1, count + 1):
            self.beginForm(f"number{page}")
            number = text(f"Page {page} of {count}", 7, textColor=SOFT, alignment=TA_RIGHT)
            number.wrapOn(self, WIDTH, _BOTTOM)
            number.drawOn(self, _MARGIN + _FRAME_PADDING, 6.8 * mm)
            self.endForm()
        super().save()


def sheet(body: Sequence[Flowable], ending: Sequence[Flowable]) -> list[Flowable]:
    """What begins on a new page. It never leaves a last page with less than all of `ending`."""
    parts = [*body, *ending]
    height = sum(part.wrap(WIDTH, HEIGHT)[1] + part.getSpaceBefore() + part.getSpaceAfter() for part in parts)
    if HEIGHT < height <= _MOST_SHRINKING * HEIGHT:
        return [KeepInFrame(WIDTH, HEIGHT, parts, hAlign="CENTER", fakeWidth=False)]
    return parts if height <= HEIGHT else [*body, KeepTogether(list(ending))]


def text(
    words: str, size: float = 9, bold: bool = False, bullet: str | None = None, **style: object
) -> Flowable:
    return paragraph(shortened(words, _MOST_CHARACTERS), size, bold, bullet, **style)


def bullets(lines: Iterable[str], size: float = 9) -> list[Flowable]:
    return [text(line, size, bullet="•", leftIndent=10) for line in lines]


def heading(words: str, size: float = 9.5) -> Flowable:
    return text(words, size, bold=True, spaceBefore=7, spaceAfter=2, keepWithNext=True)


def lists(listings: Iterable[Listing]) -> list[Flowable]:
    return [part for listing in listings for part in (heading(listing.name), *bullets(listing.lines, 8.5))]


def banner(colours: Colours, lines: Sequence[Flowable]) -> Table:
    strong, pale = colours
    style = [
        ("BACKGROUND", (0, 0), (-1, -1), pale),
        ("LINEBEFORE", (0, 0), (0, -1), 5, strong, "butt"),
        ("LEFTPADDING", (0, 0), (-1, -1), 11),
        *_padding(1),
        ("TOPPADDING", (0, 0), (0, 0), 5),
        ("BOTTOMPADDING", (0, -1), (0, -1), 6),
    ]
    return Table([[line] for line in lines], [WIDTH], style=style, splitInRow=1, spaceAfter=6)


def _padding(points: float) -> list[tuple[object, ...]]:
    sides = [(side, (0, 0), (-1, -1), points) for side in ("TOPPADDING", "BOTTOMPADDING")]
    return [*sides, ("VALIGN", (0, 0), (-1, -1), "TOP")]


def facts(rows: Sequence[Fact], size: float = 7.5, bold: bool = False) -> list[Flowable]:
    cells = [[text(fact.name, size, bold, textColor=SOFT), text(fact.text, size)] for fact in rows]
    style = [("LINEBELOW", (0, 0), (-1, -1), 0.4, RULE), ("LEFTPADDING", (0, 0), (0, -1), 0), *_padding(1.5)]
    is_short = all(len(fact.text.encode()) <= _SHORT_FACT_BYTES for fact in rows)
    style += _unsplit_ends(len(cells)) * is_short
    return [Table(cells, [0.22 * WIDTH, 0.78 * WIDTH], style=style, splitInRow=not is_short)] if rows else []


def _unsplit_ends(rows: int) -> list[tuple[object, ...]]:
    """For rows of short texts only. Long ones may not fit on a page together, and are no stray lines."""
    ends = (0, min(_FEWEST_ROWS, rows) - 1), (max(rows - _FEWEST_ROWS, 0), rows - 1)
    return [("NOSPLIT", (0, first), (-1, last)) for first, last in ends]


def table(
    columns: Sequence[Column], rows: Sequence[Sequence[str]], marks: dict[tuple[int, int], Colours]
) -> Table:
    """`marks` gives the colours of the cells that hold a verdict, by row and column."""
    sides = [TA_RIGHT if column.numeric else TA_LEFT for column in columns]
    size, widths = fit_columns([column.title for column in columns], rows, WIDTH, 2 * _CELL_PADDING)
    cells = [[text(c.title, size, textColor=SOFT, alignment=s) for c, s in zip(columns, sides, strict=True)]]
    cells += [[text(value, size, alignment=s) for value, s in zip(row, sides, strict=True)] for row in rows]
    style = [
        ("LINEBELOW", (0, 0), (-1, -1), 0.5, RULE),
        *((side, (0, 0), (-1, -1), _CELL_PADDING) for side in ("LEFTPADDING", "RIGHTPADDING")),
        ("LEFTPADDING", (0, 0), (0, -1), 0),
        *_padding(3),
    ]
    for (row, column), (strong, pale) in marks.items():
        cells[row + 1][column] = text(rows[row][column], size, bold=True, textColor=strong)
        style.append(("BACKGROUND", (column, row + 1), (column, row + 1), pale))
    is_short = all(len(value) < MOST_OF_A_NAME / 2 for row in rows for value in row)
    style += _unsplit_ends(len(cells)) * is_short
    return Table(
        cells, widths, style=style, repeatRows=1, splitInRow=not is_short, spaceBefore=8, spaceAfter=5
    )


def place_to_sign() -> Table:
    names = ("Checked by", "Date", "Signature")
    row = [cell for name in names for cell in (text(name, 7.5, textColor=SOFT), "")]
    widths = [share * WIDTH for share in (0.34, 0.03, 0.2, 0.03, 0.39, 0.01)]
    style = [("LINEABOVE", (column, 0), (column, 0), 0.6, SOFT) for column in (0, 2, 4)]
    return Table(
        [row], widths, style=[*style, ("LEFTPADDING", (0, 0), (-1, -1), 0), *_padding(1)], spaceBefore=26
    )
