"""The API for uploading files, and for what a physicist says of one."""

import os
import shutil
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Query, Response, UploadFile
from pydantic import Field

from epidverify.clinic.intake.files import Origin, Receipt, take_path
from epidverify.clinic.machines.installed import installed_machines, machine_by_key
from epidverify.clinic.review import actions, documents, listings, notices
from epidverify.clinic.store.database import found
from epidverify.clinic.store.tables import File
from epidverify.clinic.web.gate import Seen, TheStore, View, Who
from epidverify.clinic.web.schemas import FileRow, Listed
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError

router = APIRouter()


class BeamChoice(Record):
    plan: int
    beam: int | None = None


class Reason(Record):
    reason: str = Field(max_length=300)


class ScaleFactor(Record):
    scale_factor: float = Field(gt=0)


class OpenFieldChoice(Record):
    machine: str


def save_upload(upload: UploadFile, path: Path) -> None:
    with path.open("wb") as stream:
        shutil.copyfileobj(upload.file, stream)
        stream.flush()
        os.fsync(stream.fileno())


@router.get("/files")
def list_files(wanted: Annotated[listings.FileFilter, Query()], session: View) -> Listed[FileRow]:
    return Listed[FileRow].model_validate(listings.files(session, wanted))


@router.post("/files")
def upload_files(
    files: list[UploadFile], store: TheStore, user: Who, open_field_of: Annotated[str, Form()] = ""
) -> list[Receipt]:
    if open_field_of:
        with store.reading() as session:
            machine_by_key(installed_machines(store, session), open_field_of)
    receipts: list[Receipt] = []
    for upload in files:
        scratch, name = store.folder.scratch(), upload.filename or "upload"
        try:
            save_upload(upload, scratch)
            receipts += take_path(
                store, scratch, name, Origin(f"an upload by {user.name}", user.name, open_field_of)
            )
        except InputError as error:
            message = str(error).replace(str(scratch), name)
            raise InputError(f"{message}. It and the files after it were not taken") from error
        finally:
            scratch.unlink(missing_ok=True)
    return receipts


@router.get("/files/{file}/picture.png")
def read_picture(file: int, session: View, store: TheStore, beam: int | None = None) -> Response:
    return Response(documents.sketch_of(store, found(session, File, file), beam), media_type="image/png")


@router.post("/files/{file}/pairing", status_code=204)
def pair(file: int, pairing: BeamChoice, store: TheStore, user: Who, seen: Seen = None) -> None:
    actions.pair(store, file, pairing.plan, pairing.beam, user.name, seen)


@router.post("/files/{file}/aside", status_code=204)
def set_aside(file: int, given: Reason, store: TheStore, user: Who, seen: Seen = None) -> None:
    actions.set_aside(store, file, given.reason, user.name, seen)


@router.post("/files/{file}/scale-factor", status_code=204)
def give_scale_factor(file: int, given: ScaleFactor, store: TheStore, user: Who, seen: Seen = None) -> None:
    actions.give_scale_factor(store, file, given.scale_factor, user.name, seen)


@router.post("/files/{file}/open-field", status_code=204)
def use_as_open_field(
    file: int, given: OpenFieldChoice, store: TheStore, user: Who, seen: Seen = None
) -> None:
    actions.use_as_open_field(store, file, given.machine, user.name, seen)


@router.post("/files/{file}/reset", status_code=204)
def reset(file: int, store: TheStore, user: Who, seen: Seen = None) -> None:
    actions.reset_file(store, file, user.name, seen)


@router.post("/notices/{key}/dismissal", status_code=204)
def dismiss(key: str, given: Reason, store: TheStore, user: Who) -> None:
    notices.dismiss_refusals(store, key, given.reason, user.name)
