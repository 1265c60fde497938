"""What a physicist says of a treatment: when it began and ended, which deliveries were fractions, which
fraction is the baseline, and what came of a look at one. Each action and its log entry are one transaction.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import Field, NaiveDatetime
from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotFound, check_seen, revision_of
from epidverify.clinic.review.courses import (
    REVIEW_REASONS,
    ReviewReason,
    can_be_baseline,
    latest_results,
    reviews_of,
)
from epidverify.clinic.review.decisions import LONGEST_COMMENT, decisions_on, is_in_words
from epidverify.clinic.store.case_files import files_of, requeue, requeue_courses
from epidverify.clinic.store.database import Store, found
from epidverify.clinic.store.fraction_files import (
    deliveries_near,
    fraction_files_of,
    is_of,
    leaves_no_room,
    patients,
    plans_of_any,
    sort_files,
)
from epidverify.clinic.store.tables import (
    APPROVED,
    BEFORE_TREATMENT,
    CHECK,
    DELIVERY_KINDS,
    ENDED,
    FRACTION,
    REMOVED,
    WITHDRAWN,
    Case,
    Course,
    File,
    Fraction,
    LogEntry,
    Result,
    Review,
)
from epidverify.core.criteria import Criteria, Record, Verdict
from epidverify.core.errors import InputError
from epidverify.match.fractions import in_sessions

_TIME = "%Y-%m-%d %H:%M:%S"


class NewStage(Record):
    """Times are by the linac's clock. One that is left out stays as it is or, if there is none, is now."""

    stage: Literal["before_treatment", "under_treatment", "ended"]
    treated_from: NaiveDatetime | None = None
    treated_until: NaiveDatetime | None = None


class Purpose(Record):
    files: tuple[int, ...] = Field(min_length=1, max_length=1000)
    purpose: Literal["check", "fraction"]
    comment: str = Field(default="", max_length=LONGEST_COMMENT)


class NewReview(Record):
    reason: ReviewReason
    comment: str = Field(default="", max_length=LONGEST_COMMENT)


class NewBaseline(Record):
    """`fraction` is a fraction's `id`. Without one, the baseline is the first again."""

    fraction: int | None = None
    comment: str = Field(default="", max_length=LONGEST_COMMENT)


def treatment_revision(session: Session, case: Case) -> str:
    words = {
        (file.uid or file.id, file.said_to_be) for file in deliveries_near(session, case) if file.said_to_be
    }
    return revision_of(case.treated_from, case.treated_until, sorted(words, key=repr))


def possible_starts(session: Session, case: Case) -> list[datetime]:
    """When each session began that is now taken for a check, but for those that stay one."""
    settled, files = _settled_files(session, case), files_of(session, case)
    open_files = [
        file
        for file in {*files, *(session.get_one(File, number) for number in case.in_question)}
        if file.kind in DELIVERY_KINDS and not (file.aside or file.sha256 in settled)
    ]
    sessions = in_sessions(open_files, lambda file: file.moment, Criteria().session_hours)
    return [each[0].moment.replace(microsecond=0) for each in sessions if not case.has_begun(each[0].moment)]


def _settled_files(session: Session, case: Case) -> set[str]:
    """The hashes of the files that stay the check's, however early the treatment is dated.

    Whoever approved a check has said that it was one. And a date must not clear a plan of a check that did
    not pass, if no patient can have been in it.
    """
    versions = session.scalars(select(Result).filter_by(case_id=case.id).order_by(Result.id.desc())).all()
    approved = (v for v in versions if [each.decision for each in decisions_on(session, v)[:1]] == [APPROVED])
    held = {sha256 for version in versions if version.verdict != Verdict.PASS for sha256 in version.hashes}
    bare = {file.sha256 for file in deliveries_near(session, case) if leaves_no_room(file)}
    return (held & bare) | next((version.hashes for version in approved), set())


