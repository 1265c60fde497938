"""A learned converter's card: what it was trained on, how it did, and where it may be used."""

from dataclasses import dataclass
from itertools import groupby

from epidverify.convert.validity import limits_in_words
from epidverify.core.quality import BeamQuality
from epidverify.learn.acceptance import HIGHEST_PERCENT, LOWEST_PERCENT, is_within_limits
from epidverify.learn.scoring import Dropped
from epidverify.learn.validation import Validated
from epidverify.machine.trained import Epoch, TrainedModel
from epidverify.report.page import png_of, render


@dataclass(frozen=True)
class Card:
    """`pairing` has a line for each target that the user supplied. `replaces` is for an older model."""

    machine_name: str
    quality: BeamQuality
    record: TrainedModel
    validated: Validated
    left_out: tuple[Dropped, ...]
    pairing: tuple[str, ...] = ()
    replaces: bool = False

    @property
    def outcome(self) -> str:
        name = self.record.name
        if self.record.may_be_default:
            return f"{name} is now the default converter for {self.quality}."
        lacks = [] if self.record.accepted else ["failed the acceptance test"]
        if not self.validated.is_fair:
            lacks.append("was tried only on commissioning plans, which the analytic converter has seen")
        elif not self.record.beats_analytic:
            lacks.append("did not beat the analytic converter")
        older = f" The earlier {name} is no longer used: it lies in history/." if self.replaces else ""
        return (
            f"{name} is not the default, as it {' and '.join(lacks)}. `--converter {name}` selects it.{older}"
        )


def model_card(card: Card) -> str:
    history = card.validated.fitted.history
    return render(
        "model_card.html",
        card=card,
        record=card.record,
        limits=list(limits_in_words(card.record.valid)),
        transfers=[(transfer, is_within_limits(transfer)) for transfer in card.record.transfers],
        allowed=f"{LOWEST_PERCENT:g} to {HIGHEST_PERCENT:g} %",
        curves=_curves(history) if history else None,
    )


def _curves(history: tuple[Epoch, ...]) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3), layout="constrained")
    axes, numbers = figure.subplots(), range(1, len(history) + 1)
    axes.semilogy(numbers, [epoch.training_loss for epoch in history], ".-", label="training")
    if validation := [
        (n, e.validation_loss) for n, e in enumerate(history, 1) if e.validation_loss is not None
    ]:
        axes.semilogy(*zip(*validation, strict=True), ".-", label="validation")
    first = 1
    for stage, epochs in groupby(history, lambda epoch: epoch.stage):
        if first > 1:
            axes.axvline(first - 0.5, color="grey", linestyle=":")
        axes.text(first, 1.02, stage, transform=axes.get_xaxis_transform(), color="grey")
        first += len(list(epochs))
    axes.set(xlabel="Epoch", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return png_of(figure, dpi=120)
