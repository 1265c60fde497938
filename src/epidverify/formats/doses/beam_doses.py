"""Files that may each hold one beam's dose from outside: a planning system's, or an array's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.source import SourceFile
from epidverify.formats.dicom import Unusable, named, reading
from epidverify.formats.discovery import Inventory
from epidverify.formats.doses.phantom import (
    DEPTH_MM,
    Setup,
    StatedSetup,
    check_setup,
    phantom_plane,
    settled_setup,
)
from epidverify.formats.doses.read import StoredDose, dose_of_one_delivery
from epidverify.formats.files import InputFile
from epidverify.formats.text_doses.dose import GRAY, TextDose
from epidverify.formats.text_doses.read import read_text_dose

_COARSEST_MM = 5.0
_LEVEL_DEG = 1.0
_EACH_BEAM = "export a dose for each beam"


@dataclass(frozen=True, eq=False)
class BeamDose:
    """One fraction in Gy, in the gantry frame. `gy_per_unit` is the user's factor, where it was needed."""

    readings: Readings
    setup: Setup
    fractions: int = 1
    gy_per_unit: float | None = None


@dataclass(frozen=True, eq=False)
class DoseFile:
    """What a file says of its beam. `beam` is from the plan that it was calculated for, if that was found.

    `load` takes the beam's distance from source to axis, and raises InputError for another geometry.
    `copies` names the other files with the same bytes.
    """

    source: SourceFile
    kind: str
    load: Callable[[float], BeamDose]
    is_array: bool = False
    simulated: bool = False
    patient_id: str = ""
    energy_mv: float | None = None
    plan_uid: str | None = None
    beam_number: int | None = None
    beam: Beam | None = None
    copies: tuple[str, ...] = ()


@dataclass(frozen=True)
class UnusableDose:
    """`reason` does not repeat the name."""

    name: str
    reason: str
    patient_id: str = ""

    @classmethod
    def of(cls, name: str, error: InputError, patient_id: str = "") -> "UnusableDose":
        return cls(name, str(error).removeprefix(f"{name}: "), patient_id)


def dose_files(
    inventory: Inventory, stated: StatedSetup, other_plans: Mapping[Plan, InputFile]
) -> tuple[list[DoseFile], list[UnusableDose]]:
    """A dose's plan is sought beside it, and then among `other_plans`. A copy of a file counts once."""
    files: dict[str, DoseFile] = {}
    unusable = [
        UnusableDose(problem.name, problem.reason, problem.patient_id or "")
        for problem in inventory.problems
        if problem.kind in ("dose", "plan", "unknown")
    ]
    for stored in inventory.doses:
        facts = stored.facts
        try:
            with reading(facts.source.name):
                files[facts.source.sha256] = _rt_dose(stored, stated, inventory.plan_files, other_plans)
        except InputError as error:
            unusable.append(UnusableDose.of(facts.source.name, error, facts.patient.id))
    for file in inventory.text_doses:
        try:
            found = read_text_dose(file)
            first = files.get(key := found.source.sha256)
            files[key] = (
                replace(first, copies=(*first.copies, file.name)) if first else _text_file(found, stated)
            )
        except InputError as error:
            unusable.append(UnusableDose.of(file.name, error))
    return list(files.values()), unusable


def _text_file(found: TextDose, stated: StatedSetup) -> DoseFile:
    load = partial(_load_text, found, stated)
    return DoseFile(
        found.source, found.device, load, found.is_array, found.simulated, found.patient_id, found.energy_mv
    )


def _calculated(dose: Dose) -> Readings:
    if (spacing_mm := max(dose.grid.dx_mm, dose.grid.dy_mm)) > _COARSEST_MM:
        raise Unusable(f"its points are {spacing_mm:g} mm apart: export it at {_COARSEST_MM:g} mm or finer")
    return Readings(dose, min(dose.grid.dx_mm, dose.grid.dy_mm))