def set_stage(store: Store, case_id: int, new: NewStage, by: str, seen: str | None = None) -> None:
    """It leaves the check and its decision alone, unless files pass between the check and the fractions."""
    with store.writing() as session:
        case = found(session, Case, case_id)
        times = _times_of(session, case, new)
        if times == (case.treated_from, case.treated_until):
            return  # A double click, or a request that was sent again.
        check_seen(seen, treatment_revision(session, case), "this plan's treatment")
        if case.status == WITHDRAWN and not case.treated_from:
            raise Conflict("the plan has been withdrawn: count its file again first")
        case.treated_from, case.treated_until = start, end = times
        if start and not session.get(Course, case.id):
            session.add(Course(id=case.id))
        files = deliveries_near(session, case)
        plans = session.scalars(select(Case).where((Case.id == case.id) | patients(case))).all()
        settled = {sha256 for plan in plans for sha256 in _settled_files(session, plan)}
        for file in files:
            if start and start <= file.moment and file.sha256 in settled and not file.is_fraction:
                file.said_to_be = CHECK
            elif not start and file.said_to_be == FRACTION and _has_no_course(session, file, plans):
                file.said_to_be = ""
        since = f"fractions count from {start:{_TIME}}" if start else "no delivery counts as its fraction"
        action = "ended a treatment" if end else "began a treatment" if start else "took back a treatment"
        detail = f"{since}, until {end:{_TIME}}" if end else since
        _sort_again(session, case, LogEntry(user=by, action=action, case_id=case.id, detail=detail))


def _times_of(session: Session, case: Case, new: NewStage) -> tuple[datetime | None, datetime | None]:
    if new.stage == BEFORE_TREATMENT:
        return None, None
    now = datetime.now().replace(microsecond=0)
    start = new.treated_from or case.treated_from
    if new.stage != ENDED:
        return start or now, None
    if start is None:
        raise InputError("the treatment has not begun: give the time from which its fractions count")
    # The linac's clock may be ahead of this one.
    latest = max([now, start, *(file.moment for file in fraction_files_of(session, case))])
    if (end := new.treated_until or case.treated_until or latest) < start:
        raise InputError(f"the treatment cannot end at {end:{_TIME}}, before it began at {start:{_TIME}}")
    return start, end


def _has_no_course(session: Session, file: File, plans: Sequence[Case]) -> bool:
    return not any(file in fraction_files_of(session, plan) for plan in plans)


def _sort_again(session: Session, case: Case, entry: LogEntry) -> None:
    moved = sort_files(session, case)
    own = (Case.id == case.id) | patients(case)
    checks = plans_of_any(moved) | (own & (Case.in_question != []))
    requeue(session, checks, entry)
    requeue_courses(session, own | plans_of_any(moved))


def say_purpose(store: Store, case_id: int, said: Purpose, by: str, seen: str | None = None) -> None:
    """A person's word on some deliveries, which holds whatever their time and the plans' stages."""
    with store.writing() as session:
        case = found(session, Case, case_id)
        near = deliveries_near(session, case)
        files = [file for file in near if file.id in said.files and not file.open_field_of]
        if lacking := set(said.files) - {file.id for file in files}:
            raise NotFound(f"file {min(lacking)} is no image or log of this plan or its patient")
        if all(file.said_to_be == said.purpose for file in files):
            return
        check_seen(seen, treatment_revision(session, case), "this plan's treatment")
        exports = {(file.uid, file.taken_at) for file in files if file.uid}
        files = [file for file in near if file in files or (file.uid, file.taken_at) in exports]
        plans = session.scalars(select(Case).where((Case.id == case.id) | patients(case))).all()
        comment = said.comment.strip()
        if said.purpose == CHECK:
            # The first delivery of a plan whose treatment has not begun is usually its check.
            if any(f.is_fraction and (case.has_begun(f.moment) or not is_of(f, case)) for f in files):
                _check_in_words(comment, "how you know that the patient was not in the beam")
            _close_fractions(session, plans, files, comment, by)
        for file in files:
            file.said_to_be = said.purpose
        what = "a fraction" if said.purpose == FRACTION else "a check without the patient"
        detail = f"{what}: {', '.join(file.title for file in files)}" + f". {comment}" * bool(comment)
        entry = LogEntry(user=by, action="said what a delivery was", case_id=case.id, detail=detail)
        _sort_again(session, case, entry)
        if said.purpose == FRACTION and any(_has_no_course(session, file, plans) for file in files):
            raise InputError("no plan of this patient is under treatment: say when the treatment began")


