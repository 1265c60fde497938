"""A verification as a PDF: the verdict on the first page, then a page for each beam."""

from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any

from reportlab import rl_config
from reportlab.lib.enums import TA_LEFT, TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.units import mm
from reportlab.platypus import Flowable, KeepInFrame, PageBreak, SimpleDocTemplate, Spacer, Table

from epidverify.core.criteria import Verdict
from epidverify.report import content, fit_facts, provenance
from epidverify.report.columns import fit_columns
from epidverify.report.content import Fact, Listing
from epidverify.report.figure import HEIGHT_IN, WIDTH_IN
from epidverify.report.page import DISCLAIMER
from epidverify.report.pdf_picture import picture
from epidverify.report.text import printable
from epidverify.report.typesetting import paragraph, shortened, shortened_to_fit, width_of
from epidverify.verify.result import BeamResult, PlanResult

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
_LEFT = _MARGIN + 6
# The HTML and the JSON have the whole of a longer text.
_MOST_CHARACTERS = 700
_MOST_OF_A_NAME = 200
_MOST_HEADER_HEIGHT = 25 * mm
_CELL_PADDING = 3

# Pictures as text would be a quarter larger, and slow to encode.
rl_config.useA85 = 0


def pdf_of(
    result: PlanResult, figures: Mapping[int, bytes], standing: str = "", approval: Sequence[Fact] = ()
) -> bytes:
    """`figures` holds a PNG for each evaluated beam, by its number.

    `standing` is shown above the verdict and on every page, and `approval` says who decided what.
    """
    story = _first_page(result, standing, approval)
    for beam in result.beams:
        if beam.points:
            story += [PageBreak(), *_beam_page(beam, figures.get(beam.number))]
    # However long, the ID is never cut: it takes more lines, and then a smaller font.
    patient_id = result.plan.patient_id if result.plan else ""
    lines = [paragraph(f"Patient ID {patient_id}" if patient_id else "No patient ID", 7.5)]
    header_height = min(lines[0].wrap(_WIDTH, A4[1])[1], _MOST_HEADER_HEIGHT)
    header = KeepInFrame(_WIDTH, header_height, lines, fakeWidth=False)
    footer = _footer(result, standing)

    def frame(canvas: Any, document: Any) -> None:
        page = _text(f"Page {document.page}", 7, textColor=_SOFT, alignment=TA_RIGHT)
        for part, bottom in (*footer, (page, 6.8 * mm), (header, A4[1] - 7.5 * mm - header_height)):
            part.wrapOn(canvas, _WIDTH, header_height)
            part.drawOn(canvas, _LEFT, bottom)

    file = BytesIO()
    top = 7.5 * mm + header_height
    margins = {"leftMargin": _MARGIN, "rightMargin": _MARGIN, "topMargin": top, "bottomMargin": 14 * mm}
    title = printable(_title(result))
    document = SimpleDocTemplate(file, pagesize=A4, title=title, author="epidverify", **margins)
    document.build(story, onFirstPage=frame, onLaterPages=frame)
    return file.getvalue()


def _title(result: PlanResult, with_id: bool = True) -> str:
    """A long label or name is cut by itself, so that no part of an ID can pass for the whole."""
    if plan := result.plan:
        fields = {
            "label": shortened(plan.label, _MOST_OF_A_NAME),
            "patient_name": shortened(plan.patient_name, _MOST_OF_A_NAME),
            "patient_id": plan.patient_id if with_id and len(plan.patient_id) <= _MOST_OF_A_NAME else "",
        }
        result = result.model_copy(update={"plan": plan.model_copy(update=fields)})
    return content.title(result)


def _footer(result: PlanResult, standing: str) -> list[tuple[Flowable, float]]:
    """Each line, with the height of its bottom on the page."""
    verdict = f" · {content.verdict_name(result.verdict)}" + " · simulated images" * result.simulated
    room = _WIDTH - width_of(f"{verdict} · {standing}", 7) - 10
    heading = shortened_to_fit(_title(result, with_id=False), 7, room) + verdict
    return [
        (_text(heading, 7, textColor=_SOFT), 10.3 * mm),
        (_text(standing, 7, textColor=_SOFT, alignment=TA_RIGHT), 10.3 * mm),
        (_text(f"epidverify {result.software_version}. {DISCLAIMER}", 7, textColor=_SOFT), 6.8 * mm),
    ]


