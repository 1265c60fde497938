"""The `demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli.common import clear_errors, shown_progress
from epidverify.cli.output import say
from epidverify.cli.transit import show_course
from epidverify.cli.verify import show_result


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where to write. Nothing there is overwritten.")
    ] = Path("epidverify-demo"),
    data: Annotated[
        Path | None, typer.Option(help="Also fill this new folder with the cases, for `serve --data`.")
    ] = None,
) -> None:
    """Commission a virtual linac, then verify two deliveries and a short course. Needs no files."""
    say("Everything here is simulated: linac, plans, patient and images. It takes about a minute.")
    from epidverify.api import demo as api
    from epidverify.clinic import samples

    with clear_errors(), shown_progress() as progress:
        if data:
            samples.check_is_new(data)
        done = api.demo(folder, progress)
        if data:
            progress("Filling the service's data folder", 0, 1)
            samples.fill(data, done.machine, [case.folder for case in done.samples.cases], [done.course])
    for case, result in zip(done.samples.cases, done.results, strict=True):
        say()
        say(f"== {case.story} ==", "bold")
        show_result(result)
    say()
    say(f"== {api.COURSE_STORY} ==", "bold")
    show_course(done.fractions)
    say()
    if done.folder != folder:
        say(f"{folder} held files already, so this run is in {done.folder}.")
    say("Open the reports in a browser. They are of simulated images, and do not show clinical accuracy.")
    for case, result in zip(done.samples.cases, done.results, strict=True):
        say(f"  {case.name} plan, {result.verdict.value}: {result.reports[0]}")
    say(f"  course of treatment: {done.fractions[-1].reports[0]}")
    for report in done.commissioning.reports:
        say(f"  commissioning: {report}")
    say("The same steps, as you would run them on your own files:")
    reference = f"--reference-dose {done.samples.reference_gy:g}"
    say(f'  epidverify commission "{done.samples.commissioning}" --out "{done.machine}" {reference}')
    say(f'  epidverify verify "{done.samples.cases[-1].folder}" --machine "{done.machine}" --out reports')
    say(f'  epidverify transit "{done.course}" --machine "{done.machine}" --out reports')
    if data:
        say(f'To review and approve the cases in a browser: epidverify serve --data "{data}"')