def _close_fractions(
    session: Session, plans: Sequence[Case], files: Sequence[File], comment: str, by: str
) -> None:
    """That there was no patient explains a fraction whose images these all are."""
    for plan in plans:
        for row in session.scalars(select(Fraction).filter_by(case_id=plan.id, needs_a_look=True)).all():
            own = [session.get_one(File, number) for number in row.files]
            images = [file for file in own if file.kind == "image" and not file.aside] or own
            if set(images) <= set(files):
                row.objections = ""  # The review must not hold if it turns out to be a fraction after all.
                _add_review(session, row, "no_fraction", comment, by)


def _check_in_words(comment: str, what: str) -> None:
    if not is_in_words(comment):
        raise InputError(f"write in a few words {what}")


def review(store: Store, fraction_id: int, new: NewReview, by: str, seen: str) -> None:
    """It takes the fraction off the list, and never changes its verdict."""
    _check_in_words(comment := new.comment.strip(), "what you found, and what was done")
    with store.writing() as session:
        row = found(session, Fraction, fraction_id)
        last = next(iter(reviews_of(session, [row])), None)
        if not row.needs_a_look and last:
            if (last.user, last.reason, last.comment) == (by, new.reason, comment):
                return
            raise Conflict(f"{last.user} has reviewed it already: {last.comment}. Your review was not saved")
        if seen != row.revision:
            raise Conflict(f"{row.title} has changed since you opened the page. Your review was not saved")
        if not row.needs_a_look:
            raise InputError(f"nothing speaks against {row.title}, so it needs no review")
        _add_review(session, row, new.reason, comment, by)


def _add_review(session: Session, row: Fraction, reason: str, comment: str, by: str) -> None:
    seen = {"fraction_id": row.id, "version": row.version, "objections": row.objections}
    parts = [f"{row.title}, version {row.version} ({row.status.replace('_', ' ')})", REVIEW_REASONS[reason]]
    detail = ": ".join(filter(None, [*parts, comment]))
    session.add(Review(user=by, reason=reason, comment=comment, **seen))
    session.add(LogEntry(user=by, action="reviewed a fraction", case_id=row.case_id, detail=detail))
    row.held_version, row.needs_a_look, row.reviewed_by = None, False, by


def baseline_revision(course: Course) -> str:
    return revision_of(course.baseline_id)


def choose_baseline(store: Store, case_id: int, new: NewBaseline, by: str, seen: str | None = None) -> None:
    """Every fraction is judged again. Those that were held stay in sight."""
    _check_in_words(comment := new.comment.strip(), "why the baseline changes")
    with store.writing() as session:
        course = found(session, Course, case_id)
        if new.fraction == course.baseline_id:
            return
        check_seen(seen, baseline_revision(course), "the baseline")
        row = None if new.fraction is None else found(session, Fraction, new.fraction)
        if row and (row.case_id != course.id or row.status == REMOVED):
            raise NotFound(f"this course has no fraction with the id {row.id}")
        if row and not can_be_baseline(latest_results(session, course.id)[row.id]):
            raise InputError(f"{row.title} lacks a faultless image of a beam, so it cannot be the baseline")
        course.baseline_id, detail = new.fraction, f"{row.title if row else 'the first fraction'}: {comment}"
        session.add(LogEntry(user=by, action="chose the baseline", case_id=course.id, detail=detail))
        requeue_courses(session, Case.id == course.id)


def judge_again(store: Store, case_id: int, by: str) -> None:
    """Every fraction, with the machine and its criteria as they are now."""
    with store.writing() as session:
        found(session, Course, case_id).times_asked += 1
        session.add(LogEntry(user=by, action="asked to judge the fractions again", case_id=case_id))
        requeue_courses(session, Case.id == case_id)
