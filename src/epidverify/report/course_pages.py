"""A course's report as an HTML page and a PDF: the timeline first, then each fraction."""

from collections.abc import Mapping, Sequence

from reportlab.lib.units import mm
from reportlab.platypus import Flowable, KeepTogether, PageBreak, Spacer

from epidverify.report import content, figure
from epidverify.report import course as wording
from epidverify.report import pdf_layout as layout
from epidverify.report.content import Column, Fact, Listing
from epidverify.report.course import Course
from epidverify.report.course_figure import HEIGHT_IN, WIDTH_IN, timeline_figure
from epidverify.report.page import png_of, render
from epidverify.report.pdf_layout import COLOURS, MOST_OF_A_NAME, SOFT, banner, bullets, facts, table, text
from epidverify.report.pdf_picture import picture
from epidverify.report.typesetting import shortened
from epidverify.report.verification import Pages
from epidverify.verify.maps import BeamMaps
from epidverify.verify.transit.result import FractionBeam, FractionResult

# PNGs, by the numbers of the fraction and of the beam.
Pictures = Mapping[tuple[int | None, int], bytes]
_VERDICT = Column("Verdict", numeric=False)
_BEAM_WIDTH = 120 * mm


def beam_picture(beam: FractionBeam, maps: BeamMaps) -> bytes:
    return png_of(figure.beam_figure(beam, maps, "baseline" if beam.baseline else "predicted"))


def timeline_picture(course: Course) -> bytes:
    return png_of(timeline_figure(course))


def course_pages(course: Course, pictures: Pictures, remarks: Sequence[Fact] = ()) -> Pages:
    timeline = timeline_picture(course) if course[0].fraction else None
    page = render(
        "course.html",
        course=course,
        wording=wording,
        content=content,
        timeline=timeline,
        figures=pictures,
        remarks=list(remarks),
    )
    return Pages(page.encode(), course_pdf(course, pictures, remarks, timeline=timeline))


def course_pdf(
    course: Course,
    pictures: Pictures,
    decisions: Sequence[Fact] = (),
    overruling: str = "",
    timeline: bytes | None = None,
) -> bytes:
    """`decisions` stand under the banner. `overruling` is a state that takes the verdict's place."""
    (verdict, counted), title = wording.standing(course), shortened(wording.title(course), 2 * MOST_OF_A_NAME)
    name, colours = (
        (overruling, layout.GREY) if overruling else (content.verdict_name(verdict), COLOURS[verdict])
    )
    timeline = timeline or (timeline_picture(course) if course[0].fraction else None)
    shared = wording.shared_lists(course)
    rows = [[*wording.cells(each), wording.verdict_name(each)] for each in course]
    marks = {(row, len(wording.COLUMNS)): COLOURS[each.verdict] for row, each in enumerate(course)}
    body = [
        text(title, 14, bold=True),
        text(wording.subtitle(course), textColor=SOFT, spaceAfter=8),
        banner(colours, [text(name, 20, bold=True, textColor=colours[0]), text(counted)]),
        *facts([*decisions, *wording.labels(course)], 8.5, bold=True),
        *layout.lists(shared),
    ]
    if timeline:
        body += [Spacer(0, 6), picture(timeline, layout.WIDTH, layout.WIDTH * HEIGHT_IN / WIDTH_IN)]
        body.append(text(wording.TIMELINE_CAPTION, 7, textColor=SOFT))
    body += [
        table([*wording.COLUMNS, _VERDICT], rows, marks),
        text(wording.criteria_text(course), 8, textColor=SOFT),
    ]
    # At the top of a page, the line to sign would lose the room above it.
    ending = [
        Spacer(0, 1),
        layout.place_to_sign(),
        layout.heading("Provenance"),
        *facts(wording.course_facts(course)),
    ]
    story = [*layout.sheet(body, ending), PageBreak()]
    for result in course:
        story += _fraction(result, pictures, shared)
    patient_id = course[0].plan.patient_id if course[0].plan else ""
    state = f" · transit · {name}" + " · simulated images" * any(each.simulated for each in course)
    header = f"Patient ID {patient_id}" if patient_id else "No patient ID"
    label = course[0].plan.label if course[0].plan else ""
    return layout.document(story, title, header, (f"Plan {label}", state, ""), course[-1].software_version)


def _fraction(result: FractionResult, pictures: Pictures, shared: list[Listing]) -> list[Flowable]:
    colours, title = (
        COLOURS[result.verdict],
        f"{wording.fraction_title(result)} · {wording.verdict_name(result)}",
    )
    rows = [
        [
            *(shortened(cell, MOST_OF_A_NAME) for cell in wording.beam_cells(b)),
            content.verdict_name(b.verdict),
        ]
        for b in result.beams
    ]
    marks = {(row, len(wording.BEAM_COLUMNS)): COLOURS[beam.verdict] for row, beam in enumerate(result.beams)}
    head = [
        banner(colours, [text(title, 11, bold=True, textColor=colours[0]), *bullets(result.reasons, 8.5)])
    ]
    head += [table([*wording.BEAM_COLUMNS, _VERDICT], rows, marks)] if rows else []
    head += [*facts(list(wording.fraction_facts(result)), 6.5)]
    parts = [KeepTogether(head), *layout.lists(wording.fraction_lists(result, shared))]
    for beam in result.beams:
        if png := pictures.get((result.fraction, beam.number)):
            shown = picture(png, _BEAM_WIDTH, _BEAM_WIDTH * figure.HEIGHT_IN / figure.WIDTH_IN)
            heading = text(
                f"Fraction {result.fraction}, {content.beam_title(beam)}", 9.5, bold=True, spaceBefore=7
            )
            parts.append(KeepTogether([heading, shown, text(wording.FIGURE_CAPTION, 7, textColor=SOFT)]))
    return [*parts, Spacer(0, 14)]
