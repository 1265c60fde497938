"""The `demo` command: a virtual linac's files, commissioned and verified as a clinic's would be."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from epidverify.api.commission import Commissioning, CommissionOptions, commission
from epidverify.api.transit import transit
from epidverify.api.verify import verify
from epidverify.commission.delivery_limits import placed_panel
from epidverify.commission.delivery_plan import commissioning_beams
from epidverify.core.errors import InputError
from epidverify.core.image import PanelType
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats.images.write import write_image
from epidverify.formats.plans.write import write_plan
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.plans import make_plan, plan_of
from epidverify.simulate.thorax import SITE, on_thorax, thorax_body, write_planning_dose, write_thorax
from epidverify.simulate.treatment import Mishap, PatientChange, Treatment
from epidverify.storage import staged_folder
from epidverify.verify.result import PlanResult
from epidverify.verify.transit.result import FractionResult

_SAMPLES, _MACHINE, _REPORTS = "samples", "machine", "reports"
_COMMISSIONING, _COURSE = "commissioning", "course"
# Coarse pixels and a few beams of the commissioning plan keep the demo short.
_PANEL = PanelType(384, 384, 0.784, "CU")
# The virtual TrueBeam's panel is over 2 mm off centre, which commissioning would rightly object to.
_PANEL_OFFSET_MM = (-0.3, 0.4)
_COMMISSIONING_BEAMS = ("Closed X1", "Gap 2", "Gap 10", "Square 150", "Square 30", "Gantry 180")
_TRANSIT_PANEL_MM, _FRACTIONS, _FIRST_DAY = 1500.0, 4, 3
_MISHAPS = (Mishap(PatientChange(kind="tissue", value=-10, side="left"), first=4),)
COURSE_STORY = (
    "Four fractions on the phantom, whose left half loses 10 mm in front and behind before the last"
)


@dataclass(frozen=True)
class SampleCase:
    """A folder with one plan and all its files. `story` says what the virtual linac really did."""

    name: str
    story: str
    folder: Path
    faults: tuple[Fault, ...]


@dataclass(frozen=True)
class Samples:
    """`commissioning` is the folder to give to `commission`, and `reference_gy` its reference dose."""

    commissioning: Path
    cases: tuple[SampleCase, ...]
    reference_gy: float


@dataclass(frozen=True)
class Demo:
    """`results` follows `samples.cases`. `course` holds the files of the `fractions`."""

    folder: Path
    samples: Samples
    machine: Path
    commissioning: Commissioning
    results: tuple[PlanResult, ...]
    course: Path
    fractions: tuple[FractionResult, ...]


def write_samples(folder: Path, progress: Progress = silent) -> Samples:
    """Write simulated commissioning images, a good delivery and a faulty one into a new or empty folder."""
    if not _is_free(folder):
        raise InputError(f"{folder}: it holds files already: choose a new folder for the samples")
    linac = _linac()
    beams = commissioning_beams(linac.open_field(100), placed_panel("aS1200", linac.panel.sid_mm))
    chosen = [beam for beam in beams if beam.name.partition(" ")[2] in _COMMISSIONING_BEAMS]
    good = SampleCase("good", "A prostate plan, delivered as planned", folder / "good", ())
    faulty = SampleCase(
        "faulty",
        "A plan on a thorax phantom, with every leaf gap of beam 2 delivered 3 mm too wide",
        folder / "faulty",
        (Fault(kind="leaf_gap", value=3, beam=2),),
    )
    deliveries: dict[str, tuple[Plan, Sequence[Fault]]] = {
        _COMMISSIONING: (plan_of(chosen, "commissioning"), ()),
        good.name: (make_plan(linac, "prostate", "arc", beams=2), good.faults),
    }
    with staged_folder(folder) as stage:
        progress("Simulating a planning system", 0, 1)
        on_phantom = on_thorax(make_plan(linac, SITE, "sliding-window", beams=3))
        write_thorax(stage / faulty.name, on_phantom)
        deliveries[faulty.name] = write_planning_dose(stage / faulty.name, on_phantom, linac), faulty.faults
        for day, (name, (plan, faults)) in enumerate(deliveries.items()):
            _deliver(linac, plan, faults, day, stage / name, progress)
    return Samples(folder / _COMMISSIONING, (good, faulty), round(100 * linac.head.gy_per_mu, 3))


def write_course(folder: Path, progress: Progress = silent) -> None:
    """Write a plan and the images of a short course through the phantom, for the machine of the samples."""
    linac = _linac(_TRANSIT_PANEL_MM)
    plan = on_thorax(make_plan(linac, SITE, "step-and-shoot", seed=1, beams=2, segments=3))
    treatment = Treatment(thorax_body().on_couch(), _FRACTIONS, _MISHAPS, setup_sd_mm=1.0)
    with staged_folder(folder) as stage:
        write_plan(stage / "RP.dcm", plan)
        progress("Simulating a course of treatment", 0, _FRACTIONS)
        for fraction in treatment.deliver(linac, plan, seed=_FIRST_DAY):
            (day := stage / f"fraction-{fraction.number}").mkdir()
            for delivery in fraction.deliveries:
                write_image(day / f"RI.{delivery.beam.number:03d}.dcm", delivery.image)
            progress("Simulating a course of treatment", fraction.number, _FRACTIONS)


def _linac(sid_mm: float | None = None) -> VirtualLinac:
    linac = virtual_linac("truebeam", sid_mm=sid_mm)
    return replace(linac, panel=replace(linac.panel, type=_PANEL, offset_mm=_PANEL_OFFSET_MM))


def demo(folder: Path, progress: Progress = silent) -> Demo:
    """Nothing is overwritten: if the folder holds anything, the demo goes into a new folder inside it."""
    if not _is_free(folder):
        folder = next(inner for run in count(2) if not (inner := folder / f"demo-{run}").exists())
    try:
        samples = write_samples(folder / _SAMPLES, progress)
        options = CommissionOptions(reference_gy=samples.reference_gy)
        done = commission([samples.commissioning], folder / _MACHINE, options, progress)
        results = [
            result
            for case in samples.cases
            for result in verify([case.folder], folder / _MACHINE, folder / _REPORTS, progress=progress)
        ]
        write_course(course := folder / _SAMPLES / _COURSE, progress)
        fractions = transit([course], folder / _MACHINE, folder / _COURSE, progress=progress)
    except BaseException:
        for name in (_SAMPLES, _MACHINE, _REPORTS, _COURSE):
            shutil.rmtree(folder / name, ignore_errors=True)
        raise
    return Demo(folder, samples, folder / _MACHINE, done, tuple(results), course, tuple(fractions))


def _is_free(folder: Path) -> bool:
    try:
        return not any(folder.iterdir())
    except FileNotFoundError:
        return True
    except OSError as error:
        raise InputError(f"{folder}: cannot write there ({error.strerror}): name another folder") from error


def _deliver(
    linac: VirtualLinac, plan: Plan, faults: Sequence[Fault], day: int, folder: Path, progress: Progress
) -> None:
    task = f"Simulating the {folder.name} delivery"
    progress(task, 0, len(plan.beams))
    folder.mkdir(exist_ok=True)
    write_plan(folder / "RP.dcm", plan)
    for done, delivery in enumerate(linac.deliver_plan(plan, faults, day), 1):
        write_image(folder / f"RI.{delivery.beam.number:03d}.dcm", delivery.image)
        progress(task, done, len(plan.beams))
