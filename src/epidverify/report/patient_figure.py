"""The dose in the patient as a figure: three planes with contours, the differences in them, and the DVHs.

Structures are numbered and not named, since the figure's font lacks the letters of many names.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from epidverify.compare.dvh import DoseStatistics
from epidverify.core.arrays import Floats
from epidverify.core.volumes import edges_of
from epidverify.report import patient
from epidverify.verify.patient.maps import PatientMaps, PatientSlice
from epidverify.verify.patient.records import PatientDose

WIDTH_IN = 7.4
_ROW_IN, _DVH_IN = 1.75, 2.5
_COLOURS = ("#d62728", "#ff7f0e", "#e377c2", "#8c564b", "#2ca02c", "#17becf", "#1f77b4", "#9467bd", "#bcbd22")
_LINES: dict[str, Literal["-", "--", ":"]] = {"planning": "--", "recalculated": "-", "delivered": ":"}
_DIFFERENCE_PERCENT = 10
# Where each of DICOM's patient axes points.
_SIDES = {"x": "L", "y": "P", "z": "H"}
_SIDE_STYLE: dict[str, Any] = {"color": "white", "fontsize": 7, "ha": "center", "va": "center"}
# Dose under this share of the maximum is not coloured.
_FAINT = 0.1


def patient_figure(dose: PatientDose, maps: PatientMaps) -> Figure:
    structures = patient.shown(dose)
    names = tuple(each.name for each in structures)
    slices = maps.slices(names)
    pairs = [
        pair
        for pair in (("recalculated", "planning"), ("delivered", "recalculated"))
        if {*pair} <= {*maps.doses}
    ]
    heights = [_ROW_IN] * (1 + len(pairs)) + [_DVH_IN]
    figure = Figure((WIDTH_IN, sum(heights)))
    # Each plane gets room by its shape, so that all three are equally high.
    shapes = [float(np.clip(np.ptp(each.columns_mm) / np.ptp(each.rows_mm), 0.6, 2)) for each in slices]
    margins = {"left": 0.07, "right": 0.92, "bottom": 0.42 / sum(heights), "top": 1 - 0.25 / sum(heights)}
    grid = figure.add_gridspec(
        len(heights),
        4,
        width_ratios=[*shapes, sum(shapes) / 60],
        height_ratios=heights,
        hspace=0.2,
        wspace=0.12,
        **margins,
    )
    top_gy = float(maps.doses["recalculated"].gy.max())
    for row, pair in enumerate([None, *pairs]):
        for column, plane in enumerate(slices):
            axes = figure.add_subplot(grid[row, column])
            if pair:
                percent = 100 * (plane.gy[pair[0]] - plane.gy[pair[1]]) / top_gy
                # At the skin, one dose may end a voxel before the other.
                percent = np.where(np.minimum(plane.gy[pair[0]], plane.gy[pair[1]]) > 0, percent, np.nan)
                image = _draw_plane(
                    axes, plane, names, percent, "RdBu_r", (-_DIFFERENCE_PERCENT, _DIFFERENCE_PERCENT), 0.9
                )
            else:
                gy = np.where(plane.gy["recalculated"] >= _FAINT * top_gy, plane.gy["recalculated"], np.nan)
                image = _draw_plane(axes, plane, names, gy, "viridis", (0, top_gy), 0.7)
                cut = ({*"xyz"} - {*plane.axes}).pop()
                axes.set_title(f"{plane.view.title()}, {cut} = {plane.position_mm:z.0f} mm", fontsize=8.5)
                across, up = (_SIDES[axis] for axis in plane.axes)
                for side, x, y in ((across, 0.95, 0.5), (up, 0.5, 0.06 if up == "P" else 0.94)):
                    axes.text(x, y, side, transform=axes.transAxes, **_SIDE_STYLE)
        label = (
            " − ".join(map(patient.DOSE_NAMES.__getitem__, pair)) + " (%)"
            if pair
            else f"recalculated ({patient.unit(dose)})"
        )
        scale = figure.colorbar(image, cax=figure.add_subplot(grid[row, 3]))
        scale.set_label(label, fontsize=6.5)
        scale.ax.tick_params(labelsize=7)
    keys = patient.dose_keys(dose)
    curves = [{key: found for key in keys if (found := getattr(each, key))} for each in structures]
    _draw_histograms(figure.add_subplot(grid[-1, :3]), curves, patient.unit(dose))
    return figure


def dvh_figure(doses: Sequence[DoseStatistics], names: Sequence[str]) -> Figure:
    """One dose's histograms, with a legend of names."""
    figure = Figure((WIDTH_IN + 2, max(4.5, 0.17 * len(names))), layout="constrained")
    axes = figure.add_subplot()
    for index, (dose, name) in enumerate(zip(doses, names, strict=True)):
        style = ("-", "--", ":", "-.")[index // len(_COLOURS) % 4]
        _draw_curve(axes, dose, _COLOURS[index % len(_COLOURS)], style).set_label(f" {name[:40]}")
    _frame_histograms(axes, "Gy")
    for text in figure.legend(loc="outside right upper", fontsize=7, frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def _draw_plane(
    axes: Axes,
    plane: PatientSlice,
    names: Sequence[str],
    values: Floats,
    colours: str,
    limits: tuple[float, float],
    alpha: float,
) -> AxesImage:
    (left, right), (bottom, top) = (edges_of(mm)[[0, -1]] for mm in (plane.columns_mm, plane.rows_mm))
    extent = left, right, bottom, top
    axes.imshow(plane.density, "gray", vmin=0, vmax=1.8, origin="lower", extent=extent)
    image = axes.imshow(
        values, colormaps[colours], vmin=limits[0], vmax=limits[1], alpha=alpha, origin="lower", extent=extent
    )
    for name, colour in zip(names, _COLOURS, strict=False):
        if (cover := plane.cover.get(name)) is not None and cover.min() < 0.5 < cover.max():
            axes.contour(plane.columns_mm, plane.rows_mm, cover, [0.5], colors=colour, linewidths=0.7)
    # The front of the patient is at the top, as radiologists show it.
    if plane.view == "axial":
        axes.invert_yaxis()
    axes.set(xticks=[], yticks=[])
    return image


def _draw_curve(axes: Axes, dose: DoseStatistics, colour: str, style: str) -> Line2D:
    gy = np.linspace(0, dose.top_gy, len(dose.volume_percent))
    return axes.plot(gy, dose.volume_percent, style, color=colour, linewidth=1.1)[0]


def _draw_histograms(axes: Axes, curves: Sequence[Mapping[str, DoseStatistics]], unit: str) -> None:
    for doses, colour in zip(curves, _COLOURS, strict=False):
        for key, dose in doses.items():
            _draw_curve(axes, dose, colour, _LINES[key])
    _frame_histograms(axes, unit)
    numbers = [
        Line2D([], [], color=colour, label=f"({n})") for n, colour in enumerate(_COLOURS[: len(curves)], 1)
    ]
    kinds = [
        Line2D([], [], color="black", linestyle=_LINES[k], linewidth=1, label=patient.DOSE_NAMES[k])
        for k in curves[0]
    ]
    axes.legend(
        handles=[*kinds, *numbers],
        fontsize=6.5,
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1.02),
        handlelength=1.6,
        handletextpad=0.4,
        borderaxespad=0.2,
    )


def _frame_histograms(axes: Axes, unit: str) -> None:
    axes.set(xlim=(0, None), ylim=(0, 102))
    axes.set_xlabel(f"Dose ({unit})", fontsize=7.5)
    axes.set_ylabel("Volume (%)", fontsize=7.5)
    axes.tick_params(labelsize=7)
    axes.grid(color="#e3e7ec", linewidth=0.6)
