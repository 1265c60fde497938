"""The `transit` command."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from epidverify.cli import options as shared
from epidverify.cli import patient
from epidverify.cli.common import lasting_imports, shown_progress
from epidverify.cli.common import out as console
from epidverify.cli.output import errors_as, plain, print_json, say, verdict_text
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.core.criteria import Verdict

if TYPE_CHECKING:
    from epidverify.verify.transit.result import FractionResult


@reading_options()
def transit(
    paths: shared.Paths,
    machine: shared.MachineFolder,
    out: Annotated[Path | None, typer.Option(help="A folder for the HTML, PDF and JSON reports.")] = None,
    as_json: shared.AsJson = False,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="FRACTION",
            help="The fraction to hold the others against: its number, its day as 2026-03-31, or its folder.",
        ),
    ] = None,
    latest: Annotated[
        bool, typer.Option("--latest", help="Print each plan's latest fraction alone, and exit by it.")
    ] = False,
    predictions: Annotated[
        Path | None, typer.Option(help="A folder that keeps the predictions (default: one in --out).")
    ] = None,
    criteria: shared.CriteriaText = None,
    local: shared.Local = None,
    threshold: shared.Threshold = None,
    body: patient.BodyName = None,
    density: patient.Densities = None,
    ct_table: patient.CtTable = None,
    reading: Reading = NOT_GIVEN,
) -> None:
    """Judge each fraction by its images through the patient. Exit codes are those of `verify`."""
    gamma, chosen = shared.gamma_changes(criteria, local, threshold), _baseline(baseline)
    with lasting_imports():
        from epidverify.api import transit as api

    with errors_as(as_json), shown_progress() as progress:
        options = api.TransitOptions(
            reading.options(),
            gamma,
            reading.beam_numbers(),
            chosen,
            predictions,
            body=patient.body_options(body, density, ct_table),
        )
        results = api.transit(paths, machine, out, options, progress)
    if latest:
        results = api.latest_of(results)
    if as_json:
        for result in results:
            print_json(result)
    else:
        for course in api.by_plan(results):
            show_course(course)
        if any(each.verdict == Verdict.NOT_EVALUATED and not each.needs_a_look for each in results):
            say("A baseline is not evaluated, and counts so in the exit code. --latest leaves it out.")
    raise typer.Exit(Verdict.worst(result.verdict for result in results).exit_code)


def _baseline(text: str | None) -> int | date | Path | None:
    if text is None:
        return None
    with suppress(ValueError):
        return date.fromisoformat(text) if "-" in text else int(text)
    if not text.strip() or not Path(text).exists():
        raise typer.BadParameter(
            "give a fraction's number, a day as 2026-03-31, or a file or folder", param_hint="--baseline"
        )
    return Path(text)


def show_course(course: "Sequence[FractionResult]") -> None:
    from epidverify.report import course as wording

    say()
    say(wording.title(course), "bold")
    if course[0].fraction:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in wording.COLUMNS:
            title = column.title.replace("Fraction", "No.").replace(" ", "\n", 1)
            table.add_column(title, justify="right" if column.numeric else "left", no_wrap=True)
        table.add_column("Verdict", no_wrap=True)
        for result in course:
            name = plain(wording.verdict_name(result), str(verdict_text(result.verdict).style))
            table.add_row(*map(plain, wording.cells(result)), name)
        console.print(table)
        say(wording.criteria_text(course))
    said = wording.shared_lists(course)
    for result in course:
        lines = [*wording.changes(result), *result.reasons]
        if result.verdict != Verdict.PASS or lines:
            say(f"{wording.fraction_title(result)}: {wording.verdict_name(result)}", "bold")
            for line in lines:
                say(f"  - {line}")
    for section in said:
        say(f"{section.name}:")
        for line in section.lines:
            say(f"  - {line}")
    for label in wording.labels(course):
        say(f"{label.name}: {label.text}")
    for report in course[-1].reports:
        say(f"Wrote {report}")
    verdict, counted = wording.standing(course)
    console.print(verdict_text(verdict), plain(counted), soft_wrap=True)
