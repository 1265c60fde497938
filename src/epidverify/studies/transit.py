"""Simulated courses with everyday variation and with faults, judged against a baseline and a prediction."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from epidverify.api.simulate_course import with_room
from epidverify.api.transit import transit
from epidverify.commission.delivery_limits import recognise_mlc
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError
from epidverify.core.image import PortalImage
from epidverify.core.plan import Beam, Plan, Planning
from epidverify.core.progress import Progress
from epidverify.core.quality import BeamQuality
from epidverify.core.structures import BodyOptions
from epidverify.core.volumes import CtVolume, Voxels
from epidverify.diagnose.changes import Change, IsocentreDose
from epidverify.formats.discovery import discover
from epidverify.formats.images.write import write_image
from epidverify.formats.patients.write import write_ct
from epidverify.formats.plans.write import derived_uid, write_plan
from epidverify.jobs.executor import Executor
from epidverify.patient.body import Body
from epidverify.patient.portal_dose import transit_model_for
from epidverify.simulate.bodies import VoxelBody
from epidverify.simulate.body_family import varied_body
from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.faults import Fault
from epidverify.simulate.linac import VirtualLinac
from epidverify.simulate.plans import make_plan, plan_of
from epidverify.simulate.thorax import thorax_body
from epidverify.simulate.transit import deliver_fraction
from epidverify.simulate.treatment import DAILY_OUTPUT_SD_PERCENT, SETUP_SD_MM, PatientChange, Treatment
from epidverify.storage import staged_folder
from epidverify.studies.real_plans import Installation, linac_model_for
from epidverify.studies.slabs import commission_slabs
from epidverify.verify.patient.case import read_case
from epidverify.verify.patient.files import NO_DOSE, PatientFiles, PatientSearch
from epidverify.verify.transit.result import Basis

EVERYDAY, WRONG_PLAN, _NO_BOLUS = "everyday", "a wrong plan", "a missing bolus of 10 mm"
OF_LEAVES = "a fault of the leaves or the collimator"
_LEAF_FAULTS = ("leaf_gap=2", "bank=4,side=X1", "collimator=8", "leaf_gap=-2", "replanned=4")
# By the name of each trial, the error of the output in percent, and the change of the patient.
TRIALS = {
    "7 % more output": (7, None),
    "7 % less output": (-7, None),
    "20 mm less tissue, all round": (0, "tissue=-10"),
    "20 mm more tissue, all round": (0, "tissue=10"),
    WRONG_PLAN: (0, None),
    "no patient": (0, "no_patient"),
    "20 mm less tissue, in front only": (0, "tissue=-20,side=anterior"),
    "a shift of 5 mm": (0, "shift=5"),
    "a shift of 10 mm": (0, "shift=10"),
    "a gas pocket of 40 mm": (0, "gas=40"),
    _NO_BOLUS: (0, "no_bolus"),
    OF_LEAVES: (0, None),
}
_MOST_ARCS, _MOST_FIELDS = 2, 3
_MADE_UP_BODIES = ("thorax", "pelvis", "phantom")
_MADE_UP_PLANS = (
    ("prostate", "arc"),
    ("lung", "sliding-window"),
    ("head-and-neck", "arc"),
    ("lung", "step-and-shoot"),
)
_BOLUS_MM, _LUNG_DENSITY, _AIR_VOXELS = 10.0, 0.25, 12
_PLAN, _CT, _IMAGES = "RP.dcm", "CT", "images"


@dataclass(frozen=True, eq=False)
class TransitCase:
    """One course. The body is that of the plan's `own` files, or else a made-up one of `site`."""

    name: str
    installation: Installation
    plan: Plan
    own: tuple[Plan, PatientFiles] | None
    site: str
    seed: int
    has_bolus: bool
    wrong_beams: tuple[Beam, ...] = ()


class FractionTruth(Record):
    """What was done in one fraction. `shift_mm` includes the everyday set-up."""

    trial: str
    shift_mm: tuple[float, ...]
    isocentre_gy: float


class TransitTrial(Record):
    """One fraction as it was judged. The true shift and change of dose are from what it was held against."""

    case: str
    basis: Basis
    trial: str
    is_held: bool
    codes: tuple[str, ...]
    findings: tuple[Change, ...]
    isocentre: IsocentreDose | None
    true_isocentre_percent: float
    true_shift_mm: tuple[float, ...]


