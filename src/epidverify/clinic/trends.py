"""A series' control charts, with one point for each plan and day, and its beams as CSV."""

import csv
from dataclasses import dataclass
from datetime import date, datetime, time
from io import StringIO

from sqlalchemy import ColumnElement, and_, func, select
from sqlalchemy.orm import Session

from epidverify.clinic.control_chart import BASELINE, MEASURES, Limits, Measure, limits_of, warnings_for
from epidverify.clinic.tables import Case, Series, TrendPoint
from epidverify.report.text import spreadsheet_cell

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
