"""Pictures of images, doses and gamma maps, for notebooks and scripts."""

import math
from io import BytesIO

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure

from epidverify.compare.gamma import GammaMap
from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Dose, Fluence, Signal
from epidverify.library.gamma import GammaIndex
from epidverify.library.verification import Verification, beam_line
from epidverify.report.figure import GAMMA_COLOURS, TOP_GAMMA, UNMEASURED
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.maps import BeamMaps

Plane = PortalImage | Signal | Fluence | Dose | GammaMap | GammaIndex
_PANEL_IN = 5.0, 4.2
_MOST_COLUMNS = 3


class NotebookFigure(Figure):
    """A figure that a notebook shows by itself, with no need for pyplot."""

    def _repr_png_(self) -> bytes:
        picture = BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def plot(what: Plane | BeamMaps | Verification, ax: Axes | None = None) -> Figure:
    """Draw a plane as it is seen from the source: x to the right, and y toward the gantry.

    Points that were not measured are grey. In a gamma map, blue passes, red fails and white is not scored.

    Parameters
    ----------
    what
        An image, a fluence, a dose, or what `gamma_index` returns. One beam's maps, as in
        `verification.maps[1]`, give both doses and gamma. A verification gives each beam's gamma and verdict.
    ax
        The matplotlib axes to draw a single plane in. By default there is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it, and `savefig` writes it.

    Examples
    --------
    >>> verification = epidverify.verify_plan("export", "linac")
    >>> epidverify.plot(verification.maps[1]).savefig("beam-1.png")
    """
    if not isinstance(what, Plane | BeamMaps | Verification):
        raise TypeError(
            f"plot takes an image, fluence, dose, gamma or verification, not {type(what).__name__}"
        )
    if isinstance(what, BeamMaps | Verification):
        if ax is not None:
            raise TypeError("several maps need a figure of their own: leave out ax")
        return _beam_figure(what) if isinstance(what, BeamMaps) else _plan_figure(what)
    axes = ax or _new_figure(1)[1][0]
    _draw_plane(axes, what)
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def _new_figure(panels: int) -> tuple[Figure, list[Axes]]:
    columns = min(max(panels, 1), _MOST_COLUMNS)
    rows = max(math.ceil(panels / columns), 1)
    figure = NotebookFigure((columns * _PANEL_IN[0], rows * _PANEL_IN[1]), layout="compressed")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]


def _draw_plane(axes: Axes, what: Plane) -> None:
    match what:
        case PortalImage(header, signal):
            _draw_values(axes, signal.grid, signal.values, signal.masked, "Image", header.panel.signal_unit)
        case Signal():
            _draw_values(axes, what.grid, what.values, what.masked, "Image", "signal")
        case Fluence():
            _draw_values(axes, what.grid, what.mu, what.masked, "Fluence", "MU")
        case Dose():
            _draw_values(axes, what.grid, what.gy, what.masked, "Dose", "Gy")
        case GammaMap():
            _draw_gamma(axes, what.grid, what.values, what.uncovered, "Gamma")
        case GammaIndex(result, found):
            rate = f"{rate_text(result.pass_rate_percent)} % of points pass"
            title = f"Gamma {result.criteria.gamma}\n{result.verdict}, {rate}"
            _draw_gamma(axes, found.grid, found.values, found.uncovered, title)


def _beam_figure(maps: BeamMaps) -> Figure:
    figure, (left, middle, right) = _new_figure(3)
    # One scale for both, which a few hot pixels do not set.
    top_gy = float(max(maps.predicted_gy.max(), np.nanquantile(maps.measured_gy, 0.999)))
    _draw_values(left, maps.grid, maps.predicted_gy, None, "Expected dose", "Gy", top_gy)
    _draw_values(middle, maps.grid, maps.measured_gy, None, "Measured dose", "Gy", top_gy)
    _draw_gamma(right, maps.grid, maps.gamma, maps.uncovered, "Gamma")
    return figure


def _plan_figure(verification: Verification) -> Figure:
    """A beam without maps keeps its place, so that the figure never shows only the good ones."""
    result = verification.result
    figure, panels = _new_figure(len(result.beams))
    gamma = f"\nGamma {result.criteria.gamma}" if result.criteria else ""
    figure.suptitle(f"Plan: {result.verdict}{gamma}")
    for axes, beam in zip(panels, result.beams, strict=True):
        if maps := verification.maps.get(beam.number):
            _draw_gamma(axes, maps.grid, maps.gamma, maps.uncovered, beam_line(beam))
        else:
            axes.set(title=beam_line(beam), facecolor=UNMEASURED, xticks=[], yticks=[], box_aspect=1)
    return figure


def _draw_values(
    axes: Axes,
    grid: Grid,
    values: Floats,
    masked: Mask | None,
    title: str,
    unit: str,
    top: float | None = None,
) -> None:
    known = values if masked is None else np.where(masked, np.nan, values)
    _show(axes, grid, known, colormaps["viridis"].with_extremes(bad=UNMEASURED), top)
    axes.figure.colorbar(axes.images[-1], ax=axes, label=unit)
    axes.set_title(title)


def _draw_gamma(axes: Axes, grid: Grid, values: Floats, uncovered: Mask, title: str) -> None:
    _show(axes, grid, values, GAMMA_COLOURS, TOP_GAMMA)
    axes.figure.colorbar(axes.images[-1], ax=axes, extend="max", ticks=[0, 0.5, 1, 1.5, 2], label="γ")
    if uncovered.any():
        _show(axes, grid, np.where(uncovered, 1.0, np.nan), ListedColormap([UNMEASURED]), 1)
    axes.set_title(title, fontsize="medium")


def _show(axes: Axes, grid: Grid, values: Floats, colours: Colormap, top: float | None) -> None:
    box = grid.box
    extent = box.x_min_mm, box.x_max_mm, box.y_min_mm, box.y_max_mm
    axes.imshow(values, colours, vmin=0, vmax=top, origin="lower", extent=extent)
    axes.set(xlabel="x (mm)", ylabel="y (mm)")
