"""The study's profiles and dose maps: the paper's figures 8 and 10."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epidverify.compare.gamma import gamma
from epidverify.convert.converter import Converter
from epidverify.convert.paper_unet import PaperUnetConverter
from epidverify.core.arrays import Floats
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.resample import interpolate
from epidverify.learn.examples import Example
from epidverify.learn.scoring import CRITERIA, GAMMA_CAP
from epidverify.studies.unet.cases import StudyImage
from epidverify.studies.unet.scores import MODULATED, PLAIN, cropped

_SQUARES_MM = (15, 100, 200)
_BEAMS = 6


def square_profiles(plain: Converter, modulated: PaperUnetConverter, squares: Sequence[StudyImage]) -> Figure:
    examples = [case.example for case in squares]
    nearest = (min(examples, key=lambda each: abs((each.square_mm or 0) - mm)) for mm in _SQUARES_MM)
    shown, settings = list(dict.fromkeys(nearest)), modulated.settings
    figure = Figure((11, 8), layout="constrained")
    places = figure.add_gridspec(3, len(shown), height_ratios=(3, 2, 2))
    for column, example in enumerate(shown):
        target, signal = example.target.dose, example.image.signal
        curves = {"Image, scaled": (signal.values * settings.unit_gy / settings.unit_signal, signal.grid)}
        curves["Prediction"] = target.gy, target.grid
        for name, converter in ((PLAIN, plain), (MODULATED, modulated)):
            dose = converter.dose_of(example.image, example.acquisition)
            curves[name] = dose.gy, dose.grid
        side_mm = example.square_mm or 0.0
        whole, top = (figure.add_subplot(places[row, column]) for row in (0, 1))
        for axes in (whole, top):
            for (name, (gy, grid)), colour in zip(curves.items(), ("0.7", "k", "C1", "C0"), strict=True):
                _profile(axes, gy, grid, example.offset_mm[1], name, colour)
            axes.set(xlim=(-0.55 * side_mm - 8, 0.55 * side_mm + 8), ylabel="Dose, Gy")
        whole.set(title=f"{side_mm:g} mm square")
        top.set(ylim=(0.93 * target.gy.max(), 1.05 * target.gy.max()), xlabel="x, mm (the top, enlarged)")
    figure.axes[-2].legend(fontsize=8)
    tdm = figure.add_subplot(places[2, :])
    _profile(tdm, modulated.tdm, settings.frame.grid, 0.0, "TDM", "C2")
    tdm.set(xlabel="x, mm", ylabel="TDM")
    return figure


def example_beams(converter: Converter, control: Sequence[StudyImage]) -> Figure:
    """The first beam of each plan, then the second, and so on."""
    by_plan: dict[str, list[Example]] = {}
    for case in control:
        by_plan.setdefault(case.example.plan, []).append(case.example)
    shown = [each for each in chain(*zip_longest(*by_plan.values())) if each][:_BEAMS]
    figure = Figure((11.5, 0.5 + 2.2 * len(shown)), layout="constrained")
    for example, row in zip(shown, figure.subplots(len(shown), 4, squeeze=False), strict=True):
        wanted, dose = cropped(example.target, example), converter.dose_of(example.image, example.acquisition)
        for axes, name, own, colour in ((row[0], "Prediction", wanted, "k"), (row[1], MODULATED, dose, "C0")):
            _map(axes, own.gy, own.grid, f"{name}, Gy", float(wanted.gy.max()), "viridis")
            _profile(row[3], own.gy, own.grid, example.offset_mm[1], name, colour)
        row[0].set_ylabel(example.name[-28:], parse_math=False, fontsize=8)
        row[3].set_title("Along x through the axis, Gy", fontsize=9)
        try:
            found = gamma(wanted, dose, CRITERIA, cap=GAMMA_CAP)
        except ComparisonError:
            continue
        scored = found.values[found.scored]
        title = f"γ: mean {scored.mean():.2f}, {100 * np.mean(scored <= 1):.1f} % pass"
        _map(row[2], found.values, found.grid, title, GAMMA_CAP, "coolwarm")
    figure.axes[3].legend(fontsize=7)
    return figure


def _profile(axes: Axes, values: Floats, grid: Grid, y_mm: float, name: str, colour: str) -> None:
    line = Grid(grid.x0_mm, y_mm, grid.dx_mm, 1.0, grid.nx, 1)
    axes.plot(grid.x_mm, interpolate(values, grid, line)[0], colour, label=name, lw=1)
    axes.grid(alpha=0.3)


def _map(axes: Axes, values: Floats, grid: Grid, title: str, most: float, colours: str) -> None:
    box = grid.box
    extent = (box.x_min_mm, box.x_max_mm, box.y_min_mm, box.y_max_mm)
    image = axes.imshow(values, colours, origin="lower", extent=extent, vmin=0, vmax=most)
    axes.figure.colorbar(image, ax=axes).ax.tick_params(labelsize=7)
    axes.set_title(title, fontsize=9)
    axes.tick_params(labelsize=7)
