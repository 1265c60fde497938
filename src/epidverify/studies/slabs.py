"""Commissioning a virtual linac with slabs, as its instruction sheet says."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from epidverify.api.commission import commission
from epidverify.api.commissioning_plan import write_commissioning_plan
from epidverify.commission.slabs.plan import COUCH_BELOW_MM, slabs_mm
from epidverify.core.plan import Beam, Plan
from epidverify.core.quality import BeamQuality
from epidverify.formats.images.write import write_image
from epidverify.formats.plans.write import write_plan
from epidverify.machine.machine import Machine
from epidverify.simulate.bodies import VoxelBody, water_slabs
from epidverify.simulate.linac import SimulatedDelivery, VirtualLinac
from epidverify.simulate.plans import plan_of
from epidverify.simulate.transit import deliver_transit
from epidverify.studies.linacs import PANELS


def stack_on_couch(thickness_mm: float) -> VoxelBody:
    """0 gives the couch alone."""
    own_mm = thickness_mm or 10.0
    stack = water_slabs(own_mm).on_couch().shifted(y_mm=COUCH_BELOW_MM - own_mm / 2)
    return stack if thickness_mm else stack.absent()


def deliver_slab_plan(
    linac: VirtualLinac, plan: Plan, mistakes: Mapping[int | None, int | None] | None = None
) -> Iterator[SimulatedDelivery]:
    """`mistakes` gives the stack that was really built, for a stack that the plan states."""

    def deliver(beam: Beam) -> SimulatedDelivery:
        built_mm = (mistakes or {}).get(slabs_mm(beam), slabs_mm(beam))
        return (
            linac.deliver(beam)
            if built_mm is None
            else deliver_transit(linac, beam, stack_on_couch(built_mm))
        )

    return linac.in_turn(plan, (), 0, deliver)


def write_slab_images(
    linac: VirtualLinac,
    quality: BeamQuality,
    folder: Path,
    mistakes: Mapping[int | None, int | None] | None = None,
) -> Plan:
    """The slab plan and its images, as a clinic would export them."""
    with tempfile.TemporaryDirectory() as scratch:
        template = Path(scratch, "template.dcm")
        write_plan(template, plan_of([linac.open_field(100, quality=quality)], "template"))
        plan = write_commissioning_plan(
            template, folder, PANELS[linac.model], linac.panel.sid_mm, slabs=True
        ).plan
    for delivery in deliver_slab_plan(linac, plan, mistakes):
        write_image(folder / f"RI.{delivery.beam.number:03d}.dcm", delivery.image)
    return plan


def commission_slabs(linac: VirtualLinac, quality: BeamQuality, machine: Path) -> Machine:
    """Add a slab fit to a machine folder. The linac's panel stands where it does during treatments."""
    with tempfile.TemporaryDirectory() as scratch:
        write_slab_images(linac, quality, Path(scratch))
        return commission([Path(scratch)], machine).machine
