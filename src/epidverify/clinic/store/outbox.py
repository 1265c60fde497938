"""Queueing a report for the record-and-verify system, in the transaction that makes it due."""

import uuid

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.store.database import Store
from epidverify.clinic.store.tables import DONE, QUEUED, Case, Result, Transfer

FETCH, BY_DICOM, TO_FOLDER = "fetch", "dicom", "folder"


def queue_report(store: Store, session: Session, result_id: int, by: str) -> None:
    """The PDF is made when it is sent, so that it says how the version stands then."""
    session.add_all(_report(kind, result_id, by) for kind in store.destinations)


def follow_up(session: Session, case: Case) -> None:
    """Send a report again once its version has ceased to stand, or stands again.

    Otherwise an approval would be the last word there, while here the plan is no longer cleared.
    """
    if case.status == QUEUED or case.in_question:
        return  # How it stands is not yet known.
    query = select(Transfer, Result.verdict).join(Result).where(Result.case_id == case.id)
    rows = session.execute(query.order_by(Transfer.id)).all()
    due = {(each.kind, each.result_id) for each, _ in rows if each.status != DONE}
    for (kind, result_id), (last, verdict) in {(t.kind, t.result_id): (t, v) for t, v in rows}.items():
        stands = (case.result_id, case.status) == (result_id, verdict)
        if (kind, result_id) not in due and last.stood != stands:
            session.add(_report(kind, result_id, ""))


def _report(kind: str, result_id: int | None, by: str) -> Transfer:
    return Transfer(kind=kind, user=by, result_id=result_id, uid=f"2.25.{uuid.uuid4().int}")
