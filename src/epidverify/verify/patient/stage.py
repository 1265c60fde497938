"""From a plan's files to its dose in the patient and the checks of it, for `verify` and `recalculate`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.arrays import Mask
from epidverify.core.checks import Check, Outcome
from epidverify.core.criteria import PatientLimits
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.core.plan import Beam, Plan
from epidverify.core.progress import Progress, silent
from epidverify.core.structures import BodyOptions
from epidverify.core.volumes import DoseVolume, Voxels
from epidverify.machine.beam import BeamModel
from epidverify.patient.body import Body
from epidverify.patient.engine import BeamInPatient, dose_at
from epidverify.verify.patient import checks
from epidverify.verify.patient.case import PatientCase, read_case
from epidverify.verify.patient.checks import STRUCTURES, PlanningComparison
from epidverify.verify.patient.delivered import DeliveredBeam
from epidverify.verify.patient.files import DELIVERED_DOSE, PLANNING_DOSE, PatientFiles, Refusal, not_checked
from epidverify.verify.patient.histograms import structure_doses
from epidverify.verify.patient.maps import PatientMaps
from epidverify.verify.patient.point_doses import beam_dose_check, fractions_in
from epidverify.verify.patient.records import PatientDose, Prescription, Spread

ModelOf = Callable[[Beam], BeamModel]
# The body is cut off where an end holds this share of its largest section. Dose there counts from this share.
_CUT_SHARE, _AT_CUT_SHARE = 0.25, 0.5
_SPREADS = {
    "log": "went to the angles that the linac's log gives",
    "findings": "went to the angles that the fit's findings give, and the rest as the planned fluence does",
    "planned_fluence": "were spread as the planned fluence is, since an image does not show their angles",
}


@dataclass(frozen=True, eq=False)
class PatientOutcome:
    """Without a body there is no `dose`, and there are no `maps`."""

    checks: tuple[Check, ...]
    dose: PatientDose | None = None
    maps: PatientMaps | None = None


def patient_outcome(
    plan: Plan,
    files: PatientFiles,
    model_of: ModelOf,
    options: BodyOptions,
    limits: PatientLimits,
    deliveries: Mapping[int, DeliveredBeam] | None = None,
    progress: Progress = silent,
) -> PatientOutcome:
    """With `deliveries`, by beam number, the delivery is checked too. Bad input is `not_checked`."""
    case = read_case(plan, files, options)
    refusal = case.body if isinstance(case.body, Refusal) else None
    if isinstance(case.body, Body):
        try:
            outcome = _calculated(plan, case, case.body, model_of, limits, deliveries, progress)
        except EpidVerifyError as error:
            refusal = Refusal("not_calculated", str(error))
    if refusal:
        found = [not_checked(PLANNING_DOSE, _with_level(_first_cause(case.dose, refusal), case, plan))]
        outcome = PatientOutcome((*found, *[not_checked(DELIVERED_DOSE, refusal)] * (deliveries is not None)))
    if outcome.checks[0].outcome == Outcome.NOT_CHECKED and (
        at_points := beam_dose_check(plan, model_of, limits)
    ):
        return replace(outcome, checks=(*outcome.checks, at_points))
    return outcome


def _first_cause(dose: DoseVolume | Refusal, otherwise: Refusal) -> Refusal:
    return dose if isinstance(dose, Refusal) else otherwise


def _with_level(refusal: Refusal, case: PatientCase, plan: Plan) -> Refusal:
    """Even with no body, the plan's point doses show a dose whose tags contradict its level."""
    planned = plan.beams[0].fractions if plan.beams else None
    if (
        isinstance(case.dose, Refusal)
        or not planned
        or planned == 1
        or not (held := fractions_in(case.dose, plan))
    ):
        return refusal
    if case.summation != "PLAN" and checks.is_plausible(held / planned):
        level = f"all {planned} fractions"
    elif case.summation == "PLAN" and checks.is_plausible(held):
        level = f"one of the {planned} fractions"
    else:
        return refusal
    return replace(
        refusal, text=f"{refusal.text}. The dose is tagged {case.summation}, but has the level of {level}"
    )