def cases_of(paths: Sequence[Path], seed: int) -> tuple[list[TransitCase], list[str]]:
    """The first beams of each plan's commonest quality, and the plans that no virtual linac can deliver."""
    inventory, left_out, chosen = discover(paths), [], defaultdict(list)
    search, plans = PatientSearch(inventory), inventory.plans
    if not paths:
        linac = virtual_linac("truebeam", seed)
        plans = tuple(make_plan(linac, *kind, seed, quality=linac.qualities[0]) for kind in _MADE_UP_PLANS)
    for plan in plans:
        try:
            beams = _beams_of(plan)
            mlc = recognise_mlc(beams[0])
        except InputError as error:
            left_out.append(f"{plan.source.name}: {error}")
            continue
        chosen[linac_model_for(mlc.name, mlc.panels, beams[0].quality), mlc.name].append((plan, beams))
    cases, sites = list[TransitCase](), cycle(_MADE_UP_BODIES)
    for (model, mlc_name), own in chosen.items():
        qualities = tuple(sorted({beams[0].quality for _, beams in own}, key=lambda q: (q.energy_mv, q.fff)))
        installation = Installation(model, seed, mlc_name, qualities, own[0][1][0])
        for place, (plan, beams) in enumerate(own):
            files = replace(search.files_of(plan), doses=NO_DOSE)
            has_body = bool(files.structures or files.ct)
            name = f"{len(cases) + 1}-{'-'.join(Path(plan.source.name).with_suffix('').parts[-2:])}"
            cases.append(
                TransitCase(
                    name,
                    installation,
                    _plan_of(beams, name),
                    (plan, files) if has_body else None,
                    "its own" if has_body else next(sites),
                    100 * seed + len(cases),
                    has_bolus=len(cases) % 2 == 1,
                    wrong_beams=_in_place_of(beams, own[place - 1][1]),
                )
            )
    if not cases:
        raise InputError("there is no plan that a virtual linac can deliver")
    return cases, left_out


def _beams_of(plan: Plan) -> list[Beam]:
    """A plan that does not say is delivered flattened, and one without an isocentre on the body's origin."""
    beams = [replace(b, quality=BeamQuality(b.quality.energy_mv, bool(b.quality.fff))) for b in plan.beams]
    if not beams:
        raise InputError("it has no beam that can be delivered")
    qualities = [beam.quality for beam in beams]
    commonest = max(sorted(set(qualities), key=lambda q: q.energy_mv), key=qualities.count)
    beams = [beam for beam in beams if beam.quality == commonest]
    first = beams[0]
    beams = [
        b for b in beams if (b.isocentre_mm, b.fraction_group) == (first.isocentre_mm, first.fraction_group)
    ]
    return [
        replace(
            b, isocentre_mm=b.isocentre_mm or (0, 0, 0), couch_deg=b.couch_deg or 0.0, patient_position="HFS"
        )
        for b in beams[: _MOST_ARCS if first.is_arc else _MOST_FIELDS]
    ]


def _plan_of(beams: Sequence[Beam], name: str) -> Plan:
    plan = plan_of(beams, name)
    return replace(plan, planning=Planning(derived_uid("frame", plan.uid)))


def _in_place_of(beams: Sequence[Beam], others: Sequence[Beam]) -> tuple[Beam, ...]:
    """Another plan of the same linac or, if there is none, this one with its collimator turned."""
    if others is beams:
        others = [replace(beam, collimator_deg=beam.collimator_deg + 90) for beam in beams]
    return tuple(
        replace(other, number=number, quality=beam.quality, isocentre_mm=beam.isocentre_mm)
        for number, (beam, other) in enumerate(zip(beams, cycle(others)), 1)
    )


def _body_of(case: TransitCase) -> VoxelBody:
    if case.own is None:
        body = thorax_body() if case.site == "phantom" else varied_body(case.site, case.seed)
        return body.on_couch().shifted(*case.plan.beams[0].isocentre_mm or (0, 0, 0))
    plan, files = case.own
    drawn = () if files.ct else read_case(plan, files, BodyOptions()).drawn
    lungs = {
        each.name: _LUNG_DENSITY
        for each in (drawn.structures if drawn else ())
        if "lung" in each.name.lower()
    }
    found = read_case(plan, files, BodyOptions(densities=lungs)).body
    if not isinstance(found, Body):
        raise InputError(f"{plan.source.name}: {found.text}")
    body = VoxelBody(found.density.voxels, found.density.values)
    return body if found.couch else body.on_couch()


def write_course(case: TransitCase, linac: VirtualLinac, everyday: int, folder: Path) -> list[FractionTruth]:
    """The plan, its CT, a first fraction, the everyday ones and the trials. The first truth is the plan's."""
    plan, isocentre_mm = case.plan, case.plan.beams[0].isocentre_mm or (0, 0, 0)
    treatment = Treatment(_body_of(case), 1, bolus_mm=_BOLUS_MM * case.has_bolus)
    planned = treatment.body_with((), isocentre_mm)
    (folder / _CT).mkdir(parents=True)
    (folder / _IMAGES).mkdir()
    write_plan(folder / _PLAN, plan)
    write_ct(folder / _CT, _with_air_around(planned.ct()), plan)
    planned_gy = sum(each.isocentre_gy for each in deliver_fraction(linac, plan, planned))
    truths = [FractionTruth(trial="plan", shift_mm=(0, 0, 0), isocentre_gy=planned_gy)]
    trials = [EVERYDAY] * (1 + everyday) + [each for each in TRIALS if each != _NO_BOLUS or case.has_bolus]
    random = np.random.default_rng([14, case.seed])
    for day, trial in enumerate(trials, 1):
        percent, text = TRIALS.get(trial, (0, None))
        change, shift_mm = PatientChange.parse(text) if text else None, random.normal(0, SETUP_SD_MM, 3)
        if change and change.kind == "shift":
            shift_mm[random.integers(3)] += random.choice([-1, 1]) * change.value
            change = None
        body = (treatment.body_with([change], isocentre_mm) if change else planned).shifted(*shift_mm)
        given = replace(plan, beams=case.wrong_beams) if trial == WRONG_PLAN else plan
        faults = [Fault(kind="output", value=percent)] if percent else []
        faults += [Fault.parse(_LEAF_FAULTS[case.seed % len(_LEAF_FAULTS)])] * (trial == OF_LEAVES)
        gy = 0.0
        for each in deliver_fraction(
            linac, given, body, faults, day, random.normal(0, DAILY_OUTPUT_SD_PERCENT)
        ):
            image = _with_silent_header(each.image) if trial in (WRONG_PLAN, OF_LEAVES) else each.image
            write_image(folder / _IMAGES / f"RI.{day:03d}.{each.beam.number}.dcm", image)
            gy += each.isocentre_gy
        truths.append(FractionTruth(trial=trial, shift_mm=tuple(shift_mm), isocentre_gy=gy))
    return truths


