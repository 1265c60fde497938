"""The `restore-machine` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epidverify.cli.common import clear_errors
from epidverify.cli.output import say
from epidverify.cli.reading import parsed_quality

if TYPE_CHECKING:
    from epidverify.machine.machine import QualityModel


def restore_machine(
    folder: Annotated[Path, typer.Argument(help="The folder that `commission` wrote.")],
    version: Annotated[
        str | None, typer.Argument(help="A name from --list (default: before the last commissioning).")
    ] = None,
    quality: Annotated[str | None, typer.Option(help="Restore only this beam quality, as in 6x.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Show the earlier versions, and stop.")] = False,
) -> None:
    """Bring back a machine's earlier fit. The present one is kept in its history."""
    from epidverify.api import restore_machine as api
    from epidverify.machine.folder import locked
    from epidverify.report.commissioning_pdf import write_missing_pdfs

    with clear_errors():
        chosen = parsed_quality(quality)
        if only_list:
            for each in api.earlier_versions(folder):
                say(each.name, "bold")
                fits = each.machine.qualities.items() if each.machine else ()
                for line in [_described(*fit) for fit in fits] or [each.problem]:
                    say(f"  {line}")
            return
        done = api.restore_machine(folder, version, chosen)
        with locked(folder):
            write_missing_pdfs(folder)
    for key in done.qualities:
        say(f"Restored {_described(key, done.machine.qualities[key])}.")
    if done.whole:
        say(f"The present file could not be read, so all of version {done.version} came back.")
        say("Check its criteria, and commission again what was added or fitted since.")
    say(f"What it replaced is in {folder / 'history'}.")


def _described(quality: str, fit: "QualityModel") -> str:
    images = "" if fit.calibration else ", with no images"
    return (
        f"{quality} of {fit.commissioned_at:%Y-%m-%d %H:%M} UTC{images}, which rests on {fit.beam.rests_on}"
    )
