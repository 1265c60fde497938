"""Why any plan may lack its latest delivery. Verdicts stand, but an approval must acknowledge it."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, revision_of
from epidverify.clinic.store.case_files import NAMELESS, UNPLACED
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.refusals import Refusal
from epidverify.clinic.store.tables import File, LogEntry
from epidverify.core.errors import InputError

REFUSED, NAMELESS_FILE, HELD_UP = "refused", "nameless_file", "held_up"


@dataclass(frozen=True)
class Notice:
    """`key` changes when more has gone wrong, so that an earlier acknowledgement does not cover it."""

    code: str
    key: str
    text: str
    file: int | None = None


def local_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def notices(session: Session, store: Store) -> list[Notice]:
    found = [Notice(HELD_UP, revision_of(name), text) for name, text in dict(store.troubles).items()]
    if refusals := store.refusals.standing():
        found.append(_of_refusals(refusals))
    if files := session.scalars(select(File).where(UNPLACED, NAMELESS).order_by(File.id)).all():
        more = f" The same holds for {len(files) - 1} more." * (len(files) > 1)
        text = (
            f"File {files[0].id} ({files[0].name}) names no patient, and may be a delivery of any plan.{more}"
        )
        key = revision_of([(file.id, file.received_at) for file in files])
        found.append(Notice(NAMELESS_FILE, key, text, files[0].id))
    return found


def _of_refusals(refusals: list[Refusal]) -> Notice:
    last, many = refusals[-1], len(refusals) > 1
    which = f"{len(refusals)} files could not be stored, the last" if many else "A file could not be stored"
    text = (
        f"{which} on {local_time(last.at)}, from {last.sender}: {last.cause}. "
        "Send again all that failed; until then a plan may lack its latest delivery."
    )
    return Notice(REFUSED, revision_of(sorted(refusal.name for refusal in refusals)), text)


def dismiss_refusals(store: Store, key: str, reason: str, by: str) -> None:
    """For files that will not come again. The record is written before the warning goes."""
    if not reason.strip():
        raise InputError("say why the refused files are not needed")
    with store.writing() as session:
        refusals = store.refusals.standing()
        if not refusals or (notice := _of_refusals(refusals)).key != key:
            raise Conflict("the warning has changed since you opened the page: read it again")
        session.add(
            LogEntry(
                user=by, action="dismissed a warning", detail=f"{reason.strip()}. It said: {notice.text}"
            )
        )
    store.refusals.remove(refusal.name for refusal in refusals)
