"""Is the planning system's dose right, and what does the delivery do to the patient's dose?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from epidverify.compare.gamma_volume import gamma_of_volumes
from epidverify.core.arrays import Floats, Mask
from epidverify.core.checks import Check, CheckKind, Value
from epidverify.core.criteria import PatientLimits
from epidverify.core.errors import ComparisonError
from epidverify.core.volumes import DoseVolume
from epidverify.predict.generic import PLAUSIBLE_OVER_NOMINAL
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.patient.files import DELIVERED_DOSE, PLANNING_DOSE
from epidverify.verify.patient.histograms import target_names
from epidverify.verify.patient.records import StructureDoses

# A linac that is calibrated at the isocentre gives up to 7 % less than the nominal dose, and none gives less.
_LEAST_OVER_NOMINAL = 0.85
DOSE_LEVEL, STRUCTURES = CheckKind("planning_dose_level"), CheckKind("structures")
# No engine is sure of the build-up, so gamma is scored from this far inside the skin.
SKIN_MM = 5.0
# The two doses' levels are compared above this share of the maximum.
_LEVEL_SHARE = 0.5
_ORGAN_KINDS = ("ORGAN", "OAR", "AVOIDANCE", "")
# A target at the skin may reach a little way into the air.
_COVERED_PERCENT = 80.0
_FIND_OUT = "find the cause before treatment"


@dataclass(frozen=True, eq=False)
class PlanningComparison:
    """`planning` is for the whole course, and `ratio` is our level over its. Ours was multiplied by `scale`.

    `contradiction` says how the file's tags disagree with its level. Unless that `is_ambiguous`, DICOM
    allows the reading that was taken.
    """

    planning: DoseVolume
    ratio: float
    scale: float
    gamma: Floats
    contradiction: str
    is_ambiguous: bool

    @property
    def scored(self) -> Floats:
        return self.gamma[~np.isnan(self.gamma)]

    @property
    def pass_rate_percent(self) -> float:
        return 100 * float((self.scored <= 1).mean())


def is_plausible(ratio: float) -> bool:
    """Whether a calibration can explain nominal Gy that are this many times the true ones."""
    return _LEAST_OVER_NOMINAL <= 1 / max(ratio, 1e-9) <= PLAUSIBLE_OVER_NOMINAL[1]


def compare_with_planning(
    stored: DoseVolume,
    summation: str,
    fractions: int,
    ours: DoseVolume,
    region: Mask,
    is_nominal: bool,
    limits: PatientLimits,
) -> PlanningComparison:
    """`ours` is for the whole course, on the stored dose's voxels."""
    top_gy = float(stored.gy.max(where=region, initial=0))
    if top_gy <= 0:
        raise ComparisonError(
            "the planning system's dose is 0 throughout the body: export the calculated dose"
        )
    high = region & (stored.gy >= _LEVEL_SHARE * top_gy)
    ratio = float(ours.gy[high].sum(dtype=float) / stored.gy[high].sum(dtype=float))
    by_tags, other = (fractions, 1) if summation == "FRACTION_SESSION" else (1, fractions)
    is_ambiguous = not is_plausible(ratio / by_tags) and is_plausible(ratio / other)
    times = other if is_ambiguous else by_tags
    contradiction = ""
    if is_ambiguous or (summation == "FRACTION" and fractions > 1 and is_plausible(ratio)):
        level = f"all {fractions} fractions" if times == 1 else f"one of the {fractions} fractions"
        contradiction = (
            f"the dose is tagged {summation}, but has the level of {level}, and was compared as that"
        )
    planning, ratio = stored.scaled(times), ratio / times
    scale = 1 / ratio if is_nominal and is_plausible(ratio) else 1.0
    evaluated = ours.scaled(scale)
    # Dose where the planning system shows next to none counts too.
    unplanned = evaluated.gy > 2 * limits.threshold_percent / 100 * top_gy * times
    gamma = gamma_of_volumes(planning, evaluated, limits.gamma, region, also_score=unplanned)
    return PlanningComparison(planning, ratio, scale, gamma, contradiction, is_ambiguous)


