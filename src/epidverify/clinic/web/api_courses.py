"""The API for treatments: a plan's stage, its course, and its fractions."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from epidverify.clinic.errors import NotFound
from epidverify.clinic.review import courses, treatment
from epidverify.clinic.review.notices import notices
from epidverify.clinic.store.database import found
from epidverify.clinic.store.fraction_files import fraction_files_of
from epidverify.clinic.store.tables import Course, Fraction
from epidverify.clinic.web.gate import Seen, TheStore, View, Who
from epidverify.clinic.web.schemas import (
    CourseDetail,
    CourseList,
    CourseRow,
    FileRow,
    FractionDetail,
    FractionRow,
    PlanRow,
    ReviewRow,
)

router = APIRouter()


@router.post("/plans/{plan}/stage", status_code=204)
def set_stage(plan: int, new: treatment.NewStage, store: TheStore, user: Who, seen: Seen = None) -> None:
    treatment.set_stage(store, plan, new, user.name, seen)


@router.post("/plans/{plan}/purpose", status_code=204)
def say_purpose(plan: int, said: treatment.Purpose, store: TheStore, user: Who, seen: Seen = None) -> None:
    treatment.say_purpose(store, plan, said, user.name, seen)


@router.get("/courses")
def list_courses(
    wanted: Annotated[courses.CourseFilter, Query()], session: View, store: TheStore
) -> CourseList:
    page, listed = courses.courses(session, wanted)
    rows = [
        CourseRow(
            **_shared(each.course),
            judged=len(each.marks),
            latest_at=each.latest_at,
            to_look_at=list(map(FractionRow.model_validate, each.to_look_at)),
        )
        for each in listed
    ]
    return CourseList(
        rows=rows,
        total=page.total,
        in_question=list(map(PlanRow.model_validate, courses.plans_in_question(session))),
        warnings=[each.text for each in notices(session, store)],
    )


def _shared(course: Course) -> dict[str, Any]:
    own = {name: getattr(course, name) for name in ("status", "summary", "drift")}
    return own | {"plan": PlanRow.model_validate(course.case)}


@router.get("/courses/{plan}")
def read_course(plan: int, session: View, store: TheStore) -> CourseDetail:
    course, rows = found(session, Course, plan), courses.fractions_of(session, plan)
    reviews = courses.reviews_of(session, rows)
    fractions = [
        FractionDetail(
            **dict(FractionRow.model_validate(row)),
            reviews=[ReviewRow.model_validate(each) for each in reviews if each.fraction_id == row.id],
        )
        for row in rows
    ]
    return CourseDetail(
        **_shared(course),
        baseline=course.baseline_id,
        fractions=fractions,
        files=list(map(FileRow.model_validate, fraction_files_of(session, course.case))),
        warnings=[each.text for each in notices(session, store)],
        revisions={
            "treatment": treatment.treatment_revision(session, course.case),
            "baseline": treatment.baseline_revision(course),
        },
    )


@router.get("/courses/{plan}/report.pdf")
def download_course_pdf(plan: int, session: View, store: TheStore) -> Response:
    pdf = courses.course_report(session, store, found(session, Course, plan))
    disposition = f'attachment; filename="plan-{plan}-fractions.pdf"'
    return Response(pdf, media_type="application/pdf", headers={"Content-Disposition": disposition})


@router.get("/courses/{plan}/timeline.png")
def read_timeline(plan: int, session: View) -> Response:
    return Response(courses.timeline_of(session, found(session, Course, plan)), media_type="image/png")


@router.post("/courses/{plan}/baseline", status_code=204)
def choose_baseline_fraction(
    plan: int, new: treatment.NewBaseline, store: TheStore, user: Who, seen: Seen = None
) -> None:
    treatment.choose_baseline(store, plan, new, user.name, seen)


@router.post("/courses/{plan}/analysis", status_code=204)
def judge_again(plan: int, store: TheStore, user: Who) -> None:
    treatment.judge_again(store, plan, user.name)


@router.get("/fractions/{fraction}/versions/{version}")
def read_fraction(fraction: int, version: int, session: View) -> Response:
    stored = courses.version_of(session, found(session, Fraction, fraction), version)
    return Response(stored.document, media_type="application/json")


@router.get("/fractions/{fraction}/versions/{version}/figures/{beam}.png")
def read_fraction_figure(fraction: int, version: int, beam: int, session: View, store: TheStore) -> Response:
    figures = courses.figures_of(
        store, courses.version_of(session, found(session, Fraction, fraction), version)
    )
    if beam not in figures:
        raise NotFound(f"this version has no figure of beam {beam}")
    return Response(figures[beam].read_bytes(), media_type="image/png")


@router.post("/fractions/{fraction}/review", status_code=204)
def review(fraction: int, new: treatment.NewReview, seen: str, store: TheStore, user: Who) -> None:
    treatment.review(store, fraction, new, user.name, seen)
