"""`simulate --fractions`: a course of transit images as files, with the planning CT and the truth."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from epidverify.api.simulate import Simulated, deliverable, new_folders, store_plan
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import discover
from epidverify.formats.patients.ct import read_ct
from epidverify.formats.patients.write import write_ct
from epidverify.simulate import files
from epidverify.simulate.bodies import VoxelBody, water_slabs
from epidverify.simulate.body_family import BODY_SITES, varied_body
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.photons import BodyPose
from epidverify.simulate.thorax import on_thorax, thorax_body, write_thorax
from epidverify.simulate.transit import NEAREST_PANEL_MM
from epidverify.simulate.treatment import Mishap, PatientChange, Treatment

__all__ = ["PHANTOM", "Mishap", "PatientChange", "simulate_course", "with_room"]

PHANTOM = "phantom"
_USUAL_PANEL_MM = 1500.0


def with_room(linac: VirtualLinac) -> VirtualLinac:
    """The linac, with its panel moved back if it leaves no room for a patient."""
    is_near = linac.panel.sid_mm < NEAREST_PANEL_MM
    return virtual_linac(linac.model, linac.seed, _USUAL_PANEL_MM) if is_near else linac


def simulate_course(
    linac: VirtualLinac,
    out: Path,
    plan: Plan | Path,
    fractions: int,
    *,
    body: str = PHANTOM,
    mishaps: Sequence[Mishap] = (),
    bolus_mm: float = 0.0,
    steady: bool = False,
    seed: int = 0,
    logs: bool = False,
    progress: Progress = silent,
) -> Simulated:
    """Deliver a plan through a body on consecutive days, from the day that the seed sets.

    `body` names a made-up body, which lies on a couch with its origin at the isocentre, or is a folder with
    a CT. A made-up body's planning CT is written too, if the plan has or can be given a frame of reference.
    Unless the course is `steady`, set-up and output vary from day to day.
    """
    if seed < 0:
        raise InputError(f"a delivery's seed is 0 or more, not {seed}")
    read, made_up = deliverable(plan), _made_up(body)
    is_placed_here = made_up is not None and isinstance(plan, Plan) and not read.planning.frame_of_reference
    has_structures = is_placed_here and body.lower() == PHANTOM and not bolus_mm
    if is_placed_here:
        read = on_thorax(read)
        plan = read = (
            read if has_structures else replace(read, planning=replace(read.planning, structure_set_uid=""))
        )
    pose = BodyPose.of(read.beams[0])
    lying = _from_ct(Path(body)) if made_up is None else _on_couch(made_up, pose)
    treatment = Treatment(lying, fractions, mishaps, bolus_mm)
    if steady:
        treatment = replace(treatment, setup_sd_mm=0.0, output_sd_percent=0.0)
    has_ct = made_up is not None and bool(read.planning.frame_of_reference)
    names = [files.DELIVERY, files.TRUTH, *[files.PATIENT] * has_ct, *[files.LOGS] * logs]
    with new_folders(out, names) as stage:
        store_plan(stage, plan)
        if has_structures:
            write_thorax(stage / files.PATIENT, read, couch=True)
        elif has_ct:
            write_ct(stage / files.PATIENT, treatment.body_with((), pose.isocentre_mm).ct(), read)
        progress("Delivering fractions", 0, fractions)
        for fraction in treatment.deliver(linac, read, seed):
            files.write_fraction(stage, linac, read, fraction)
            for delivery in fraction.deliveries if logs else ():
                files.write_log(stage, linac, read, delivery)
            progress("Delivering fractions", fraction.number, fractions)
    written = {name: out / name for name in names if (out / name).exists()}
    delivered, truth = written[files.DELIVERY], written[files.TRUTH]
    return Simulated(
        read, delivered, truth, None, None, None, written.get(files.LOGS), written.get(files.PATIENT)
    )


def _made_up(name: str) -> VoxelBody | None:
    """None for a folder."""
    kind, _, value = (part.strip() for part in name.lower().partition("="))
    if kind == PHANTOM and not value:
        return thorax_body()
    if kind == "water" and value.isdecimal():
        return water_slabs(float(value))
    if kind in BODY_SITES and (not value or (value.isdecimal() and len(value) < 10)):
        return varied_body(kind, int(value or 0))
    if Path(name).is_dir():
        return None
    raise InputError(
        f"the body '{name}' is not a folder with a CT, nor one of {PHANTOM}, {', '.join(BODY_SITES)} "
        "or a thickness of water in whole mm, as in water=200"
    )


def _on_couch(body: VoxelBody, pose: BodyPose) -> VoxelBody:
    if pose.position[2:] not in ("S", "P"):
        raise InputError(f"a made-up body lies supine or prone, not {pose.position}: give a folder with a CT")
    return body.on_couch(prone=pose.position.endswith("P")).shifted(*pose.isocentre_mm)


def _from_ct(folder: Path) -> VoxelBody:
    if not (slices := discover([folder]).ct_slices):
        raise InputError(f"{folder}: it holds no CT: export the planning CT into it")
    return VoxelBody.from_ct(read_ct(slices).volume)
