"""Names in any script, in the PDF and elsewhere."""

import re
from io import BytesIO

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.t2CharStringPen import T2CharStringPen
from hypothesis import given, settings
from hypothesis import strategies as st
from pypdf import PdfReader
from reportlab.pdfgen.canvas import Canvas

from epidverify.cli.output import plain
from epidverify.core.criteria import Verdict
from epidverify.report import fonts
from epidverify.report.columns import fit_columns
from epidverify.report.content import Fact
from epidverify.report.page import isolated
from epidverify.report.pdf import pdf_of
from epidverify.report.text import by_direction, printable, spreadsheet_cell
from epidverify.report.typesetting import paragraph, width_of
from epidverify.verify.result import BeamResult, PlanFile, PlanResult

# matplotlib warns where it draws a box for a letter.
pytestmark = pytest.mark.filterwarnings("error:Glyph")

ALEF, BEH, PERSIAN = "\u0627", "\u0628", "می\u200cروم"


def write_font(file, family, letters, blank=False):
    """With PostScript outlines, as Noto Sans CJK has. Each letter is a triangle."""
    pen = T2CharStringPen(1000, None)
    if not blank:
        pen.moveTo((100, 0)), pen.lineTo((500, 800)), pen.lineTo((900, 0)), pen.closePath()
    builder, names = FontBuilder(1000, isTTF=False), [".notdef", "letter"]
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap(dict.fromkeys(map(ord, letters), "letter"))
    builder.setupCFF(file.stem, {}, {name: pen.getCharString() for name in names}, {})
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 100)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": family, "styleName": "Regular"})
    builder.save(file)


@pytest.fixture(scope="module", autouse=True)
def installed_fonts(tmp_path_factory):
    """This computer has fonts for a few Japanese and Thai letters, and no usable one for Korean."""
    folder = tmp_path_factory.mktemp("fonts")
    write_font(folder / "a.otf", "Blank", "김山", blank=True)
    write_font(folder / "b.otf", "Last Resort", "김")
    write_font(folder / "c.otf", "Japanese", "山田𠮷")
    write_font(folder / "d.otf", "Thai", "สมชาย")
    (folder / "e.ttf").write_text("damaged")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.font_manager.findSystemFonts", lambda: list(map(str, folder.iterdir())))
        fonts._system_fonts.cache_clear(), fonts.fonts_for.cache_clear()
        yield
    fonts._system_fonts.cache_clear(), fonts.fonts_for.cache_clear()


def pages_of(name="", patient_id="P1", label="Plan", comment="", beams=1):
    texts = {"label": label, "patient_id": patient_id, "patient_name": name}
    plan = PlanFile(file="plan.dcm", sha256="0", uid="1", modulation_complexity=None, **texts)
    beam = BeamResult(number=1, name=name, verdict=Verdict.NOT_EVALUATED, reasons=())
    result = PlanResult(verdict=Verdict.NOT_EVALUATED, reasons=(comment,), plan=plan, beams=(beam,) * beams)
    pdf = pdf_of(result, {}, "Version 1", [Fact("Comment", comment)])
    return [page.extract_text() for page in PdfReader(BytesIO(pdf)).pages]


def glyphs(text):
    """What is drawn, from left to right: each glyph's number of points, and its width."""
    file = BytesIO()
    canvas, flowable = Canvas(file), paragraph(text)
    flowable.wrap(500, 500)
    flowable.drawOn(canvas, 0, 0)
    canvas.save()
    found, xs = [], []
    for operands, operator in PdfReader(file).pages[0].get_contents().operations:
        if operator == b"cm":
            left = float(operands[4])
        elif operator in (b"m", b"l", b"c"):
            xs.append(left + float(operands[-2]))
        elif operator == b"f":
            found.append((min(xs), len(xs), round(max(xs) - min(xs), 1)))
            xs = []
    return [glyph[1:] for glyph in sorted(found)]


