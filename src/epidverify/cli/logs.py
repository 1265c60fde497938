"""The `logs` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epidverify.cli import options as shared
from epidverify.cli.common import lasting_imports, shown_progress
from epidverify.cli.common import out as console
from epidverify.cli.output import errors_as, print_json, say, verdict_text
from epidverify.core.criteria import Verdict

if TYPE_CHECKING:
    from epidverify.verify.result import LogResult


def logs(
    paths: shared.Paths,
    machine: Annotated[
        Path | None,
        typer.Option("--machine", help="A machine whose limits to use, in place of the defaults."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the HTML, PDF and JSON reports.")] = None,
    as_json: shared.AsJson = False,
) -> None:
    """Judge beams by the linac's logs alone. Exit code: 0 pass, 1 review, 3 not evaluated."""
    with lasting_imports():
        from epidverify.api.logs import check_logs
        from epidverify.report.logs import NO_DOSE, REPORT

    with errors_as(as_json), shown_progress() as progress:
        criteria = None
        if machine:
            from epidverify.machine.folder import load_machine

            criteria = load_machine(machine).machine.criteria
        results = check_logs(paths, out, criteria, progress)
    worst = Verdict.worst(result.verdict for result in results)
    for result in results:
        (print_json if as_json else _show)(result)
    if not as_json:
        say()
        if out:
            say(f"Wrote {out / REPORT}")
        say(NO_DOSE)
        console.print(f"Worst of {len(results)}:" if len(results) > 1 else "Verdict:", verdict_text(worst))
    raise typer.Exit(worst.exit_code)


def _show(result: "LogResult") -> None:
    from epidverify.report import logs as report

    say()
    say(report.title(result), "bold")
    for line in (*(file.file for file in result.files), report.summary(result)):
        if line:
            say(f"  {line}")
    for section in report.lists(result):
        for line in section.lines:
            say(f"  {section.name}: {line}")
    console.print(" ", verdict_text(result.verdict))
    for reason in result.reasons:
        say(f"  - {reason}")
