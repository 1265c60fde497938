"""The report of one beam quality's fit to beam data."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epidverify.commission.beam_data import BeamDataFit, comparison
from epidverify.commission.beam_data.comparison import Comparisons, ProfileComparison
from epidverify.formats.beam_data import Outputs
from epidverify.report.page import png_of, render

_COLUMNS = 3
_MOST_PLOTS = 48
_MISFIT = "#b3261e"


def beam_data_page(machine_name: str, fit: BeamDataFit, notes: Sequence[str] = ()) -> str:
    found = fit.comparisons
    fitted_outputs = {
        (series.source, series.depth_mm, series.ssd_mm, field)
        for series in fit.fitted_on.every(Outputs)
        for field in series.fields
    }
    return render(
        "commissioning_beam_data.html",
        machine_name=machine_name,
        fit=fit,
        found=found,
        notes=notes,
        limits=comparison,
        fitted_scans=set(fit.fitted_on.measurements),
        fitted_outputs=fitted_outputs,
        axis_figure=png_of(_on_axis(found), dpi=110) if found.outputs or found.depth_doses else None,
        profile_figure=png_of(_profiles(found.profiles), dpi=110) if found.profiles else None,
    )


def _on_axis(found: Comparisons) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    plots = iter(figure.subplots(1, bool(found.outputs) + bool(found.depth_doses), squeeze=False)[0])
    if found.outputs:
        axes = next(plots)
        for series in dict.fromkeys(output.series for output in found.outputs):
            own = sorted((o for o in found.outputs if o.series is series), key=lambda o: o.field.side_mm)
            sides_mm, scale = [output.field.side_mm for output in own], series.gy_per_mu or 1
            label = f"{series.depth_mm:g} mm deep, SSD {series.ssd_mm:g} mm"
            (line,) = axes.plot(sides_mm, [output.modelled / scale for output in own], label=label)
            axes.plot(
                sides_mm, [output.measured / scale for output in own], "o", ms=4, color=line.get_color()
            )
        axes.set(xlabel="Equivalent square, mm", ylabel="Output factor")
        axes.set_ylim(min(axes.get_ylim()[0], 0.9), max(axes.get_ylim()[1], 1.1))
        axes.legend(frameon=False, fontsize=8)
    if found.depth_doses:
        axes = next(plots)
        for curves in sorted(found.depth_doses, key=lambda curves: curves.scan.field.side_mm):
            order = np.argsort(curves.depth_mm)
            (line,) = axes.plot(
                curves.depth_mm[order], curves.modelled[order], lw=1, label=str(curves.scan.field)
            )
            axes.plot(curves.depth_mm, curves.measured, "o", ms=3, color=line.get_color())
        axes.set(xlabel="Depth, mm", ylabel="Dose relative to 50 mm deep")
        axes.legend(frameon=False, fontsize=7, ncols=2)
    return figure


def _profiles(profiles: Sequence[ProfileComparison]) -> Figure:
    """One plot for each field and direction."""
    groups = defaultdict(list)
    for curves in sorted(
        profiles, key=lambda p: (p.profile.field.side_mm, p.profile.direction, p.profile.depth_mm)
    ):
        groups[f"{curves.profile.field}, {curves.profile.direction}"].append(curves)
    shown = list(groups.items())[:_MOST_PLOTS]
    rows = math.ceil(len(shown) / _COLUMNS)
    figure = Figure(figsize=(11, 2.9 * rows))
    figure.subplots_adjust(0.04, 0.14 / rows, 0.99, 1 - 0.1 / rows, 0.14, 0.38)
    for place, (title, group) in enumerate(shown, start=1):
        _plot_profiles(figure.add_subplot(rows, _COLUMNS, place), title, group)
    return figure


def _plot_profiles(axes: Axes, title: str, group: Sequence[ProfileComparison]) -> None:
    for rank, curves in enumerate(group):
        position_mm, lowered = curves.profile.position_mm, 1 - 0.5 * rank / len(group)
        label = f"{curves.profile.depth_mm:g} mm" + ("" if curves.passed else " ✗")
        (points,) = axes.plot(position_mm, lowered * curves.measured, ".", ms=3, alpha=0.6, label=label)
        axes.plot(
            position_mm, lowered * curves.modelled, lw=0.7, color="black", zorder=points.get_zorder() + 1
        )
    axes.set_title(title, fontsize=9, color="black" if all(c.passed for c in group) else _MISFIT)
    axes.set_xlabel("Position in the tank, mm", fontsize=7, labelpad=1)
    axes.tick_params(labelsize=7)
    axes.legend(frameon=False, fontsize=7, loc="upper right", handletextpad=0, borderaxespad=0, markerscale=2)
