"""`epidverify simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli.common import clear_errors, err, out, shown_progress
from epidverify.core.quality import BeamQuality

_MADE_UP = "A made-up plan, if no PLAN is given"
_COURSE = "A course of transit images"
_CHANGE_HELP = (
    "A change of the patient, in mm; repeat for more. As shift=6,y=0,z=-2, tissue=-10, tissue=-10,side=left, "
    "gas=40,y=20, no_bolus or no_patient. Add ,on=4 or ,from=3,to=5 for some fractions, also to an --error."
)
_ERROR_HELP = (
    "An error to make; repeat for more. As output=3, leaf_gap=1, bank=1,side=X2, leaf=-2,pair=30,side=X1, "
    "stuck_leaf,pair=30,side=X1, jaw=3,side=Y2, collimator=2, dropped_segment=4, incomplete=10, "
    "leaf_lag=1, gantry_lag=3, replanned=2 or shift=2,y=1. Add ,beam=2 for one beam only."
)


def simulate(
    folder: Annotated[Path, typer.Option("--out", help="The folder to write into.")],
    plan: Annotated[Path | None, typer.Argument(help="An RT Plan to deliver.", metavar="PLAN")] = None,
    linac: Annotated[str, typer.Option(help="agility, clinac, truebeam or halcyon.")] = "truebeam",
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
    fractions: Annotated[
        int | None,
        typer.Option(
            min=1, help="Deliver the plan through a body, on this many days.", rich_help_panel=_COURSE
        ),
    ] = None,
    body: Annotated[
        str | None,
        typer.Option(
            help="phantom (the default), head, neck, thorax, breast, pelvis, water=200, or a CT's folder.",
            rich_help_panel=_COURSE,
        ),
    ] = None,
    bolus: Annotated[
        float, typer.Option(min=0, help="A bolus on the body's front, in mm.", rich_help_panel=_COURSE)
    ] = 0,
    change: Annotated[list[str] | None, typer.Option(help=_CHANGE_HELP, rich_help_panel=_COURSE)] = None,
    steady: Annotated[
        bool,
        typer.Option("--steady", help="No daily variation of set-up and output.", rich_help_panel=_COURSE),
    ] = False,
) -> None:
    """Deliver a plan on a virtual linac, and write its images and the true dose."""
    describes_plan = any(option is not None for option in (site, technique, quality, plan_seed))
    if plan is not None and describes_plan:
        raise typer.BadParameter(
            "--site, --technique, --quality and --plan-seed make a plan: give no PLAN too"
        )
    if fractions is None and (body or bolus or change or steady):
        raise typer.BadParameter(
            "--body, --bolus, --change and --steady describe a course: give --fractions too"
        )
    if fractions and (beam_data or template or array):
        raise typer.BadParameter(
            "--beam-data, --template and --array need no patient: give no --fractions too"
        )
    makes_plan = plan is None and (describes_plan or bool(error) or array or not (beam_data or template))

    from epidverify.api import simulate as api

    with clear_errors(), shown_progress() as progress:
        machine = api.virtual_linac(linac, linac_seed, sid)
        made = None
        if makes_plan:
            chosen = BeamQuality.parse(quality) if quality else None
            kind = (
                (site or ("mediastinum" if fractions else "prostate")).lower(),
                (technique or "step-and-shoot").lower(),
            )
            made = api.make_plan(machine, *kind, plan_seed or 0, quality=chosen)
        if fractions:
            from epidverify.api import simulate_course as course

            treated = plan or made
            assert treated is not None
            mishaps = [course.Mishap.parse(text, api.Fault) for text in error or ()]
            mishaps += [course.Mishap.parse(text, course.PatientChange) for text in change or ()]
            written = course.simulate_course(
                course.with_room(machine) if sid is None else machine,
                folder,
                treated,
                fractions,
                body=body or course.PHANTOM,
                mishaps=mishaps,
                bolus_mm=bolus,
                steady=steady,
                seed=seed,
                logs=logs,
                progress=progress,
            )
        else:
            written = api.simulate(
                machine,
                folder,
                plan or made,
                faults=[api.Fault.parse(text) for text in error or ()],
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
        ("Planning CT", written.patient),
        ("Simulated logs", written.logs),
        ("True changes and errors" if fractions else "True doses and errors", written.truth),
        ("Simulated chamber array", written.array),
        ("Simulated beam data", written.beam_data),
        ("Template plan", written.template),
    ):
        if path is not None:
            out.print(f"{what}: {path}", soft_wrap=True)
