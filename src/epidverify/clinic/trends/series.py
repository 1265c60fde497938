"""A series of deliveries: recording its points, charting one for each plan and day, and its CSV."""

import csv
from dataclasses import dataclass
from datetime import date, datetime, time
from io import StringIO

from sqlalchemy import ColumnElement, and_, delete, func, select
from sqlalchemy.orm import Session

from epidverify.clinic.store.records import Request
from epidverify.clinic.store.tables import Case, Series, TrendPoint
from epidverify.clinic.trends.control_chart import (
    BASELINE,
    MEASURES,
    Limits,
    Measure,
    limits_of,
    warnings_for,
)
from epidverify.core.criteria import Criteria, Tolerances
from epidverify.report.text import spreadsheet_cell
from epidverify.verify.result import BeamResult, PlanResult

MOST_SHOWN = 500


@dataclass(frozen=True)
class Chart:
    measure: Measure
    values: list[float | None]
    limits: Limits | None
    warnings: list[str]


@dataclass(frozen=True)
class Trend:
    """Each chart has a value for each of `times` and `plans`."""

    times: list[datetime]
    plans: list[int]
    charts: list[Chart]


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


def all_series(session: Session) -> list[Series]:
    return list(session.scalars(select(Series).order_by(Series.simulated, Series.machine, Series.quality)))


def trend_of(session: Session, series: Series, since: date | None = None) -> Trend:
    """The limits come from the first plans since the date, and stay put, so that drift cannot widen them."""
    means = [func.avg(getattr(TrendPoint, measure.key)) for measure in MEASURES]
    plans = (
        select(TrendPoint.delivered_at, TrendPoint.case_id, *means)
        .where(_points_of(series, since))
        .group_by(TrendPoint.delivered_at, TrendPoint.case_id)
    )
    oldest = plans.order_by(TrendPoint.delivered_at, TrendPoint.case_id)
    newest = plans.order_by(TrendPoint.delivered_at.desc(), TrendPoint.case_id.desc())
    first = session.execute(oldest.limit(MOST_SHOWN)).all()
    shown = session.execute(newest.limit(MOST_SHOWN)).all()[::-1]
    charts = []
    for column, measure in enumerate(MEASURES, 2):
        limits = limits_of(measure, [row[column] for row in first if row[column] is not None][:BASELINE])
        values = [row[column] for row in shown]
        known = [value for value in values if value is not None]
        charts.append(Chart(measure, values, limits, warnings_for(measure, limits, known) if limits else []))
    return Trend([row[0] for row in shown], [row[1] for row in shown], charts)


def _points_of(series: Series, since: date | None) -> ColumnElement[bool]:
    start = datetime.combine(since or date.min, time.min)
    return and_(TrendPoint.series_id == series.id, TrendPoint.delivered_at >= start)


def csv_of(session: Session, series: Series, since: date | None = None) -> str:
    """One row a beam. It has the plan's number and label, and no patient's name or ID."""
    columns = [TrendPoint.delivered_at, TrendPoint.case_id.label("plan"), Case.label, TrendPoint.beam]
    columns += [TrendPoint.verdict, *(getattr(TrendPoint, measure.key) for measure in MEASURES)]
    query = select(*columns).join(Case).where(_points_of(series, since))
    rows = session.execute(query.order_by(TrendPoint.delivered_at, TrendPoint.case_id, TrendPoint.beam))
    shared = (series.machine, series.quality, series.criteria, series.simulated)
    text = StringIO()
    # Quoted, a label's semicolon cannot start a new cell where that is the separator.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["machine", "quality", "criteria", "simulated", *rows.keys()])
    writer.writerows([spreadsheet_cell(cell) for cell in (*shared, *row)] for row in rows)
    return text.getvalue()
