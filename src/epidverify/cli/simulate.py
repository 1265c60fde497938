"""`epidverify simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli.common import clear_errors, err, out, shown_progress
from epidverify.core.quality import BeamQuality

_MADE_UP = "A made-up plan, if no PLAN is given"
_ERROR_HELP = (
    "An error to make; repeat for more. As output=3, leaf_gap=1, bank=1,side=X2, leaf=-2,pair=30,side=X1, "
    "stuck_leaf,pair=30,side=X1, jaw=3,side=Y2, collimator=2, dropped_segment=4, incomplete=10, "
    "leaf_lag=1, gantry_lag=3, replanned=2 or shift=2,y=1. Add ,beam=2 for one beam only."
)


def simulate(
    folder: Annotated[Path, typer.Option("--out", help="The folder to write into.")],
    plan: Annotated[Path | None, typer.Argument(help="An RT Plan to deliver.", metavar="PLAN")] = None,
    linac: Annotated[str, typer.Option(help="agility, clinac or truebeam.")] = "truebeam",
    linac_seed: Annotated[int, typer.Option(min=0, help="Any but 0 gives a sister machine.")] = 0,
    sid: Annotated[float | None, typer.Option(help="The panel's distance from the source, in mm.")] = None,
    error: Annotated[list[str] | None, typer.Option(help=_ERROR_HELP)] = None,
    seed: Annotated[int, typer.Option(min=0, help="Sets the delivery's day, variation and noise.")] = 0,
    beam_data: Annotated[
        bool, typer.Option("--beam-data", help="Write tank scans and output factors.")
    ] = False,
    template: Annotated[
        bool, typer.Option("--template", help="Write a plan that describes the linac.")
    ] = False,
    array: Annotated[
        bool,
        typer.Option("--array", help="Measure each beam with a chamber array too, as clinac always does."),
    ] = False,
    logs: Annotated[bool, typer.Option(help="Write the linac's own logs too.")] = True,
    site: Annotated[
        str | None,
        typer.Option(
            help="prostate (the default), head-and-neck, lung, brain, breast, stomach, kidney, mediastinum "
            "or rectum.",
            rich_help_panel=_MADE_UP,
        ),
    ] = None,
    technique: Annotated[
        str | None,
        typer.Option(help="step-and-shoot (the default), sliding-window or arc.", rich_help_panel=_MADE_UP),
    ] = None,
    quality: Annotated[str | None, typer.Option(help="As 6x or 6fff.", rich_help_panel=_MADE_UP)] = None,
    plan_seed: Annotated[
        int | None, typer.Option(min=0, help="Sets the patient.", rich_help_panel=_MADE_UP)
    ] = None,
) -> None:
    """Deliver a plan on a virtual linac, and write its images and the true dose."""
    describes_plan = any(option is not None for option in (site, technique, quality, plan_seed))
    if plan is not None and describes_plan:
        raise typer.BadParameter(
            "--site, --technique, --quality and --plan-seed make a plan: give no PLAN too"
        )
    makes_plan = plan is None and (describes_plan or bool(error) or array or not (beam_data or template))

    from epidverify.api import simulate as api

    with clear_errors(), shown_progress() as progress:
        machine = api.virtual_linac(linac, linac_seed, sid)
        faults = [api.Fault.parse(text) for text in error or ()]
        made = None
        if makes_plan:
            chosen = BeamQuality.parse(quality) if quality else None
            kind = ((site or "prostate").lower(), (technique or "step-and-shoot").lower())
            made = api.make_plan(machine, *kind, plan_seed or 0, quality=chosen)
        written = api.simulate(
            machine,
            folder,
            plan or made,
            faults=faults,
            seed=seed,
            beam_data=beam_data,
            template=template,
            array=array,
            logs=logs,
            progress=progress,
        )
    for beam in written.plan.excluded if written.plan else ():
        err.print(f"beam {beam.number} was not delivered: {beam.reason}", soft_wrap=True)
    for what, path in (
        ("Plan and simulated images", written.delivery),
        ("Simulated logs", written.logs),
        ("True doses and errors", written.truth),
        ("Simulated chamber array", written.array),
        ("Simulated beam data", written.beam_data),
        ("Template plan", written.template),
    ):
        if path is not None:
            out.print(f"{what}: {path}", soft_wrap=True)
