"""A plan's report as an HTML page and a PDF. The libraries that draw them are loaded only when needed."""

from collections.abc import Mapping
from dataclasses import dataclass

from epidverify.verify.maps import BeamMaps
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


def pages_of(result: PlanResult, pictures: Mapping[int, bytes]) -> Pages:
    """`pictures` holds that of each evaluated beam, by its number."""
    from epidverify.report import content, fit_facts, provenance
    from epidverify.report.page import render
    from epidverify.report.pdf import pdf_of

    page = render(
        "verification.html",
        result=result,
        figures=pictures,
        content=content,
        provenance=provenance,
        fit_facts=fit_facts,
    )
    return Pages(page.encode(), pdf_of(result, pictures))
