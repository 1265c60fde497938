"""Judging one beam."""

from dataclasses import dataclass, replace

from epidverify.compare.statistics import compare
from epidverify.core.complexity import modulation_complexity
from epidverify.core.criteria import Criteria, Objection, Verdict
from epidverify.core.errors import ComparisonError, EpidVerifyError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.match import BeamImages, BeamMatch, dose_of
from epidverify.match.header_check import check_headers
from epidverify.verify.bench import Bench, image_file
from epidverify.verify.diagnosis import Diagnosis, diagnose
from epidverify.verify.drift import References
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult, Drift, JudgedImage
from epidverify.verify.rules import (
    decide,
    finding_objections,
    gamma_objections,
    patch_objections,
    unplanned_findings,
)


@dataclass(frozen=True)
class Judge:
    """What every beam of a run is judged with."""

    bench: Bench
    criteria: Criteria
    references: References | None = None


@dataclass(frozen=True, eq=False)
class BeamDoses:
    """The measured dose's points are among the predicted dose's."""

    quality: BeamQuality
    predicted: Dose
    measured: Dose
    images: tuple[JudgedImage, ...]
    converter: str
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
    comparison = compare(doses.predicted, doses.measured, criteria.gamma)
    headers = [[image.acquisition for image in parts] for parts in delivery.positions]
    header = check_headers(beam, headers, criteria.tolerances)
    diagnosis, unfitted = _diagnosis(beam, doses, judge)
    findings = [*diagnosis.findings, *unplanned_findings(comparison.unplanned)]
    verdict, reasons = decide(
        [
            *gamma_objections(comparison.statistics, criteria),
            *finding_objections(findings),
            *patch_objections(comparison.gamma),
            *unfitted,
            *header.objections,
            *(Objection(Verdict.REVIEW, doubt) for doubt in match.doubts),
        ]
    )
    judged = {
        **comparison.statistics.model_dump(exclude={"beyond_reference_mm2"}),
        "verdict": verdict,
        "reasons": reasons,
        "converter": doses.converter,
        "fit": diagnosis.fit,
        "explained_percent": diagnosis.explained_percent,
        "detectable": diagnosis.detectable,
        "findings": findings,
        "predicted_max_gy": float(doses.predicted.gy.max()),
        "header_checked": header.checked,
        "model": judge.bench.model_used(doses.quality),
        "images": doses.images,
        "drift": doses.drift,
    }
    return BeamResult.model_validate(dict(unjudged) | judged), BeamMaps.of(doses.predicted, comparison)


def _diagnosis(beam: Beam, doses: BeamDoses, judge: Judge) -> tuple[Diagnosis, list[Objection]]:
    """Without a fit, a beam keeps its gamma but cannot pass."""
    try:
        scene = judge.bench.scene(beam, doses.quality, doses.predicted, doses.measured)
        return diagnose(scene, judge.bench.spread(doses.quality), judge.criteria), []
    except ComparisonError as error:
        return Diagnosis({}, [], None, {}), [Objection(Verdict.REVIEW, str(error))]


def beam_doses(beam: Beam, delivery: BeamImages, judge: Judge) -> BeamDoses:
    bench = judge.bench
    quality = bench.quality_of(beam, delivery.images)
    drift = judge.references.drift_for(delivery.images[-1], quality) if judge.references else None
    converters: dict[JudgedImage, str] = {}

    def measure(image: StoredImage) -> Dose:
        measurement = bench.measure(image, quality, beam)
        converters[measurement.image] = measurement.converter
        return measurement.dose

    measured = dose_of(delivery, measure)
    if drift:
        measured = replace(measured, gy=measured.gy * drift.factor)
    predicted = bench.predict(beam, quality, measured.grid)
    converter = ", ".join(dict.fromkeys(converters.values()))
    return BeamDoses(quality, predicted, measured, tuple(converters), converter, drift)