def _with_air_around(ct: CtVolume) -> CtVolume:
    """A body that fills its CT to the edge would rightly be taken as cut off."""
    x_mm, y_mm = (
        mm[0] + (mm[1] - mm[0]) * np.arange(-_AIR_VOXELS, len(mm) + _AIR_VOXELS)
        for mm in ct.voxels.axes_mm[:2]
    )
    hu = np.pad(ct.hu, [(0, 0), *[(_AIR_VOXELS, _AIR_VOXELS)] * 2], constant_values=ct.hu.min())
    return CtVolume(Voxels(x_mm, y_mm, ct.voxels.z_mm), hu)


def _with_silent_header(image: PortalImage) -> PortalImage:
    """It still names the right plan, so that only the pixels can give the fault away."""
    silent = dict.fromkeys(("meterset_mu", "gantry_deg", "collimator_deg", "jaws_x_mm", "jaws_y_mm"))
    return replace(image, acquisition=replace(image.acquisition, meterset_trusted=False, **silent))  # type: ignore[arg-type]


def judged(name: str, folder: Path, machine: Path, truths: Sequence[FractionTruth]) -> Iterator[TransitTrial]:
    """As `transit` judges the files, without the CT and with it. The first fraction counts only with it."""
    bases: dict[Basis, list[Path]] = {"baseline": [], "prediction": [folder / _CT]}
    for basis, more in bases.items():
        results = transit([folder / _PLAN, folder / _IMAGES, *more], machine)
        reference = truths[basis == "baseline"]
        for result, truth in list(zip(results, truths[1:], strict=True))[basis == "baseline" :]:
            yield TransitTrial(
                case=name,
                basis=basis,
                trial=truth.trial,
                is_held=result.verdict != "pass",
                codes=tuple(sorted({c.code for c in result.checks if c.is_objection or c.name == "image"})),
                findings=tuple(finding for beam in result.beams for finding in beam.findings),
                isocentre=result.isocentre_dose,
                true_isocentre_percent=100 * (truth.isocentre_gy / reference.isocentre_gy - 1),
                true_shift_mm=tuple(np.subtract(truth.shift_mm, reference.shift_mm)),
            )


def _commission(installation: Installation, machines: Path) -> tuple[VirtualLinac, Path]:
    """The bare panel at its usual distance, and slabs where there is room for a patient."""
    ready, folder = installation.commissioned(machines), machines / installation.folder_name
    linac = replace(ready.linac, panel=with_room(ready.linac).panel)
    for quality in linac.qualities:
        if transit_model_for(ready.machine, quality, linac.panel.sid_mm).standing != "commissioned":
            commission_slabs(linac, quality, folder)
    return linac, folder


def _one_case(case: TransitCase, everyday: int, out: Path) -> list[TransitTrial]:
    linac, machine = _commission(case.installation, out / "machines")
    folder = out / "work" / case.name
    shutil.rmtree(folder, ignore_errors=True)
    try:
        return list(judged(case.name, folder, machine, write_course(case, linac, everyday, folder)))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def run_study(
    cases: Sequence[TransitCase], everyday: int, out: Path, executor: Executor, progress: Progress
) -> list[TransitTrial]:
    """Each course's trials are kept as it ends, so that a stopped run resumes."""
    rows, out = TypeAdapter(list[TransitTrial]), out.resolve()
    files = {case: out / "courses" / f"{case.seed}-{case.name}-{everyday}.json" for case in cases}
    left = {case: (case, everyday, out) for case, file in files.items() if not file.exists()}
    linacs = {case.installation: (case.installation, out / "machines") for case in left}
    for done in list(executor.run(_commission, linacs, "Commissioning the virtual linacs", progress)):
        done.result()
    for course in executor.run(_one_case, left, "Delivering and judging courses", progress):
        with staged_folder(out / "courses") as stage:
            (stage / files[course.key].name).write_bytes(rows.dump_json(course.result()))
    return [trial for file in files.values() for trial in rows.validate_json(file.read_bytes())]
