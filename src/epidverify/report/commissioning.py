"""The report of one beam quality's fit to portal images."""

import math
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from matplotlib.figure import Figure

from epidverify.commission.images.assessment import Assessment
from epidverify.commission.images.fit import ImageFit
from epidverify.commission.images.pairing import Unused
from epidverify.commission.replacement import Replacement
from epidverify.core.quality import BeamQuality
from epidverify.machine.machine import Calibration, Machine
from epidverify.machine.offset import harmonics
from epidverify.report.page import png_of, render

_COLUMNS = 4
_RANGE_PERCENT = 5


def commissioning_page(
    machine: Machine,
    quality: BeamQuality,
    fit: ImageFit,
    unused: Sequence[Unused],
    replacement: Replacement | None = None,
) -> str:
    return render(
        "commissioning.html",
        machine=machine,
        quality=quality,
        model=machine.qualities[str(quality)],
        fit=fit,
        unused=unused,
        replacement=replacement,
        residuals=png_of(_residuals(fit.images), dpi=110),
        panel=png_of(_panel(fit.calibration), dpi=110),
    )


def _residuals(images: Sequence[Assessment]) -> Figure:
    rows = math.ceil(len(images) / _COLUMNS)
    figure = Figure(figsize=(11, 2.75 * rows))
    figure.subplots_adjust(0.04, 0.1 / rows, 0.92, 1 - 0.1 / rows, 0.2, 0.28)
    for place, image in enumerate(images, start=1):
        axes, box = figure.add_subplot(rows, _COLUMNS, place), image.grid.box
        picture = axes.imshow(
            image.difference_percent,
            origin="lower",
            extent=(box.x_min_mm, box.x_max_mm, box.y_min_mm, box.y_max_mm),
            cmap="RdBu_r",
            vmin=-_RANGE_PERCENT,
            vmax=_RANGE_PERCENT,
        )
        title = f"{place}. {PurePath(image.file).name[-28:]}"
        axes.set_title(title, fontsize=8, parse_math=False, color="#b3261e" if image.misfit else "black")
        axes.tick_params(labelsize=7)
    bar = figure.add_axes((0.94, 1 - 0.9 / rows, 0.012, 0.8 / rows))
    figure.colorbar(picture, bar).set_label("% of the maximum", fontsize=8)
    bar.tick_params(labelsize=7)
    return figure


def _panel(calibration: Calibration) -> Figure:
    figure = Figure(figsize=(11, 3), layout="constrained")
    offset_axes, response_axes = figure.subplots(1, 2)
    gantry_deg = np.linspace(0, 360, 73)
    for name, terms in (("x", calibration.offset.x_mm), ("y", calibration.offset.y_mm)):
        offset_axes.plot(gantry_deg, harmonics(gantry_deg) @ terms, label=name)
    offset_axes.set(xlabel="Gantry angle, °", ylabel="Field's offset, mm", xticks=range(0, 361, 90))
    flood, correction = calibration.panel.flood, calibration.panel.flood_correction
    radii_mm = np.linspace(0, flood.radii_mm[-1], 100)
    response_axes.plot(radii_mm, flood.at(radii_mm), "--", label="expected")
    response_axes.plot(radii_mm, flood.at(radii_mm) * correction.at(radii_mm), label="fitted")
    response_axes.axvspan(correction.radii_mm[-1], radii_mm[-1], color="0.92", label="no field reached here")
    response_axes.set(xlabel="Distance from the panel's centre, mm", ylabel="Response")
    for axes in (offset_axes, response_axes):
        axes.legend(frameon=False)
    return figure