def _calculated(
    plan: Plan,
    case: PatientCase,
    body: Body,
    model_of: ModelOf,
    limits: PatientLimits,
    deliveries: Mapping[int, DeliveredBeam] | None,
    progress: Progress,
) -> PatientOutcome:
    # Calculate the plan, and then its delivery if every beam has one.
    beams = _beams_in(plan, body, model_of)
    voxels = case.dose.voxels if isinstance(case.dose, DoseVolume) else body.density.voxels
    in_body = body.holds(voxels)
    doses = {"recalculated": _dose(beams, voxels, in_body, progress, "Calculating the plan in the patient")}
    if not doses["recalculated"].gy.any():
        raise InputError(
            f"no beam reaches {body.name} within the dose grid: check that the files belong together"
        )
    lacking = [beam.number for beam in plan.beams if beam.number not in (deliveries or {})]
    if deliveries and not lacking:
        given = [
            replace(b, beam=deliveries[b.beam.number].beam, extra=deliveries[b.beam.number].extra)
            for b in beams
        ]
        doses["delivered"] = _dose(
            given, voxels, in_body, progress, "Calculating the delivery in the patient"
        )

    # Compare.
    is_nominal = any(each.model.dose_is_nominal for each in beams)
    compared = _compared(plan, case, body, doses["recalculated"], is_nominal, limits)
    found = compared if isinstance(compared, PlanningComparison) else None
    if found:
        doses = {"planning": found.planning} | {key: dose.scaled(found.scale) for key, dose in doses.items()}
    drawn = case.drawn.structures if case.drawn else ()
    structures = structure_doses(drawn, doses, in_body)

    # Check.
    if isinstance(compared, Refusal):
        results = [not_checked(PLANNING_DOSE, compared)]
    else:
        results = list(checks.planning_checks(compared, structures, is_nominal, body.has_densities, limits))
    if deliveries is not None and lacking:
        text = f"there is no measured dose of beam {', '.join(map(str, lacking))}"
        results.append(not_checked(DELIVERED_DOSE, Refusal("beam_not_measured", text)))
    elif deliveries:
        check = checks.delivered_check(structures, is_nominal and not (found and found.scale != 1), limits)
        doubts = [f"beam {number} {each.lacks}" for number, each in deliveries.items() if each.lacks]
        if doubts and check.is_objection:
            check = check.model_copy(update={"text": f"{check.text}. That leaves out that {doubts[0]}"})
        elif doubts:
            check = not_checked(DELIVERED_DOSE, Refusal("not_in_image", doubts[0]))
        results.append(check)
    results += checks.coverage_checks(structures)
    for name, cause in case.drawn.unread if case.drawn else ():
        results.append(
            STRUCTURES.not_checked("unusable_structure", f"the structure {name} was left out: {cause}")
        )

    spread = {number: each.spread for number, each in (deliveries or {}).items() if "delivered" in doses}
    record = PatientDose(
        summary=tuple(check.text for check in results if check.outcome != Outcome.NOT_CHECKED),
        notes=tuple(_notes(plan, case, body, found, spread, doses["recalculated"])),
        files=tuple(case.used),
        body=body.name,
        has_ct=body.has_densities,
        fractions=tuple({b.fraction_group: b.fractions for b in plan.beams if b.fractions}.values()),
        prescriptions=tuple(Prescription(target=name, gy=gy) for name, gy in plan.planning.prescriptions),
        dose_is_nominal=is_nominal,
        scale=found.scale if found else 1.0,
        dose_ratio=found.ratio if found else None,
        pass_rate_percent=found.pass_rate_percent if found else None,
        mean_gamma=float(found.scored.mean()) if found else None,
        points=len(found.scored) if found else None,
        spread=spread,
        structures=structures,
    )
    return PatientOutcome(
        tuple(results), record, PatientMaps(doses, body.density, drawn, found.gamma if found else None)
    )