def _text(
    text: str, size: float = 9, bold: bool = False, bullet: str | None = None, **style: object
) -> Flowable:
    return paragraph(shortened(text, _MOST_CHARACTERS), size, bold, bullet, **style)


def _bullets(lines: Iterable[str], size: float = 9) -> list[Flowable]:
    return [_text(line, size, bullet="•", leftIndent=10) for line in lines]


def _heading(text: str) -> Flowable:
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
    return Table([[line] for line in lines], [_WIDTH], style=style, splitInRow=1, spaceAfter=6)


def _padding(points: float) -> list[tuple[object, ...]]:
    sides = [(side, (0, 0), (-1, -1), points) for side in ("TOPPADDING", "BOTTOMPADDING")]
    return [*sides, ("VALIGN", (0, 0), (-1, -1), "TOP")]


def _facts(facts: Sequence[Fact], size: float = 7.5, bold: bool = False) -> list[Flowable]:
    rows = [[_text(fact.name, size, bold, textColor=_SOFT), _text(fact.text, size)] for fact in facts]
    style = [("LINEBELOW", (0, 0), (-1, -1), 0.4, _RULE), ("LEFTPADDING", (0, 0), (0, -1), 0), *_padding(1.5)]
    return [Table(rows, [0.22 * _WIDTH, 0.78 * _WIDTH], style=style, splitInRow=1)] if rows else []


def _beam_table(beams: Sequence[BeamResult]) -> Table:
    sides = [TA_RIGHT if column.numeric else TA_LEFT for column in content.BEAM_COLUMNS]
    titles = [*(column.title for column in content.BEAM_COLUMNS), "Verdict"]
    cells = [
        [
            *(shortened(cell, _MOST_OF_A_NAME) for cell in content.beam_cells(beam)),
            content.verdict_name(beam.verdict),
        ]
        for beam in beams
    ]
    size, widths = fit_columns(titles, cells, _WIDTH, 2 * _CELL_PADDING)
    header = zip(titles, [*sides, TA_LEFT], strict=True)
    rows = [[_text(title, size, textColor=_SOFT, alignment=side) for title, side in header]]
    style = [
        ("LINEBELOW", (0, 0), (-1, -1), 0.5, _RULE),
        *((side, (0, 0), (-1, -1), _CELL_PADDING) for side in ("LEFTPADDING", "RIGHTPADDING")),
        ("LEFTPADDING", (0, 0), (0, -1), 0),
        *_padding(3),
    ]
    for index, (beam, (*values, verdict)) in enumerate(zip(beams, cells, strict=True), 1):
        strong, pale = _COLOURS[beam.verdict]
        row = [_text(value, size, alignment=side) for value, side in zip(values, sides, strict=True)]
        rows.append([*row, _text(verdict, size, bold=True, textColor=strong)])
        style.append(("BACKGROUND", (-1, index), (-1, index), pale))
    return Table(rows, widths, style=style, repeatRows=1, splitInRow=1, spaceBefore=8, spaceAfter=5)


def _first_page(result: PlanResult, standing: str, approval: Sequence[Fact]) -> list[Flowable]:
    verdict = _text(
        content.verdict_name(result.verdict), 20, bold=True, textColor=_COLOURS[result.verdict][0]
    )
    return [
        _text(_title(result), 14, bold=True),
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
            picture(figure, _FIGURE_WIDTH, _FIGURE_WIDTH * HEIGHT_IN / WIDTH_IN),
            _text(content.FIGURE_CAPTION, 7, textColor=_SOFT),
        ]
    return [*page, *_fit(fit_facts.of_beam(beam)), _heading("Provenance"), *_facts(provenance.of_beam(beam))]
