"""The `predict` and `convert` commands, which write RT Doses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli import options as shared
from epidverify.cli.common import clear_errors, shown_progress
from epidverify.cli.output import say
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.core.criteria import Verdict
from epidverify.report.written import Written

DoseFolder = Annotated[Path, typer.Option("--out", help="The folder for the RT Doses.")]


@reading_options(only=["quality", "setup_beam"])
def predict(
    plan: Annotated[Path, typer.Argument(readable=False, help="An RT Plan, or a folder of them.")],
    out: DoseFolder,
    machine: shared.OptionalMachine = None,
    reading: Reading = NOT_GIVEN,
) -> None:
    """Write each beam's dose in water, 50 mm deep. Without --machine, a generic model is used."""
    from epidverify.api import predict as api

    with clear_errors(), shown_progress() as progress:
        outcomes = api.predict(plan, out, machine, reading.options(), progress)
    _finish(outcomes)


@reading_options(without=["setup_beam"])
def convert(
    paths: shared.Paths,
    machine: shared.MachineFolder,
    out: DoseFolder,
    converter: shared.ConverterName = None,
    reading: Reading = NOT_GIVEN,
) -> None:
    """Write each portal image's dose in water, 50 mm deep."""
    from epidverify.api import convert as api

    with clear_errors(), shown_progress() as progress:
        options = reading.options()
        outcomes = api.convert(paths, machine, out, converter, options, reading.beam_numbers(), progress)
    _finish(outcomes)


def _finish(outcomes: Sequence[Written]) -> None:
    for outcome in outcomes:
        if outcome.file:
            say(f"{outcome.subject}: wrote {outcome.file}")
        elif outcome.skipped:
            say(f"{outcome.subject}: skipped: {outcome.cause}")
        else:
            say(f"{outcome.subject}: NOT WRITTEN: {outcome.cause}", "bold red")
        for warning in outcome.warnings:
            say(f"  warning: {warning}", "yellow")
    for note in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
        say(f"Note: {note}")
    if any(outcome.failed for outcome in outcomes):
        raise typer.Exit(Verdict.NOT_EVALUATED.exit_code)
