"""One beam's figure: both doses, their difference, gamma with its histogram, and two profiles."""

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from epidverify.core.arrays import Floats
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult

WIDTH_IN, HEIGHT_IN = 7.4, 6.9
TOP_GAMMA = 2.0
UNMEASURED = "#9aa0a8"
# Blues pass and reds fail, with a step at 1 that also shows in grey and to the colour-blind.
GAMMA_COLOURS = ListedColormap(
    np.vstack([colormaps["Blues"](np.linspace(0.1, 0.5, 20)), colormaps["Reds"](np.linspace(0.62, 1, 20))])
)


def beam_figure(beam: BeamResult, maps: BeamMaps) -> Figure:
    with rc_context({"font.size": 7.5, "axes.titlesize": 8.5, "axes.linewidth": 0.6, "axes.labelpad": 2}):
        figure = Figure((WIDTH_IN, HEIGHT_IN))
        unit = "nominal Gy" if beam.model is None or beam.model.dose_is_nominal else "Gy"
        row, column = _profile_pixel(maps)
        _draw_doses(figure, _basis(beam), maps, unit, row, column)
        _draw_histogram(_axes(figure, 5.4, 5.15, 1.85, 1.5), maps)
        _draw_difference(figure, beam, maps)
        _draw_gamma(figure, maps)
        grid = maps.grid
        across, along = _axes(figure, 0.55, 0.38, 3.0, 1.15), _axes(figure, 4.25, 0.38, 3.0, 1.15)
        _draw_profile(across, grid.x_mm, maps.predicted_gy[row], maps.measured_gy[row], unit, _basis(beam))
        _draw_profile(
            along, grid.y_mm, maps.predicted_gy[:, column], maps.measured_gy[:, column], unit, _basis(beam)
        )
        across.set(xlabel="x (mm)", title=f"Profile at y = {round(grid.y_mm[row])} mm")
        along.set(xlabel="y (mm)", title=f"Profile at x = {round(grid.x_mm[column])} mm")
        for axes in figure.axes:
            axes.tick_params(labelsize=7, length=2.5, width=0.6, pad=2)
            # A title placed by hand saves a pass over every tick.
            axes.set_title(axes.get_title(), y=1.0, pad=4)
    return figure


def _basis(beam: BeamResult) -> str:
    return "reference" if beam.reference else "predicted"


def _axes(figure: Figure, left_in: float, bottom_in: float, width_in: float, height_in: float) -> Axes:
    return figure.add_axes(
        (left_in / WIDTH_IN, bottom_in / HEIGHT_IN, width_in / WIDTH_IN, height_in / HEIGHT_IN)
    )


