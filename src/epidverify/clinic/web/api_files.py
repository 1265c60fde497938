"""The API for uploading files, and for what a physicist says of one."""

import os
import shutil
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, UploadFile
from pydantic import Field

from epidverify.clinic.intake.files import Receipt, take_path
from epidverify.clinic.review import actions, listings
from epidverify.clinic.web.gate import TheStore, View, Who
from epidverify.clinic.web.schemas import FileRow, Listed
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError

router = APIRouter()


class BeamChoice(Record):
    plan: int
    beam: int


class Reason(Record):
    reason: str = Field(max_length=300)


class ScaleFactor(Record):
    scale_factor: float = Field(gt=0)


def save_upload(upload: UploadFile, path: Path) -> None:
    with path.open("wb") as stream:
        shutil.copyfileobj(upload.file, stream)
        stream.flush()
        os.fsync(stream.fileno())


@router.get("/files")
def list_files(wanted: Annotated[listings.FileFilter, Query()], session: View) -> Listed[FileRow]:
    return Listed[FileRow].model_validate(listings.files(session, wanted))


@router.post("/files")
def upload_files(files: list[UploadFile], store: TheStore, user: Who) -> list[Receipt]:
    receipts: list[Receipt] = []
    for upload in files:
        scratch, name = store.folder.scratch(), upload.filename or "upload"
        try:
            save_upload(upload, scratch)
            receipts += take_path(store, scratch, name, f"an upload by {user.name}")
        except InputError as error:
            message = str(error).replace(str(scratch), name)
            raise InputError(f"{message}. It and the files after it were not taken") from error
        finally:
            scratch.unlink(missing_ok=True)
    return receipts


@router.post("/files/{file}/pairing", status_code=204)
def pair(file: int, pairing: BeamChoice, store: TheStore, user: Who) -> None:
    actions.pair(store, file, pairing.plan, pairing.beam, user.name)


@router.post("/files/{file}/aside", status_code=204)
def set_aside(file: int, given: Reason, store: TheStore, user: Who) -> None:
    actions.set_aside(store, file, given.reason, user.name)


@router.post("/files/{file}/scale-factor", status_code=204)
def give_scale_factor(file: int, given: ScaleFactor, store: TheStore, user: Who) -> None:
    actions.give_scale_factor(store, file, given.scale_factor, user.name)


@router.post("/files/{file}/reset", status_code=204)
def reset(file: int, store: TheStore, user: Who) -> None:
    actions.reset_file(store, file, user.name)
