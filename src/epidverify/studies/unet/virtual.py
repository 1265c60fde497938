"""The paper's data set, delivered by a virtual linac."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from epidverify.core.grid import Grid
from epidverify.core.openings import open_rectangle
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress
from epidverify.core.readings import Readings
from epidverify.learn.pairs import example_of
from epidverify.simulate.linac import SimulatedDelivery, VirtualLinac
from epidverify.simulate.paper_plans import CONTROL, TRAINING, control_plans, training_plans
from epidverify.simulate.plans import plan_of
from epidverify.studies.linacs import CommissionedLinac, commissioning_plan_of
from epidverify.studies.unet.cases import Role, StudyImage, cases_file, save_cases

CONTROL_SQUARES_MM = (15, 50, 80, 100, 150, 200)


def is_control_size(beam: Beam) -> bool:
    if (box := open_rectangle(beam)) is None:
        return False
    sides_mm = (box.x_max_mm - box.x_min_mm, box.y_max_mm - box.y_min_mm)
    return any(all(abs(side - mm) < 1 for side in sides_mm) for mm in CONTROL_SQUARES_MM)


def deliver_data(linac: CommissionedLinac, data: Path, progress: Progress) -> None:
    """Plans that are already in `data` are not delivered again."""
    for number, (role, plan) in enumerate(_plans(linac.linac)):
        progress("Delivering the paper's plans", number, 2 + len(CONTROL) + len(TRAINING))
        if not (path := cases_file(data, role, number)).exists():
            # Each plan has a day, and so a noise, of its own.
            deliveries = linac.linac.deliver_plan(plan, seed=5000 + number)
            save_cases(path, [_case(linac, plan.source.name, delivery) for delivery in deliveries])


def _plans(linac: VirtualLinac) -> Iterator[tuple[Role, Plan]]:
    yield "commissioning", _commissioning_plan(linac)
    yield "squares", plan_of([linac.open_field(mm) for mm in CONTROL_SQUARES_MM], "squares")
    yield from (("training", plan) for plan in training_plans(linac, linac.seed))
    yield from (("control", plan) for plan in control_plans(linac, linac.seed))


def _commissioning_plan(linac: VirtualLinac) -> Plan:
    with tempfile.TemporaryDirectory() as scratch:
        written = commissioning_plan_of(linac, linac.qualities[0], Path(scratch))
    return plan_of([beam for beam in written.plan.beams if not is_control_size(beam)], "commissioning")


def _case(linac: CommissionedLinac, plan: str, delivery: SimulatedDelivery) -> StudyImage:
    beam = delivery.beam
    example = example_of(linac.machine, linac.machine.quality_for(beam.quality), plan, beam, delivery.image)
    true = delivery.dose.shifted(*example.offset_mm)
    panel = example.image.signal.grid.box
    first = replace(true.grid, nx=1, ny=1).shifted(
        *(mm * (true.grid.nx // 2) for mm in [true.grid.dx_mm] * 2)
    )
    over_panel: Grid = first.extended_to(panel.grown(2.0))[0]
    truth = Readings(Dose(over_panel, true.gy[true.grid.place_of(over_panel)]), over_panel.dx_mm)
    return StudyImage(replace(example, name=f"{plan}/{beam.name}"), truth)