def test_arabic_is_joined_and_runs_from_right_to_left():
    initial_beh, final_alef = glyphs("\ufe91"), glyphs("\ufe8e")
    assert glyphs(BEH + ALEF) == final_alef + initial_beh
    assert glyphs(f"{BEH}\u200c{ALEF}") == glyphs(ALEF) + glyphs(BEH) != final_alef + initial_beh


@pytest.mark.parametrize("after", [" (12-345)", ", 2026-12-30 10:00", " 12-345"])
def test_an_arabic_name_leaves_the_numbers_after_it_in_order(after):
    name = BEH * 20
    assert glyphs(f"by {name}{after}") == glyphs("by\u200d") + glyphs(name) + glyphs(f"{after}\u200d")
    assert isolated(f"<by> {name}{after}") == f"&lt;by&gt; <bdi>{name}</bdi>{after}"


def test_each_letter_comes_from_a_font_that_shows_it():
    assert [width for _, width in glyphs("山ส𠮷")] == pytest.approx([80] * 3, abs=0.2)
    (page,) = pages_of("山田^สมชาย^김", comment=PERSIAN)
    assert "for 山田 สมชาย [no font for U+AE40] (P1)" in page and PERSIAN in page
    assert "[no font for U+0E2A U+0301]山" in pages_of("ส\u0301山\u200d")[0]


def test_latin_and_greek_text_looks_for_no_font(monkeypatch):
    monkeypatch.setattr(fonts, "_system_fonts", None)
    assert "Plan Plan for Ωμέγα Zoë (P1)" in pages_of("Ωμέγα^Zoë")[0]


@pytest.mark.parametrize(
    ("patient_id", "shown"),
    [
        ("W" * 64, "W" * 64),
        ("山-12", "山-12"),
        ("김" * 64, f"[nofontfor{'U+AE40' * 64}]"),
        ("7" * 900, "7" * 900),
    ],
    ids=["wide", "Japanese", "no font", "far too long"],
)
def test_the_id_is_whole_on_every_page(patient_id, shown):
    pages = pages_of("N" * 800, patient_id, "L" * 800, "김a" * 400, beams=5)
    assert len(pages) > 1
    assert all(f"PatientID{shown}" in "".join(page.split()) for page in pages)


def test_shaped_text_that_is_split_between_pages_loses_nothing():
    text = paragraph("山 " * 60)
    assert [part.wrap(105, 500)[1] for part in text.split(105, 3.5 * 11.7)] == pytest.approx(
        [3 * 11.7, 4 * 11.7]
    )


@settings(max_examples=6)
@given(st.text(st.sampled_from(f"山김ส{PERSIAN}𠮷 \u200d\u0301\u202e\x1b<&1a"), max_size=30))
def test_any_text_gives_a_page_with_its_verdict(text):
    page = pages_of(text, label=text, comment=text)[0]
    assert "NOT EVALUATED" in page and "Patient ID P1" in page and not {"\u202e", "\x1b"} & set(page)
    assert "".join(part for part, _ in by_direction(text)) == text


@pytest.mark.parametrize("shown", [printable, spreadsheet_cell, lambda text: plain(text).plain])
def test_joiners_survive_and_steering_codes_do_not(shown):
    assert shown(f"{PERSIAN}\u200d\u200f") == f"{PERSIAN}\u200d"
    steering = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\x1b\x9b"
    assert shown(steering) == "\ufffd" * len(steering)


CELLS = ["181° to 179° / 179.0°", "10 MV FFF", "100.0", "–", "NOT EVALUATED", ""]


@given(st.lists(st.sampled_from(CELLS), min_size=1, max_size=16))
def test_columns_fill_the_table_and_break_no_word(row):
    size, widths = fit_columns(["Mean gamma"] * len(row), [row], 500, 6)
    assert sum(widths) == pytest.approx(500)
    for cell, width in zip(row, widths, strict=True):
        assert all(width_of(word, size) <= width - 6 for word in re.split(" ", f"gamma {cell}"))
    assert size == 9 or len(row) > 4
