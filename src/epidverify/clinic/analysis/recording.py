"""Writing down what became of a queued case. Each function runs inside the caller's transaction."""

import uuid
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from epidverify.clinic.analysis.readiness import Hold, counting
from epidverify.clinic.analysis.tasks import Analysis
from epidverify.clinic.review.decisions import decisions_on, show_decision
from epidverify.clinic.review.reservations import earlier_objection
from epidverify.clinic.store.case_files import describe, files_of, record_placement
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.folder import move_flushed
from epidverify.clinic.store.fraction_files import deliveries_near
from epidverify.clinic.store.outbox import follow_up
from epidverify.clinic.store.records import Request
from epidverify.clinic.store.tables import ESSENTIAL_KINDS, REJECTED, WITHDRAWN, Case, File, LogEntry, Result
from epidverify.clinic.trends.series import keep_points_of, record_points
from epidverify.core.criteria import Verdict
from epidverify.verify.result import PlanResult

# Another plan's files can change these, and leave this plan's findings as they were.
_INCIDENTAL = {"verified_at": True, "unused_files": True, "beams": {"__all__": {"match_margin"}}}


def step_back(session: Session, case: Case) -> None:
    """Return to the last version that judged no file which has since turned out to be of a fraction.

    If the next analysis says the same, that version stands again with its decision. A rejection is never
    undone in this way.
    """
    fractions = {file.sha256 for file in deliveries_near(session, case) if file.is_fraction}
    versions = select(Result).where(Result.case_id == case.id, Result.id <= (case.result_id or 0))
    is_rejected = False
    for version in session.scalars(versions.order_by(Result.id.desc())).all() if fractions else ():
        if not is_rejected and fractions.isdisjoint(version.hashes):
            case.result_id = version.id
            return
        case.result_id, case.result_request = None, ""
        is_rejected |= any(each.decision == REJECTED for each in decisions_on(session, version))


def is_covered(session: Session, case: Case, request: Request) -> bool:
    """Whether the latest version rests on just this. A later open field does not reach a decided one."""
    if not case.result_request:
        return False
    stored = Request.model_validate_json(case.result_request)
    if decisions_on(session, session.get_one(Result, case.result_id)):
        request = request.model_copy(update={"checks": stored.checks})
    return request == stored


def is_news(session: Session, case: Case, result: PlanResult) -> bool:
    """Whether it says anything but what the latest version does, unlike a second copy of a file."""
    latest = session.get(Result, case.result_id) if case.result_id else None
    return latest is None or not says_the_same(PlanResult.model_validate_json(latest.document), result)


def record_hold(session: Session, case: Case, hold: Hold, result: PlanResult | None = None) -> None:
    case.status, case.summary, case.in_question = hold.status, hold.reason, list(hold.in_question)
    files = counting(case, files_of(session, case)) if hold.status != WITHDRAWN else []
    if keep_points_of(session, case, [file.sha256 for file in files if file.kind == "image"]):
        case.result_request = ""  # Only an analysis can bring those points back.
    _account_for_files(session, case, result)
    follow_up(session, case)


def record_result(
    session: Session, store: Store, case: Case, request: Request, analysis: Analysis, pictures: Path
) -> None:
    """Add a version, if it has news."""
    if not is_news(session, case, result := analysis.result):
        latest = session.get_one(Result, case.result_id)
    else:
        name, last = uuid.uuid4().hex, select(func.max(Result.version)).filter_by(case_id=case.id)
        move_flushed(pictures, store.folder.pictures(name))
        latest = Result(
            case_id=case.id,
            version=(session.scalar(last) or 0) + 1,
            verdict=result.verdict.value,
            pictures=name,
            request=request.model_dump_json(),
            document=result.model_dump_json(),
        )
        session.add(latest)
        session.flush()
        criteria = f", by the criteria {result.criteria_set}" * bool(result.criteria_set)
        detail = f"version {latest.version}: {latest.verdict.replace('_', ' ')}{criteria}"
        session.add(LogEntry(action="verified", case_id=case.id, detail=detail))
    record_points(session, case, latest.version, result, analysis.trended)
    case.result_id, case.result_request = latest.id, request.model_dump_json()
    restore_verdict(session, case, result)


def restore_verdict(session: Session, case: Case, result: PlanResult | None = None) -> None:
    """Show the latest version, which the caller has found to cover all of the case's input."""
    latest = session.get_one(Result, case.result_id)
    result = result or PlanResult.model_validate_json(latest.document)
    rates = [beam.pass_rate_percent for beam in result.beams if beam.pass_rate_percent is not None]
    case.status, case.summary, case.is_older = (
        latest.verdict,
        next(iter(result.reasons), "") or earlier_objection(session, latest),
        not result.checks,
    )
    case.lowest_pass_rate_percent, case.simulated = min(rates, default=None), result.simulated
    case.in_question = []
    show_decision(case, next(iter(decisions_on(session, latest)), None))
    _account_for_files(session, case, result)
    follow_up(session, case)


def says_the_same(first: PlanResult, second: PlanResult) -> bool:
    return first.model_dump_json(exclude=_INCIDENTAL) == second.model_dump_json(exclude=_INCIDENTAL)  # type: ignore[arg-type]


def _account_for_files(session: Session, case: Case, result: PlanResult | None) -> None:
    files = files_of(session, case)
    if plans := [file for file in files if file.is_plan and not file.aside]:
        describe(case, plans[-1])
    used = {i.sha256 for b in (result.beams if result else ()) for i in (*b.images, *b.earlier_images)}
    copies = {file.uid for file in files if file.sha256 in used} - {""}
    unused = {file.file: file.reason for file in result.unused_files} if result else {}

    def is_placed(file: File) -> bool:
        claims = file.paired_case_id == case.id if file.paired_case_id else file.plan_uid == case.plan_uid
        if file.kind not in ESSENTIAL_KINDS:
            return not file.problem and file.title not in unused
        if result is None:
            return file.placed_case_id == case.id or (claims and not file.problem)
        if file.title in unused:
            # In a pass, it is a setup beam's image or has been replaced by a later one.
            return claims and result.verdict == Verdict.PASS
        return claims or file.sha256 in used or file.uid in copies

    record_placement(files, case, {file.id for file in files if is_placed(file)}, unused)
