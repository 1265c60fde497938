"""A series of deliveries: recording a point for each, charting them, and their CSV.

A plan's points are made anew from each analysis, which judges all of its deliveries. So they depend on which
deliveries count, and not on the order in which the files came.
"""

import csv
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from io import StringIO

from sqlalchemy import ColumnElement, and_, delete, exists, select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import check_seen, revision_of
from epidverify.clinic.store.database import Store, found
from epidverify.clinic.store.tables import Case, File, LogEntry, Series, TrendPoint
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
from epidverify.verify.checks.repeats import EARLIER
from epidverify.verify.result import BeamResult, PlanResult
from epidverify.verify.verdict import decide

MOST_SHOWN = 500
_IN_TIME = (TrendPoint.delivered_at, TrendPoint.image_sha256)


@dataclass(frozen=True)
class Chart:
    measure: Measure
    values: list[float | None]
    limits: Limits | None
    warnings: list[str]


@dataclass(frozen=True)
class Trend:
    """Each chart has a value for each of `times`, `plans`, `versions` and `beams`.

    `baseline` holds the times of the first and the last delivery that the limits come from.
    """

    times: list[datetime]
    plans: list[int]
    versions: list[int]
    beams: list[int]
    baseline: list[datetime]
    charts: list[Chart]


def _fitted(beam: BeamResult, tolerances: Tolerances) -> dict[str, float]:
    """Without what the beam hardly shows, such as the leaf gap of a field that the jaws shape."""
    widest = {"output_percent": tolerances.output_percent, "leaf_gap_mm": tolerances.leaf_gap_mm}
    return {key: fit.value for key, fit in beam.fit.items() if key in widest and fit.sigma <= widest[key]}


def record_points(
    session: Session, case: Case, version: int, result: PlanResult, beams: Sequence[BeamResult]
) -> None:
    """One point for each delivery of these beams. One whose values are as before keeps its version."""

    def values(point: TrendPoint) -> tuple[object, ...]:
        return point.series_id, point.beam, point.image_sha256, point.mean_gamma, point.dose_ratio

    versions = {
        values(old): old.version for old in session.scalars(select(TrendPoint).filter_by(case_id=case.id))
    }
    keep_points_of(session, case, ())
    for delivery in (each for beam in beams for each in (*beam.earlier_deliveries, beam)):
        if not (delivery.images and delivery.model and isinstance(result.criteria, Criteria)):
            continue
        image = delivery.images[-1]
        # Each of these has a level of its own, which would pass for drift.
        kinds = [
            str(result.criteria.gamma),
            *([delivery.learned_model.name] if delivery.learned_model else []),
        ]
        kinds += ["against reference doses"] * bool(delivery.reference) + ["drift corrected"] * bool(
            delivery.drift
        )
        identity = {
            "machine": case.machine,
            "quality": delivery.model.quality,
            "criteria": ", ".join(kinds),
            "simulated": image.simulated,
        }
        session.add(series := session.scalar(select(Series).filter_by(**identity)) or Series(**identity))
        received_at = session.scalars(select(File.received_at).filter_by(sha256=image.sha256)).one()
        point = TrendPoint(
            series_id=series.id,
            case_id=case.id,
            beam=delivery.number,
            image_sha256=image.sha256,
            delivered_at=image.taken_at or datetime.fromtimestamp(int(received_at)),
            verdict=decide(check for check in delivery.checks if check.name != EARLIER.name)[0].value,
            pass_rate_percent=delivery.pass_rate_percent,
            mean_gamma=delivery.mean_gamma,
            dose_ratio=delivery.dose_ratio,
            **_fitted(delivery, result.criteria.tolerances),
        )
        point.version = versions.get(values(point), version)
        session.add(point)


def keep_points_of(session: Session, case: Case, images: Collection[str]) -> bool:
    """Drop the plan's points but those of the images with these hashes. Returns whether any went."""
    others = delete(TrendPoint).where(TrendPoint.case_id == case.id, TrendPoint.image_sha256.not_in(images))
    return bool(session.execute(others.returning(TrendPoint.id)).all())


def all_series(session: Session) -> list[Series]:
    query = select(Series).where(exists().where(TrendPoint.series_id == Series.id))
    return list(
        session.scalars(query.order_by(Series.simulated, Series.machine, Series.quality, Series.criteria))
    )


def baseline_revision(series: Series) -> str:
    return revision_of(series.baseline_from)


def set_baseline(store: Store, series_id: int, start: date | None, by: str, seen: str | None = None) -> None:
    with store.writing() as session:
        series = found(session, Series, series_id)
        check_seen(seen, baseline_revision(series), "the baseline")
        series.baseline_from = start
        detail = (
            f"{series.machine}, {series.quality} ({series.criteria}): from {start or 'the first delivery'}"
        )
        session.add(LogEntry(user=by, action="set a trend's baseline", detail=detail))


def trend_of(session: Session, series: Series, since: date | None = None) -> Trend:
    """The limits come from the baseline's deliveries, and stay put, so that drift cannot widen them.

    With `since`, the chart and its baseline both begin on that day, for this one look.
    """
    measures = [getattr(TrendPoint, measure.key) for measure in MEASURES]
    points = select(
        *measures, TrendPoint.delivered_at, TrendPoint.case_id, TrendPoint.version, TrendPoint.beam
    )
    oldest = points.where(_points_of(series, since or series.baseline_from)).order_by(*_IN_TIME)
    newest = points.where(_points_of(series, since)).order_by(*(column.desc() for column in _IN_TIME))
    first = session.execute(oldest.limit(MOST_SHOWN)).all()
    shown = session.execute(newest.limit(MOST_SHOWN)).all()[::-1]
    charts = []
    for column, measure in enumerate(MEASURES):
        limits = limits_of(measure, [row[column] for row in first if row[column] is not None][:BASELINE])
        values = [row[column] for row in shown]
        known = [value for value in values if value is not None]
        charts.append(Chart(measure, values, limits, warnings_for(measure, limits, known) if limits else []))
    return Trend(
        [row.delivered_at for row in shown],
        [row.case_id for row in shown],
        [row.version for row in shown],
        [row.beam for row in shown],
        [first[index].delivered_at for index in (0, BASELINE - 1)] if len(first) >= BASELINE else [],
        charts,
    )


def _points_of(series: Series, since: date | None) -> ColumnElement[bool]:
    start = datetime.combine(since or date.min, time.min)
    return and_(TrendPoint.series_id == series.id, TrendPoint.delivered_at >= start)


def csv_of(session: Session, series: Series, since: date | None = None) -> str:
    """One row a delivery. It has the plan's number and label, and no patient's name or ID."""
    columns = [TrendPoint.delivered_at, TrendPoint.case_id.label("plan"), Case.label, TrendPoint.beam]
    columns += [
        TrendPoint.verdict,
        *(getattr(TrendPoint, measure.key) for measure in MEASURES),
        TrendPoint.version,
    ]
    query = select(*columns).join(Case).where(_points_of(series, since))
    rows = session.execute(query.order_by(*_IN_TIME))
    shared = (series.machine, series.quality, series.criteria, series.simulated)
    text = StringIO()
    # Quoted, a label's semicolon cannot start a new cell where that is the separator.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["machine", "quality", "criteria", "simulated", *rows.keys()])
    writer.writerows([spreadsheet_cell(cell) for cell in (*shared, *row)] for row in rows)
    return text.getvalue()
