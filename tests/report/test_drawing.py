"""What is drawn must lie where its axes say, and reach the PDF unchanged."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from pypdf import PdfReader
from reportlab.platypus import SimpleDocTemplate

from epidverify.report.drawing import Panel, round_ticks
from epidverify.report.figure import GAMMA_COLOURS
from epidverify.report.page import png_of
from epidverify.report.pdf_picture import picture

WHITE = (255, 255, 255)


@pytest.fixture
def sheet():
    return Image.new("RGB", (510, 510), "white")


def colour_at(sheet, panel, x, y):
    return sheet.getpixel(tuple(map(int, panel.pixel(x, y))))


def test_a_map_has_x_to_the_right_y_upward_and_one_scale(sheet):
    values = np.full((4, 8), 0.2)
    values[3, 1], values[0, 7] = 1.001, np.nan
    panel = Panel.to_scale(sheet, (0.5, 0.5, 2, 2), (-40, 40), (0, 40))
    panel.image(values, GAMMA_COLOURS, (0, 2))
    (left, bottom), (right, top) = panel.pixel(-40, 0), panel.pixel(40, 40)
    assert right - left == 2 * (bottom - top) > 0
    failing, passing = colour_at(sheet, panel, -25, 35), colour_at(sheet, panel, -25, 5)
    assert failing[0] > failing[2]
    assert passing[0] < passing[2]
    assert colour_at(sheet, panel, 35, 5) == WHITE


def test_a_curve_has_a_gap_where_nothing_was_measured(sheet):
    panel = Panel(sheet, (0.5, 0.5, 2, 2), (0, 6), (0, 10))
    panel.curve(np.arange(7.0), np.array([np.nan, 2, 2, np.nan, 8, 8, np.nan]), "black", 2)
    assert colour_at(sheet, panel, 1.5, 2) == colour_at(sheet, panel, 4.5, 8) == (0, 0, 0)
    assert colour_at(sheet, panel, 3, 5) == WHITE


@pytest.mark.parametrize(
    ("span", "texts"), [((-62, 71), ["−50", "0", "50"]), ((0, 0.0031), ["0.000", "0.001", "0.002", "0.003"])]
)
def test_ticks_say_their_values(span, texts):
    ticks = round_ticks(span, 4)
    assert [text for _, text in ticks] == texts
    assert [value for value, _ in ticks] == pytest.approx([float(text.replace("−", "-")) for text in texts])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_picture_reaches_the_pdf_pixel_for_pixel(mode):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 301, 3), np.uint8)
    drawn, file = Image.fromarray(pixels).convert(mode), BytesIO()
    SimpleDocTemplate(file).build([picture(png_of(drawn), 150, 100) for _ in range(2)])
    shown = PdfReader(file).pages[0].images[0].image
    assert shown.convert(mode).tobytes() == drawn.tobytes()


def test_a_damaged_picture_is_refused(sheet):
    with pytest.raises((OSError, SyntaxError)):
        picture(png_of(sheet)[:-40], 100, 100)
