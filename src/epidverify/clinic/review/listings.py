"""The lists that the pages and the API show."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field
from sqlalchemy import ColumnElement, and_, case, false, func, or_, select, union
from sqlalchemy.orm import InstrumentedAttribute, Session

from epidverify.clinic.machines.techniques import EVERY_MACHINE
from epidverify.clinic.store.case_files import UNPLACED, files_of, search_words
from epidverify.clinic.store.database import count, found
from epidverify.clinic.store.fraction_files import fraction_files_of
from epidverify.clinic.store.tables import (
    REJECTED,
    UNUSED_KINDS,
    WITHDRAWN,
    Case,
    Effect,
    File,
    LogEntry,
    Result,
    Table,
)

PAGE_SIZE = 50
_MOST_PLANS_TO_PAIR_WITH = 12
Row = TypeVar("Row", bound=Table)
OPEN = and_(Case.decision.is_(None), Case.status != WITHDRAWN)
# A form sends an empty field as "".
Day = Annotated[
    Annotated[date, Field(ge=date(1971, 1, 1), le=date(2999, 1, 1))] | None,
    BeforeValidator(lambda day: day or None),
]
_WORST_FIRST = ("fail", "not_evaluated", "review", "waiting", "queued", "pass", WITHDRAWN)
_ORDERS: dict[str, Any] = {
    "status": case(
        (Case.decision == REJECTED, -1),
        else_=case({status: rank for rank, status in enumerate(_WORST_FIRST)}, value=Case.status),
    ),
    "patient": Case.patient_name.collate("NOCASE"),
    "plan": Case.label.collate("NOCASE"),
    "linac": Case.linac,
    "rate": Case.lowest_pass_rate_percent,
    "decision": Case.decision.concat(Case.decided_by),
}


class Paging(BaseModel):
    page: int = Field(default=1, ge=1, le=10**6)


class Search(Paging):
    q: str = Field(default="", max_length=200)
    since: Day = None
    until: Day = None

    def within(self, seconds: InstrumentedAttribute[float]) -> list[ColumnElement[bool]]:
        """Both days count, by the service's clock."""
        start, end = (datetime.combine(day, time.min) if day else None for day in (self.since, self.until))
        return [
            *([seconds >= start.timestamp()] if start else []),
            *([seconds < (end + timedelta(days=1)).timestamp()] if end else []),
        ]


class PlanFilter(Search):
    show: Literal["open", "approved", "rejected", "all"] = "open"
    status: Literal["", "pass", "review", "not_evaluated", "fail", "waiting", "queued", "withdrawn"] = ""
    linac: str = ""
    sort: Literal["time", "status", "patient", "plan", "linac", "rate", "decision"] = "time"
    reverse: bool = False

    @property
    def narrows(self) -> bool:
        return any((self.q.strip(), self.status, self.linac, self.since, self.until))


class FileFilter(Paging):
    show: Literal["waiting", "aside", "ignored", "all"] = "waiting"


class LogFilter(Search):
    user: str = ""
    action: str = ""
    plan: int | None = None


