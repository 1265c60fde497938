"""The study's box plots and training history: the paper's figures 5, 6, 7 and 9."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epidverify.studies.unet.scores import MEASURES, BeamScore, FoldScores, ModelScores, values

_GAMMA_MEASURES = ("mean_gamma", "pass_rate_percent")


def amount_boxes(amounts: Sequence[FoldScores]) -> Figure:
    groups: dict[str, list[BeamScore]] = {}
    for fold in sorted(amounts, key=lambda fold: fold.beams):
        groups.setdefault(str(fold.beams), []).extend(fold.control)
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    _boxes(axes, groups, "mean_gamma")
    axes.set(xlabel="Beams", title=f"Control beams, all folds pooled, {amounts[0].spacing_mm:.3g} mm grid")
    return figure


def fold_boxes(folds: Sequence[FoldScores], selected: FoldScores) -> Figure:
    groups = {f"{fold.number}{chr(10) + 'selected' if fold is selected else ''}": fold.test for fold in folds}
    figure = Figure((9, 3.8), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), _GAMMA_MEASURES, strict=True):
        _boxes(axes, groups, measure)
        axes.set(xlabel="Fold")
    figure.suptitle("Each fold on its own test beams")
    return figure


def model_boxes(models: Sequence[ModelScores]) -> Figure:
    groups = {model.model.replace(" ", "\n", 1): model.control for model in models}
    figure = Figure((10, 7), layout="constrained")
    for axes, measure in zip(figure.subplots(2, 2).flat, MEASURES, strict=True):
        _boxes(axes, groups, measure)
    figure.suptitle("Control beams against the prediction")
    return figure


def history_curves(fold: FoldScores) -> Figure:
    history, figure = fold.history, Figure((10, 6), layout="constrained")
    (losses, gammas), (rates, passes) = figure.subplots(2, 2, sharex=True)
    curves = (
        (losses, "training_loss", "Mean squared error"),
        (losses, "validation_loss", "Mean squared error"),
        (rates, "learning_rate", "Learning rate"),
        *((axes, name, MEASURES[name]) for axes, name in zip((gammas, passes), _GAMMA_MEASURES, strict=True)),
    )
    for axes, name, title in curves:
        known = {
            n: value for n, epoch in enumerate(history, 1) if (value := getattr(epoch, name)) is not None
        }
        axes.plot(list(known), list(known.values()), ".-", label=name.removesuffix("_loss"))
        axes.set(ylabel=title)
    for axes in (losses, gammas, rates, passes):
        axes.axvline(sum(epoch.stage == history[0].stage for epoch in history) + 0.5, color="0.4", ls="--")
        axes.grid(alpha=0.3)
    losses.set(yscale="log")
    losses.legend()
    rates.set(xlabel="Epoch", yscale="log")
    passes.set(xlabel="Epoch")
    figure.suptitle(f"Fold {fold.number}. The TDM is added at the dashed line; γ is on the validation beams")
    return figure


def _boxes(axes: Axes, groups: Mapping[str, Sequence[BeamScore]], measure: str) -> None:
    axes.boxplot([values(own, measure) for own in groups.values()], tick_labels=list(groups), showmeans=True)
    axes.set(ylabel=MEASURES[measure])
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", alpha=0.3)