def _beams_in(plan: Plan, body: Body, model_of: ModelOf) -> list[BeamInPatient]:
    """All of the plan's beams, or an error: the dose of some of them is not the plan's."""
    for excluded in (beam for beam in plan.excluded if not beam.skipped):
        raise InputError(f"beam {excluded.number} cannot be calculated: {excluded.reason}")
    if not plan.beams:
        raise InputError("the plan has no treatment beam")
    for beam in (beam for beam in plan.beams if plan.planning.of(beam).is_couch_tilted):
        raise InputError(
            f"beam {beam.number} has a pitch, a roll or an eccentric couch angle, which is not supported"
        )
    if len({beam.fractions is None for beam in plan.beams}) > 1 or any(
        (b.fractions or 1) < 1 for b in plan.beams
    ):
        raise InputError(
            "the plan does not say how often each beam is given: export one fraction group at a time"
        )
    densities = {
        bolus: body.with_bolus(bolus) for bolus in {plan.planning.of(beam).bolus for beam in plan.beams}
    }
    return [
        BeamInPatient(beam, model_of(beam), densities[plan.planning.of(beam).bolus], beam.fractions or 1)
        for beam in plan.beams
    ]


def _dose(
    beams: Sequence[BeamInPatient], voxels: Voxels, in_body: Mask, progress: Progress, task: str
) -> DoseVolume:
    gy = np.zeros(voxels.shape, np.float32)
    gy[in_body] = dose_at(voxels.points_mm(in_body), beams, progress, task)
    return DoseVolume(voxels, gy)


def _compared(
    plan: Plan, case: PatientCase, body: Body, ours: DoseVolume, is_nominal: bool, limits: PatientLimits
) -> PlanningComparison | Refusal:
    fractions = plan.beams[0].fractions
    if isinstance(case.dose, Refusal):
        return case.dose
    if case.doubt:
        return case.doubt
    if fractions is None and case.summation != "FRACTION_SESSION":
        return Refusal("unknown_fractions", "the plan does not state one number of fractions for its beams")
    # With several fraction groups, no one number turns a fraction into the course.
    fractions = fractions if len({beam.fractions for beam in plan.beams}) == 1 else None
    region = body.holds(ours.voxels, checks.SKIN_MM)
    try:
        return checks.compare_with_planning(
            case.dose, case.summation, fractions or 1, ours, region, is_nominal, limits
        )
    except EpidVerifyError as error:
        return Refusal("unusable_dose", str(error))


def _notes(
    plan: Plan,
    case: PatientCase,
    body: Body,
    found: PlanningComparison | None,
    spread: Mapping[int, Spread],
    ours: DoseVolume,
) -> Iterator[str]:
    if found and found.contradiction:
        yield found.contradiction
    elif found and case.summation == "FRACTION_SESSION":
        yield "the planning system's dose is of one fraction, and was multiplied by the number of fractions"
    if found and found.scale != 1:
        yield f"Gy are nominal, so our doses were multiplied by {found.scale:.3f} to take the TPS's level"
    if plan.beams[0].fractions is None:
        yield "the number of fractions is unknown, so the doses are of one fraction"
    if case.doubt:
        yield f"the CT was not used: {case.doubt.text}"
    yield from case.notes
    used = frozenset[int]().union(*(plan.planning.of(beam).bolus for beam in plan.beams))
    for number, bolus in body.bolus.items():
        yield f"the bolus {bolus.name} " + (
            "is there for the beams that name it"
            if number in used
            else "is named by no beam, and was left out"
        )
    areas = body.inside.sum(axis=(1, 2))
    for end in np.flatnonzero(areas > 0)[[1, -2]] if np.count_nonzero(areas) > 1 else ():
        z_mm = body.density.voxels.z_mm[end]
        at_end = np.interp(z_mm, ours.voxels.z_mm, ours.gy.max(axis=(1, 2)), 0, 0)
        if areas[end] > _CUT_SHARE * areas.max() and at_end > _AT_CUT_SHARE * ours.gy.max():
            yield f"the high dose reaches the end of the scanned body at z = {z_mm:.0f} mm, with air beyond"
    for how, text in _SPREADS.items():
        if numbers := [str(number) for number, own in spread.items() if own == how]:
            yield f"the measured differences of arc {', '.join(numbers)} {text}"
    if spread:
        yield "the delivered dose takes every fraction to be like the measured one"
