"""Keeping one trend point for each delivery of each beam."""

from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from epidverify.clinic.request import Request
from epidverify.clinic.tables import Series, TrendPoint
from epidverify.core.criteria import Criteria, Tolerances
from epidverify.verify.result import BeamResult, PlanResult


def _fitted(beam: BeamResult, tolerances: Tolerances) -> dict[str, float]:
    """Without what the beam hardly shows, such as the leaf gap of a field that the jaws shape."""
    widest = {"output_percent": tolerances.output_percent, "leaf_gap_mm": tolerances.leaf_gap_mm}
    return {key: fit.value for key, fit in beam.fit.items() if key in widest and fit.sigma <= widest[key]}


def record_points(session: Session, case_id: int, request: Request, result: PlanResult) -> None:
    """A new analysis of an image replaces its point. A repeat does not, or failures would vanish."""
    earlier = {image.sha256 for beam in result.beams for image in beam.earlier_images}
    unjudged = {beam.number for beam in result.beams if not beam.images}
    judged = {image.sha256 for beam in result.beams for image in beam.images}
    counts = TrendPoint.image_sha256.in_({given.sha256 for given in request.inputs})
    kept = TrendPoint.image_sha256.in_(earlier) | (TrendPoint.beam.in_(unjudged) & counts)
    session.execute(
        delete(TrendPoint).where(TrendPoint.case_id == case_id, ~kept | TrendPoint.image_sha256.in_(judged))
    )

    def taken_at(beam: BeamResult) -> datetime:
        return beam.images[-1].taken_at or result.verified_at.replace(tzinfo=None)

    times = sorted(taken_at(beam) for beam in result.beams if beam.images)
    for beam in result.beams:
        if not (beam.images and beam.model and isinstance(result.criteria, Criteria)):
            continue
        # A learned converter has a level of its own, which would pass for drift.
        converter = f", {beam.learned_model.name}" if beam.learned_model else ""
        identity = {
            "machine": request.machine,
            "quality": beam.model.quality,
            "criteria": f"{result.criteria.gamma}{converter}",
            "simulated": result.simulated,
        }
        series = session.scalar(select(Series).filter_by(**identity)) or Series(**identity)
        session.add(series)
        session.flush()
        session.add(
            TrendPoint(
                series_id=series.id,
                case_id=case_id,
                beam=beam.number,
                image_sha256=beam.images[-1].sha256,
                delivered_at=next(time for time in times if time.date() == taken_at(beam).date()),
                verdict=beam.verdict.value,
                pass_rate_percent=beam.pass_rate_percent,
                mean_gamma=beam.mean_gamma,
                dose_ratio=beam.dose_ratio,
                **_fitted(beam, result.criteria.tolerances),
            )
        )
