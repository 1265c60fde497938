"""The `verify` command."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from epidverify.cli import dose_options, patient
from epidverify.cli import options as shared
from epidverify.cli.common import lasting_imports, shown_progress
from epidverify.cli.common import out as console
from epidverify.cli.output import errors_as, plain, print_json, say, verdict_text
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.core.criteria import Verdict
from epidverify.core.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from epidverify.verify.result import BeamResult, PlanResult


@reading_options()
def verify(
    paths: shared.Paths,
    machine: shared.MachineFolder,
    out: Annotated[Path | None, typer.Option(help="A folder for the HTML, PDF and JSON reports.")] = None,
    as_json: shared.AsJson = False,
    converter: shared.ConverterName = None,
    reference_image: Annotated[
        list[Path] | None,
        typer.Option(help="The day's open field, or a folder with it and its plan, to correct drift."),
    ] = None,
    reference: dose_options.Reference = None,
    reference_ssd: dose_options.ReferenceSsd = None,
    reference_depth: dose_options.ReferenceDepth = None,
    reference_table: dose_options.ReferenceTable = None,
    criteria: shared.CriteriaText = None,
    local: shared.Local = None,
    threshold: shared.Threshold = None,
    collapsed_gantry: Annotated[
        float | None,
        typer.Option(
            min=0, max=360, metavar="DEGREES", help="The beams were delivered at this one gantry angle."
        ),
    ] = None,
    body: patient.BodyName = None,
    density: patient.Densities = None,
    ct_table: patient.CtTable = None,
    reading: Reading = NOT_GIVEN,
    resume: shared.Resume = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Judge each plan from its portal images. Exit code: 0 pass, 1 review or fail, 3 not evaluated."""
    gamma = shared.gamma_changes(criteria, local, threshold)
    doses = dose_options.reference_options(reference, reference_ssd, reference_depth, reference_table)
    if collapsed_gantry is not None and math.isnan(collapsed_gantry):
        raise typer.BadParameter("give an angle in degrees", param_hint="--collapsed-gantry")
    if resume and not out:
        raise typer.BadParameter("give --out too, as in the run to resume", param_hint="--resume")
    with lasting_imports():
        from epidverify.api import verify as api
        from epidverify.api.batch import verify_batch

    with errors_as(as_json):
        try:
            read = reading.options()
            paired = reading.beam_numbers()
            stated = patient.body_options(body, density, ct_table)
        except InputError:
            api.set_aside_reports(paths, out)
            raise
        options = api.VerifyOptions(
            read,
            gamma,
            converter,
            paired,
            reference_image or (),
            reference=doses,
            collapsed_gantry_deg=collapsed_gantry,
            body=stated,
        )
        with shown_progress() as progress:
            batch = verify_batch(
                paths, machine, out, options, progress, workers=workers, scheduler=scheduler, resume=resume
            )
    results = batch.results
    for result in results:
        (print_json if as_json else show_result)(result)
    worst = Verdict.worst(result.verdict for result in results)
    if len(results) > 1 and not as_json:
        console.print(f"\nWorst of {len(results)} plans:", verdict_text(worst))
    if batch.summary and not as_json:
        say(f"Wrote {batch.summary}" + (f", with {batch.reused} results of an earlier run" if resume else ""))
    raise typer.Exit(worst.exit_code)


def show_result(result: "PlanResult") -> None:
    from epidverify.report import content

    say()
    say(content.title(result), "bold")
    if result.criteria:
        say(f"Gamma {result.criteria.gamma}")
    if result.beams:
        _show_beams(result.beams)
    patient.show_patient(result)
    for label in content.labels(result):
        say(f"{label.name}: {label.text}")
    patient.show_conclusion(result, content.plan_lists(result))


def _show_beams(beams: "Sequence[BeamResult]") -> None:
    """Two tables, since one with every column is wider than a terminal."""
    from epidverify.report import content

    for numeric in (False, True):
        places = [0, *(i for i, column in enumerate(content.BEAM_COLUMNS) if i and column.numeric == numeric)]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in (content.BEAM_COLUMNS[place] for place in places):
            table.add_column(
                plain(column.title), justify="right" if column.numeric else "left", overflow="fold"
            )
        if numeric:
            table.add_column("Verdict", no_wrap=True)
        for beam in beams:
            cells = content.beam_cells(beam)
            table.add_row(*(plain(cells[place]) for place in places), *[verdict_text(beam.verdict)] * numeric)
        console.print(table)
