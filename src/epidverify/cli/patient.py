"""The `recalculate` and `dvh` commands, and the options about the patient that `verify` shares."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from epidverify.cli import options as shared
from epidverify.cli.common import clear_errors, lasting_imports, shown_progress
from epidverify.cli.common import out as console
from epidverify.cli.output import errors_as, plain, print_json, say, verdict_text
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.core.criteria import Verdict

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from epidverify.core.structures import BodyOptions
    from epidverify.report.content import Listing
    from epidverify.verify.result import PlanResult

_PANEL = "The patient"
_DENSITY = re.compile(r"(.*\S)\s*=\s*([0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)\s*", re.DOTALL)

BodyName = Annotated[
    str | None,
    typer.Option("--body", metavar="NAME", help="The structure that is the body.", rich_help_panel=_PANEL),
]
Densities = Annotated[
    list[str] | None,
    typer.Option(
        "--density",
        metavar="NAME=VALUE",
        help="A structure's electron density relative to water, as in 'Lt Lung=0.25'. Repeat for more.",
        rich_help_panel=_PANEL,
    ),
]
CtTable = Annotated[
    Path | None,
    typer.Option(
        "--ct-table", help="The clinic's table, with the columns hu, density.", rich_help_panel=_PANEL
    ),
]


def body_options(body: str | None, densities: list[str] | None, table: Path | None) -> "BodyOptions":
    """A wrong option is a wrong command line. A table that cannot be read raises InputError."""
    from epidverify.core.structures import DEFAULT_TABLE, DENSEST, BodyOptions
    from epidverify.formats.patients.density_table import read_density_table

    stated: dict[str, float] = {}
    for text in densities or ():
        found = _DENSITY.fullmatch(text)
        if not found or (density := float(found[2].replace(",", "."))) > DENSEST:
            raise typer.BadParameter(
                "write it as in 'Lt Lung=0.25', relative to water", param_hint="--density"
            )
        if stated.setdefault(found[1].strip(), density) != density:
            raise typer.BadParameter(f"{found[1]} is given two densities", param_hint="--density")
    return BodyOptions(body, stated, read_density_table(table) if table else DEFAULT_TABLE)


@reading_options(only=["quality", "setup_beam"])
def recalculate(
    paths: shared.Paths,
    machine: shared.OptionalMachine = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the reports and the RT Dose.")] = None,
    as_json: shared.AsJson = False,
    body: BodyName = None,
    density: Densities = None,
    ct_table: CtTable = None,
    reading: Reading = NOT_GIVEN,
) -> None:
    """Check the planning system's dose in the patient. Without --machine, a generic model is used."""
    with lasting_imports():
        from epidverify.api import recalculate as api

    with errors_as(as_json):
        stated, read = body_options(body, density, ct_table), reading.options()
        with shown_progress() as progress:
            results = [each.result for each in api.recalculate(paths, machine, out, stated, read, progress)]
    for result in results:
        (print_json if as_json else _show_recalculation)(result)
    raise typer.Exit(Verdict.worst(result.verdict for result in results).exit_code)


def _show_recalculation(result: "PlanResult") -> None:
    from epidverify.report import content, patient

    say()
    say(content.title(result), "bold")
    if dose := result.patient:
        _show_table(
            [each.title for each in patient.columns()], patient.rows(dose)[: len(patient.shown(dose))]
        )
        say(patient.table_caption(dose))
    show_patient(result)
    show_conclusion(result, (*content.plan_lists(result), *(patient.listings(dose) if dose else ())))


def show_conclusion(result: "PlanResult", sections: "Iterable[Listing]") -> None:
    """How a result ends in the terminal: its lists, its reports, and the verdict with its reasons."""
    for section in sections:
        say(f"{section.name}:")
        for line in section.lines:
            say(f"  - {line}")
    for report in result.reports:
        say(f"Wrote {report}")
    console.print("Verdict:", verdict_text(result.verdict))
    for reason in result.reasons:
        say(f"  - {reason}")


def show_patient(result: "PlanResult") -> None:
    from epidverify.report import patient

    for fact in patient.headline(result):
        say(f"{fact.name}: {fact.text}")


def _show_table(titles: "Sequence[str]", rows: "Iterable[Sequence[str]]") -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(titles):
        table.add_column(plain(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console.print(table)


def dvh(
    structures: Annotated[Path, typer.Argument(readable=False, help="An RT Structure Set.")],
    dose: Annotated[Path, typer.Argument(readable=False, help="An RT Dose in the same frame of reference.")],
    out: Annotated[
        Path | None, typer.Option(help="A PNG, PDF or SVG file for the plot, or a folder.")
    ] = None,
    as_json: shared.AsJson = False,
) -> None:
    """Give each structure's volume and dose-volume histogram."""
    from epidverify.api import dvh as api

    with clear_errors():
        found = api.dvh(structures, dose, out)
    if as_json:
        print_json(found)
        return
    rows = [
        [
            each.name,
            f"{each.volume_cc:.2f}",
            f"{each.covered_percent:.0f}",
            *(
                "–" if gy is None else f"{gy:.2f}"
                for gy in (each.mean_gy, each.d95_gy, each.d5_gy, each.max_gy)
            ),
        ]
        for each in found.structures
    ]
    _show_table(["Structure", "cm³", "% in grid", "Mean", "D95", "D5", "Maximum"], rows)
    say(f"In Gy, as the file has it (summed as {found.summation or 'unstated'}). Maxima are of 0.03 cm³.")
    for line in found.left_out:
        say(f"Left out: {line}", "yellow")
    if found.plot:
        say(f"Wrote {found.plot}")
