"""Commissioning a virtual linac with slabs, as its instruction sheet says."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from epidverify.api.commission import commission
from epidverify.api.commissioning_plan import write_commissioning_plan
from epidverify.api.simulate import simulate
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.formats.plans.write import write_plan
from epidverify.machine.machine import Machine
from epidverify.simulate.files import DELIVERY
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.plans import plan_of
from epidverify.studies.linacs import PANELS


def write_slab_images(
    linac: VirtualLinac, quality: BeamQuality, folder: Path, like: Beam | None = None
) -> None:
    """The slab plan and its images, as a clinic would export them. `like` shows the jaws and the MLC."""
    template = replace(like or linac.open_field(100), quality=quality, machine_name=linac.machine_name)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_plan(work / "template.dcm", plan_of([template], "template"))
        panel, sid_mm = PANELS[linac.model], linac.panel.sid_mm
        plan = write_commissioning_plan(work / "template.dcm", work, panel, sid_mm, slabs=True)
        simulate(linac, work / "simulated", plan.plan_path)
        shutil.copytree(work / "simulated" / DELIVERY, folder, dirs_exist_ok=True)


def commission_slabs(linac: VirtualLinac, quality: BeamQuality, machine: Path) -> Machine:
    """Add a slab fit to a machine folder. The linac's panel stands where it does during treatments."""
    with tempfile.TemporaryDirectory() as scratch:
        write_slab_images(linac, quality, Path(scratch))
        return commission([Path(scratch)], machine).machine
