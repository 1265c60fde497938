"""Queueing a report for the record-and-verify system, in the transaction that makes it due."""

import uuid

from sqlalchemy.orm import Session

from epidverify.clinic.store.database import Store, count
from epidverify.clinic.store.tables import DONE, Transfer

FETCH, BY_DICOM, TO_FOLDER = "fetch", "dicom", "folder"


def queue_report(store: Store, session: Session, result_id: int, by: str) -> None:
    """The PDF is made when it is sent, so that it says how the version stands then."""
    for kind in store.destinations:
        session.add(Transfer(kind=kind, user=by, result_id=result_id, uid=f"2.25.{uuid.uuid4().int}"))


def follow_up(store: Store, session: Session, result_id: int) -> None:
    """A replaced version is sent again, as out of date, or its approval would be the last word there."""
    if count(session, Transfer, Transfer.result_id == result_id, Transfer.status == DONE):
        queue_report(store, session, result_id, "")
