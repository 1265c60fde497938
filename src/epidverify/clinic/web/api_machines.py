"""The API for machines, their commissioning and their trends."""

import shutil
import uuid
from collections.abc import Callable, Collection
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import Field

from epidverify.clinic.errors import NotFound
from epidverify.clinic.machines import constancy, drafts, installed, slabs, techniques
from epidverify.clinic.machines.commissioning import CommissionRequest
from epidverify.clinic.machines.installed import (
    InstalledMachine,
    Practice,
    installed_machines,
    machine_by_key,
)
from epidverify.clinic.review.documents import commissioning_report
from epidverify.clinic.store.database import Store, found
from epidverify.clinic.store.folder import move_flushed, safe_name
from epidverify.clinic.store.tables import Job, LogEntry, Series
from epidverify.clinic.trends.series import MOST_SHOWN, Trend, all_series, csv_of, set_baseline, trend_of
from epidverify.clinic.web.api_files import save_upload
from epidverify.clinic.web.gate import Administrator, Seen, TheStore, View, Who
from epidverify.clinic.web.schemas import OpenFieldRow
from epidverify.core.criteria import Criteria, Record

router = APIRouter()
_MOST_SETTINGS_BYTES = 10**7


class Names(Record):
    names: list[str] = []  # noqa: RUF012  (pydantic copies it)


class Title(Record):
    title: str = Field(max_length=40)


class Retirement(Record):
    retired: bool


class ModelChoice(Record):
    version: str
    quality: str


class Settlement(Record):
    accept: bool


class BaselineChoice(Record):
    start: date | None = None


class SlabChoice(CommissionRequest):
    """`image` is any one file of the delivery."""

    image: int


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
    return {"machine": installed.add_machine(store, machine, settings, user.name, may_set_criteria)}


@router.post("/machines/{machine}/names", status_code=204)
def set_names(machine: str, given: Names, store: TheStore, user: Who, seen: Seen = None) -> None:
    installed.set_aliases(store, machine, given.names, user.name, seen)


@router.post("/machines/{machine}/title", status_code=204)
def rename(machine: str, given: Title, store: TheStore, user: Administrator, seen: Seen = None) -> None:
    installed.rename(store, machine, given.title, user.name, seen)


@router.post("/machines/{machine}/retirement", status_code=204)
def retire(machine: str, given: Retirement, store: TheStore, user: Administrator) -> None:
    installed.set_retired(store, machine, given.retired, user.name)


@router.post("/machines/{machine}/criteria", status_code=204)
def set_criteria(
    machine: str, criteria: Criteria, store: TheStore, user: Administrator, seen: Seen = None
) -> None:
    installed.save_criteria(store, machine, criteria, user.name, seen)


@router.post("/machines/{machine}/practice", status_code=204)
def set_practice(
    machine: str, practice: Practice, store: TheStore, user: Administrator, seen: Seen = None
) -> None:
    installed.save_practice(store, machine, practice, user.name, seen)


@router.get("/machines/{machine}/earlier-models")
def list_earlier_models(machine: str, session: View, store: TheStore) -> list[drafts.EarlierModel]:
    return drafts.earlier_models(store, machine_by_key(installed_machines(store, session), machine))


@router.post("/machines/{machine}/restore", status_code=204)
def restore(
    machine: str, choice: ModelChoice, store: TheStore, user: Administrator, seen: Seen = None
) -> None:
    drafts.restore(store, machine, choice.version, choice.quality, user.name, seen)


@router.get("/machines/{machine}/open-fields")
def list_open_fields(machine: str, session: View) -> list[OpenFieldRow]:
    return list(map(OpenFieldRow.model_validate, constancy.open_fields(session, machine, MOST_SHOWN)))


@router.get("/machines/{machine}/reports/{report}")
def read_report(machine: str, report: str, session: View, store: TheStore) -> Response:
    names = machine_by_key(installed_machines(store, session), machine).reports
    return _report(store.folder.machines / machine, names, report, "")


@router.get("/jobs/{job}/reports/{report}")
def read_draft_report(job: int, report: str, session: View, store: TheStore) -> Response:
    row = found(session, Job, job)
    folder = store.folder.draft(row.folder) / row.options.get("machine", "")
    standing = {drafts.OPEN: "DRAFT: NOT IN USE", drafts.DISCARDED: "DISCARDED DRAFT"}.get(
        row.outcome.get("draft", ""), ""
    )
    return _report(folder, row.outcome.get("reports", ()), report, standing)


