"""Reading courses: the list of plans under treatment, a plan's fractions, and their pictures and PDF."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from sqlalchemy import ColumnElement, and_, case, or_, select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import NotFound
from epidverify.clinic.review.documents import one_pdf_at_a_time
from epidverify.clinic.review.listings import Page, Paging, called, page_of
from epidverify.clinic.review.notices import local_time, notices
from epidverify.clinic.store.database import Store, count
from epidverify.clinic.store.tables import (
    DONE,
    INCOMPLETE,
    REMOVED,
    WAITING,
    Case,
    Course,
    Fraction,
    FractionVersion,
    Review,
)
from epidverify.report.content import Fact
from epidverify.verify.transit.result import FractionResult

ReviewReason = Literal["setup", "replan", "physician", "no_effect", "measurement", "no_fraction", "other"]
REVIEW_REASONS: dict[str, str] = {
    "setup": "The cause was found, and is corrected for the next fractions",
    "replan": "The patient has changed, and the plan is being adapted",
    "physician": "The physician accepts the difference",
    "no_effect": "The difference does not matter for this patient",
    "measurement": "It comes from the panel, the model or a missing image",
    "no_fraction": "The patient was not in the beam",
    "other": "Another reason",
}
IN_QUESTION = and_(Case.status == WAITING, Case.in_question != [])
_TO_LOOK_AT = or_(
    Course.status == WAITING, Course.id.in_(select(Fraction.case_id).filter_by(needs_a_look=True))
)
# Matplotlib's fonts are shared by all of its figures.
_one_timeline_at_a_time = threading.Lock()


class CourseFilter(Paging):
    q: str = Field(default="", max_length=200)
    show: Literal["current", "look", "ended", "all"] = "current"


@dataclass(frozen=True)
class ListedCourse:
    """`marks` has a few columns of each fraction, in order of time. `to_look_at` are whole rows."""

    course: Course
    marks: Sequence[Any]
    to_look_at: Sequence[Fraction]

    @property
    def latest_at(self) -> datetime | None:
        return max(filter(None, (mark.started_at for mark in self.marks)), default=None)


def courses(session: Session, wanted: CourseFilter) -> tuple[Page[Course], list[ListedCourse]]:
    """Those that need a look come first, even after their end, and then those that drift.

    A search looks through ended courses too, unless it asks for one kind.
    """

    def with_plan(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
        return Course.case.has(and_(*conditions))

    begun, is_search = Case.treated_from.is_not(None), bool(wanted.q.strip())
    conditions = [
        {
            "current": or_(_TO_LOOK_AT, with_plan(begun, Case.treated_until.is_(None))),
            "look": _TO_LOOK_AT,
            "ended": with_plan(Case.treated_until.is_not(None)),
            "all": or_(_TO_LOOK_AT, with_plan(begun)),
        }["all" if is_search and wanted.show == "current" else wanted.show]
    ]
    conditions += [with_plan(called(wanted.q))] if is_search else []
    urgency = case((_TO_LOOK_AT, 0), (Course.drift != "", 1), else_=2)
    page = page_of(session, Course, conditions, wanted.page, urgency, Course.last_file_at.desc())
    own = Fraction.case_id.in_([course.id for course in page.rows])
    marks, held = defaultdict(list), defaultdict(list)
    columns = Fraction.case_id, Fraction.started_at, Fraction.status, Fraction.needs_a_look
    for mark in session.execute(
        select(*columns).where(own, Fraction.status != REMOVED).order_by(Fraction.number)
    ):
        marks[mark.case_id].append(mark)
    for row in session.scalars(select(Fraction).where(own, Fraction.needs_a_look).order_by(Fraction.number)):
        held[row.case_id].append(row)
    return page, [ListedCourse(course, marks[course.id], held[course.id]) for course in page.rows]


def count_to_look_at(session: Session) -> int:
    """Fractions, courses whose fractions cannot be judged, and plans with a delivery that may be one."""
    fractions = count(session, Fraction, Fraction.needs_a_look == True)  # noqa: E712  (it uses the index)
    return fractions + count(session, Course, Course.status == WAITING) + count(session, Case, IN_QUESTION)


def plans_in_question(session: Session) -> list[Case]:
    return page_of(session, Case, [IN_QUESTION], 1, Case.last_file_at.desc()).rows


def fractions_of(session: Session, case_id: int, every: bool = False) -> list[Fraction]:
    """By number, and then those that were removed. With `every`, also the sessions of other plans."""
    query = select(Fraction).filter_by(case_id=case_id).where(Fraction.version >= (0 if every else 1))
    return list(session.scalars(query.order_by(Fraction.status == REMOVED, Fraction.number, Fraction.id)))


def _latest_versions(session: Session, case_id: int) -> Sequence[FractionVersion]:
    query = select(FractionVersion).join(Fraction).where(FractionVersion.version == Fraction.version)
    return session.scalars(query.where(Fraction.case_id == case_id)).all()


@lru_cache(maxsize=128)
def _parsed(document: str) -> FractionResult:
    return FractionResult.model_validate_json(document)


def result_of(version: FractionVersion) -> FractionResult:
    return _parsed(version.document)


def latest_results(session: Session, case_id: int) -> dict[int, FractionResult]:
    """By the fraction's `id`."""
    return {version.fraction_id: result_of(version) for version in _latest_versions(session, case_id)}


