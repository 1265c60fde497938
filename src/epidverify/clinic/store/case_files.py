"""Finding a plan's files in the database, and the plans that a file sends back to the queue.

The rule is that of `match.belonging`. This adds only what a physicist has said of a file.
"""

import time
from collections.abc import Sequence

from sqlalchemy import ColumnElement, and_, false, or_, select, update
from sqlalchemy.orm import Session

from epidverify.clinic.store.tables import QUEUED, WAITING, Case, File
from epidverify.match.belonging import may_belong_in_archive

# A file that names no patient reopens the decided plans that had a file within this time.
RECENT_S = 7 * 24 * 3600
UNPLACED = and_(File.placed_case_id.is_(None), File.aside == "", File.kind != "other")
NAMELESS = and_(File.patient_key == "", File.plan_uid == "", File.paired_case_id.is_(None))


def files_of(session: Session, case: Case) -> list[File]:
    """Every file that is, or may be, of this plan, in order of arrival. Those set aside are among them."""
    plan_uids = {case.plan_uid, *_borrowed_uids(session, case)}
    candidates = or_(
        File.paired_case_id == case.id,
        File.plan_uid.in_(plan_uids),
        and_(File.patient_key.in_({case.patient_key, ""}), File.plan_uid == ""),
    )

    def belongs(file: File) -> bool:
        if file.paired_case_id == case.id:
            return True
        if file.is_plan:
            return (file.plan_uid, file.patient_key) == (case.plan_uid, case.patient_key)
        if not (file.patient_key or file.plan_uid) and (file.aside or file.paired_case_id):
            return False  # It could have been any plan's, until a physicist dealt with it.
        uids = plan_uids if file.kind == "image" else {case.plan_uid}
        return may_belong_in_archive(file.patient_key, file.plan_uid, case.patient_key, uids)

    files = session.scalars(select(File).where(File.kind != "other", candidates).order_by(File.id))
    return list(filter(belongs, files))


def _borrowed_uids(session: Session, case: Case) -> set[str]:
    """The absent plans that its hand-matched images reference, as a repeat of those images would too."""
    uids = set(session.scalars(select(File.plan_uid).filter_by(paired_case_id=case.id, aside=""))) - {""}
    plans = select(File).where(File.plan_uid.in_(uids))
    return uids - {file.plan_uid for file in session.scalars(plans) if file.is_plan and not file.aside}


def other_plans(session: Session, case: Case) -> list[File]:
    """The patient's other plans, withdrawn ones too: their images must not be taken for this plan's."""
    query = select(File).filter_by(kind="plan", problem="", patient_key=case.patient_key)
    return list(session.scalars(query.where(File.plan_uid != case.plan_uid).order_by(File.id)))


def cases_of(file: File) -> ColumnElement[bool]:
    """The plans to analyse again when this file comes or changes: the reverse of `files_of`."""
    if file.kind == "other":
        return false()
    if file.is_nameless:
        return or_(
            Case.decision.is_(None), Case.last_file_at >= time.time() - RECENT_S, Case.status == WAITING
        )
    # Any of a patient's plans may have a claim on an image that references none.
    whole_patient = bool(file.patient_key) and (file.is_plan or not file.plan_uid)
    borrowers = select(File.paired_case_id).filter_by(plan_uid=file.plan_uid)
    return or_(
        Case.id == (file.paired_case_id or 0),
        Case.id.in_(borrowers) if file.plan_uid else false(),
        Case.plan_uid == file.plan_uid,
        Case.patient_key == file.patient_key if whole_patient else false(),
    )


def requeue(session: Session, which: ColumnElement[bool], new_file: bool = False) -> None:
    """Take the verdict and the decision off these cases until they have been looked at again."""
    changes = {
        "revision": Case.revision + 1,
        "status": QUEUED,
        "queued_at": time.time(),
        "decision": None,
        "summary": "",
        "lowest_pass_rate_percent": None,
    }
    if new_file:
        changes["last_file_at"] = time.time()
    session.flush()
    session.execute(update(Case).where(which).values(changes))


def describe(case: Case, plan: File) -> None:
    """Copy what the worklist shows and searches from the plan's file."""
    case.patient_id, case.patient_name, case.label = plan.patient_id, plan.patient_name, plan.label
    case.linac = ", ".join(plan.linacs)
    case.search_text = " ".join([plan.patient_id, plan.patient_name, plan.label, plan.plan_uid]).casefold()


def record_placement(files: Sequence[File], case: Case, placed: set[int], reasons: dict[str, str]) -> None:
    """Note which files the case has accounted for. The others wait on the page of files."""
    for file in files:
        if file.id in placed:
            file.placed_case_id, file.unplaced_reason = case.id, ""
        elif file.placed_case_id in (None, case.id):
            file.placed_case_id, file.unplaced_reason = None, reasons.get(file.title, "")
