"""The `study unet` command."""

from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli import options as shared
from epidverify.cli.common import clear_errors, shown_progress
from epidverify.cli.output import say
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options

_AMOUNTS = "The study of the amount of data"


@reading_options()
def unet(
    out: Annotated[
        Path, typer.Option(help="A folder for the work and its summary. A stopped run resumes there.")
    ],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH...]", readable=False, help="Your plans and images (default: the virtual Elekta's)."
        ),
    ] = None,
    machine: shared.OptionalMachine = None,
    seed: Annotated[
        int, typer.Option(min=0, max=10**6, help="Sets the virtual linac, its plans, and the splits.")
    ] = 3,
    spacing: Annotated[float, typer.Option(min=0.1, max=4, help="The working grid, in mm.")] = 1.5,
    folds: Annotated[int, typer.Option(min=1, max=5, help="How many of the five folds to train.")] = 5,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The most epochs (default: 40), and half as many with the TDM.")
    ] = None,
    default_model: Annotated[bool, typer.Option(help="Also train and score `unet`.")] = True,
    amount_spacing: Annotated[
        float, typer.Option(min=0.1, max=4, help="Its grid, in mm.", rich_help_panel=_AMOUNTS)
    ] = 2.0,
    amount_folds: Annotated[
        int, typer.Option(min=0, max=5, help="Folds at each size; 0 leaves it out.", rich_help_panel=_AMOUNTS)
    ] = 2,
    amount_beams: Annotated[
        list[int] | None,
        typer.Option(
            min=3,
            help="A size to try; repeat it for more (default: the paper's ten).",
            rich_help_panel=_AMOUNTS,
        ),
    ] = None,
    amount_epochs: Annotated[
        int | None, typer.Option(min=1, help="Its most epochs, with all beams.", rich_help_panel=_AMOUNTS)
    ] = None,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
    reading: Reading = NOT_GIVEN,
) -> None:
    """Repeat the evaluation of the U-net with True Dose Modulation (Dal Bosco et al. 2023)."""
    if bool(paths) != bool(machine):
        raise typer.BadParameter("your own data need both their PATH and --machine")
    from epidverify.jobs.executor import Executor
    from epidverify.learn.validation import trainer_of

    with clear_errors():
        trainer_of("unet-paper")  # Says what to install, where the next import would only fail.
        from epidverify.learn.paper.folds import MOST_EPOCHS
        from epidverify.studies.unet.study import SUMMARY_FILE, OwnData, Study, Training, run_study

        read = reading.options()
        study = Study(
            out=out,
            seed=seed,
            own=OwnData(paths, machine, read, reading.beam_numbers()) if paths and machine else None,
            training=Training(spacing, folds, epochs or MOST_EPOCHS),
            amounts=Training(amount_spacing, amount_folds, amount_epochs or MOST_EPOCHS),
            amount_beams=amount_beams or (),
            default_model=default_model,
        )
        with shown_progress() as progress, Executor(workers, scheduler) as executor:
            text = run_study(study, executor, progress)
    for line in text.splitlines():
        say(line)
    say(f"Wrote {out / SUMMARY_FILE}")
