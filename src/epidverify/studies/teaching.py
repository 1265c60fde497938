"""Training examples from a commissioned virtual linac."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from epidverify.commission.delivery_limits import placed_panel
from epidverify.commission.delivery_plan import commissioning_beams
from epidverify.core.plan import Beam
from epidverify.core.quality import BeamQuality
from epidverify.core.readings import Readings
from epidverify.learn.examples import Example
from epidverify.learn.pairs import example_of
from epidverify.studies.linacs import PANELS, CommissionedLinac


@dataclass(frozen=True, eq=False)
class Taught:
    """The example's target is the prediction. `truth` is the simulator's dose, in the panel's frame."""

    example: Example
    truth: Readings


def taught(linac: CommissionedLinac, quality: BeamQuality, plan: str, beam: Beam, seed: int) -> Taught:
    delivery = linac.linac.deliver(beam, (), seed)
    example = example_of(linac.machine, quality, plan, beam, delivery.image)
    return Taught(example, Readings(delivery.dose, delivery.dose.grid.dx_mm).shifted(*example.offset_mm))


def commissioning_images(linac: CommissionedLinac, quality: BeamQuality) -> Iterator[Taught]:
    virtual = linac.linac
    panel = placed_panel(PANELS[virtual.model], virtual.panel.sid_mm)
    for beam in commissioning_beams(virtual.open_field(100, quality=quality), panel):
        yield taught(linac, quality, "commissioning", beam, 0)


def patient_beams(linac: CommissionedLinac, indices: Iterable[int]) -> Iterator[Taught]:
    for index in indices:
        case = linac.beam(index)
        yield taught(linac, case.quality, f"plan {index}", case.beam, 100 * case.seed + 1)