def _report(folder: Path, names: Collection[str], report: str, standing: str) -> Response:
    """Each of `names` is a page, and has a PDF too."""
    if (page := report.removesuffix(".pdf") + ".html" * report.endswith(".pdf")) not in names:
        raise NotFound(f"there is no report {report}")
    if page != report:
        headers = {"Content-Disposition": "attachment"}
        return Response(
            commissioning_report(folder / page, standing), media_type="application/pdf", headers=headers
        )
    policy = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
    return Response(
        (folder / page).read_bytes(), media_type="text/html", headers={"Content-Security-Policy": policy}
    )


@router.post("/jobs/{job}/draft", status_code=204)
def settle_draft(job: int, given: Settlement, store: TheStore, user: Administrator) -> None:
    drafts.settle(store, job, given.accept, user.name)


@router.post("/commissionings", status_code=202)
def commission(form: Annotated[CommissionForm, Form()], store: TheStore, user: Who) -> dict[str, int]:
    def save(folder: Path) -> int:
        # Beam data and tables are known by their names, so those are kept.
        for index, upload in enumerate(form.files):
            name = safe_name(upload.filename or "")
            save_upload(upload, folder / (f"{index}-{name}" if (folder / name).exists() else name))
        return len(form.files)

    return _queue_commissioning(store, form, save, user.name)


@router.post("/slab-commissionings", status_code=202)
def commission_slabs(choice: SlabChoice, session: View, store: TheStore, user: Who) -> dict[str, int]:
    copy = partial(slabs.copy_delivery, session, store.folder, choice.image)
    return _queue_commissioning(store, choice, copy, user.name)


def _queue_commissioning(
    store: Store, request: CommissionRequest, fill: Callable[[Path], int], by: str
) -> dict[str, int]:
    """`fill` puts the files into a folder, and returns their count."""
    request.options()  # refuses a quality that is none
    with store.reading() as session:
        key = installed.key_for(installed_machines(store, session), request.machine)
    options = request.model_dump(include=set(CommissionRequest.model_fields)) | {"machine": key}
    job = Job(kind="commissioning", user=by, folder=uuid.uuid4().hex, options=options)
    scratch = store.folder.scratch()
    try:
        scratch.mkdir()
        files = fill(scratch)
        move_flushed(scratch, store.folder.commissioning(job.folder))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    with store.writing() as session:
        detail = f"{key}, from {files} files"
        session.add_all([job, LogEntry(user=by, action="began commissioning", detail=detail)])
    return {"job": job.id}


@router.get("/techniques")
def list_techniques(session: View) -> list[dict[str, Any]]:
    return [each.model_dump() | {"revision": each.revision} for each in techniques.all_techniques(session)]


@router.post("/techniques", status_code=204)
def save_technique(
    technique: techniques.Technique, store: TheStore, user: Administrator, seen: Seen = None
) -> None:
    techniques.save_technique(store, technique, user.name, seen)


@router.post("/techniques/{name}/removal", status_code=204)
def remove_technique(name: str, store: TheStore, user: Administrator, seen: Seen = None) -> None:
    techniques.remove_technique(store, name, user.name, seen)


@router.get("/trends")
def list_series(session: View) -> list[dict[str, Any]]:
    fields = ("id", "machine", "quality", "criteria", "simulated", "baseline_from")
    return [{field: getattr(series, field) for field in fields} for series in all_series(session)]


@router.get("/trends/{series}")
def read_trend(series: int, session: View, since: date | None = None) -> Trend:
    return trend_of(session, found(session, Series, series), since)


@router.post("/trends/{series}/baseline", status_code=204)
def choose_baseline(
    series: int, choice: BaselineChoice, store: TheStore, user: Who, seen: Seen = None
) -> None:
    set_baseline(store, series, choice.start, user.name, seen)


@router.get("/trends/{series}/beams.csv")
def download_csv(series: int, session: View, since: date | None = None) -> Response:
    table = csv_of(session, found(session, Series, series), since).encode("utf-8-sig")
    disposition = f'attachment; filename="trend-{series}.csv"'
    return Response(table, media_type="text/csv", headers={"Content-Disposition": disposition})