def planning_checks(
    found: PlanningComparison,
    structures: Sequence[StructureDoses],
    is_nominal: bool,
    has_densities: bool,
    limits: PatientLimits,
) -> Iterator[Check]:
    percents = {
        each.name: _percent(each.recalculated.mean_gy, each.planning.mean_gy)
        for each in structures
        if each.is_target and each.recalculated and each.planning
    }
    target = max(percents, key=lambda name: abs(percents[name]))
    rate = found.pass_rate_percent
    values: dict[str, Value] = {
        "pass_rate_percent": rate,
        "dose_ratio": found.ratio,
        "target": target,
        "target_mean_percent": percents[target],
    }
    in_target = f"the mean dose of {target} is {_higher(percents[target])}"
    criteria = f"{limits.dose_percent:g} %/{limits.distance_mm:g} mm"
    figures = f"{rate_text(rate)} % of points pass at {criteria}, and {in_target}"
    step = _FIND_OUT if has_densities else f"give the CT, or densities for lung and bone, or else {_FIND_OUT}"
    if found.is_ambiguous:
        step = "check the plan's MU and its number of fractions, and how the dose was exported"
        yield PLANNING_DOSE.review("level_contradicts_tags", found.contradiction, step, **values)
    elif not is_plausible(found.ratio):
        text = f"the plan's beams give {found.ratio:.2f} times the planning system's dose"
        step = "check the plan's MU and its number of fractions against the approved plan"
        yield PLANNING_DOSE.review("level_differs", text, step, **values)
    elif rate < limits.pass_percent or abs(percents[target]) >= limits.target_mean_percent:
        code = "low_pass_rate" if rate < limits.pass_percent else "target_differs"
        text = (
            f"the recalculated dose differs from the planning system's{' in shape' * is_nominal}: {figures}"
        )
        yield PLANNING_DOSE.review(code, text, step, **values)
    elif is_nominal:
        text = f"the recalculated dose has the planning system's shape: {figures}, after one scale factor"
        yield PLANNING_DOSE.passed("shape_agrees", text, **values)
    else:
        text = f"the recalculated dose agrees with the planning system's: {figures}"
        yield PLANNING_DOSE.passed("agrees", text, **values)
    if is_nominal and is_plausible(found.ratio):
        text = (
            "with nominal Gy only the shape of the planning system's dose can be judged, and not its level "
            f"(the recalculated dose is {found.ratio:.3f} times as high)"
        )
        yield DOSE_LEVEL.not_checked(
            "nominal_gy", text, "commission a reference dose", dose_ratio=found.ratio
        )


def delivered_check(structures: Sequence[StructureDoses], is_nominal: bool, limits: PatientLimits) -> Check:
    """Both doses are ours, so the engine's own errors cancel. `is_nominal` is of the Gy that are shown."""
    changes: dict[tuple[str, Literal["mean", "D95"]], float] = {}
    rises_gy: dict[tuple[str, Literal["maximum", "mean"]], float] = {}
    target_gy = 1e-9
    for each in structures:
        if each.delivered and each.recalculated and each.is_target:
            changes[each.name, "mean"] = _percent(each.delivered.mean_gy, each.recalculated.mean_gy)
            changes[each.name, "D95"] = _percent(each.delivered.d95_gy, each.recalculated.d95_gy)
            target_gy = max(target_gy, each.recalculated.mean_gy)
        elif each.delivered and each.recalculated:
            # Every other structure counts, the body too: planning systems type organs in many ways.
            rises_gy[each.name, "maximum"] = each.delivered.max_gy - each.recalculated.max_gy
            rises_gy[each.name, "mean"] = each.delivered.mean_gy - each.recalculated.mean_gy
    target, measure = max(changes, key=lambda key: abs(changes[key]))
    rising = sorted(rises_gy, key=lambda key: -rises_gy[key])
    too_high = [key for key in rising if 100 * rises_gy[key] / target_gy >= limits.organ_percent]
    organs = {each.name for each in structures if each.kind in _ORGAN_KINDS}
    notable = too_high + [key for key in rising if key[0] in organs and key[1] == "maximum"]
    # The largest rise of all comes first, and then the largest among the usual organs.
    usual = {each.name for each in structures if each.is_usual_organ}
    others = (key for key in notable if key[0] != notable[0][0])
    shown = notable[:1] + sorted(others, key=lambda key: (key not in too_high, key[0] not in usual))[:1]
    unit = "nominal Gy" if is_nominal else "Gy"
    parts = [
        f"{target} {measure} is {_higher(changes[target, measure])} than planned",
        *(f"{' '.join(key)} {format(rises_gy[key], '+z.1f').replace('-', '−')} {unit}" for key in shown),
    ]
    values: dict[str, Value] = {
        "target": target,
        "mean_percent": changes[target, "mean"],
        "d95_percent": changes[target, "D95"],
    }
    if rising:
        values |= {"organ": rising[0][0], "organ_percent": 100 * rises_gy[rising[0]] / target_gy}
    text = "as delivered, " + "; ".join(parts)
    has_moved = abs(changes[target, measure]) >= limits.delivery_percent
    if has_moved or too_high:
        step = "decide with the oncologist whether the patient can be treated so"
        return DELIVERED_DOSE.review("target_moved" if has_moved else "organ_rose", text, step, **values)
    return DELIVERED_DOSE.passed("as_planned", text, **values)


def coverage_checks(structures: Sequence[StructureDoses]) -> Iterator[Check]:
    """The other checks speak of a target by its name, though they saw only what the dose grid holds of it."""
    targets = target_names(structures)
    for each in structures:
        if each.name in targets and each.covered_percent < _COVERED_PERCENT:
            text = (
                f"{100 - each.covered_percent:.0f} % of {each.name} lies outside the body or the dose grid, "
                "and was not checked"
            )
            yield STRUCTURES.not_checked(
                "target_not_covered", text, target=each.name, covered_percent=each.covered_percent
            )


def _percent(gy: float, planned_gy: float) -> float:
    """A dose that should be next to nothing is off by no more than 1000 %."""
    return 100 * (gy - planned_gy) / max(planned_gy, gy / 11, 1e-9)


def _higher(percent: float) -> str:
    return f"{abs(percent):.1f} % {'higher' if percent >= 0 else 'lower'}"
