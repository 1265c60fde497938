"""A verification as a PDF: the verdict on the first page, then a page for each beam."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import PIL.Image
from reportlab.lib.units import mm
from reportlab.platypus import Flowable, PageBreak, Spacer

from epidverify.core.criteria import Verdict
from epidverify.report import content, fit_facts, logs, patient, provenance
from epidverify.report.content import Column, Fact
from epidverify.report.figure import HEIGHT_IN, WIDTH_IN
from epidverify.report.log_figure import HEIGHT_IN as LOG_HEIGHT_IN
from epidverify.report.pdf_layout import (
    COLOURS,
    GREY,
    MOST_OF_A_NAME,
    SOFT,
    Colours,
    banner,
    bullets,
    document,
    facts,
    heading,
    lists,
    place_to_sign,
    sheet,
    table,
    text,
)
from epidverify.report.pdf_picture import picture
from epidverify.report.typesetting import shortened
from epidverify.verify.patient.records import PatientDose
from epidverify.verify.result import BeamResult, LogResult, PlanResult

_FIGURE_WIDTH = 172 * mm * 0.85
_PATIENT_WIDTH = 165 * mm
_INK = "#1c2430"


def pdf_of(
    result: PlanResult,
    figures: Mapping[int, bytes],
    standing: str = "",
    approval: Sequence[Fact] = (),
    overruled: str = "",
    log_figures: Mapping[int, bytes] | None = None,
    patient_figure: bytes | None = None,
) -> bytes:
    """`figures` holds a PNG for each evaluated beam, by its number, and `log_figures` one for its log.

    `standing` is shown under the verdict and on every page, and `approval` says who decided what.
    `overruled` is a state, such as REJECTED, that takes the verdict's place. No pass is then green.
    """
    colours = COLOURS | ({Verdict.PASS: GREY} if overruled else {})
    story = _first_page(result, standing, approval, overruled, colours)
    if result.patient:
        story += [PageBreak(), *_patient_pages(result.patient, patient_figure)]
    for beam in result.beams:
        if beam.points:
            story += [PageBreak(), *_beam_page(beam, figures.get(beam.number), colours[beam.verdict])]
        if beam.logs:
            story += [PageBreak(), *_log_page(beam, (log_figures or {}).get(beam.number))]
    patient_id = result.plan.patient_id if result.plan else ""
    state = (
        f" · {overruled or content.verdict_name(result.verdict)}" + " · simulated images" * result.simulated
    )
    return document(
        story,
        _title(result),
        f"Patient ID {patient_id}" if patient_id else "No patient ID",
        (_title(result, with_id=False), state, standing),
        result.software_version,
    )


def _title(result: PlanResult, with_id: bool = True) -> str:
    """A long label or name is cut by itself, so that no part of an ID can pass for the whole."""
    if plan := result.plan:
        fields = {
            "label": shortened(plan.label, MOST_OF_A_NAME),
            "patient_name": shortened(plan.patient_name, MOST_OF_A_NAME),
            "patient_id": plan.patient_id if with_id and len(plan.patient_id) <= MOST_OF_A_NAME else "",
        }
        result = result.model_copy(update={"plan": plan.model_copy(update=fields)})
    return content.title(result)


def _beam_table(beams: Sequence[BeamResult], colours: Mapping[Verdict, Colours]) -> Flowable:
    rows = [
        [
            *(shortened(cell, MOST_OF_A_NAME) for cell in content.beam_cells(b)),
            content.verdict_name(b.verdict),
        ]
        for b in beams
    ]
    marks = {(row, len(content.BEAM_COLUMNS)): colours[beam.verdict] for row, beam in enumerate(beams)}
    return table([*content.BEAM_COLUMNS, Column("Verdict", numeric=False)], rows, marks)


def _first_page(
    result: PlanResult,
    standing: str,
    approval: Sequence[Fact],
    overruled: str,
    colours: Mapping[Verdict, Colours],
) -> list[Flowable]:
    verdict, own = content.verdict_name(result.verdict), colours[result.verdict]
    name, size = (f"The analysis gave: {verdict}", 10) if overruled else (verdict, 20)
    analysis = banner(
        own,
        [
            text(name, size, bold=True, textColor=own[0]),
            text(content.tally(result)),
            *bullets(result.reasons),
        ],
    )
    decisions = [text(standing, 12, bold=True, spaceAfter=2)] if standing else []
    decisions += [*facts(approval, 8.5, bold=True), Spacer(0, 8)] if approval else []
    state = [banner((_INK, _INK), [text(overruled, 20, bold=True, textColor="#ffffff")])] if overruled else []
    body = [
        text(_title(result), 14, bold=True),
        text(content.subtitle(result), textColor=SOFT, spaceAfter=8),
        *([*state, *decisions, analysis] if overruled else [analysis, *decisions]),
        *facts([*patient.headline(result), *content.labels(result)], 8.5, bold=True),
        *([_beam_table(result.beams, colours)] if result.beams else []),
        text(content.criteria_text(result), 8, textColor=SOFT),
        *lists(content.plan_lists(result)),
        *_fit(fit_facts.of_plan(result)),
    ]
    return sheet(body, [place_to_sign(), heading("Provenance"), *facts(provenance.of_plan(result))])


def _fit(rows: list[Fact]) -> list[Flowable]:
    return [heading("Fit of the delivery"), *facts(rows)] if rows else []


def _patient_pages(dose: PatientDose, figure: bytes | None) -> list[Flowable]:
    page = [text(patient.TITLE, 12, bold=True, spaceAfter=4)]
    if figure:
        width, height = PIL.Image.open(BytesIO(figure)).size
        page += [
            picture(figure, _PATIENT_WIDTH, _PATIENT_WIDTH * height / width),
            text(patient.FIGURE_CAPTION, 7, textColor=SOFT),
        ]
    rows = [[shortened(cell, MOST_OF_A_NAME) for cell in row] for row in patient.rows(dose)]
    page += [
        table(patient.columns(), rows, {}),
        text(patient.table_caption(dose), 7, textColor=SOFT),
        *lists(patient.listings(dose)),
    ]
    return sheet(page, [heading("Provenance"), *facts(patient.provenance(dose))])


def _beam_page(beam: BeamResult, figure: bytes | None, colours: Colours) -> list[Flowable]:
    title = f"{content.beam_title(beam)} · {content.verdict_name(beam.verdict)}"
    lines = [
        text(title, 12, bold=True, textColor=colours[0]),
        text(content.beam_summary(beam), 8),
        *bullets(beam.reasons, 8.5),
    ]
    page = [banner(colours, lines), *lists(content.beam_lists(beam))]
    if figure:
        page += [
            picture(figure, _FIGURE_WIDTH, _FIGURE_WIDTH * HEIGHT_IN / WIDTH_IN),
            text(content.FIGURE_CAPTION, 7, textColor=SOFT),
        ]
    page += _fit(fit_facts.of_beam(beam))
    return sheet(page, [heading("Provenance"), *facts(provenance.of_beam(beam))])


def _log_page(beam: BeamResult, figure: bytes | None) -> list[Flowable]:
    title = text(f"{content.beam_title(beam)} · the linac's log", 12, bold=True, spaceAfter=6)
    return [title, *_log_figure(figure), *facts(logs.of_beam(beam))]


def _log_figure(figure: bytes | None) -> list[Flowable]:
    if not figure:
        return []
    return [
        picture(figure, _FIGURE_WIDTH, _FIGURE_WIDTH * LOG_HEIGHT_IN / WIDTH_IN),
        text(logs.FIGURE_CAPTION, 7, textColor=SOFT),
    ]


def pdf_of_logs(pictured: Sequence[tuple[LogResult, bytes | None]]) -> bytes:
    """The report of the `logs` command, from each result and its figure."""
    results, title = [result for result, _ in pictured], "The linac's logs"
    worst = Verdict.worst(result.verdict for result in results)
    verdict = content.verdict_name(worst)
    reasons = [f"{logs.title(result)}: {reason}" for result in results for reason in result.reasons]
    lines = [text(verdict, 20, bold=True, textColor=COLOURS[worst][0]), text(logs.NO_DOSE), *bullets(reasons)]
    rows = [Fact(content.verdict_name(r.verdict), f"{logs.title(r)}: {logs.summary(r)}") for r in results]
    body = [text(title, 14, bold=True, spaceAfter=8), banner(COLOURS[worst], lines), *facts(rows, 8.5)]
    story = sheet(body, [place_to_sign()])
    for result, figure in (pair for pair in pictured if pair[0].log_format):
        colours, name = COLOURS[result.verdict], content.verdict_name(result.verdict)
        lines = [text(f"{logs.title(result)} · {name}", 12, bold=True, textColor=colours[0])]
        lines += [text(logs.summary(result), 8), *bullets(result.reasons, 8.5)]
        body = [banner(colours, lines), *lists(logs.lists(result)), *_log_figure(figure)]
        story += [PageBreak(), *sheet(body, [heading("Provenance"), *facts(logs.provenance(result))])]
    state = f" · {verdict}" + " · simulated logs" * any(result.simulated for result in results)
    return document(story, title, logs.NO_DOSE, (title, state, ""), results[0].software_version)
