"""The lists that the pages and the API show."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, and_, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from epidverify.clinic.store.case_files import NAMELESS, UNPLACED
from epidverify.clinic.store.database import Store, count
from epidverify.clinic.store.tables import WITHDRAWN, Case, Decision, File, LogEntry, Result, Table

PAGE_SIZE = 50
Row = TypeVar("Row", bound=Table)
OPEN = and_(Case.decision.is_(None), Case.status != WITHDRAWN)


class Paging(BaseModel):
    page: int = Field(default=1, ge=1, le=10**6)


class PlanFilter(Paging):
    q: str = Field(default="", max_length=200)
    show: Literal["open", "approved", "rejected", "all"] = "open"
    status: Literal["", "pass", "review", "not_evaluated", "fail", "waiting", "queued", "withdrawn"] = ""
    linac: str = ""


class FileFilter(Paging):
    show: Literal["waiting", "aside", "all"] = "waiting"


@dataclass(frozen=True)
class Page(Generic[Row]):
    rows: list[Row]
    total: int
    number: int

    @property
    def last(self) -> int:
        return max(1, -(-self.total // PAGE_SIZE))


def warnings(session: Session, store: Store) -> list[str]:
    """Why any plan may lack its latest delivery."""
    troubles = list(store.troubles.values())
    if count(session, File, UNPLACED, NAMELESS):
        troubles.append("A file that names no patient holds up the plans. See Files.")
    return troubles


def _page(
    session: Session,
    table: type[Row],
    conditions: list[ColumnElement[bool]],
    order: InstrumentedAttribute[float] | InstrumentedAttribute[int],
    number: int,
) -> Page[Row]:
    query = select(table).where(*conditions).order_by(order.desc(), table.id.desc())
    rows = session.scalars(query.limit(PAGE_SIZE).offset((number - 1) * PAGE_SIZE))
    return Page(list(rows), count(session, table, *conditions), number)


def plans(session: Session, wanted: PlanFilter) -> Page[Case]:
    """A search looks through decided plans too, unless it asks for one kind."""
    conditions = [Case.search_text.contains(word, autoescape=True) for word in wanted.q.casefold().split()]
    if wanted.show in ("approved", "rejected"):
        conditions.append(Case.decision == wanted.show)
    elif wanted.show == "open" and not conditions:
        conditions.append(OPEN)
    if wanted.status:
        conditions.append(Case.status == wanted.status)
    if wanted.linac:
        conditions.append(Case.linac == wanted.linac)
    return _page(session, Case, conditions, Case.last_file_at, wanted.page)


def linacs(session: Session) -> list[str]:
    return list(session.scalars(select(Case.linac).distinct().where(Case.linac != "").order_by(Case.linac)))


def files(session: Session, wanted: FileFilter) -> Page[File]:
    conditions = {"waiting": [UNPLACED], "aside": [File.aside != ""], "all": []}[wanted.show]
    return _page(session, File, conditions, File.id, wanted.page)


def log_entries(session: Session, page: int, case_id: int | None = None) -> Page[LogEntry]:
    return _page(session, LogEntry, [LogEntry.case_id == case_id] if case_id else [], LogEntry.id, page)


def versions(session: Session, case: Case) -> list[Result]:
    return list(session.scalars(select(Result).filter_by(case_id=case.id).order_by(Result.version.desc())))


def decisions(session: Session, result: Result) -> list[Decision]:
    """The newest, which stands, comes first."""
    return list(session.scalars(select(Decision).filter_by(result_id=result.id).order_by(Decision.id.desc())))


def beams_to_pair_with(session: Session, image: File) -> list[tuple[Case, int]]:
    """The beams of its patient's plans or, if it names no patient, of the newest open plans."""
    whose = Case.patient_key.in_({image.patient_key, ""}) if image.patient_key else OPEN
    same_plan = and_(File.plan_uid == Case.plan_uid, File.patient_key == Case.patient_key)
    query = select(Case, File.beams).join(File, same_plan).where(whose, File.kind == "plan", File.aside == "")
    rows = session.execute(query.order_by(Case.last_file_at.desc()).limit(PAGE_SIZE))
    return list(dict.fromkeys((case, beam) for case, beams in rows for beam in beams))
