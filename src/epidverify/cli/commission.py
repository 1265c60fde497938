"""The `commission` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from epidverify.cli import options as shared
from epidverify.cli.common import clear_errors, lasting_imports, shown_progress
from epidverify.cli.common import out as console
from epidverify.cli.output import plain, say
from epidverify.cli.reading import NOT_GIVEN, Reading, reading_options
from epidverify.core.errors import InputError

if TYPE_CHECKING:
    from epidverify.api.commission import Commissioning
    from epidverify.commission.images.fit import ImageFit
    from epidverify.commission.replacement import Replacement
    from epidverify.commission.slabs.fit import FittedSlabs

_REFERENCE = "Measured reference dose"
_DOSES = "RT Doses of open fields"


@reading_options(without=["setup_beam"])
def commission(
    paths: shared.Paths,
    out: Annotated[Path, typer.Option(help="The machine folder to create, or to add a quality to.")],
    reference_dose: Annotated[
        float | None,
        typer.Option(help="Gy for 100 MU on the axis of the 100 mm square.", rich_help_panel=_REFERENCE),
    ] = None,
    reference_depth: Annotated[
        float, typer.Option(min=10, max=250, help="Its depth in mm.", rich_help_panel=_REFERENCE)
    ] = 50.0,
    reference_ssd: Annotated[
        float | None,
        typer.Option(
            min=700, max=1200, help="Its SSD in mm (default: at the isocentre).", rich_help_panel=_REFERENCE
        ),
    ] = None,
    ssd: Annotated[
        float | None,
        typer.Option(
            min=600, max=1500, help="Their SSD in mm, if the plan has none.", rich_help_panel=_DOSES
        ),
    ] = None,
    depth: Annotated[
        float | None,
        typer.Option(min=10, max=300, help="Or, for single planes, their depth.", rich_help_panel=_DOSES),
    ] = None,
    same_linac: Annotated[
        bool, typer.Option("--same-linac", help="The images are this linac's: add their name to its names.")
    ] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Replace a stored fit even by one that rests on less or moves doses."),
    ] = False,
    reading: Reading = NOT_GIVEN,
) -> None:
    """Fit a machine from open fields, plans with their images, and beam data, or add slabs to it."""
    with lasting_imports():
        from epidverify.api import commission as api
        from epidverify.commission.replacement import NotReplaced
        from epidverify.commission.update import OtherLinac
        from epidverify.formats.beam_data import DoseSetup
        from epidverify.machine.folder import locked
        from epidverify.predict.dose import Phantom
        from epidverify.report.commissioning_pdf import write_missing_pdfs

    with clear_errors():
        options = api.CommissionOptions(
            read=reading.options(),
            pairings=reading.beam_numbers(),
            reference_gy=reference_dose,
            phantom=Phantom(reference_depth, reference_ssd),
            dose_setup=DoseSetup(ssd, depth),
            same_linac=same_linac,
            replace=replace,
        )
        try:
            with shown_progress() as progress:
                done = api.commission(paths, out, options, progress)
        except OtherLinac as error:
            raise InputError(f"{error}, or give --same-linac if only the name differs") from error
        except NotReplaced as error:
            for replacement in error.replacements:
                _show_replacement(replacement)
            raise InputError(
                f"{error}: give all of its files again, or give --replace if the new fit is the right one"
            ) from error
    _show_beam_data(done)
    for fitted_quality, fit in done.image_fits.items():
        say(f"{done.machine.name}, {fitted_quality}", "bold")
        _show_fit(fit)
    for slabs in done.slab_fits:
        _show_slabs(done.machine.name, slabs)
    for note in done.outdated_slab_fits:
        say(note, "bold yellow")
    for replacement in done.replacements:
        _show_replacement(replacement)
        say(f"The new {replacement.quality} fit is in use. `restore-machine` brings the stored one back.")
    for unused in done.unused:
        say(f"Not used: {unused.file}: {unused.reason}")
    with clear_errors(), locked(out):
        pdfs = write_missing_pdfs(out)
    for path in (out, *done.reports, *pdfs):
        say(f"Wrote {path}")


def _show_replacement(replacement: "Replacement") -> None:
    table = Table(str(replacement.quality), "Stored", "New", "", box=box.SIMPLE_HEAD, pad_edge=False)
    for change in replacement.changes:
        style = "bold yellow" if change.adverse else ""
        cells = (change.what, change.stored, change.new, "check" if change.adverse else "")
        table.add_row(*(plain(cell, style) for cell in cells))
    if replacement.changes:
        console.print(table)


def _show_beam_data(done: "Commissioning") -> None:
    for quality, fit in done.beam_data_fits.items():
        count = len(fit.comparisons)
        say(f"{done.machine.name}, {quality}, beam data", "bold")
        say(f"{count - len(fit.comparisons.misfits)} of {count} comparisons are within tolerance.")
        for warning in fit.warnings:
            say(warning)
    if done.beam_data_fits and done.machine.mlc is None:
        say("No plan showed the MLC, so its leaves are of no particular make: add any plan of this linac.")
    for note in done.beam_data_notes:
        say(note)


def _show_slabs(name: str, slabs: "FittedSlabs") -> None:
    say(f"{name}, {slabs.quality}, slabs with the panel at {slabs.fit.distance_mm:.0f} mm", "bold")
    table = Table("Beam", "Image", "Transmission", "Residual %", box=box.SIMPLE_HEAD, pad_edge=False)
    for image in slabs.images:
        cells = (image.beam_name, image.file, f"{image.transmission:.3f}")
        table.add_row(*map(plain, (*cells, f"{image.residual_percent:+.2f}")))
    console.print(table)
    say(f"The couch holds {slabs.fit.model.couch_mm:.1f} mm of water.")
    if slabs.fit.simulated:
        say("The images are simulated.")


def _show_fit(fit: "ImageFit") -> None:
    table = Table("Image", "Pass %", "Mean gamma", "Dose ratio", box=box.SIMPLE_HEAD, pad_edge=False)
    for image in fit.images:
        statistics = image.statistics
        ratio = "" if statistics.dose_ratio is None else f"{statistics.dose_ratio:.3f}"
        cells = (Path(image.file).name, f"{statistics.pass_rate_percent:.1f}", f"{statistics.mean_gamma:.2f}")
        table.add_row(*map(plain, (*cells, ratio)))
    console.print(table)
    for image in fit.images:
        if image.misfit:
            say(f"{'Fits poorly' if image.used else 'Does not fit, left out'}: {image.file}: {image.misfit}")
    for check in fit.checks:
        value = "" if check.value is None else f", {check.value:.2f} {check.unit} (limit {check.limit:g})"
        say(f"Panel {check.name}: {check.status}{value}")
    if fit.calibration.simulated:
        say("The images are simulated.")
    if fit.beam.dose_is_nominal:
        say("Gy are nominal until you give --reference-dose.")
