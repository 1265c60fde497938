"""The `inspect` command."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer

from epidverify.cli import options as shared
from epidverify.cli.common import shown_progress
from epidverify.cli.dose_options import ArrayFactor
from epidverify.cli.output import errors_as, print_json, say
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.core.criteria import Verdict

if TYPE_CHECKING:
    from epidverify.api.inspect import InspectedFile

_MOST_OTHERS = 10


@reading_options()
def inspect(
    paths: shared.Paths,
    machine: shared.OptionalMachine = None,
    as_json: shared.AsJson = False,
    reading: Reading = NOT_GIVEN,
    array_factor: ArrayFactor = None,
) -> None:
    """Say what each file is, which beam it would match, and what would stop it from being used."""
    from epidverify.api import inspect as api

    with errors_as(as_json), shown_progress() as progress:
        options = reading.options()
        files = api.inspect(paths, machine, options, reading.beam_numbers(), progress, array_factor)
    if as_json:
        for file in files:
            print_json(file)
    else:
        _show(files)
    if not all(file.usable for file in files):
        raise typer.Exit(Verdict.NOT_EVALUATED.exit_code)


def _show(files: Sequence["InspectedFile"]) -> None:
    others = [file for file in files if file.kind == "other"]
    for file in [file for file in files if file.kind != "other"] + others[:_MOST_OTHERS]:
        say(file.file, "bold")
        say(f"  {file.kind}" + (f": {file.summary}" if file.summary else ""))
        if file.plan:
            say(f"  matches beam {file.beam_number} of {file.plan}")
        if file.images:
            say(f"  is of the same delivery as {', '.join(file.images)}")
        _show_remarks("  ", file.problems, file.warnings)
        for beam in file.beams:
            say(f"  beam {beam.number}{f' ({beam.name})' if beam.name else ''}: {beam.summary}")
            if beam.images:
                say(f"    image: {', '.join(beam.images)}")
            if beam.missing:
                say(f"    {'cannot be judged' if beam.images else 'missing'}: {beam.missing}", "yellow")
            _show_remarks("    ", beam.problems, beam.warnings)
    if len(others) > _MOST_OTHERS:
        say(f"... and {len(others) - _MOST_OTHERS:,} more files that are not an RT Plan, Image or Dose")
    stopped = sum(not file.usable for file in files)
    missing = sum(beam.missing is not None for file in files for beam in file.beams)
    say()
    say(f"Files: {len(files):,}. With a problem: {stopped:,}. Beams that cannot be judged: {missing:,}.")


def _show_remarks(indent: str, problems: Iterable[str], warnings: Iterable[str]) -> None:
    for problem in problems:
        say(f"{indent}problem: {problem}", "bold red")
    for warning in warnings:
        say(f"{indent}warning: {warning}", "yellow")
