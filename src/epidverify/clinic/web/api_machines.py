"""The API for machines, their commissioning and their trends."""

import re
import shutil
import uuid
from datetime import date
from typing import Annotated, Any

from fastapi import APIRouter, Form, Response, UploadFile

from epidverify.clinic.errors import NotFound
from epidverify.clinic.machines.commissioning import CommissionRequest
from epidverify.clinic.machines.installed import (
    InstalledMachine,
    add_machine,
    installed_machines,
    key_for,
    machine_by_key,
    save_criteria,
    set_aliases,
)
from epidverify.clinic.store.database import found
from epidverify.clinic.store.folder import move_flushed
from epidverify.clinic.store.tables import Job, LogEntry, Series
from epidverify.clinic.trends.series import Trend, all_series, csv_of, trend_of
from epidverify.clinic.web.api_files import save_upload
from epidverify.clinic.web.gate import Administrator, TheStore, View, Who
from epidverify.core.criteria import Criteria, Record

router = APIRouter()
_MOST_SETTINGS_BYTES = 10**7


class Names(Record):
    names: list[str] = []  # noqa: RUF012  (pydantic copies it)


class CommissionForm(CommissionRequest):
    files: list[UploadFile]


@router.get("/machines")
def list_machines(session: View, store: TheStore) -> list[InstalledMachine]:
    return installed_machines(store, session)


@router.post("/machines")
def import_machine(
    machine: Annotated[str, Form()], file: UploadFile, store: TheStore, user: Who
) -> dict[str, str]:
    settings, may_set_criteria = file.file.read(_MOST_SETTINGS_BYTES), user.may_act_as("administrator")
    return {"machine": add_machine(store, machine, settings, user.name, may_set_criteria)}


@router.post("/machines/{machine}/names", status_code=204)
def set_names(machine: str, given: Names, store: TheStore, user: Who) -> None:
    set_aliases(store, machine, given.names, user.name)


@router.post("/machines/{machine}/criteria", status_code=204)
def set_criteria(machine: str, criteria: Criteria, store: TheStore, user: Administrator) -> None:
    save_criteria(store, machine, criteria, user.name)


@router.get("/machines/{machine}/reports/{report}")
def read_report(machine: str, report: str, session: View, store: TheStore) -> Response:
    if report not in machine_by_key(installed_machines(store, session), machine).reports:
        raise NotFound(f"the machine has no report {report}")
    policy = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
    page = (store.folder.machines / machine / report).read_bytes()
    return Response(page, media_type="text/html", headers={"Content-Security-Policy": policy})


@router.post("/commissionings", status_code=202)
def commission(form: Annotated[CommissionForm, Form()], store: TheStore, user: Who) -> dict[str, int]:
    form.options()  # refuses a quality that is none
    with store.reading() as session:
        key = key_for(installed_machines(store, session), form.machine)
    options = form.model_dump(exclude={"files"}) | {"machine": key}
    job = Job(kind="commissioning", user=user.name, folder=uuid.uuid4().hex, options=options)
    scratch = store.folder.scratch()
    try:
        scratch.mkdir()
        # Beam data and tables are known by their names, so those are kept.
        for index, upload in enumerate(form.files):
            name = re.sub(r"[^\w.-]|^\.", "_", upload.filename or "", flags=re.ASCII)[-100:]
            save_upload(upload, scratch / (f"{index}-{name}" if (scratch / name).exists() else name))
        move_flushed(scratch, store.folder.commissioning(job.folder))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    with store.writing() as session:
        detail = f"{key}, from {len(form.files)} files"
        session.add_all([job, LogEntry(user=user.name, action="began commissioning", detail=detail)])
    return {"job": job.id}


@router.get("/trends")
def list_series(session: View) -> list[dict[str, Any]]:
    fields = ("id", "machine", "quality", "criteria", "simulated")
    return [{field: getattr(series, field) for field in fields} for series in all_series(session)]


@router.get("/trends/{series}")
def read_trend(series: int, session: View, since: date | None = None) -> Trend:
    return trend_of(session, found(session, Series, series), since)


@router.get("/trends/{series}/beams.csv")
def download_csv(series: int, session: View, since: date | None = None) -> Response:
    table = csv_of(session, found(session, Series, series), since).encode("utf-8-sig")
    disposition = f'attachment; filename="trend-{series}.csv"'
    return Response(table, media_type="text/csv", headers={"Content-Disposition": disposition})
