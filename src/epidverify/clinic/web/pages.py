"""The pages. They only read: their forms go to the API."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import TypeAdapter
from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.responses import RedirectResponse

from epidverify.clinic.accounts import users
from epidverify.clinic.errors import NotFound
from epidverify.clinic.intake.identify import facts_of
from epidverify.clinic.machines import constancy, drafts, slabs
from epidverify.clinic.machines.installed import installed_machines, machine_by_key
from epidverify.clinic.machines.techniques import Technique, all_techniques
from epidverify.clinic.review import actions, courses, decisions, documents, listings, treatment
from epidverify.clinic.store.case_files import files_of, plans_of
from epidverify.clinic.store.database import count, found
from epidverify.clinic.store.fraction_files import fraction_files_of, patients
from epidverify.clinic.store.records import Statements
from epidverify.clinic.store.tables import REMOVED, Case, Course, File, Fraction, Job, Series, Transfer
from epidverify.clinic.trends import control_chart
from epidverify.clinic.trends.series import MOST_SHOWN, Trend, all_series, baseline_revision, trend_of
from epidverify.clinic.web.gate import TheStore, View, Who
from epidverify.clinic.web.rendering import render
from epidverify.core.criteria import Criteria, GammaCriteria
from epidverify.verify.result import PlanResult

router = APIRouter(include_in_schema=False)


@router.get("/login")
def login_page(request: Request, session: View) -> Response:
    if not users.has_accounts(session):
        return RedirectResponse("/setup", 303)
    return render(request, "login.html", None, first=False)


@router.get("/setup")
def setup_page(request: Request, session: View) -> Response:
    if users.has_accounts(session):
        return RedirectResponse("/login", 303)
    return render(request, "login.html", None, first=True)


@router.get("/")
def worklist(
    request: Request, session: View, store: TheStore, wanted: Annotated[listings.PlanFilter, Query()]
) -> Response:
    page = listings.plans(session, wanted)
    return render(
        request,
        "worklist.html",
        session,
        page=page,
        wanted=wanted,
        linacs=listings.linacs(session),
        has_plans=bool(page.rows or count(session, Case)),
        has_machines=bool(installed_machines(store, session)),
        inlets=request.app.state.inlets,
    )


@router.get("/plans/{plan}")
def plan_page(
    request: Request, plan: int, session: View, store: TheStore, version: int | None = None
) -> Response:
    """Unless a version is asked for, only one that stands is shown."""
    case = found(session, Case, plan)
    versions, files = listings.versions(session, case), files_of(session, case)
    standing = next((each for each in versions if decisions.stands(case, each)), None)
    shown = standing if version is None else decisions.version_of(session, case, version)
    trials = session.scalars(select(Job).filter_by(result_id=shown.id)) if shown else ()
    latest = shown or next(iter(versions), None)
    rejections = decisions.earlier_rejections(session, latest) if latest else []
    decided = {each.id: decisions.decisions_on(session, each) for each in versions}
    if latest and not shown:
        rejections[:0] = [
            (latest.version, each) for each in decided[latest.id] if each.decision == "rejected"
        ]
    return render(
        request,
        "plan.html",
        session,
        case=case,
        shown=shown,
        stands=shown is standing,
        result=PlanResult.model_validate_json(shown.document) if shown else None,
        figures=documents.figures_of(store, shown) if shown else {},
        versions=versions,
        decisions=decided,
        rejections=rejections,
        demands=decisions.demands(store, session, case) if standing and shown is standing else None,
        trials=[(trial, GammaCriteria.model_validate(trial.options)) for trial in trials],
        files=[file for file in files if not file.part_of],
        slices=_slices(session, files),
        beams=sorted({beam for file in files if file.is_plan and not file.aside for beam in file.beams}),
        statements=Statements.model_validate(case.statements),
        revisions=actions.statement_revisions(case),
        machines=installed_machines(store, session),
        entries=listings.log_entries(session, listings.LogFilter(plan=case.id)),
        course=session.get(Course, case.id),
        fractions=courses.fractions_of(session, case.id),
        starts=treatment.possible_starts(session, case),
        in_question=[session.get_one(File, number) for number in case.in_question],
        other_courses=session.scalars(
            select(Case).join(Course).where(patients(case), Case.id != case.id)
        ).all(),
        treatment_revision=treatment.treatment_revision(session, case),
    )


@router.get("/courses")
def courses_page(
    request: Request, session: View, wanted: Annotated[courses.CourseFilter, Query()]
) -> Response:
    page, listed = courses.courses(session, wanted)
    asking = courses.plans_in_question(session)
    return render(request, "courses.html", session, page=page, listed=listed, wanted=wanted, asking=asking)


@router.get("/courses/{plan}")
def course_page(
    request: Request,
    plan: int,
    session: View,
    store: TheStore,
    fraction: int | None = None,
    version: int | None = None,
) -> Response:
    """Unless a fraction is asked for, the first that needs a look is shown, or else the last."""
    course, rows = found(session, Course, plan), courses.fractions_of(session, plan)
    results, present = courses.latest_results(session, plan), [row for row in rows if row.status != REMOVED]
    row = next((each for each in (*(row for row in rows if row.needs_a_look), *present[-1:])), None)
    if fraction is not None and (row := found(session, Fraction, fraction)) not in rows:
        raise NotFound(f"this course has no fraction with the id {fraction}")
    shown = courses.version_of(session, row, version or row.version) if row else None
    return render(
        request,
        "course.html",
        session,
        course=course,
        case=course.case,
        rows=rows,
        results=results,
        present=[results[each.id] for each in present],
        overruling=courses.overruling(course, rows),
        row=row,
        shown=shown,
        result=courses.result_of(shown) if shown else None,
        figures=courses.figures_of(store, shown) if shown else {},
        versions=courses.versions_of(session, row) if row else [],
        unreviewed=courses.unreviewed_versions(session, row) if row else [],
        reviews=courses.reviews_of(session, [row]) if row else [],
        baselines=[each for each in present if courses.can_be_baseline(results[each.id])],
        files=fraction_files_of(session, course.case),
        beams=sorted({b for file in files_of(session, course.case) if file.is_plan for b in file.beams}),
        treatment_revision=treatment.treatment_revision(session, course.case),
        baseline_revision=treatment.baseline_revision(course),
    )


def _slices(session: Session, files: list[File]) -> dict[int | None, int]:
    """How many further slices each CT among the files has."""
    query = select(File.part_of, func.count()).where(
        File.part_of.in_([f.id for f in files if f.kind == "ct"])
    )
    return {row[0]: row[1] for row in session.execute(query.group_by(File.part_of))}


@router.get("/files")
def files_page(request: Request, session: View, wanted: Annotated[listings.FileFilter, Query()]) -> Response:
    page = listings.files(session, wanted)
    ignored = (
        listings.files(session, listings.FileFilter(show="ignored")) if wanted.show == "waiting" else None
    )
    slices = _slices(session, page.rows)
    return render(request, "files.html", session, page=page, wanted=wanted, ignored=ignored, slices=slices)


@router.get("/files/{file}")
def file_page(request: Request, file: int, session: View, store: TheStore) -> Response:
    def facts(of: File) -> dict[str, Any]:
        return facts_of(of, store.folder.file(of.sha256))

    row = found(session, File, file)
    plans = listings.plans_to_pair_with(session, row) if row.kind in actions.PAIRED_KINDS else []
    # What is said of a plan's files may be what an unreadable image lacks.
    stated_for = session.scalars(select(Case).where(plans_of(row)).limit(3)).all() if row.problem else []
    return render(
        request,
        "file.html",
        session,
        file=row,
        facts=facts(row),
        slices=_slices(session, [row]),
        plans=[(case, plan, facts(plan).get("beams", [])) for case, plan in plans],
        stated_for=[
            (c, Statements.model_validate(c.statements), actions.statement_revisions(c)) for c in stated_for
        ],
        machines=[machine for machine in installed_machines(store, session) if not machine.retired],
    )


@router.get("/machines")
def machines_page(request: Request, session: View, store: TheStore) -> Response:
    jobs = session.scalars(select(Job).filter_by(kind="commissioning").order_by(Job.id.desc()).limit(5)).all()
    machines = installed_machines(store, session)
    return render(
        request,
        "machines.html",
        session,
        machines=machines,
        fitted_slabs=slabs.fitted_images(machines),
        jobs=jobs,
        slab_deliveries=slabs.slab_deliveries(session)[:3],
        with_draft={job.options["machine"] for job in drafts.open_drafts(session)},
        techniques=all_techniques(session),
    )


@router.get("/machines/{machine}")
def machine_page(request: Request, machine: str, session: View, store: TheStore) -> Response:
    installed = machine_by_key(installed_machines(store, session), machine)
    return render(
        request,
        "machine.html",
        session,
        installed=installed,
        drafts=[job for job in drafts.open_drafts(session) if job.options["machine"] == machine],
        earlier=drafts.earlier_models(store, installed),
        fields=constancy.open_fields(session, machine, MOST_SHOWN),
        constancy=constancy.constancy_check(session, installed, datetime.now()),
    )


@router.get("/techniques")
def techniques_page(request: Request, session: View) -> Response:
    techniques = all_techniques(session)
    blank = Technique.model_construct(name="", order=len(techniques) + 1)
    return render(
        request, "techniques.html", session, techniques=techniques, blank=blank, defaults=Criteria()
    )


@router.get("/trends")
def trends_page(
    request: Request, session: View, store: TheStore, series: int | None = None, since: listings.Day = None
) -> Response:
    choices = all_series(session)
    chosen = found(session, Series, series) if series else next(iter(choices), None)
    trend = trend_of(session, chosen, since) if chosen else None
    return render(
        request,
        "trends.html",
        session,
        choices=choices,
        titles={machine.key: machine.title for machine in installed_machines(store, session)},
        chosen=chosen,
        revision=baseline_revision(chosen) if chosen else "",
        since=since,
        trend=trend,
        trend_data=TypeAdapter(Trend).dump_python(trend, mode="json") if trend else None,
        baseline=control_chart.BASELINE,
        most_shown=MOST_SHOWN,
    )


@router.get("/transfers")
def transfers_page(
    request: Request, session: View, store: TheStore, paging: Annotated[listings.Paging, Query()]
) -> Response:
    page = listings.page_of(session, Transfer, [], paging.page)
    cases = {row.id: session.get_one(Case, row.result.case_id) for row in page.rows if row.result}
    return render(request, "transfers.html", session, page=page, cases=cases, can_fetch=store.can_fetch)


@router.get("/log")
def log_page(request: Request, session: View, wanted: Annotated[listings.LogFilter, Query()]) -> Response:
    page, choices = listings.log_entries(session, wanted), listings.log_choices(session)
    return render(request, "log.html", session, page=page, wanted=wanted, choices=choices)


@router.get("/accounts")
def accounts_page(request: Request, session: View, user: Who) -> Response:
    shown = users.all_accounts(session) if user.may_act_as("administrator") else []
    return render(request, "accounts.html", session, accounts=shown, roles=users.ROLES)