@dataclass(frozen=True)
class Page(Generic[Row]):
    rows: list[Row]
    total: int
    number: int

    @property
    def last(self) -> int:
        return max(1, -(-self.total // PAGE_SIZE))


def page_of(
    session: Session, table: type[Row], conditions: Sequence[ColumnElement[bool]], number: int, *order: Any
) -> Page[Row]:
    """The newest first, where `order` does not decide."""
    query = select(table.id).where(*conditions).order_by(*order, table.id.desc())
    ids = session.scalars(query.limit(PAGE_SIZE).offset((number - 1) * PAGE_SIZE)).all()
    rows = {row.id: row for row in session.scalars(select(table).where(table.id.in_(ids)))}
    is_all = number == 1 and len(ids) < PAGE_SIZE
    return Page(
        [rows[each] for each in ids], len(ids) if is_all else count(session, table, *conditions), number
    )


def called(text: str) -> ColumnElement[bool]:
    """The plans that have each of the words in the patient's name or ID, or in their label."""
    words = [Case.search_text.contains(word) for word in search_words(text)]
    return or_(and_(*words) if words else false(), Case.plan_uid == text.strip())


def plans(session: Session, wanted: PlanFilter) -> Page[Case]:
    """A search looks through decided plans too, unless it asks for one kind."""
    conditions = [called(wanted.q)] if wanted.q.strip() else []
    if wanted.show in ("approved", "rejected"):
        conditions.append(Case.decision == wanted.show)
    elif wanted.show == "open" and not conditions:
        conditions.append(OPEN)
    if wanted.status:
        conditions.append(Case.status == wanted.status)
    if wanted.linac:
        conditions.append(Case.linac == wanted.linac)
    conditions += wanted.within(Case.last_file_at)
    if wanted.sort == "time":
        order = Case.last_file_at.asc() if wanted.reverse else Case.last_file_at.desc()
    else:
        order = (_ORDERS[wanted.sort].desc() if wanted.reverse else _ORDERS[wanted.sort].asc()).nulls_last()
    return page_of(session, Case, conditions, wanted.page, order)


def linacs(session: Session) -> list[str]:
    return list(session.scalars(select(Case.linac).distinct().where(Case.linac != "").order_by(Case.linac)))


def files(session: Session, wanted: FileFilter) -> Page[File]:
    if wanted.show == "ignored":
        # The first condition lets the database use an index.
        unused = [File.placed_case_id.is_(None), File.kind.in_(UNUSED_KINDS)]
        return page_of(session, File, unused, wanted.page, File.received_at.desc())
    conditions = {"waiting": [UNPLACED], "aside": [File.aside != ""], "all": []}[wanted.show]
    return page_of(session, File, [*conditions, File.part_of.is_(None)], wanted.page)


def log_entries(session: Session, wanted: LogFilter) -> Page[LogEntry]:
    conditions = wanted.within(LogEntry.at)
    if wanted.plan is not None:
        conditions.append(_about(session, found(session, Case, wanted.plan)))
    if wanted.user:
        conditions.append(LogEntry.user == wanted.user)
    if wanted.action:
        conditions.append(LogEntry.action == wanted.action)
    if text := wanted.q.strip():
        # Each of these reads a whole table, so they run once and not again for the count.
        cases = select(Case.id).where(called(text)).cte()
        named = or_(*(column.contains(text, autoescape=True) for column in (File.name, File.patient_id)))
        entries = select(LogEntry.id)
        matching = union(
            entries.where(LogEntry.case_id.in_(select(cases))),
            select(Effect.entry_id).where(Effect.case_id.in_(select(cases))),
            entries.where(LogEntry.file_id.in_(select(File.id).where(named))),
            entries.where(LogEntry.detail.contains(text, autoescape=True)),
        )
        ids = func.json_each(json.dumps(session.scalars(matching).all())).table_valued("value")
        conditions.append(LogEntry.id.in_(select(ids.c.value)))
    return page_of(session, LogEntry, conditions, wanted.page)


def _about(session: Session, plan: Case) -> ColumnElement[bool]:
    """All that bore on the plan: its files, and its machine from the plan's arrival to its latest version."""
    first = session.scalar(select(func.min(LogEntry.at)).filter_by(case_id=plan.id)) or 0.0
    last = session.scalar(select(func.max(Result.at)).filter_by(case_id=plan.id)) or float("inf")
    own = [*files_of(session, plan), *fraction_files_of(session, plan)]
    return or_(
        LogEntry.case_id == plan.id,
        LogEntry.id.in_(select(Effect.entry_id).filter_by(case_id=plan.id)),
        LogEntry.file_id.in_([file.id for file in own if not file.part_of]),
        and_(LogEntry.machine.in_({plan.machine, EVERY_MACHINE} - {""}), LogEntry.at.between(first, last)),
    )


def log_choices(session: Session) -> dict[str, list[str]]:
    """The users and actions that the log can be filtered by."""
    columns = {"user": LogEntry.user, "action": LogEntry.action}
    return {
        name: list(filter(None, session.scalars(select(column).distinct().order_by(column))))
        for name, column in columns.items()
    }


def versions(session: Session, plan: Case) -> list[Result]:
    return list(session.scalars(select(Result).filter_by(case_id=plan.id).order_by(Result.version.desc())))


def plans_to_pair_with(session: Session, file: File) -> list[tuple[Case, File]]:
    """Its patient's plans or, if it names no patient, the newest open ones; each with its plan file."""
    whose = Case.patient_key.in_({file.patient_key, ""}) if file.patient_key else OPEN
    same_plan = and_(File.plan_uid == Case.plan_uid, File.patient_key == Case.patient_key)
    usable = (File.kind == "plan", File.aside == "", File.problem == "", File.open_field_of == "")
    query = select(Case, File).join(File, same_plan).where(whose, *usable).order_by(Case.last_file_at.desc())
    rows = session.execute(query.limit(PAGE_SIZE))
    return list({plan.id: (plan, its_file) for plan, its_file in rows}.values())[:_MOST_PLANS_TO_PAIR_WITH]
