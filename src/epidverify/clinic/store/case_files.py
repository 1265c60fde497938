"""Finding a plan's files in the database, and the plans that a file sends back to the queue.

The rule is that of `match.belonging`. This adds only what a physicist has said of a file.
"""

import re
import time
import unicodedata
from collections.abc import Sequence

from sqlalchemy import ColumnElement, and_, false, insert, literal, or_, select, update
from sqlalchemy.orm import Session

from epidverify.clinic.store.tables import (
    ESSENTIAL_KINDS,
    QUEUED,
    UNUSED_KINDS,
    WAITING,
    WITHDRAWN,
    Case,
    Course,
    Effect,
    File,
    LogEntry,
)
from epidverify.match.belonging import may_belong_in_archive

UNPLACED = and_(
    File.placed_case_id.is_(None),
    File.aside == "",
    File.kind.not_in(UNUSED_KINDS),
    File.open_field_of == "",
    File.part_of.is_(None),
)
NAMELESS = and_(
    File.kind.in_(ESSENTIAL_KINDS), File.patient_key == "", File.plan_uid == "", File.paired_case_id.is_(None)
)
WAITING_LOGS = and_(UNPLACED, File.kind == "log", File.patient_key == "", File.paired_case_id.is_(None))
# A plan whose deliveries someone expects to be judged.
IS_JUDGED = and_(or_(Case.result_id.is_not(None), Case.treated_from.is_not(None)), Case.status != WITHDRAWN)
# A log that names no patient is sought among the plans of so long, and waits as long for its plan.
RECENT_S = 7 * 24 * 3600
# Letters that Unicode does not take apart into a plain letter and a mark.
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})


def files_of(session: Session, case: Case) -> list[File]:
    """Every file that is, or may be, of this plan's check, in order of arrival, even if set aside.

    A file that names nothing is no plan's until a physicist says so. Meanwhile every page warns of it.
    """
    plan_uids = {case.plan_uid, *_borrowed_uids(session, case)}
    candidates = or_(
        File.paired_case_id == case.id,
        File.plan_uid.in_(plan_uids),
        and_(File.patient_key == case.patient_key, File.plan_uid == "") if case.patient_key else false(),
    )
    query = select(File).where(candidates, ~File.is_fraction).order_by(File.id)
    files = [f for f in session.scalars(query) if f.kind not in UNUSED_KINDS and not f.open_field_of]
    frames = {file.frame_uid for file in files if file.is_plan and file.plan_uid == case.plan_uid}

    def belongs(file: File) -> bool:
        if file.paired_case_id == case.id:
            return True
        if file.is_plan:
            return (file.plan_uid, file.patient_key) == (case.plan_uid, case.patient_key)
        if file.frame_uid and not file.plan_uid and not frames & {"", file.frame_uid}:
            return False  # It is of another CT of the patient.
        uids = plan_uids if file.kind == "image" else {case.plan_uid}
        return may_belong_in_archive(file.patient_key, file.plan_uid, case.patient_key, uids)

    return list(filter(belongs, files))


def _borrowed_uids(session: Session, case: Case) -> set[str]:
    """The absent plans that its hand-matched images reference, as a repeat of those images would too."""
    paired = select(File.plan_uid).filter_by(paired_case_id=case.id, aside="", is_fraction=False)
    uids = set(session.scalars(paired)) - {""}
    plans = select(File).where(File.plan_uid.in_(uids))
    return uids - {file.plan_uid for file in session.scalars(plans) if file.is_plan and not file.aside}


def other_plans(session: Session, case: Case) -> list[File]:
    """The patient's other plans, withdrawn ones too: their images must not be taken for this plan's."""
    query = select(File).filter_by(kind="plan", problem="", patient_key=case.patient_key, open_field_of="")
    return list(session.scalars(query.where(File.plan_uid != case.plan_uid).order_by(File.id)))


def cases_of(file: File) -> ColumnElement[bool]:
    """The checks to analyse again when this file comes or changes: the reverse of `files_of`.

    A fraction concerns only a plan that it claims to be of, and whose treatment had not begun.
    """
    if not file.is_fraction:
        return plans_of(file)
    own = Case.id == file.paired_case_id if file.paired_case_id else Case.plan_uid == file.plan_uid
    is_early = Case.treated_from.is_(None) | (Case.treated_from > file.moment)
    return own & is_early if file.kind in ESSENTIAL_KINDS else false()


