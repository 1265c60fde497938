"""The `study` commands."""

from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli.common import clear_errors, shown_progress
from epidverify.cli.options import Scheduler, Workers
from epidverify.cli.output import say
from epidverify.cli.study_mlp import mlp
from epidverify.cli.study_unet import unet
from epidverify.storage import staged_folder

study = typer.Typer(no_args_is_help=True, help="Experiments, by default on the virtual linacs.")

Out = Annotated[
    Path, typer.Option(help="A folder for the work and its summary. A stopped run resumes there.")
]
Beams = Annotated[int, typer.Option(min=1, max=999, help="Beams on each of the three linacs.")]
Seed = Annotated[int, typer.Option(min=0, help="Chooses the sister machines and their plans.")]


@study.command()
def accuracy(
    out: Out, beams: Beams = 18, seed: Seed = 5, workers: Workers = None, scheduler: Scheduler = None
) -> None:
    """Score faultless deliveries: measured against predicted dose, and both against the true dose."""
    from epidverify.studies.accuracy import Agreement, accuracy_table, agreement_of
    from epidverify.studies.running import run_on_beams

    with clear_errors(), shown_progress() as progress:
        table = accuracy_table(
            run_on_beams(agreement_of, Agreement, out, beams, seed, progress, workers, scheduler)
        )
        _publish(out, "accuracy", table)


@study.command()
def sensitivity(
    out: Out,
    beams: Beams = 34,
    further_beams: Annotated[
        int | None,
        typer.Option(min=0, max=999, help="Fewer beams on each linac for all but the four main errors."),
    ] = None,
    converter: Annotated[
        list[str] | None, typer.Option(help="Also train this converter, and score gamma with it. Repeatable.")
    ] = None,
    seed: Seed = 5,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Make each kind and size of error, and count how often gamma and the fit catch it."""
    from epidverify.report.page import png_of
    from epidverify.studies.sensitivity import roc_figure, sensitivity_tables
    from epidverify.studies.sensitivity_run import SensitivityRun, model_names

    with clear_errors(), shown_progress() as progress:
        names, run = model_names(converter or ()), SensitivityRun(out, seed, progress, workers, scheduler)
        trials = run.headline(beams) + run.further(beams if further_beams is None else further_beams)
        learned = run.learned(beams, names)
        figure = png_of(roc_figure(trials, learned), dpi=100)
        _publish(out, "sensitivity", sensitivity_tables(trials, learned), figure)


study.command()(mlp)
study.command()(unet)


def _publish(out: Path, name: str, tables: str, figure: bytes | None = None) -> None:
    text = f"Simulated images, not clinical accuracy. The converter is analytic unless named.\n\n{tables}"
    with staged_folder(out) as stage:
        (stage / f"{name}.md").write_text(text, encoding="utf-8")
        if figure:
            (stage / f"{name}.png").write_bytes(figure)
    for line in text.splitlines():
        say(line)
    say(f"Wrote {out / name}.md")
