"""A virtual linac, commissioned as a clinic would commission a real one, and beams to try on it."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from epidverify.api.commission import commission
from epidverify.api.commissioning_plan import CommissioningPlan, write_commissioning_plan
from epidverify.api.simulate import simulate
from epidverify.convert.remembering import RememberingConverter
from epidverify.core.errors import MachineError
from epidverify.core.image import Acquisition, StoredImage
from epidverify.core.plan import Beam
from epidverify.core.progress import Progress
from epidverify.core.quality import BeamQuality
from epidverify.diagnose.fit_data import Predictions
from epidverify.formats.plans.write import write_plan
from epidverify.machine.folder import MACHINE_FILE, load_machine
from epidverify.machine.machine import Machine
from epidverify.match import BeamMatch, Delivery
from epidverify.simulate.anatomy import SITES
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import SimulatedDelivery, VirtualLinac
from epidverify.simulate.plans import TECHNIQUES, make_plan, plan_of
from epidverify.verify.beam import beam_result
from epidverify.verify.configuration import Configuration
from epidverify.verify.delivery import CheckedDelivery, check_delivery
from epidverify.verify.result import BeamResult

PANELS = {"agility": "iViewGT", "clinac": "aS1000", "truebeam": "aS1200", "halcyon": "Halcyon"}


@dataclass(frozen=True)
class StudyBeam:
    technique: str
    quality: BeamQuality
    beam: Beam
    seed: int
    name: str = ""


@dataclass(frozen=True)
class CommissionedLinac:
    linac: VirtualLinac
    machine: Machine

    def quality_of(self, index: int) -> BeamQuality:
        return self.linac.qualities[index // len(TECHNIQUES) % len(self.linac.qualities)]

    def analytic(self, quality: BeamQuality) -> RememberingConverter:
        model, name = self.machine.qualities[str(quality)], self.linac.model
        if model.calibration is None:
            raise MachineError(f"{name} has no panel calibration: remove it from the study's folder")
        return RememberingConverter(model.beam, model.calibration.panel)

    def beam(self, index: int) -> StudyBeam:
        """Each is from a plan of its own, in turn through techniques, sites and qualities."""
        turn, technique = divmod(index, len(TECHNIQUES))
        quality = self.quality_of(index)
        site, seed = list(SITES)[(turn + 3 * technique) % len(SITES)], 1000 * self.linac.seed + index
        plan = make_plan(self.linac, site, TECHNIQUES[technique], seed, quality=quality)
        return StudyBeam(TECHNIQUES[technique], quality, plan.beams[turn % len(plan.beams)], seed)

    def deliver(self, case: StudyBeam, faults: Sequence[Fault] = (), seed: int = 0) -> SimulatedDelivery:
        return self.linac.deliver(case.beam, faults, 100 * case.seed + seed + 1)

    def verified(
        self,
        case: StudyBeam,
        delivery: SimulatedDelivery,
        header: Acquisition,
        predictions: Predictions | None = None,
    ) -> tuple[BeamResult, CheckedDelivery]:
        """As `verify` judges the image with this header."""
        image = StoredImage(header, lambda: replace(delivery.image, acquisition=header))
        given, config = Delivery(((image,),)), Configuration(self.machine, finds_detectable=False)
        checked = check_delivery(plan_of([case.beam], "study"), case.beam, given, config, predictions)
        return beam_result(BeamMatch(case.beam, given), checked.checks, checked, config), checked


def commissioning_plan_of(linac: VirtualLinac, quality: BeamQuality, folder: Path) -> CommissioningPlan:
    folder.mkdir(exist_ok=True)
    template = folder / "template.dcm"
    write_plan(template, plan_of([linac.open_field(100, quality=quality)], "template"))
    return write_commissioning_plan(template, folder, PANELS[linac.model], linac.panel.sid_mm)


def commissioned(name: str, seed: int, folder: Path, progress: Progress) -> CommissionedLinac:
    """From the commissioning plan's images and the beam data. A machine already in `folder` is reused."""
    linac, machine = virtual_linac(name, seed), folder / f"{name}-{seed}"
    if not (machine / MACHINE_FILE).exists():
        with tempfile.TemporaryDirectory() as scratch:
            places = (Path(scratch) / str(number) for number in count())
            inputs = [simulate(linac, next(places), beam_data=True, progress=progress).beam_data]
            for quality in linac.qualities:
                plan = commissioning_plan_of(linac, quality, next(places))
                inputs.append(simulate(linac, next(places), plan.plan_path, progress=progress).delivery)
            commission([path for path in inputs if path], machine, progress=progress)
    return CommissionedLinac(linac, load_machine(machine).machine)
