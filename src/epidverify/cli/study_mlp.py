"""The `study mlp` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epidverify.cli import dose_options as doses
from epidverify.cli import options as shared
from epidverify.cli.common import clear_errors, shown_progress
from epidverify.cli.output import say
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.cli.target_table import show_targets

if TYPE_CHECKING:
    from epidverify.machine.trained import ModelName


@reading_options(without=["setup_beam", "inverted", "unity_centre"])
def mlp(
    out: Annotated[
        Path, typer.Option(help="A folder for the work and its summary. A stopped run resumes there.")
    ],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SITE...]",
            readable=False,
            help="A folder of plans and images for each site (default: the virtual Clinac).",
        ),
    ] = None,
    machine: shared.OptionalMachine = None,
    targets: doses.Targets = None,
    reference: doses.Reference = None,
    seed: Annotated[
        int, typer.Option(min=0, help="Sets the splits, and the virtual Clinac and its plans.")
    ] = 3,
    plans: Annotated[
        int, typer.Option(min=2, max=40, help="Plans of five beams for each site, on the virtual Clinac.")
    ] = 8,
    unet: Annotated[bool, typer.Option(help="Also train unet, which needs the train extra.")] = True,
    ssd: doses.TargetSsd = None,
    depth: doses.TargetDepth = None,
    target_table: doses.TargetTable = None,
    array_factor: doses.ArrayFactor = None,
    reading: Reading = NOT_GIVEN,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Repeat Mahdavi et al.: train on a chamber array, and test on a quarter of the plans."""
    own_data = (machine, targets, reference, ssd, depth, target_table, array_factor)
    if paths and not (machine and targets):
        raise typer.BadParameter("your own data need --machine, and array files with --targets")
    if not paths and (reading != NOT_GIVEN or any(each is not None for each in own_data)):
        raise typer.BadParameter("these options describe your own data: give a folder for each site")
    from epidverify.jobs.executor import Executor
    from epidverify.learn.targets import TargetOptions
    from epidverify.learn.validation import trainer_of
    from epidverify.studies.mlp.data import DataSet, beams_of, sites_of
    from epidverify.studies.mlp.study import SUMMARY_FILE, run_study
    from epidverify.studies.mlp.virtual import virtual_data_set

    names: list[ModelName] = ["mlp", "unet"] if unet else ["mlp"]
    with clear_errors():
        trainer_of(names[-1])
        with shown_progress() as progress:
            if paths and machine and targets:
                read = reading.options()
                options = TargetOptions(ssd, depth, array_factor, target_table, read=read)
                pairs = reading.beam_numbers()
                data = DataSet(machine, sites_of(paths), targets, reference or (), (), options, pairs)
                against = "the reference doses" if reference else "the machine's predicted dose"
            else:
                with Executor(workers, scheduler) as executor:
                    data = virtual_data_set(out, seed, plans, executor, progress)
                against = "the simulator's true dose"
            beams = beams_of(data, seed, progress)
        show_targets([row for row in beams.pairing if paths or row.reason])
        for file in beams.left_out:
            say(f"Left out: {file.name}: {file.reason}", "yellow")
        with shown_progress() as progress:
            text = run_study(beams, against, names, seed, out, progress)
    for line in text.splitlines():
        say(line)
    say(f"Wrote {out / SUMMARY_FILE}")