def present_results(session: Session, case_id: int) -> list[FractionResult]:
    results = latest_results(session, case_id)
    return [results[row.id] for row in fractions_of(session, case_id) if row.status != REMOVED]


def can_be_baseline(result: FractionResult) -> bool:
    return bool(result.beams) and all(beam.can_be_baseline for beam in result.beams)


def versions_of(session: Session, row: Fraction) -> list[FractionVersion]:
    """The newest first."""
    query = select(FractionVersion).filter_by(fraction_id=row.id)
    return list(session.scalars(query.order_by(FractionVersion.version.desc())))


def version_of(session: Session, row: Fraction, number: int) -> FractionVersion:
    for version in versions_of(session, row):
        if version.version == number:
            return version
    raise NotFound(f"this fraction has no version {number}")


def unreviewed_versions(session: Session, row: Fraction) -> list[FractionVersion]:
    """The earlier versions that were held since the last review, and say something else. The oldest first."""
    since = row.held_version or row.version + 1
    held = {
        each.summary: each
        for each in versions_of(session, row)
        if each.version >= since and each.status != INCOMPLETE and each.summary not in ("", row.summary)
    }
    return sorted(held.values(), key=lambda each: each.version)


def reviews_of(session: Session, rows: Sequence[Fraction]) -> list[Review]:
    """The newest first."""
    query = select(Review).where(Review.fraction_id.in_([row.id for row in rows]))
    return list(session.scalars(query.order_by(Review.id.desc())))


def figures_of(store: Store, version: FractionVersion) -> dict[int, Path]:
    """By the beam's number."""
    return {int(file.stem): file for file in store.folder.pictures(version.pictures).glob("*.png")}


def overruling(course: Course, rows: Sequence[Fraction]) -> str:
    """What takes the place of the fractions' verdicts, where those alone would say too much."""
    if course.status != DONE:
        return "NOT ALL JUDGED"
    is_hidden = any(row.needs_a_look and not row.objections for row in rows)
    return "NEEDS A LOOK" if is_hidden and not any(row.objections for row in rows) else ""


def _results_to_show(session: Session, course: Course) -> list[FractionResult]:
    if not (results := present_results(session, course.id)):
        raise NotFound("no fraction of this plan has been judged yet")
    return results


def timeline_of(session: Session, course: Course) -> bytes:
    from epidverify.report.course_pages import timeline_picture

    results = _results_to_show(session, course)
    with _one_timeline_at_a_time:
        return timeline_picture(results)


def course_report(session: Session, store: Store, course: Course) -> bytes:
    """Made afresh each time. It has the figures of the fractions that were held, and of the last."""
    from epidverify.report.course_pages import course_pdf

    results, rows = _results_to_show(session, course), fractions_of(session, course.id)
    present = [row for row in rows if row.status != REMOVED]
    shown = {row.id: row.number for row in present if row.objections or row is present[-1]}
    pictures = {
        (shown[version.fraction_id], beam): file.read_bytes()
        for version in _latest_versions(session, course.id)
        if version.fraction_id in shown
        for beam, file in figures_of(store, version).items()
    }
    facts = _standing_facts(session, store, course, rows)
    with _one_timeline_at_a_time, one_pdf_at_a_time:
        return course_pdf(results, pictures, facts, overruling(course, rows))


def stage_text(plan: Case) -> str:
    if not plan.treated_from:
        return "before treatment"
    since = f"{plan.treated_from:%Y-%m-%d %H:%M}"
    return (
        f"treated from {since} to {plan.treated_until:%Y-%m-%d %H:%M}"
        if plan.treated_until
        else f"under treatment since {since}"
    )


def _standing_facts(session: Session, store: Store, course: Course, rows: Sequence[Fraction]) -> list[Fact]:
    plan, by_id = course.case, {row.id: row for row in rows}
    check = f"{plan.status.replace('_', ' ')}, {plan.decision or 'not approved'}"
    facts = [Fact("Plan", f"It is {stage_text(plan)}. Its check before treatment: {check}.")]
    if course.status != DONE:
        facts.append(Fact("Do not rely on it", f"Files are still to be judged. {course.summary}"))
    elif notices(session, store):
        facts.append(
            Fact("Warning", "The course may lack a delivery: see the notice on the service's pages.")
        )
    for row in (row for row in rows if row.needs_a_look):
        found = [f", in version {held.version}: {held.summary}" for held in unreviewed_versions(session, row)]
        found += [f": {row.summary}"] * bool(row.objections)
        facts += [Fact("Not yet reviewed", f"{row.title.capitalize()}{text}.") for text in found]
    for each in reversed(reviews_of(session, rows)):
        who = f"version {each.version}, by {each.user}, {local_time(each.at)}. {REVIEW_REASONS[each.reason]}."
        facts.append(Fact("Reviewed", f"{by_id[each.fraction_id].title.capitalize()}, {who}"))
        # A comment stands by itself, so that one that runs from right to left does not turn the date round.
        facts += [Fact("Comment", each.comment)] * bool(each.comment)
    return [*facts, Fact("Printed", local_time(time.time()))]
