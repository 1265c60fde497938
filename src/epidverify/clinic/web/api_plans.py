"""The API for plans, their versions and trials."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from epidverify.clinic.errors import NotFound
from epidverify.clinic.review import actions, decisions, documents, listings, treatment
from epidverify.clinic.review.notices import notices
from epidverify.clinic.store.case_files import files_of
from epidverify.clinic.store.database import found
from epidverify.clinic.store.records import StatedBody, StatedReading, StatedReference
from epidverify.clinic.store.tables import Case, Job
from epidverify.clinic.web.gate import Seen, TheStore, View, Who
from epidverify.clinic.web.schemas import (
    DecisionRow,
    FileRow,
    JobRow,
    PlanDetail,
    PlanList,
    PlanRow,
    VersionRow,
)
from epidverify.core.criteria import GammaCriteria, Record

router = APIRouter()


class Comparison(StatedReference):
    against: Literal["prediction", "reference"] = "prediction"
    correct_drift: bool = False


class MachineChoice(Record):
    machine: str | None = None


@router.get("/plans")
def list_plans(wanted: Annotated[listings.PlanFilter, Query()], session: View, store: TheStore) -> PlanList:
    page = listings.plans(session, wanted)
    rows = [PlanRow.model_validate(case) for case in page.rows]
    standing = notices(session, store)
    return PlanList(rows=rows, total=page.total, warnings=[each.text for each in standing], notices=standing)


@router.get("/plans/{plan}")
def read_plan(plan: int, session: View, store: TheStore) -> PlanDetail:
    case = found(session, Case, plan)
    versions = [
        VersionRow(
            version=result.version,
            at=datetime.fromtimestamp(result.at, UTC),
            verdict=result.verdict,
            stands=decisions.stands(case, result),
            decisions=[DecisionRow.model_validate(each) for each in decisions.decisions_on(session, result)],
        )
        for result in listings.versions(session, case)
    ]
    standing = notices(session, store)
    return PlanDetail(
        **dict(PlanRow.model_validate(case)),
        versions=versions,
        files=[FileRow.model_validate(file) for file in files_of(session, case) if not file.part_of],
        warnings=[each.text for each in standing],
        notices=standing,
        revisions=actions.statement_revisions(case)
        | {"treatment": treatment.treatment_revision(session, case)},
    )


@router.post("/plans/{plan}/analysis", status_code=204)
def analyse_again(plan: int, store: TheStore, user: Who) -> None:
    actions.analyse_again(store, plan, user.name)


@router.post("/plans/{plan}/machine", status_code=204)
def choose_machine(plan: int, choice: MachineChoice, store: TheStore, user: Who, seen: Seen = None) -> None:
    actions.choose_machine(store, plan, choice.machine, user.name, seen)


@router.post("/plans/{plan}/reading", status_code=204)
def state_reading(plan: int, reading: StatedReading, store: TheStore, user: Who, seen: Seen = None) -> None:
    actions.state_reading(store, plan, reading, user.name, seen)


@router.post("/plans/{plan}/comparison", status_code=204)
def choose_comparison(plan: int, choice: Comparison, store: TheStore, user: Who, seen: Seen = None) -> None:
    reference = StatedReference(ssd_mm=choice.ssd_mm, depth_mm=choice.depth_mm)
    chosen = reference if choice.against == "reference" else None
    actions.choose_comparison(store, plan, chosen, choice.correct_drift, user.name, seen)


@router.post("/plans/{plan}/patient", status_code=204)
def state_body(plan: int, body: StatedBody, store: TheStore, user: Who, seen: Seen = None) -> None:
    actions.state_body(store, plan, body, user.name, seen)


@router.get("/plans/{plan}/versions/{version}")
def read_result(plan: int, version: int, session: View) -> Response:
    result = decisions.version_of(session, found(session, Case, plan), version)
    return Response(result.document, media_type="application/json")


@router.get("/plans/{plan}/versions/{version}/report.pdf")
def download_pdf(plan: int, version: int, session: View, store: TheStore) -> Response:
    case = found(session, Case, plan)
    pdf = documents.pdf_report(session, store, case, decisions.version_of(session, case, version))
    disposition = f'attachment; filename="plan-{plan}-version-{version}.pdf"'
    return Response(pdf, media_type="application/pdf", headers={"Content-Disposition": disposition})


@router.get("/plans/{plan}/versions/{version}/maps/{beam}")
def read_maps(plan: int, version: int, beam: int, session: View, store: TheStore) -> dict[str, Any]:
    result = decisions.version_of(session, found(session, Case, plan), version)
    return documents.maps_of(store.folder.pictures(result.pictures), beam)


@router.get("/plans/{plan}/versions/{version}/figures/{name}.png")
def read_figure(plan: int, version: int, name: str, session: View, store: TheStore) -> Response:
    figures = documents.figures_of(store, decisions.version_of(session, found(session, Case, plan), version))
    if name not in figures:
        raise NotFound(f"this version has no figure {name}")
    return Response(figures[name].read_bytes(), media_type="image/png")


@router.post("/plans/{plan}/versions/{version}/decision", status_code=204)
def decide(
    plan: int, version: int, new: decisions.NewDecision, store: TheStore, user: Who, seen: int | None = None
) -> None:
    decisions.decide(store, plan, version, new, user.name, seen)


@router.post("/plans/{plan}/versions/{version}/trials", status_code=202)
def try_criteria(plan: int, version: int, gamma: GammaCriteria, store: TheStore, user: Who) -> dict[str, int]:
    return {"job": actions.try_criteria(store, plan, version, gamma, user.name)}


@router.get("/jobs/{job}")
def read_job(job: int, session: View) -> JobRow:
    return JobRow.model_validate(found(session, Job, job))


@router.get("/jobs/{job}/maps/{beam}")
def read_trial_maps(job: int, beam: int, session: View, store: TheStore) -> dict[str, Any]:
    return documents.maps_of(store.folder.pictures(found(session, Job, job).folder), beam)