def _rt_dose(stored: StoredDose, stated: StatedSetup, *plan_sets: Mapping[Plan, InputFile]) -> DoseFile:
    facts = stored.facts
    # What epidverify writes is in the gantry frame already, whatever its beam's angles.
    is_own = facts.manufacturer == "epidverify" and facts.frames == 1
    if facts.units != "GY":
        raise Unusable(f"the dose is {facts.units[:20]}: export it in Gy")
    if facts.dose_type not in ("PHYSICAL", ""):
        raise Unusable(f"{named('DoseType')} is {facts.dose_type[:20]}: export the physical dose")
    if is_own and facts.comment.startswith(("Measured,", "Simulated,")):
        raise Unusable("it was converted from a portal image, so it cannot check one: remove it")
    if is_own and "nominal Gy" in facts.comment:
        raise Unusable("its Gy are nominal: predict it with a machine that has a reference dose")
    plan, plan_file = _plan_of(facts.plan_uid, plan_sets)
    beam = _beam_of(stored, plan) if plan else None
    if plan is None and not (is_own and facts.summation == "BEAM_SESSION" and len(facts.beam_numbers) < 2):
        raise Unusable(
            "the plan that it was calculated for is not among the files, so its beam, isocentre and angles "
            "are unknown: export that plan beside it"
        )

    load = partial(_load_rt_dose, stored, stated, is_own, plan, plan_file, beam)
    return DoseFile(
        facts.source,
        "RT Dose plane" if facts.frames == 1 else "RT Dose volume",
        load,
        simulated=is_own and facts.comment.startswith("SIMULATED"),
        patient_id=facts.patient.id,
        plan_uid=facts.plan_uid,
        beam_number=beam.number if beam else next(iter(facts.beam_numbers), None),
        beam=beam,
    )


def _own_setup(comment: str, stated: StatedSetup, sad_mm: float) -> Setup:
    settle = partial(settled_setup, stated=stated)
    setup = settle(sad_mm - DEPTH_MM, DEPTH_MM) if f" {DEPTH_MM:g} mm deep" in comment else settle(None, None)
    check_setup(setup, sad_mm)
    return setup


def _plan_of(
    uid: str | None, plan_sets: tuple[Mapping[Plan, InputFile], ...]
) -> tuple[Plan, InputFile] | tuple[None, None]:
    for plans in plan_sets:
        own = [plan for plan in plans if plan.uid == uid]
        if len(own) > 1:
            raise Unusable(
                f"{own[0].source.name} and {own[1].source.name} differ, and both have the UID of its plan: "
                "remove one"
            )
        if own:
            return own[0], plans[own[0]]
    return None, None


def _beam_of(stored: StoredDose, plan: Plan) -> Beam:
    facts = stored.facts
    treating = [beam.number for beam in plan.beams] + [b.number for b in plan.excluded if not b.skipped]
    summed = facts.beam_numbers if facts.summation.startswith("BEAM") else treating
    if not facts.summation or not summed:
        raise Unusable(f"it does not say which beams it sums: {_EACH_BEAM}")
    if len(summed) > 1:
        raise Unusable(f"it is the sum of {len(summed)} beams: {_EACH_BEAM}")
    for beam in plan.beams:
        if beam.number == summed[0]:
            return beam
    raise Unusable(f"its beam {summed[0]} is not a supported beam of {plan.source.name}: remove it")


def _load_text(found: TextDose, stated: StatedSetup, sad_mm: float) -> BeamDose:
    with reading(found.source.name):
        if found.view != "coronal":
            raise Unusable(f"its plane is {found.view}: export the coronal one through the isocentre")
        if abs(((found.gantry_deg or 0) + 180) % 360 - 180) > _LEVEL_DEG:
            raise Unusable(f"it was measured with the gantry at {found.gantry_deg:g}°: measure it at 0°")
        readings = found.in_gray(stated.gy_per_unit)
        setup = settled_setup(found.ssd_mm, found.depth_mm, stated)
        check_setup(setup, sad_mm)
        readings = readings if found.is_array else _calculated(readings.dose)
    return BeamDose(readings, setup, gy_per_unit=None if found.unit == GRAY else stated.gy_per_unit)


def _load_rt_dose(
    stored: StoredDose,
    stated: StatedSetup,
    is_own: bool,
    plan: Plan | None,
    plan_file: InputFile | None,
    beam: Beam | None,
    sad_mm: float,
) -> BeamDose:
    facts = stored.facts
    with reading(facts.source.name):
        plane = stored.load() if is_own else None
        if plane and (plane.cut.axis, plane.cut.position_mm) == ("y", 0):
            dose = dose_of_one_delivery(plane, plan, beam) if plan and beam else plane.dose
            setup = _own_setup(facts.comment, stated, sad_mm)
        elif plan and plan_file and beam:
            dose, setup = phantom_plane(stored, plan, plan_file, beam, stated)
        else:
            raise Unusable("its plane does not pass through the isocentre: write it again")
        fractions = beam.fractions if beam and not facts.summation.endswith("_SESSION") else 1
        return BeamDose(_calculated(dose), setup, fractions or 1)
