"""A verification as a PDF: the verdict on the first page, then a page for each beam."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import matplotlib
from reportlab import rl_config
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import mm
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.platypus import Flowable, Image, PageBreak, Paragraph, SimpleDocTemplate, Spacer, Table

from epidverify.core.criteria import Verdict
from epidverify.report import content, fit_facts, provenance
from epidverify.report.content import Fact, Listing
from epidverify.report.figure import HEIGHT_IN, WIDTH_IN
from epidverify.report.page import DISCLAIMER
from epidverify.report.text import printable
from epidverify.verify.result import BeamResult, PlanResult

_FONT, _BOLD = "DejaVuSans", "DejaVuSans-Bold"
_SOFT, _RULE = "#5a6472", "#d9dee5"
# Text and background, as in base.html.
_COLOURS = {
    Verdict.PASS: ("#17703a", "#e8f5ec"),
    Verdict.REVIEW: ("#975a00", "#fff4dc"),
    Verdict.NOT_EVALUATED: ("#5b4a8a", "#f0edf8"),
    Verdict.FAIL: ("#b3261e", "#fdeceb"),
}
_MARGIN = 13 * mm
_WIDTH = A4[0] - 2 * _MARGIN - 12  # the page's frame pads each side by 6 points
_FIGURE_WIDTH = 172 * mm * 0.85
# A table's row cannot be taller than a page. The HTML and the JSON have the whole text.
_MOST_CHARACTERS = 700


@cache
def _set_up() -> None:
    fonts = Path(matplotlib.get_data_path(), "fonts", "ttf")
    for name in (_FONT, _BOLD):
        pdfmetrics.registerFont(TTFont(name, str(fonts / f"{name}.ttf")))
    # Pictures as text would be a quarter larger, and slow to encode.
    rl_config.useA85 = 0


def pdf_of(
    result: PlanResult, figures: Mapping[int, bytes], standing: str = "", approval: Sequence[Fact] = ()
) -> bytes:
    """`figures` holds a PNG for each evaluated beam, by its number.

    `standing` is shown above the verdict and on every page, and `approval` says who decided what.
    """
    _set_up()
    story = _first_page(result, standing, approval)
    for beam in result.beams:
        if beam.points:
            story += [PageBreak(), *_beam_page(beam, figures.get(beam.number))]
    title = printable(content.title(result))
    heading = (
        f"{title[: 64 if standing else 70]} · {content.verdict_name(result.verdict)}"
        + " · simulated images" * result.simulated
    )

    def footer(canvas: Any, document: Any) -> None:
        canvas.setFont(_FONT, 7)
        canvas.setFillColor(_SOFT)
        canvas.drawString(_MARGIN + 6, 11 * mm, heading)
        canvas.drawString(_MARGIN + 6, 7.5 * mm, f"epidverify {result.software_version}. {DISCLAIMER}")
        canvas.drawRightString(_MARGIN + 6 + _WIDTH, 11 * mm, standing)
        canvas.drawRightString(_MARGIN + 6 + _WIDTH, 7.5 * mm, f"Page {document.page}")

    file = BytesIO()
    margins = {"leftMargin": _MARGIN, "rightMargin": _MARGIN, "topMargin": 11 * mm, "bottomMargin": 14 * mm}
    document = SimpleDocTemplate(file, pagesize=A4, title=title, author="epidverify", **margins)
    document.build(story, onFirstPage=footer, onLaterPages=footer)
    return file.getvalue()


def _text(
    text: str, size: float = 9, bold: bool = False, bullet: str | None = None, **style: object
) -> Paragraph:
    """The only way in for text, which is never read as markup."""
    shown = printable(text[:_MOST_CHARACTERS]) + "…" * (len(text) > _MOST_CHARACTERS)
    font = {"fontName": _BOLD if bold else _FONT, "bulletFontName": _FONT, "fontSize": size}
    return Paragraph(escape(shown), ParagraphStyle("", leading=1.3 * size, **font, **style), bullet)


def _bullets(lines: Iterable[str], size: float = 9) -> list[Flowable]:
    return [_text(line, size, bullet="•", leftIndent=10) for line in lines]


def _heading(text: str) -> Paragraph:
    return _text(text, 9.5, bold=True, spaceBefore=7, spaceAfter=2)


def _lists(listings: Iterable[Listing]) -> list[Flowable]:
    return [part for listing in listings for part in (_heading(listing.name), *_bullets(listing.lines, 8.5))]


def _banner(verdict: Verdict, lines: Sequence[Flowable]) -> Table:
    strong, pale = _COLOURS[verdict]
    style = [
        ("BACKGROUND", (0, 0), (-1, -1), pale),
        ("LINEBEFORE", (0, 0), (0, -1), 5, strong, "butt"),
        ("LEFTPADDING", (0, 0), (-1, -1), 11),
        *_padding(1),
        ("TOPPADDING", (0, 0), (0, 0), 5),
        ("BOTTOMPADDING", (0, -1), (0, -1), 6),
    ]
    return Table([[line] for line in lines], [_WIDTH], style=style, spaceAfter=6)


def _padding(points: float) -> list[tuple[object, ...]]:
    sides = [(side, (0, 0), (-1, -1), points) for side in ("TOPPADDING", "BOTTOMPADDING")]
    return [*sides, ("VALIGN", (0, 0), (-1, -1), "TOP")]


def _facts(facts: Sequence[Fact], size: float = 7.5, bold: bool = False) -> list[Flowable]:
    rows = [[_text(fact.name, size, bold, textColor=_SOFT), _text(fact.text, size)] for fact in facts]
    style = [("LINEBELOW", (0, 0), (-1, -1), 0.4, _RULE), ("LEFTPADDING", (0, 0), (0, -1), 0), *_padding(1.5)]
    return [Table(rows, [0.22 * _WIDTH, 0.78 * _WIDTH], style=style)] if rows else []


def _beam_table(beams: Sequence[BeamResult]) -> Table:
    sides = [2 if column.numeric else 0 for column in content.BEAM_COLUMNS]
    titles = [column.title for column in content.BEAM_COLUMNS]
    header = zip([*titles, "Verdict"], [*sides, 0], strict=True)
    rows = [[_text(title, 8, textColor=_SOFT, alignment=side) for title, side in header]]
    style = [("LINEBELOW", (0, 0), (-1, -1), 0.5, _RULE), ("LEFTPADDING", (0, 0), (0, -1), 0), *_padding(3)]
    for index, beam in enumerate(beams, 1):
        strong, pale = _COLOURS[beam.verdict]
        cells = [
            _text(cell, alignment=side) for cell, side in zip(content.beam_cells(beam), sides, strict=True)
        ]
        rows.append([*cells, _text(content.verdict_name(beam.verdict), 8.5, bold=True, textColor=strong)])
        style.append(("BACKGROUND", (-1, index), (-1, index), pale))
    widths = [share * _WIDTH for share in (0.24, 0.09, 0.09, 0.14, 0.13, 0.12, 0.19)]
    return Table(rows, widths, style=style, repeatRows=1, spaceBefore=8, spaceAfter=5)


def _first_page(result: PlanResult, standing: str, approval: Sequence[Fact]) -> list[Flowable]:
    verdict = _text(
        content.verdict_name(result.verdict), 20, bold=True, textColor=_COLOURS[result.verdict][0]
    )
    return [
        _text(content.title(result), 14, bold=True),
        _text(content.subtitle(result), textColor=_SOFT),
        *([_text(standing, 12, bold=True, spaceBefore=6, spaceAfter=2)] if standing else []),
        *_facts(approval, 8.5, bold=True),
        Spacer(0, 8),
        _banner(result.verdict, [verdict, _text(content.tally(result)), *_bullets(result.reasons)]),
        *_facts(content.labels(result), 8.5, bold=True),
        *([_beam_table(result.beams)] if result.beams else []),
        _text(content.criteria_text(result), 8, textColor=_SOFT),
        *_lists(content.plan_lists(result)),
        *_fit(fit_facts.of_plan(result)),
        _heading("Provenance"),
        *_facts(provenance.of_plan(result)),
    ]


def _fit(facts: list[Fact]) -> list[Flowable]:
    return [_heading("Fit of the delivery"), *_facts(facts)] if facts else []


def _beam_page(beam: BeamResult, figure: bytes | None) -> list[Flowable]:
    title = f"{content.beam_title(beam)} · {content.verdict_name(beam.verdict)}"
    lines = [
        _text(title, 12, bold=True, textColor=_COLOURS[beam.verdict][0]),
        _text(content.beam_summary(beam), 8),
        *_bullets(beam.reasons, 8.5),
    ]
    page = [_banner(beam.verdict, lines), *_lists(content.beam_lists(beam))]
    if figure:
        page += [
            Image(BytesIO(figure), _FIGURE_WIDTH, _FIGURE_WIDTH * HEIGHT_IN / WIDTH_IN),
            _text(content.FIGURE_CAPTION, 7, textColor=_SOFT),
        ]
    return [*page, *_fit(fit_facts.of_beam(beam)), _heading("Provenance"), *_facts(provenance.of_beam(beam))]
