"""The `simulate` command: a virtual linac's plans, deliveries and beam data, as files."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from epidverify.commission.slabs.plan import COUCH_BELOW_MM, names_slabs, slabs_mm
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.write import write_plan
from epidverify.simulate import files
from epidverify.simulate.bodies import VoxelBody, water_slabs
from epidverify.simulate.catalogue import LINACS, virtual_linac
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import SimulatedDelivery, VirtualLinac
from epidverify.simulate.plans import make_plan, template_plan
from epidverify.simulate.transit import deliver_transit
from epidverify.storage import staged_folder

__all__ = ["LINACS", "Fault", "Simulated", "make_plan", "simulate", "virtual_linac"]

_TEMPLATE = "template"


@dataclass(frozen=True, eq=False)
class Simulated:
    """Where the files are; None for what was not written. `delivery` holds the plan and its images."""

    plan: Plan | None
    delivery: Path | None
    truth: Path | None
    array: Path | None
    beam_data: Path | None
    template: Path | None
    logs: Path | None = None
    patient: Path | None = None


def deliverable(plan: Plan | Path) -> Plan:
    read = read_plan(plan) if isinstance(plan, Path) else plan
    if not read.beams:
        causes = "; ".join(f"beam {beam.number}: {beam.reason}" for beam in read.excluded)
        raise InputError(f"{read.source.name}: it has no beam that can be delivered ({causes})")
    return read


def stack_on_couch(thickness_mm: float) -> VoxelBody:
    """Slabs as the sheet of the commissioning plan places them. 0 gives the couch alone."""
    own_mm = thickness_mm or 10.0
    stack = water_slabs(own_mm).on_couch().shifted(y_mm=COUCH_BELOW_MM - own_mm / 2)
    return stack if thickness_mm else stack.absent()


def _deliveries(
    linac: VirtualLinac, plan: Plan, faults: Sequence[Fault], seed: int
) -> Iterator[SimulatedDelivery]:
    """On the bare panel, unless every beam's name states its slabs."""
    if not all(names_slabs(beam.name) for beam in plan.beams):
        return linac.deliver_plan(plan, faults, seed)

    def deliver(beam: Beam) -> SimulatedDelivery:
        if (thickness_mm := slabs_mm(beam)) is None:
            return linac.deliver(beam, faults, seed)
        return deliver_transit(linac, beam, stack_on_couch(thickness_mm), faults, seed)

    return linac.in_turn(plan, faults, seed, deliver)


@contextmanager
def new_folders(out: Path, names: Collection[str]) -> Iterator[Path]:
    """A place to fill these folders in. They appear under `out` together, and only if none is there yet."""
    with staged_folder(out) as stage:
        if taken := [out / name for name in names if (out / name).exists()]:
            raise InputError(f"{taken[0]}: it is there already: remove it, or choose another folder")
        for name in names:
            (stage / name).mkdir()
        yield stage


def store_plan(stage: Path, plan: Plan | Path) -> None:
    """A user's plan is copied as it is."""
    if isinstance(plan, Path):
        shutil.copyfile(plan, stage / files.DELIVERY / "RP.dcm")
    else:
        write_plan(stage / files.DELIVERY / "RP.dcm", plan)


def simulate(
    linac: VirtualLinac,
    out: Path,
    plan: Plan | Path | None = None,
    *,
    faults: Sequence[Fault] = (),
    seed: int = 0,
    beam_data: bool = False,
    template: bool = False,
    array: bool = False,
    logs: bool = False,
    progress: Progress = silent,
) -> Simulated:
    """Deliver a plan, measure beam data or write a template plan, each into its own folder under `out`.

    Those folders must be new: images left by an earlier run would be mistaken for part of this delivery.
    A commissioning plan with slabs is delivered through the slabs that its beams' names state.
    With `array`, each beam is also measured with a chamber array, as it always is on a linac that has one.
    With `logs`, the linac's own logs are written, if its format can hold the plan's MLC.
    """
    if seed < 0:
        raise InputError(f"a delivery's seed is 0 or more, not {seed}")
    linac = replace(linac, has_array=linac.has_array or array)
    read = None if plan is None else deliverable(plan)
    wanted = {
        files.DELIVERY: read is not None,
        files.TRUTH: read is not None,
        files.ARRAY: read is not None and linac.has_array,
        files.BEAM_DATA: beam_data,
        _TEMPLATE: template,
        files.LOGS: read is not None and logs,
    }
    folders = {name: out / name for name, is_wanted in wanted.items() if is_wanted}
    with new_folders(out, folders) as stage:
        if plan is not None and read is not None:
            store_plan(stage, plan)
            progress("Delivering beams", 0, len(read.beams))
            for done, delivery in enumerate(_deliveries(linac, read, faults, seed), 1):
                files.write_delivery(stage, linac, read, delivery)
                if logs:
                    files.write_log(stage, linac, read, delivery)
                progress("Delivering beams", done, len(read.beams))
        if beam_data:
            progress("Measuring beam data", 0, 1)
            files.write_beam_data(stage, linac)
        if template:
            write_plan(stage / _TEMPLATE / "RP.dcm", template_plan(linac))
    if files.LOGS in folders and not folders[files.LOGS].exists():
        del folders[files.LOGS]
    return Simulated(read, *map(folders.get, wanted))
