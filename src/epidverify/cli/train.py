"""The `train` command."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from epidverify.cli import dose_options as doses
from epidverify.cli import options as shared
from epidverify.cli.common import clear_errors, shown_progress
from epidverify.cli.output import say
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.cli.target_table import show_targets

if TYPE_CHECKING:
    from epidverify.report.model_card import Card


@reading_options()
def train(
    paths: shared.Paths,
    machine: shared.MachineFolder,
    model: Annotated[Literal["unet", "unet-paper", "mlp"], typer.Option(help="The model to train.")] = "unet",
    seed: Annotated[
        int, typer.Option(min=0, max=2**31, help="Sets the splits and all else that is random.")
    ] = 0,
    spacing: Annotated[
        float | None,
        typer.Option(min=0.1, max=4, help="The working grid of unet-paper or mlp, in mm."),
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="The most epochs in each learning step.")] = None,
    folds: Annotated[int | None, typer.Option(min=2, max=10, help="Folds of the cross-validation.")] = None,
    targets: doses.Targets = None,
    target_ssd: doses.TargetSsd = None,
    target_depth: doses.TargetDepth = None,
    target_table: doses.TargetTable = None,
    array_factor: doses.ArrayFactor = None,
    reading: Reading = NOT_GIVEN,
) -> None:
    """Train a converter on plans and their images, test it, and store it. A stopped run resumes."""
    doses.require_paths("--targets", targets, target_ssd, target_depth, target_table, array_factor)
    from epidverify.api import train as api
    from epidverify.learn.targets import TargetOptions

    with clear_errors():
        read = reading.options()
        options = api.TrainOptions(
            read=read,
            pairings=reading.beam_numbers(),
            seed=seed,
            spacing_mm=spacing,
            most_epochs=epochs,
            folds=folds,
            targets=targets or (),
            target_options=TargetOptions(target_ssd, target_depth, array_factor, target_table),
            on_targets=show_targets,
        )
        with shown_progress() as progress:
            card, file = api.train(paths, machine, model, options, progress)
    _show(card)
    say(f"Wrote {file}")


def _show(card: "Card") -> None:
    record = card.record
    for file in card.left_out:
        say(f"Left out: {file.name}: {file.reason}")
    for note in card.validated.fitted.notes:
        say(note)
    kind = "simulated" if record.simulated else "real"
    say(f"{record.held_out_beams} held-out beams, {kind} images, at 2 %/2 mm:", "bold")
    for name, score in ((record.name, record.held_out), ("analytic", record.held_out_analytic)):
        say(f"  {name}: {score.pass_rate_percent:.1f} % pass, mean gamma {score.mean_gamma:.3f}")
    say("Errors reach the dose at:", "bold")
    for transfer in record.transfers:
        say(f"  {transfer.error}: {transfer.lowest_percent:g} to {transfer.highest_percent:g} % of its size")
    say(card.outcome)
