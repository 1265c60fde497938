"""`epidverify commissioning-plan`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli import common
from epidverify.core.quality import BeamQuality


def commissioning_plan(
    template: Annotated[Path, typer.Argument(help="Any RT Plan with an MLC, exported for this linac.")],
    panel: Annotated[str, typer.Option(help="iViewGT, aS500, aS1000, aS1200 or Halcyon.")],
    out: Annotated[Path, typer.Option(help="The folder for the plan and its sheet of instructions.")],
    sid: Annotated[
        float | None,
        typer.Option(help="The panel's distance from the source in mm. Not needed for iViewGT or Halcyon."),
    ] = None,
    quality: Annotated[
        str | None, typer.Option(help="The beam quality, such as 6x or 10fff. By default the template's.")
    ] = None,
    slabs: Annotated[
        bool,
        typer.Option("--slabs", help="The plan with slabs of solid water, which commissions transit images."),
    ] = False,
) -> None:
    """Write the plan to deliver for commissioning, with a sheet of instructions."""
    from epidverify.api.commissioning_plan import write_commissioning_plan

    with common.clear_errors():
        wanted = None if quality is None else BeamQuality.parse(quality)
        written = write_commissioning_plan(template, out, panel, sid, wanted, slabs)
    beams = written.plan.beams
    for line in (
        f"{len(beams)} beams of {beams[0].quality} for {beams[0].machine_name}, "
        f"about {math.ceil(written.minutes)} minutes at the linac.",
        f"Plan:         {written.plan_path}",
        f"Instructions: {written.sheet_path}",
        "No linac has yet loaded a plan from this command: review every beam before you deliver it.",
    ):
        common.out.print(line, soft_wrap=True)
