"""Judging one beam."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from epidverify.core.complexity import modulation_complexity
from epidverify.core.criteria import Criteria, Objection, Verdict
from epidverify.core.errors import ComparisonError, EpidVerifyError
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.match import BeamImages, BeamMatch, dose_of
from epidverify.match.header_check import check_headers
from epidverify.verify.bench import Bench, Measurement, image_file
from epidverify.verify.diagnosis import Diagnosis, diagnose
from epidverify.verify.drift import References
from epidverify.verify.maps import BeamMaps
from epidverify.verify.reference import ReferenceDoses
from epidverify.verify.result import BeamResult, Drift
from epidverify.verify.rules import (
    decide,
    finding_objections,
    gamma_objections,
    patch_objections,
    unplanned_findings,
)
from epidverify.verify.scoring import Basis
from epidverify.verify.second_opinion import second_opinion


@dataclass(frozen=True)
class Judge:
    """What every beam of a run is judged with."""

    bench: Bench
    criteria: Criteria
    references: References | None = None
    reference_doses: ReferenceDoses | None = None


@dataclass(frozen=True, eq=False)
class BeamDoses:
    """The points of the measured and the analytic dose are among the predicted dose's."""

    quality: BeamQuality
    predicted: Dose
    measured: Dose
    analytic: Dose
    measurements: tuple[Measurement, ...]
    drift: Drift | None


def judge_beam(match: BeamMatch, judge: Judge) -> tuple[BeamResult, BeamMaps | None]:
    """Whatever is wrong with this beam's input makes it `not_evaluated`, and leaves the other beams alone."""
    beam = match.beam
    unjudged = BeamResult(
        number=beam.number,
        name=beam.name,
        verdict=Verdict.NOT_EVALUATED,
        reasons=(match.reason or "no image of this beam was found",),
        notes=match.notes,
        planned_mu=beam.meterset_mu,
        planned_machine_name=beam.machine_name,
        modulation_complexity=modulation_complexity(beam),
        match_method=match.method,
        match_margin=match.margin,
        earlier_images=tuple(image_file(i.acquisition) for earlier in match.earlier for i in earlier.images),
    )
    if match.latest is None:
        return unjudged, None
    try:
        return _judged(unjudged, match, match.latest, judge)
    except EpidVerifyError as error:
        return unjudged.model_copy(update={"reasons": (str(error), *match.doubts)}), None


def _judged(
    unjudged: BeamResult, match: BeamMatch, delivery: BeamImages, judge: Judge
) -> tuple[BeamResult, BeamMaps]:
    beam, criteria = match.beam, judge.criteria
    doses = beam_doses(beam, delivery, judge)
    reference = judge.reference_doses.for_beam(beam, doses.quality) if judge.reference_doses else None
    basis, simulated = (
        Basis.of(doses.predicted, reference),
        all(m.image.simulated for m in doses.measurements),
    )
    comparison = basis.compare(doses.measured, doses.analytic, criteria.gamma)
    headers = [[image.acquisition for image in parts] for parts in delivery.positions]
    header = check_headers(beam, headers, criteria.tolerances)
    opinion = second_opinion(doses.measurements, basis.dose, basis.scorable(doses.analytic), criteria)
    diagnosis, unfitted = _diagnosis(beam, doses, judge)
    findings = [*diagnosis.findings, *unplanned_findings(comparison.unplanned)]
    verdict, reasons = decide(
        [
            *gamma_objections(comparison.statistics, criteria),
            *finding_objections(findings),
            *patch_objections(comparison.gamma),
            *unfitted,
            *basis.objections(doses.measured, simulated, judge.bench.machine.criteria),
            *opinion.objections,
            *header.objections,
            *(Objection(Verdict.REVIEW, doubt) for doubt in match.doubts),
        ]
    )
    judged = {
        **comparison.statistics.model_dump(exclude={"beyond_reference_mm2"}),
        "verdict": verdict,
        "reasons": reasons,
        "converter": ", ".join(dict.fromkeys(each.conversion.converter for each in doses.measurements)),
        "learned_model": opinion.used,
        "notes": (*unjudged.notes, *opinion.notes),
        "fit": diagnosis.fit,
        "explained_percent": diagnosis.explained_percent,
        "detectable": diagnosis.detectable,
        "findings": findings,
        "predicted_max_gy": float(doses.predicted.gy.max()),
        "header_checked": header.checked,
        "model": judge.bench.model_used(doses.quality),
        "images": [measurement.image for measurement in doses.measurements],
        "drift": doses.drift,
        "reference": basis.used,
    }
    return BeamResult.model_validate(dict(unjudged) | judged), basis.maps(comparison)


def _diagnosis(beam: Beam, doses: BeamDoses, judge: Judge) -> tuple[Diagnosis, list[Objection]]:
    """Without a fit, a beam keeps its gamma but cannot pass.

    The fit takes the analytic dose: its sigmas were found with it, and no training has shaped it.
    """
    try:
        scene = judge.bench.scene(beam, doses.quality, doses.predicted, doses.analytic)
        return diagnose(scene, judge.bench.spread(doses.quality), judge.criteria), []
    except ComparisonError as error:
        return Diagnosis({}, [], None, {}), [Objection(Verdict.REVIEW, str(error))]


def beam_doses(beam: Beam, delivery: BeamImages, judge: Judge) -> BeamDoses:
    bench = judge.bench
    quality = bench.quality_of(beam, delivery.images)
    drift = judge.references.drift_for(delivery.images[-1], quality) if judge.references else None
    measurements = {image: bench.measure(image, quality, beam) for image in delivery.images}

    def whole(part_of: Callable[[Measurement], Dose]) -> Dose:
        dose = dose_of(delivery, lambda image: part_of(measurements[image]))
        return replace(dose, gy=dose.gy * drift.factor) if drift else dose

    measured, analytic = whole(lambda part: part.dose), whole(lambda part: part.analytic)
    predicted = bench.predict(beam, quality, measured.grid)
    return BeamDoses(quality, predicted, measured, analytic, tuple(measurements.values()), drift)
