"""Approving and rejecting a version of a plan."""

import unicodedata
from dataclasses import dataclass
from typing import Literal

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotFound
from epidverify.clinic.machines.installed import installed_machines
from epidverify.clinic.review.notices import local_time, notices
from epidverify.clinic.review.reservations import reservations
from epidverify.clinic.store.database import Store, found
from epidverify.clinic.store.outbox import queue_report
from epidverify.clinic.store.tables import APPROVED, PROPOSED, REJECTED, Case, Decision, LogEntry, Result
from epidverify.core.criteria import Record, Verdict
from epidverify.core.errors import InputError

Reason = Literal["repeated", "measured", "no_effect", "measurement", "physician", "other"]
REASONS: dict[str, str] = {
    "repeated": "The cause was found and corrected, and the delivery repeated",
    "measured": "Another measurement shows that the delivery is right",
    "no_effect": "The difference does not matter for this patient",
    "measurement": "The difference comes from the panel or the model",
    "physician": "The physician accepts the difference",
    "other": "Another reason",
}
LONGEST_COMMENT = 600  # what the PDF shows whole
# About two short words. A letter of a script without spaces, such as Chinese, counts as two.
_FEWEST_LETTERS, _FEWEST_DIFFERENT = 8, 4


class NewDecision(Record):
    """`acknowledged` holds the keys of the notices that the user has read."""

    decision: Literal["approved", "rejected"]
    comment: str = ""
    reason: Reason = "other"
    acknowledged: tuple[str, ...] = Field(default=(), max_length=100)


@dataclass(frozen=True)
class Demands:
    """What an approval of the standing version needs. With `reservations`, a pass needs what a fail does."""

    reason: bool
    second_person: bool
    reservations: tuple[str, ...]


def version_of(session: Session, case: Case, version: int) -> Result:
    query = select(Result).filter_by(case_id=case.id, version=version)
    result = session.scalar(query) if 0 < version < 2**63 else None
    if result is None:
        raise NotFound(f"this plan has no version {version}")
    return result


def stands(case: Case, result: Result) -> bool:
    """Whether this version is the plan's verdict now."""
    return case.result_id == result.id and case.status == result.verdict


def decisions_on(session: Session, result: Result) -> list[Decision]:
    """The newest, which stands, comes first."""
    return list(session.scalars(select(Decision).filter_by(result_id=result.id).order_by(Decision.id.desc())))


def earlier_rejections(session: Session, result: Result) -> list[tuple[int, Decision]]:
    """Of the plan's versions before this one, each with its number, the newest first."""
    query = select(Result.version, Decision).join(Decision).where(Decision.decision == REJECTED)
    query = query.where(Result.case_id == result.case_id, Result.version < result.version)
    return [(version, each) for version, each in session.execute(query.order_by(Decision.id.desc()))]


def demands(store: Store, session: Session, case: Case) -> Demands:
    """For a case whose latest version stands."""
    machines = installed_machines(store, session)
    used = next((each for each in machines if each.key == case.machine), None)
    against = tuple(reservations(session, case, used))
    is_clean = case.status == Verdict.PASS and not against
    # Choosing another machine does not shed the practice of the plan's own linac.
    own = [each for each in machines if each is used or any(map(each.is_called, case.linac.split(", ")))]
    two = not is_clean and any(each.practice.second_person for each in own)
    return Demands(not is_clean or bool(case.rejected_by or case.decision), two, against)


def show_decision(case: Case, decision: Decision | None) -> None:
    """Make it the one that the worklist shows."""
    case.decided_by = decision.user if decision else ""
    case.decision = decision.decision if decision and decision.decision != PROPOSED else None


def decide(
    store: Store, case_id: int, version: int, new: NewDecision, by: str, seen: int | None = None
) -> None:
    """`seen` is the number of decisions on this version that the user was shown."""
    if len(comment := new.comment.strip()) > LONGEST_COMMENT:
        raise InputError(f"the comment is past the limit of {LONGEST_COMMENT} characters")
    with store.writing() as session:
        case = found(session, Case, case_id)
        result = version_of(session, case, version)
        if not stands(case, result):
            raise Conflict(f"version {version} no longer stands, as the plan's files have changed")
        earlier = decisions_on(session, result)
        last = earlier[0] if earlier else None
        if last and (last.user, last.comment, last.decision == REJECTED) == (
            by,
            comment,
            new.decision == REJECTED,
        ):
            return  # A double click, or a request that was sent again.
        overturns = last and last.user != by and (last.decision, new.decision) == (REJECTED, APPROVED)
        if last and (overturns if seen is None else seen != len(earlier)):
            raise Conflict(
                f"{last.user} has {last.decision} this version, at {local_time(last.at)}"
                f"{': ' * bool(last.comment)}{last.comment}. Your decision was not saved"
            )
        decision, remarks = Decision(result_id=result.id, user=by, decision=new.decision, comment=comment), []
        if new.decision == APPROVED:
            remarks = _approve(store, session, case, decision, new, last)
        elif not comment:
            raise InputError("write a comment that says why you reject it")
        else:
            case.rejected_by = by
        session.add(decision)
        show_decision(case, decision)
        if case.decision:
            queue_report(store, session, result.id, by)
        verdict = result.verdict.replace("_", " ")
        parts = [f"version {version} ({verdict})", REASONS.get(decision.reason or "", ""), comment, *remarks]
        action = "proposed to approve" if decision.decision == PROPOSED else decision.decision
        session.add(LogEntry(user=by, action=action, case_id=case.id, detail=": ".join(filter(None, parts))))


def _approve(
    store: Store, session: Session, case: Case, decision: Decision, new: NewDecision, last: Decision | None
) -> list[str]:
    """Check and complete an approval. Returns what the log adds."""
    if case.is_older:
        raise Conflict(
            "this version was judged by an older epidverify, with fewer checks: "
            "analyse the plan again, and decide on the new version"
        )
    standing = notices(session, store)
    if unread := [notice for notice in standing if notice.key not in new.acknowledged]:
        raise Conflict(f"acknowledge this notice first. {unread[0].text}")
    needed = demands(store, session, case)
    if needed.reason:
        if not is_in_words(decision.comment):
            raise InputError(". ".join(["write in a few words why it can be approved", *needed.reservations]))
        decision.reason = new.reason
    if needed.second_person and case.decision != APPROVED:
        if not last or last.decision != PROPOSED:
            decision.decision = PROPOSED
        elif last.user == decision.user:
            raise Conflict("a second person must approve this version")
    case.ever_approved = case.ever_approved or decision.decision == APPROVED
    remarks = [f"in spite of “{text}”" for text in needed.reservations]
    return [*remarks, *(f"acknowledged the notice “{notice.text}”" for notice in standing)]


def is_in_words(comment: str) -> bool:
    letters = [letter for letter in comment.casefold() if unicodedata.category(letter)[0] in "LM"]
    weight = sum(1 + (unicodedata.east_asian_width(letter) == "W") for letter in letters)
    return weight >= _FEWEST_LETTERS and len(set(letters)) >= _FEWEST_DIFFERENT
