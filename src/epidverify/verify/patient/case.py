"""Reading one plan's dose, structures and CT. What is wrong with one of them leaves the others usable."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, Plan
from epidverify.core.structures import BodyOptions, StructureSet
from epidverify.core.volumes import CtVolume, DoseVolume, edges_of, values_at
from epidverify.formats.files import InputFile
from epidverify.formats.patients.ct import read_ct
from epidverify.formats.patients.structures import read_structure_set
from epidverify.match.belonging import same_patient
from epidverify.patient.body import Body, body_in_ct, body_in_dose, body_of
from epidverify.patient.geometry import BeamView
from epidverify.verify.patient.files import NO_BODY, PatientFiles, Refusal, names_of
from epidverify.verify.patient.histograms import check_targets_inside
from epidverify.verify.patient.records import PatientFile

# The skin is this well known from a dose's voxels. A planning system's own may differ by a mask or a couch.
_OUTLINE_MM, _SKIN_MM = 5.0, 10.0
# The planning system's dose counts from this share of its maximum, and this far beyond the CT.
_DOSE_SHARE, _BEYOND_CT_MM = 0.2, 5.0


@dataclass
class PatientCase:
    """`doubt` says why the body may not be the one that the planning system had."""

    dose: DoseVolume | Refusal
    summation: str = ""
    drawn: StructureSet | None = None
    body: Body | Refusal = NO_BODY
    doubt: Refusal | None = None
    used: list[PatientFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_case(plan: Plan, files: PatientFiles, options: BodyOptions) -> PatientCase:
    case = _with_dose(files)
    if isinstance(files.structures, InputFile):
        try:
            case.drawn = drawn = read_structure_set(files.structures)
            case.used.append(
                PatientFile(role="structures", file=drawn.source.name, sha256=drawn.source.sha256)
            )
        except InputError as error:
            case.body = Refusal("unusable_structures", str(error))
            return case
    elif files.structures:
        case.body = files.structures
        return case
    try:
        case.body = _body(plan, files, case, options)
    except InputError as error:
        case.body = Refusal("no_body", str(error))
    if isinstance(case.body, Body):
        case.notes += [*case.body.notes, *_entry_notes(plan, case.body)]
    return case


def _with_dose(files: PatientFiles) -> PatientCase:
    if isinstance(files.doses, Refusal):
        return PatientCase(files.doses)
    total: DoseVolume | None = None
    for stored in files.doses:
        facts = stored.facts
        if facts.dose_type not in ("PHYSICAL", ""):
            text = f"{facts.source.name} holds {facts.dose_type} dose: export the physical dose"
            return PatientCase(Refusal("unusable_dose", text))
        try:
            dose = stored.load_volume()
        except InputError as error:
            return PatientCase(Refusal("unusable_dose", str(error)))
        if total is None:
            total = dose
        elif not dose.voxels.is_like(total.voxels) or not (
            files.doses_add_up or np.allclose(dose.gy, total.gy, rtol=0, atol=1e-3 * total.gy.max())
        ):
            text = f"{names_of(files.doses)} are different doses of this plan: keep the approved one"
            return PatientCase(Refusal("several_doses", text))
        elif files.doses_add_up:
            total = DoseVolume(total.voxels, total.gy + dose.gy)
    sources = (stored.facts.source for stored in files.doses)
    return PatientCase(
        total or Refusal("unusable_dose", "there is no dose"),
        "PLAN" if files.doses_add_up else files.doses[0].facts.summation,
        used=[PatientFile(role="dose", file=source.name, sha256=source.sha256) for source in sources],
        notes=["the planning system's dose is the sum of its beams' doses"] * files.doses_add_up,
    )


def _body(plan: Plan, files: PatientFiles, case: PatientCase, options: BodyOptions) -> Body | Refusal:
    """With a CT that cannot be used, the contours still give a body of water, which is then in doubt."""
    if case.drawn:
        # What is wrong with the structures or the options must not be blamed on the CT.
        in_water = body_of(case.drawn, None, options)
        check_targets_inside(case.drawn.structures, in_water)
    elif options.body or options.densities:
        return Refusal("no_body", "a structure was named, but there is no structure set: export it too")
    case.doubt = files.ct if isinstance(files.ct, Refusal) else None
    if files.ct and not isinstance(files.ct, Refusal):
        try:
            ct = read_ct(files.ct, case.drawn)
            if not same_patient(ct.patient.id, plan.patient.id):
                raise InputError(f"the CT of {ct.source.name} is of another patient ({ct.patient.id})")
            if not case.drawn and isinstance(case.dose, DoseVolume):
                _check_length(ct.volume, case.dose)
            body = body_of(case.drawn, ct.volume, options) if case.drawn else body_in_ct(ct.volume, options)
            case.used.append(PatientFile(role="ct", file=ct.source.name, sha256=ct.source.sha256))
            return body
        except InputError as error:
            case.doubt = Refusal("unusable_ct", str(error))
    if case.drawn:
        return in_water
    if case.doubt:
        return case.doubt
    outline = body_in_dose(case.dose) if isinstance(case.dose, DoseVolume) else None
    # A dose may be 0 for other reasons, so the plan's own distances to the skin must bear the outline out.
    misses_mm = list(_skin_misses_mm(plan, outline).values()) if outline else []
    return outline if outline and misses_mm and np.abs(misses_mm).max() <= _OUTLINE_MM else NO_BODY


def _check_length(ct: CtVolume, dose: DoseVolume) -> None:
    low_mm, high_mm = edges_of(ct.voxels.z_mm)[[0, -1]]
    treated_mm = dose.voxels.z_mm[dose.gy.max(axis=(1, 2)) >= _DOSE_SHARE * dose.gy.max()]
    if treated_mm[0] < low_mm - _BEYOND_CT_MM or treated_mm[-1] > high_mm + _BEYOND_CT_MM:
        raise InputError(
            f"the CT runs from z = {low_mm:g} to {high_mm:g} mm, but the dose from {treated_mm[0]:g} to "
            f"{treated_mm[-1]:g} mm: export the whole series"
        )


def _skin_mm(beam: Beam, body: Body) -> float:
    """From the source to the body along the axis, at the first control point. Infinite if it misses."""
    view, distances_mm = BeamView.of(beam, beam.gantry_deg[0]), np.arange(0.3, 1.5, 0.0005) * beam.sad_mm
    inside = values_at(
        body.inside, body.density.voxels, view.source_mm + distances_mm[:, None] * view.axes[2]
    )
    return float(distances_mm.min(where=inside >= 0.5, initial=np.inf))


def _skin_misses_mm(plan: Plan, body: Body) -> dict[int, float]:
    """By beam, how much further from the source the skin is than the plan says."""
    stated_mm = {beam: plan.planning.of(beam).ssd_mm for beam in plan.beams}
    return {beam.number: _skin_mm(beam, body) - mm for beam, mm in stated_mm.items() if mm}


def _entry_notes(plan: Plan, body: Body) -> Iterator[str]:
    try:
        misses_mm = _skin_misses_mm(plan, body)
    except InputError:  # The calculation meets it again, and reports it.
        return
    with_bolus = {beam.number for beam in plan.beams if plan.planning.of(beam).bolus}
    for number, mm in misses_mm.items():
        if _SKIN_MM < abs(mm) < np.inf and number not in with_bolus:
            yield f"beam {number} meets {body.name} {abs(mm):.0f} mm from where the plan's SSD puts the skin"
