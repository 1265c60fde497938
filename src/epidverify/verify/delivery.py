"""Judging one delivery of a beam: measure, fit, predict, and check."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from epidverify.compare.background import background_gy
from epidverify.compare.diagnosis.predictions import Predictions
from epidverify.core.checks import Check, Outcome
from epidverify.core.complexity import modulation_complexity
from epidverify.core.criteria import Criteria
from epidverify.core.errors import ComparisonError
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.match import Delivery, dose_of
from epidverify.match.header_check import COLLIMATOR, JAWS, MU, check_headers, trusted_mu
from epidverify.verify.bench import Bench, Measurement
from epidverify.verify.checks.commissioning import LEAVES_NOT_COMMISSIONED, commissioning_check
from epidverify.verify.checks.dose import comparison_checks, unplanned_findings
from epidverify.verify.checks.energy import energy_check
from epidverify.verify.checks.findings import FIT, finding_checks
from epidverify.verify.checks.gantry import GANTRY, as_delivered, gantry_checks
from epidverify.verify.diagnosis import Diagnosis, Known, diagnose
from epidverify.verify.drift import References
from epidverify.verify.maps import BeamMaps
from epidverify.verify.reference import ReferenceDoses
from epidverify.verify.result import Angles, BeamResult, Drift
from epidverify.verify.scoring import Basis
from epidverify.verify.second_opinion import second_opinion

_HEADER_NAMES = {MU.name: "MU", JAWS.name: "jaws", COLLIMATOR.name: "collimator", GANTRY.name: "gantry"}


@dataclass(frozen=True)
class Judge:
    """What every beam of a run is judged with. Without `detectable`, the smallest errors are not sought."""

    bench: Bench
    criteria: Criteria
    references: References | None = None
    reference_doses: ReferenceDoses | None = None
    detectable: bool = True


@dataclass(frozen=True, eq=False)
class BeamDoses:
    """The points of the measured and the analytic dose are among the predicted dose's.

    `background_gy` has been subtracted from both.
    """

    quality: BeamQuality
    predicted: Dose
    measured: Dose
    analytic: Dose
    measurements: tuple[Measurement, ...]
    drift: Drift | None
    background_gy: float


@dataclass(frozen=True, eq=False)
class JudgedDelivery:
    result: BeamResult
    maps: BeamMaps
    doses: BeamDoses
    diagnosis: Diagnosis


def judge_delivery(
    planned: Beam, delivery: Delivery, judge: Judge, predictions: Predictions | None = None
) -> JudgedDelivery:
    """Raises an EpidVerifyError if the images give no dose. A beam's deliveries may share `predictions`."""
    bench, criteria = judge.bench, judge.criteria
    beam = as_delivered(planned, delivery, criteria)
    doses = beam_doses(beam, delivery, judge)
    headers = [[image.acquisition for image in parts] for parts in delivery.positions]
    of_header = [
        *check_headers(beam, headers, criteria.tolerances),
        *gantry_checks(planned, delivery, criteria),
    ]
    energy = energy_check(beam, delivery, doses.quality, doses.analytic, bench)
    commissioning = commissioning_check(bench.machine.qualities[str(doses.quality)], beam)
    known = Known(
        delivered_mu=trusted_mu(headers[-1]) if len(set(map(trusted_mu, headers))) == 1 else None,
        energy=energy.outcome == Outcome.PASSED,
        leaves=commissioning.code != LEAVES_NOT_COMMISSIONED,
        model_holds=not (energy.objects or commissioning.objects),
    )
    diagnosis, of_fit = _fitted(beam, doses, known, judge, predictions)
    if diagnosis.shift_mm:
        doses = _without_shift(beam, doses, diagnosis.shift_mm, bench)

    reference = judge.reference_doses.for_beam(planned, doses.quality) if judge.reference_doses else None
    basis = Basis.of(doses.predicted, reference)
    comparison = basis.compare(doses.measured, doses.analytic, criteria)
    of_dose = comparison_checks(comparison, criteria, diagnosis.gap_effect_percent)
    if not known.leaves and beam.is_modulated:
        of_dose = [_on_typical_leaves(check) for check in of_dose]
    opinion = second_opinion(
        doses.measurements, basis.dose, basis.scorable(doses.analytic), criteria, diagnosis.gap_effect_percent
    )
    simulated = all(each.image.simulated for each in doses.measurements)
    of_reference = basis.checks(
        doses.measured, simulated, bench.machine.criteria, diagnosis.gap_effect_percent
    )
    result = BeamResult.of(
        [commissioning, energy, *of_fit, *of_dose, *of_reference, *opinion.checks, *of_header],
        **planned_fields(planned, delivery),
        **comparison.statistics.model_dump(exclude={"beyond_reference_mm2"}),
        converter=", ".join(dict.fromkeys(each.conversion.converter for each in doses.measurements)),
        learned_model=opinion.used,
        notes=(*opinion.notes, *_background_note(doses)),
        background_taken_out_gy=doses.background_gy,
        fit=diagnosis.fit,
        explained_percent=diagnosis.explained_percent,
        detectable=diagnosis.detectable,
        findings=[*diagnosis.findings, *unplanned_findings(comparison.unplanned)],
        shift_taken_out_mm=diagnosis.shift_mm,
        predicted_max_gy=float(doses.predicted.gy.max()),
        header_checked=_header_checked(of_header),
        model=bench.model_used(doses.quality),
        images=[measurement.image for measurement in doses.measurements],
        drift=doses.drift,
        reference=basis.used,
    )
    return JudgedDelivery(result, basis.maps(comparison), doses, diagnosis)


