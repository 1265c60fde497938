"""One beam's figure: both doses, their difference, gamma with its histogram, and two profiles."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, ListedColormap
from PIL import Image

from epidverify.core.arrays import Floats
from epidverify.report.drawing import DPI, Panel, Place, Span, Ticks, round_ticks
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult

WIDTH_IN, HEIGHT_IN = 7.4, 6.9
TOP_GAMMA = 2.0
UNMEASURED = "#9aa0a8"
# Blues pass and reds fail, with a step at 1 that also shows in grey and to the colour-blind.
GAMMA_COLOURS = ListedColormap(
    np.vstack([colormaps["Blues"](np.linspace(0.1, 0.5, 20)), colormaps["Reds"](np.linspace(0.62, 1, 20))])
)
_GAMMA_TICKS = ((0, "0"), (0.5, "0.5"), (1, "1"), (1.5, "1.5"), (2, "≥ 2"))
_DIFFERENCE_TICKS = ((-10, "≤ −10"), (-5, "−5"), (0, "0"), (5, "5"), (10, "≥ 10"))
# Colour, and width in points.
_PREDICTED_LINE, _MEASURED_LINE = ("#9fb0c3", 2.4), ("#b33c00", 0.8)


def beam_figure(beam: BeamResult, maps: BeamMaps, basis: str = "") -> Image.Image:
    """`basis` names what the measured dose is held against, where that is not the plan's own dose."""
    sheet = Image.new("RGB", (round(WIDTH_IN * DPI), round(HEIGHT_IN * DPI)), "white")
    unit = "nominal Gy" if beam.model is None or beam.model.dose_is_nominal else "Gy"
    basis = basis or ("reference" if beam.reference else "predicted")
    grid, (row, column) = maps.grid, _profile_pixel(maps)
    _draw_doses(sheet, maps, basis, unit, (grid.x_mm[column], grid.y_mm[row]))
    _draw_histogram(sheet, maps)
    _draw_difference(sheet, beam, maps, basis)
    _draw_gamma(sheet, maps)
    for left_in, axis, mm, line, title in (
        (0.55, "x", grid.x_mm, np.s_[row], f"Profile at y = {round(grid.y_mm[row])} mm"),
        (4.25, "y", grid.y_mm, np.s_[:, column], f"Profile at x = {round(grid.x_mm[column])} mm"),
    ):
        predicted_gy, measured_gy = maps.predicted_gy[line], maps.measured_gy[line]
        x, y = (mm[0], mm[-1]), (0, 1.3 * float(np.nanmax([predicted_gy, measured_gy])))
        panel = Panel(sheet, (left_in, 0.38, 3.0, 1.15), x, y)
        panel.curve(mm, predicted_gy, *_PREDICTED_LINE)
        panel.curve(mm, measured_gy, *_MEASURED_LINE)
        panel.legend([(basis, *_PREDICTED_LINE), ("measured", *_MEASURED_LINE)])
        panel.frame(title)
        panel.x_axis(round_ticks(x, 9), f"{axis} (mm)")
        panel.y_axis(round_ticks(y, 5), unit)
    return sheet


def _profile_pixel(maps: BeamMaps) -> tuple[int, int]:
    """The point of high dose that is nearest to their middle, which may itself be shielded."""
    rows, columns = np.nonzero(maps.predicted_gy >= 0.7 * maps.predicted_gy.max())
    nearest = np.argmin((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2)
    return int(rows[nearest]), int(columns[nearest])


def _map_panel(sheet: Image.Image, room: Place, maps: BeamMaps, title: str, y_label: str = "") -> Panel:
    box = maps.grid.box
    x, y = (box.x_min_mm, box.x_max_mm), (box.y_min_mm, box.y_max_mm)
    panel = Panel.to_scale(sheet, room, x, y)
    panel.frame(title)
    panel.x_axis(round_ticks(x, 4), "x (mm)")
    panel.y_axis(round_ticks(y, 5), y_label)
    return panel


def _draw_scale(
    sheet: Image.Image, place: Place, colours: Colormap, limits: Span, ticks: Ticks, label: str
) -> None:
    panel = Panel(sheet, place, (0, 1), limits)
    shares: Floats = (np.arange(colours.N) + 0.5) / colours.N
    panel.image(shares[:, None], colours, (0, 1))
    panel.frame()
    panel.y_axis(ticks, label, on_right=True)


def _draw_doses(sheet: Image.Image, maps: BeamMaps, basis: str, unit: str, profiles_mm: Span) -> None:
    colours = colormaps["viridis"].with_extremes(bad=UNMEASURED)
    limits = 0, float(max(maps.predicted_gy.max(), np.nanquantile(maps.measured_gy, 0.999)))
    for left_in, gy, title, y_label in (
        (0.55, maps.predicted_gy, basis.title(), "y (mm)"),
        (2.5, maps.measured_gy, "Measured", ""),
    ):
        panel = _map_panel(sheet, (left_in, 5.15, 1.55, 1.5), maps, title, y_label)
        panel.image(gy, colours, limits)
        panel.cross_hairs(*profiles_mm)
    _draw_scale(sheet, (4.13, 5.15, 0.09, 1.5), colours, limits, round_ticks(limits, 7), unit)


def _draw_difference(sheet: Image.Image, beam: BeamResult, maps: BeamMaps, basis: str) -> None:
    panel = _map_panel(sheet, (0.55, 2.15, 2.5, 2.4), maps, f"Measured − {basis}", "y (mm)")
    colours, limits = colormaps["RdBu_r"].with_extremes(bad=UNMEASURED), (-10, 10)
    panel.image(100 * (maps.measured_gy - maps.predicted_gy) / maps.predicted_gy.max(), colours, limits)
    _draw_scale(sheet, (3.13, 2.15, 0.09, 2.4), colours, limits, _DIFFERENCE_TICKS, f"% of {basis} maximum")
    for index, finding in enumerate(beam.findings, 1):
        if finding.place_mm:
            panel.marker(*finding.place_mm, index)


def _draw_gamma(sheet: Image.Image, maps: BeamMaps) -> None:
    title = f"Gamma (red fails{', grey was not measured' if maps.uncovered.any() else ''})"
    panel = _map_panel(sheet, (4.25, 2.15, 2.5, 2.4), maps, title)
    panel.image(maps.gamma, GAMMA_COLOURS, (0, TOP_GAMMA))
    if maps.uncovered.any():
        panel.image(np.where(maps.uncovered, 1.0, np.nan), ListedColormap([UNMEASURED]), (0, 1))
    _draw_scale(sheet, (6.83, 2.15, 0.09, 2.4), GAMMA_COLOURS, (0, TOP_GAMMA), _GAMMA_TICKS, "γ")


def _draw_histogram(sheet: Image.Image, maps: BeamMaps) -> None:
    scored = np.minimum(maps.gamma[~np.isnan(maps.gamma)], TOP_GAMMA)
    counts, edges = np.histogram(scored, 20, (0, TOP_GAMMA))
    percents = 100 * counts / max(scored.size, 1)
    y = 0, 1.05 * max(float(percents.max()), 1)
    panel = Panel(sheet, (5.4, 5.15, 1.85, 1.5), (0, TOP_GAMMA), y)
    for index, percent in enumerate(percents):
        panel.bar((edges[index], edges[index + 1]), percent, "#6baed6" if index < 10 else "#cb181d")
    panel.rule(1)
    panel.frame("Gamma histogram")
    panel.x_axis(_GAMMA_TICKS, "γ")
    panel.y_axis(round_ticks(y, 7), "% of points")
