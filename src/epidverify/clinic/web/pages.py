"""The pages. They only read: their forms go to the API."""

from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import TypeAdapter
from sqlalchemy import select
from starlette.responses import RedirectResponse

from epidverify.clinic.accounts import users
from epidverify.clinic.machines.installed import installed_machines, machine_by_key
from epidverify.clinic.machines.labels import groups_of
from epidverify.clinic.review import actions, listings
from epidverify.clinic.store.case_files import files_of
from epidverify.clinic.store.database import found
from epidverify.clinic.store.records import Statements
from epidverify.clinic.store.tables import Case, File, Job, Series
from epidverify.clinic.trends import control_chart
from epidverify.clinic.trends.series import MOST_SHOWN, Trend, all_series, trend_of
from epidverify.clinic.web.gate import TheStore, View, Who
from epidverify.clinic.web.rendering import render
from epidverify.core.criteria import GammaCriteria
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
def worklist(request: Request, session: View, wanted: Annotated[listings.PlanFilter, Query()]) -> Response:
    page, linacs = listings.plans(session, wanted), listings.linacs(session)
    return render(request, "worklist.html", session, page=page, wanted=wanted, linacs=linacs)


@router.get("/plans/{plan}")
def plan_page(
    request: Request, plan: int, session: View, store: TheStore, version: int | None = None
) -> Response:
    """Unless a version is asked for, only one that stands is shown."""
    case = found(session, Case, plan)
    versions = listings.versions(session, case)
    standing = next((each for each in versions if actions.stands(case, each)), None)
    shown = standing if version is None else actions.version_of(session, case, version)
    trials = session.scalars(select(Job).filter_by(result_id=shown.id)) if shown else ()
    return render(
        request,
        "plan.html",
        session,
        case=case,
        shown=shown,
        stands=shown is standing,
        result=PlanResult.model_validate_json(shown.document) if shown else None,
        versions=versions,
        decisions={each.id: listings.decisions(session, each) for each in versions},
        trials=[(trial, GammaCriteria.model_validate(trial.options)) for trial in trials],
        files=files_of(session, case),
        statements=Statements.model_validate(case.statements),
        machines=installed_machines(store, session),
        entries=listings.log_entries(session, 1, case.id).rows,
    )


@router.get("/files")
def files_page(request: Request, session: View, wanted: Annotated[listings.FileFilter, Query()]) -> Response:
    return render(request, "files.html", session, page=listings.files(session, wanted), wanted=wanted)


@router.get("/files/{file}")
def file_page(request: Request, file: int, session: View) -> Response:
    row = found(session, File, file)
    beams = listings.beams_to_pair_with(session, row) if row.kind == "image" else []
    return render(request, "file.html", session, file=row, beams=beams)


@router.get("/machines")
def machines_page(request: Request, session: View, store: TheStore) -> Response:
    jobs = session.scalars(select(Job).filter_by(kind="commissioning").order_by(Job.id.desc()).limit(5)).all()
    return render(request, "machines.html", session, machines=installed_machines(store, session), jobs=jobs)


@router.get("/machines/{machine}")
def machine_page(request: Request, machine: str, session: View, store: TheStore) -> Response:
    installed = machine_by_key(installed_machines(store, session), machine)
    return render(request, "machine.html", session, installed=installed, groups_of=groups_of)


@router.get("/trends")
def trends_page(
    request: Request, session: View, series: int | None = None, since: date | Literal[""] = ""
) -> Response:
    choices = all_series(session)
    chosen = found(session, Series, series) if series else next(iter(choices), None)
    trend = trend_of(session, chosen, since or None) if chosen else None
    return render(
        request,
        "trends.html",
        session,
        choices=choices,
        chosen=chosen,
        since=since,
        trend=trend,
        trend_data=TypeAdapter(Trend).dump_python(trend, mode="json") if trend else None,
        baseline=control_chart.BASELINE,
        most_shown=MOST_SHOWN,
    )


@router.get("/log")
def log_page(request: Request, session: View, paging: Annotated[listings.Paging, Query()]) -> Response:
    return render(request, "log.html", session, page=listings.log_entries(session, paging.page))


@router.get("/accounts")
def accounts_page(request: Request, session: View, user: Who) -> Response:
    shown = users.all_accounts(session) if user.may_act_as("administrator") else []
    return render(request, "accounts.html", session, accounts=shown, roles=users.ROLES)
