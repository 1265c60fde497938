"""The study's figures."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from epidverify.compare.gamma_points import known_maximum_gy, sampled_gy
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.machine.trained import Epoch
from epidverify.studies.mlp.scores import PointPairs, field_box_of

_DIFFERENCE_RANGE_PERCENT = 6.0


def training_curve(history: Sequence[Epoch], kind: str) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, epochs = figure.subplots(), np.arange(1, len(history) + 1)
    axes.semilogy(epochs, [1e4 * epoch.training_loss for epoch in history], ".-", label="training")
    if validation := [1e4 * epoch.validation_loss for epoch in history if epoch.validation_loss is not None]:
        axes.semilogy(epochs, validation, ".-", label="validation")
        best = int(np.argmin(validation)) + 1
        axes.axvline(best, color="grey", linestyle=":", label=f"kept: epoch {best}")
    axes.set(
        xlabel="Epoch", ylabel="Mean squared error, (% of maximum)²", title=f"Training the mlp, {kind} data"
    )
    axes.legend()
    return figure


def bland_altman(pairs: Mapping[str, Sequence[PointPairs]], kind: str) -> Figure:
    figure = Figure(figsize=(1 + 3.4 * len(pairs), 3.8), layout="constrained")
    panels = figure.subplots(1, len(pairs), sharey=True, squeeze=False)[0]
    for axes, (name, beams) in zip(panels, pairs.items(), strict=True):
        reference = np.concatenate([beam.reference for beam in beams])
        converted = np.concatenate([beam.converted for beam in beams])
        difference = converted - reference
        mean, limit = difference.mean(), 1.96 * difference.std()
        axes.plot((converted + reference) / 2, difference, ".", markersize=2, alpha=0.5)
        for level, style in ((mean, "-"), (mean - limit, "--"), (mean + limit, "--")):
            axes.axhline(level, color="black", linestyle=style, linewidth=0.9)
        axes.set(title=f"{name}: {mean:+.2f} ± {limit:.2f} %", xlabel="Mean of the two, % of maximum")
    panels[0].set_ylabel("Converted − reference, % of maximum")
    figure.suptitle(f"Absolute dose on the 1 cm grid, {kind} data: mean and ±1.96 SD")
    return figure


def difference_maps(faulty: Dose, doses: Mapping[str, Dose]) -> Figure:
    grid, per_gy = Grid.covering(field_box_of(faulty), 1.0), 100 / known_maximum_gy(faulty, "planning")
    box, columns = grid.box, (len(doses) + 1) // 2
    figure = Figure(figsize=(1.2 + 3 * columns, 6.8), layout="constrained")
    panels = figure.subplots(2, columns, sharex=True, sharey=True, squeeze=False)
    for axes, (name, dose) in zip(panels.T.flat, doses.items(), strict=True):
        shown = axes.imshow(
            (sampled_gy(dose, grid) - sampled_gy(faulty, grid)) * per_gy,
            cmap="RdBu_r",
            vmin=-_DIFFERENCE_RANGE_PERCENT,
            vmax=_DIFFERENCE_RANGE_PERCENT,
            origin="lower",
            extent=(box.x_min_mm, box.x_max_mm, box.y_min_mm, box.y_max_mm),
        )
        axes.set_title(name, fontsize=10)
    figure.colorbar(shown, ax=panels, label="Dose − faulty planning dose, % of maximum", shrink=0.7)
    figure.suptitle("One simulated beam, against a planning dose whose leaf gap is too wide")
    figure.supxlabel("x, mm", fontsize=10)
    figure.supylabel("y, mm", fontsize=10)
    return figure