def _profile_pixel(maps: BeamMaps) -> tuple[int, int]:
    """The point of high dose that is nearest to their middle, which may itself be shielded."""
    rows, columns = np.nonzero(maps.predicted_gy >= 0.7 * maps.predicted_gy.max())
    nearest = np.argmin((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2)
    return int(rows[nearest]), int(columns[nearest])


def _draw_map(
    axes: Axes, maps: BeamMaps, values: Floats, colours: Colormap, limits: tuple[float, float], title: str
) -> None:
    box = maps.grid.box
    extent = (box.x_min_mm, box.x_max_mm, box.y_min_mm, box.y_max_mm)
    axes.imshow(values, colours, vmin=limits[0], vmax=limits[1], origin="lower", extent=extent)
    axes.set(title=title, xlabel="x (mm)")
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def _draw_doses(figure: Figure, basis: str, maps: BeamMaps, unit: str, row: int, column: int) -> None:
    colours = colormaps["viridis"].with_extremes(bad=UNMEASURED)
    top_gy = float(max(maps.predicted_gy.max(), np.nanquantile(maps.measured_gy, 0.999)))
    for left_in, gy, title in ((0.55, maps.predicted_gy, basis.title()), (2.5, maps.measured_gy, "Measured")):
        axes = _axes(figure, left_in, 5.15, 1.55, 1.5)
        _draw_map(axes, maps, gy, colours, (0, top_gy), title)
        axes.axhline(maps.grid.y_mm[row], color="white", linewidth=0.6, linestyle=":")
        axes.axvline(maps.grid.x_mm[column], color="white", linewidth=0.6, linestyle=":")
    figure.axes[0].set_ylabel("y (mm)")
    figure.colorbar(axes.images[0], _axes(figure, 4.13, 5.15, 0.09, 1.5), label=unit)


def _draw_difference(figure: Figure, beam: BeamResult, maps: BeamMaps) -> None:
    axes = _axes(figure, 0.55, 2.15, 2.5, 2.4)
    percent = 100 * (maps.measured_gy - maps.predicted_gy) / maps.predicted_gy.max()
    colours = colormaps["RdBu_r"].with_extremes(bad=UNMEASURED)
    _draw_map(axes, maps, percent, colours, (-10, 10), f"Measured − {_basis(beam)}")
    axes.set_ylabel("y (mm)")
    bar = _axes(figure, 3.13, 2.15, 0.09, 2.4)
    figure.colorbar(
        axes.images[0], bar, extend="both", ticks=[-10, -5, 0, 5, 10], label=f"% of {_basis(beam)} maximum"
    )
    for index, finding in enumerate(beam.findings, 1):
        if finding.place_mm:
            axes.annotate(
                str(index),
                finding.place_mm,
                xytext=(14, 14),
                textcoords="offset points",
                fontweight="bold",
                bbox={"boxstyle": "circle,pad=0.25", "facecolor": "white", "linewidth": 0.8},
                arrowprops={"arrowstyle": "->", "linewidth": 0.8},
            )


def _draw_gamma(figure: Figure, maps: BeamMaps) -> None:
    axes = _axes(figure, 4.25, 2.15, 2.5, 2.4)
    _draw_map(axes, maps, maps.gamma, GAMMA_COLOURS, (0, TOP_GAMMA), "Gamma (red fails)")
    bar = _axes(figure, 6.83, 2.15, 0.09, 2.4)
    figure.colorbar(axes.images[0], bar, extend="max", ticks=[0, 0.5, 1, 1.5, 2], label="γ")
    if maps.uncovered.any():
        grey = ListedColormap([UNMEASURED])
        axes.imshow(
            np.where(maps.uncovered, 1.0, np.nan), grey, origin="lower", extent=axes.images[0].get_extent()
        )
        axes.set_title("Gamma (red fails, grey was not measured)")


def _draw_histogram(axes: Axes, maps: BeamMaps) -> None:
    scored = np.minimum(maps.gamma[~np.isnan(maps.gamma)], TOP_GAMMA)
    counts, edges = np.histogram(scored, 20, (0, TOP_GAMMA))
    percent = 100 * counts / scored.size
    axes.stairs(percent[:10], edges[:11], fill=True, color="#6baed6")
    axes.stairs(percent[10:], edges[10:], fill=True, color="#cb181d")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xticks([0, 0.5, 1, 1.5, 2], ["0", "0.5", "1", "1.5", "≥ 2"])
    axes.set(xlim=(0, TOP_GAMMA), xlabel="γ", ylabel="% of points", title="Gamma histogram")


def _draw_profile(
    axes: Axes, mm: Floats, predicted_gy: Floats, measured_gy: Floats, unit: str, basis: str
) -> None:
    axes.plot(mm, predicted_gy, color="#9fb0c3", linewidth=2.4, label=basis)
    axes.plot(mm, measured_gy, color="#b33c00", linewidth=0.8, label="measured")
    axes.set(xlim=(mm[0], mm[-1]), ylim=(0, 1.3 * np.nanmax([predicted_gy, measured_gy])), ylabel=unit)
    axes.legend(loc="upper center", ncols=2, frameon=False, borderaxespad=0.1)
