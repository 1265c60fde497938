"""Page numbers, the place to sign, and no page with a stray row."""

from base64 import b64encode
from io import BytesIO

import PIL.Image
import pytest
from clinic import Clinic
from pypdf import PdfReader

from epidverify.machine.folder import save_machine
from epidverify.report.commissioning_pdf import commissioning_pdf, write_missing_pdfs
from epidverify.report.content import Fact
from epidverify.report.page import png_of
from epidverify.report.pdf import pdf_of
from epidverify.report.pdf_layout import document, facts
from epidverify.verify.result import PlanResult, UnusedFile

FRAME_LINES = 4


def pages_of(pdf):
    return [page.extract_text() for page in PdfReader(BytesIO(pdf)).pages]


@pytest.mark.parametrize(("lines", "count"), [(0, 1), (56, 1), (66, 2), (126, 3)])
def test_every_page_is_numbered_and_none_holds_a_stray_row(lines, count):
    unused = tuple(UnusedFile(file=f"{index}.dcm", reason="stray") for index in range(lines))
    pages = pages_of(
        pdf_of(PlanResult.unverified("x", "why").model_copy(update={"unused_files": unused}), {})
    )
    assert [f"Page {number} of {count}" in page for number, page in enumerate(pages, 1)] == [True] * count
    assert "Signature" in pages[-1] and len(pages[-1].splitlines()) > FRAME_LINES + 5
    assert "".join(pages).count(".dcm: stray") == lines


def test_a_state_takes_the_place_of_the_verdict():
    (page,) = pages_of(pdf_of(PlanResult(verdict="pass", reasons=()), {}, overruled="REJECTED"))
    assert page.count("PASS") == 1 and page.index("REJECTED\n") < page.index("The analysis gave: PASS")


def test_a_commissioning_page_keeps_its_text_tables_and_pictures():
    png = b64encode(png_of(PIL.Image.new("RGB", (30, 900)))).decode()
    rows = "".join(
        f'<tr><td>value {n}</td><td><span class="badge pass">fits</span></td></tr>' for n in range(60)
    )
    page = f"""<html><head><meta><title>Of A&amp;B</title></head><body><h1>Of A&amp;B</h1>
        <div class="banner review"><strong>8 of 9</strong><ul><li>&lt;b&gt; misfit</li></ul></div>
        <table><tr><th>What</th><th></th></tr>{rows}</table><img src="data:image/png;base64,{png}">
        <footer>epidverify 0.0.9. Not a device.</footer></body></html>"""
    pdf = commissioning_pdf(page, "DRAFT")
    pages = pages_of(pdf)
    assert all("DRAFT" in page and "epidverify 0.0.9" in page for page in pages)
    whole = "".join(pages)
    assert all(words in whole for words in ("Of A&B", "8 of 9", "<b> misfit", "Signature"))
    assert whole.count("fits") == 60 and sum(len(p.images) for p in PdfReader(BytesIO(pdf)).pages) == 1


def test_a_reports_pdf_never_outlasts_its_page(tmp_path):
    machine = Clinic(tmp_path).machine
    for words in ("first", "second"):
        save_machine(machine, tmp_path, {"commissioning-6x.html": f"<body><p>{words}</p></body>".encode()})
        assert list(tmp_path.glob("*.pdf")) == []
        (pdf,) = write_missing_pdfs(tmp_path)
        assert words in pages_of(pdf.read_bytes())[0] and write_missing_pdfs(tmp_path) == []


def test_a_table_of_facts_leaves_no_single_row_for_the_next_page():
    def rows_by_page(count):
        story = facts([Fact("Name", "a value")] * count)
        return [page.count("a value") for page in pages_of(document(story, "", "", ("", "", ""), "0"))]

    full = rows_by_page(100)[0]
    assert rows_by_page(full + 1) == [full - 2, 3]
