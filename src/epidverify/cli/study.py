"""The `study` commands."""

from functools import partial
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
Beams = Annotated[
    int | None,
    typer.Option(min=1, max=999, help="Beams on each of the three linacs, or from each of --plans."),
]
Plans = Annotated[
    Path | None, typer.Option(help="A folder of RT Plans to deliver, in place of plans that are made up.")
]
Seed = Annotated[int, typer.Option(min=0, help="Chooses the sister machines and their plans.")]


@study.command()
def accuracy(
    out: Out,
    plans: Plans = None,
    beams: Beams = None,
    seed: Seed = 5,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Score faultless deliveries: their verdicts, and their measured, predicted and true doses."""
    from epidverify.studies.accuracy import Agreement, accuracy_tables, agreement_of
    from epidverify.studies.running import BeamStudy

    with clear_errors(), shown_progress() as progress:
        run = BeamStudy(out, seed, progress, plans, workers, scheduler)
        agreements = run.run(agreement_of, Agreement, beams or (999 if plans else 18), "faultless")
        _publish(out, "accuracy", accuracy_tables(agreements), run.left_out())


@study.command()
def sensitivity(
    out: Out,
    plans: Plans = None,
    beams: Beams = None,
    further_beams: Annotated[
        int | None,
        typer.Option(min=0, max=999, help="Fewer beams for all but the four main errors."),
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
    from epidverify.studies.running import BeamStudy
    from epidverify.studies.sensitivity import roc_figure, sensitivity_tables
    from epidverify.studies.sensitivity_run import learned_trials, model_names, trials

    with clear_errors(), shown_progress() as progress:
        names, run = model_names(converter or ()), BeamStudy(out, seed, progress, plans, workers, scheduler)
        if names and plans:
            raise typer.BadParameter(
                "converters are trained on made-up plans: leave out --plans", param_hint="--converter"
            )
        beams = beams or (2 if plans else 34)
        made = trials(run, beams, beams if further_beams is None else further_beams)
        learned = learned_trials(run, beams, names)
        figure = png_of(roc_figure(made, learned), dpi=100)
        _publish(out, "sensitivity", sensitivity_tables(made, learned), run.left_out(), figure)


@study.command()
def logs(
    out: Out,
    plans: Plans = None,
    beams: Beams = None,
    seed: Seed = 5,
    draw: Annotated[int, typer.Option(min=0, max=99, help="Chooses other faults on the same machines.")] = 0,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Make faults of motion, plan and calibration, and count how often image and log tell them apart."""
    from epidverify.studies.logs import LogTrial, faultless_trials, faulty_trials, log_tables
    from epidverify.studies.running import BeamStudy

    with clear_errors(), shown_progress() as progress:
        run = BeamStudy(out, seed, progress, plans, workers, scheduler)
        trials = run.run(partial(faulty_trials, draw), LogTrial, beams or (2 if plans else 9), f"logs-{draw}")
        trials += run.run(partial(faultless_trials, draw), LogTrial, 999 if plans else 34, f"sound-{draw}")
        _publish(out, "logs", log_tables(trials), run.left_out())


@study.command()
def transit(
    out: Out,
    plans: Annotated[
        list[Path] | None,
        typer.Option(help="An RT Plan, or a folder with it and its CT or structures. Repeat for more."),
    ] = None,
    fractions: Annotated[int, typer.Option(min=1, max=80, help="Everyday fractions in each course.")] = 20,
    seed: Seed = 5,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Deliver courses through bodies, and count which fractions are held and how often the cause is right."""
    from epidverify.jobs.executor import Executor
    from epidverify.studies.transit import cases_of, run_study
    from epidverify.studies.transit_tables import transit_tables

    with clear_errors(), shown_progress() as progress, Executor(workers, scheduler) as executor:
        cases, left_out = cases_of(plans or (), seed)
        _publish(
            out, "transit", transit_tables(run_study(cases, fractions, out, executor, progress)), left_out
        )


study.command()(mlp)
study.command()(unet)


def _publish(out: Path, name: str, tables: str, left_out: list[str], figure: bytes | None = None) -> None:
    text = f"Simulated images, not clinical accuracy. The converter is analytic unless named.\n\n{tables}"
    text += "".join(f"\nLeft out: {line}\n" for line in left_out)
    with staged_folder(out) as stage:
        (stage / f"{name}.md").write_text(text, encoding="utf-8")
        if figure:
            (stage / f"{name}.png").write_bytes(figure)
    for line in text.splitlines():
        say(line)
    say(f"Wrote {out / name}.md")