def planned_fields(beam: Beam, delivery: Delivery | None) -> dict[str, object]:
    """The fields of a result that need no dose."""
    header = delivery.images[-1].acquisition if delivery else None
    angles = {
        name: Angles(
            planned_start_deg=track_deg[0] % 360,
            planned_end_deg=track_deg[-1] % 360,
            delivered_deg=stated_deg,
        )
        for name, track_deg, stated_deg in (
            ("gantry", beam.gantry_deg, header.gantry_deg if header else None),
            ("collimator", beam.collimator_deg, header.collimator_deg if header else None),
        )
    }
    return angles | {
        "number": beam.number,
        "name": beam.name,
        "planned_mu": beam.meterset_mu,
        "planned_quality": str(beam.quality),
        "planned_machine_name": beam.machine_name,
        "modulation_complexity": modulation_complexity(beam),
    }


def beam_doses(beam: Beam, delivery: Delivery, judge: Judge) -> BeamDoses:
    bench = judge.bench
    quality = bench.quality_of(beam, delivery.images)
    drift = judge.references.drift_for(delivery.images[-1], quality) if judge.references else None
    measurements = {image: bench.measure(image, quality, beam) for image in delivery.images}

    def whole(part_of: Callable[[Measurement], Dose]) -> Dose:
        dose = dose_of(delivery, lambda image: part_of(measurements[image]))
        return replace(dose, gy=dose.gy * drift.factor) if drift else dose

    measured, analytic = whole(lambda part: part.dose), whole(lambda part: part.analytic)
    predicted = bench.predict(beam, quality, measured.grid)
    open_field_gy = beam.meterset_mu * bench.machine.qualities[str(quality)].beam.gy_per_fluence_mu
    if level_gy := background_gy(predicted, analytic, open_field_gy):
        measured, analytic = (replace(dose, gy=dose.gy - level_gy) for dose in (measured, analytic))
    return BeamDoses(quality, predicted, measured, analytic, tuple(measurements.values()), drift, level_gy)


def _fitted(
    beam: Beam, doses: BeamDoses, known: Known, judge: Judge, predictions: Predictions | None
) -> tuple[Diagnosis, list[Check]]:
    """Without a fit, a beam keeps its gamma but cannot pass.

    The fit takes the analytic dose: its sigmas were found with it, and no training has shaped it.
    """
    try:
        scene = judge.bench.scene(beam, doses.quality, doses.predicted, doses.analytic, predictions)
        diagnosis = diagnose(
            scene, judge.bench.spread(doses.quality), judge.criteria, known, judge.detectable
        )
    except ComparisonError as error:
        return Diagnosis(), [FIT.review("not_fitted", str(error), "move the panel under the field")]
    if not known.model_holds:
        text = "no cause was sought, since the prediction itself may be wrong"
        return diagnosis, [FIT.not_checked("model_in_doubt", text)]
    return diagnosis, finding_checks(diagnosis.findings)


def _without_shift(beam: Beam, doses: BeamDoses, shift_mm: tuple[float, float], bench: Bench) -> BeamDoses:
    measured, analytic = (
        dose.shifted(-shift_mm[0], -shift_mm[1]) for dose in (doses.measured, doses.analytic)
    )
    predicted = bench.predict(beam, doses.quality, measured.grid)
    return replace(doses, predicted=predicted, measured=measured, analytic=analytic)


def _on_typical_leaves(check: Check) -> Check:
    """With leaves that were never commissioned, a poor gamma is no proof of a wrong delivery."""
    if not check.objects:
        return check
    step = "commission the leaves before you judge the delivery by this"
    return check.model_copy(update={"outcome": Outcome.REVIEW, "next_step": step})


def _background_note(doses: BeamDoses) -> list[str]:
    percent = 100 * doses.background_gy / float(doses.predicted.gy.max())
    return [f"an even background of {percent:+.2f} % of the maximum was taken out"] if percent else []


def _header_checked(checks: list[Check]) -> tuple[str, ...]:
    compared = {check.name for check in checks if check.outcome != Outcome.NOT_CHECKED}
    return tuple(shown for name, shown in _HEADER_NAMES.items() if name in compared)
