"""A plan's report as an HTML page and a PDF. The libraries that draw them are loaded only when needed."""

from collections.abc import Mapping
from dataclasses import dataclass

from epidverify.match import PlanMatch
from epidverify.verify.maps import BeamMaps
from epidverify.verify.patient.maps import PatientMaps
from epidverify.verify.patient.records import PatientDose
from epidverify.verify.result import BeamResult, PlanResult


@dataclass(frozen=True)
class Pages:
    html: bytes
    pdf: bytes


def picture_of(beam: BeamResult, maps: BeamMaps) -> bytes:
    """A beam's figure, as PNG."""
    from epidverify.report.figure import beam_figure
    from epidverify.report.page import png_of

    return png_of(beam_figure(beam, maps))


def patient_picture_of(dose: PatientDose, maps: PatientMaps) -> bytes:
    """The planes through the patient and the DVHs, as PNG."""
    from epidverify.report.page import png_of
    from epidverify.report.patient_figure import patient_figure

    return png_of(patient_figure(dose, maps))


def log_pictures_of(result: PlanResult, match: PlanMatch) -> dict[int, bytes]:
    """By beam number, the figure of the beam's first log: that of its image, if it has one."""
    from epidverify.report.logs import log_picture

    results, pictures = {beam.number: beam.logs for beam in result.beams}, {}
    for each in match.beams:
        logs = (*(each.latest.logs if each.latest else ()), *each.other_logs)
        if logs and (picture := log_picture(results[each.beam.number][0], logs[0])):
            pictures[each.beam.number] = picture
    return pictures


def pages_of(
    result: PlanResult,
    pictures: Mapping[int, bytes],
    log_pictures: Mapping[int, bytes] | None = None,
    patient_picture: bytes | None = None,
) -> Pages:
    """`pictures` holds that of each evaluated beam, by its number, and `log_pictures` that of its log."""
    from epidverify.report import content, fit_facts, logs, patient, provenance
    from epidverify.report.page import render
    from epidverify.report.pdf import pdf_of

    page = render(
        "verification.html",
        result=result,
        figures=pictures,
        log_figures=log_pictures or {},
        logs=logs,
        patient=patient,
        patient_figure=patient_picture,
        content=content,
        provenance=provenance,
        fit_facts=fit_facts,
    )
    return Pages(
        page.encode(), pdf_of(result, pictures, log_figures=log_pictures, patient_figure=patient_picture)
    )