def plans_of(file: File) -> ColumnElement[bool]:
    """The plans that this file may be of."""
    if file.kind in UNUSED_KINDS or file.open_field_of:
        return false()
    # Any of a patient's plans may have a claim on a file that references none, or on a phantom's dose.
    whole_patient = bool(file.patient_key) and (file.is_plan or file.kind == "dose" or not file.plan_uid)
    borrowers = select(File.paired_case_id).filter_by(plan_uid=file.plan_uid)
    patients = Case.patient_key == file.patient_key if whole_patient else false()
    if file.frame_uid and not file.plan_uid:
        plans = select(File.plan_uid).filter_by(patient_key=file.patient_key, kind="plan")
        patients &= Case.plan_uid.in_(plans.where(File.frame_uid.in_({"", file.frame_uid})))
    return or_(
        Case.id == (file.paired_case_id or 0),
        Case.id.in_(borrowers) if file.plan_uid else false(),
        Case.plan_uid == file.plan_uid if file.plan_uid else false(),
        patients,
    )


def requeue(
    session: Session, which: ColumnElement[bool], because: LogEntry | None = None, new_file: bool = False
) -> None:
    """Take the verdict and the decision off these cases until they have been looked at again.

    The entry `because` is added to the log, and to that of each of these cases.
    """
    changes = {
        "revision": Case.revision + 1,
        "status": QUEUED,
        "queued_at": time.time(),
        "decision": None,
        "decided_by": "",
        "summary": "",
        "lowest_pass_rate_percent": None,
    }
    if new_file:
        changes["last_file_at"] = time.time()
    session.add_all([because] if because else [])
    session.flush()
    if because:
        effects = select(literal(because.id), Case.id).where(which)
        session.execute(insert(Effect).from_select(["entry_id", "case_id"], effects))
    session.execute(update(Case).where(which).values(changes))


def requeue_courses(session: Session, which: ColumnElement[bool], new_file: bool = False) -> None:
    """Have the courses of these cases looked at again. Only fractions whose input has changed are judged."""
    changes = {"revision": Course.revision + 1, "status": QUEUED, "queued_at": time.time(), "summary": ""}
    if new_file:
        changes["last_file_at"] = time.time()
    session.execute(update(Course).where(Course.id.in_(select(Case.id).where(which))).values(changes))


def retry_waiting(session: Session) -> None:
    """Queue all that waits for something which may have come, such as a machine."""
    requeue(session, Case.status == WAITING)
    requeue_courses(session, Case.id.in_(select(Course.id).filter_by(status=WAITING)))


def retry_logs(session: Session, *only: ColumnElement[bool]) -> None:
    """Have the logs that found no patient looked at again, as after a new plan."""
    recent = File.received_at > time.time() - RECENT_S
    session.execute(update(File).where(WAITING_LOGS, recent, *only).values(unplaced_reason=""))


def describe(case: Case, plan: File) -> None:
    """Copy what the worklist shows and searches from the plan's file."""
    case.patient_id, case.patient_name, case.label = plan.patient_id, plan.patient_name, plan.label
    case.linac = ", ".join(plan.linacs)
    case.search_text = search_text_of(plan.patient_id, plan.patient_name, plan.label)


def search_words(text: str) -> list[str]:
    """Without case, accents and punctuation, so that "muller, j" finds Müller^Jan."""
    parts = unicodedata.normalize("NFKD", text.casefold()).translate(_PLAIN_LETTERS)
    return re.findall(r"[^\W_]+", "".join(letter for letter in parts if not unicodedata.combining(letter)))


def search_text_of(*fields: str) -> str:
    """Each field's words with nothing between them, so that "obrien" finds O'Brien."""
    return " ".join("".join(search_words(part)) for field in fields for part in re.split(r"[\^=\s]", field))


def record_placement(files: Sequence[File], case: Case, placed: set[int], reasons: dict[str, str]) -> None:
    """Note which files the case has accounted for. The others wait on the page of files."""
    for file in files:
        if file.id in placed:
            file.placed_case_id, file.unplaced_reason = case.id, ""
        elif file.placed_case_id in (None, case.id):
            file.placed_case_id, file.unplaced_reason = None, reasons.get(file.title, "")
