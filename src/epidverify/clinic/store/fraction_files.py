"""Which files are of a fraction, and of whose course. Only states, times and a person's word decide it."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from sqlalchemy import ColumnElement, false, or_, select
from sqlalchemy.orm import Session

from epidverify.clinic.store.case_files import cases_of, plans_of, requeue, requeue_courses
from epidverify.clinic.store.tables import DELIVERY_KINDS, FRACTION, Case, File, LogEntry

# An imager's clock may differ from its linac's by ten minutes, and a log is dated by the beam's start.
LOG_NEAR_IMAGE = timedelta(minutes=15)
_LOG_KINDS = ("log", "record")
# A panel that is nearer to the source leaves under 200 mm below the isocentre for the patient and the couch.
NEAREST_BEHIND_A_PATIENT_MM = 1200.0


def leaves_no_room(file: File) -> bool:
    """Whether its header places the panel where a patient would lie."""
    return bool(0 < file.facts.get("distance_mm", 0) < NEAREST_BEHIND_A_PATIENT_MM)


def is_of(file: File, case: Case) -> bool:
    """Whether it references the plan, or was matched to it by hand."""
    return file.paired_case_id == case.id if file.paired_case_id else file.plan_uid == case.plan_uid


def reopen(
    session: Session,
    file: File,
    because: LogEntry | None = None,
    also: ColumnElement[bool] | None = None,
    new_file: bool = False,
) -> None:
    """Queue the checks and the courses that a new or changed file bears on, and the checks in `also`."""
    moved = sort_files(session, file) if file.kind in ("plan", *DELIVERY_KINDS) else []
    checks = or_(cases_of(file), plans_of_any(each for each in moved if each is not file))
    requeue(session, checks if also is None else checks | also, because, new_file)
    courses = or_(checks, plans_of(file), patients(file), false() if also is None else also)
    requeue_courses(session, courses, new_file and file.is_fraction)


def patients(one: File | Case) -> ColumnElement[bool]:
    return Case.patient_key == one.patient_key if one.patient_key else false()


def plans_of_any(files: Iterable[File]) -> ColumnElement[bool]:
    unlike = {(file.patient_key, file.plan_uid, file.paired_case_id): file for file in files}
    return or_(false(), *map(plans_of, unlike.values()))


def deliveries_near(session: Session, one: File | Case) -> list[File]:
    """The images and logs of its patient and of its plan, in order of time."""
    paired = one.id if isinstance(one, Case) else one.paired_case_id
    near = or_(
        File.patient_key == one.patient_key if one.patient_key else false(),
        File.plan_uid == one.plan_uid if one.plan_uid else false(),
        File.paired_case_id == paired if paired else false(),
        File.id == one.id if isinstance(one, File) else false(),
    )
    files = (file for file in session.scalars(select(File).where(near)) if file.kind in DELIVERY_KINDS)
    return sorted(files, key=lambda file: (file.moment, file.id))


def _cases_near(session: Session, files: Sequence[File]) -> Sequence[Case]:
    near = or_(
        Case.patient_key.in_({file.patient_key for file in files} - {""}),
        Case.plan_uid.in_({file.plan_uid for file in files} - {""}),
        Case.id.in_({file.paired_case_id for file in files} - {None}),
    )
    return session.scalars(select(Case).where(near)).all()


def sort_files(session: Session, one: File | Case) -> list[File]:
    """Bring `is_fraction` up to date around a file or a plan. Returns the files for which it changed."""
    files = deliveries_near(session, one)
    cases, before = _cases_near(session, files), {file: file.is_fraction for file in files}
    said = {(file.uid, file.taken_at): file.said_to_be for file in files if file.uid and file.said_to_be}
    for file in sorted(files, key=lambda file: file.kind in _LOG_KINDS):
        # Another export of an image is the same image.
        file.said_to_be = file.said_to_be or said.get((file.uid, file.taken_at), "")
        image = None if file.said_to_be else _image_beside(file, files)
        file.is_fraction = image.is_fraction if image else _is_fraction(file, cases)
    moved = [file for file in files if file.is_fraction != before[file]]
    for file in (file for file in moved if file is not one):
        file.placed_case_id, file.unplaced_reason = None, ""
    return moved


def _is_fraction(file: File, cases: Sequence[Case]) -> bool:
    if file.open_field_of:
        return False
    if file.said_to_be:
        return file.said_to_be == FRACTION
    own = [case for case in cases if is_of(file, case)]
    if any(case.has_begun(file.moment) for case in own):
        return True
    if own and leaves_no_room(file):
        return False
    # Whatever else is given to a patient under treatment may be the wrong plan.
    return any(case.is_running(file.moment) for case in _of_its_patient(file, cases))


def _of_its_patient(file: File, cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.patient_key == file.patient_key != ""]


def _image_beside(log: File, files: Sequence[File]) -> File | None:
    """A log goes where the image of its delivery goes."""
    if log.kind not in _LOG_KINDS or not log.taken_at:
        return None
    images = (file for file in files if file.kind == "image" and file.taken_at and not file.open_field_of)
    nearest = min(images, key=lambda image: abs(image.moment - log.moment), default=None)
    return nearest if nearest and abs(nearest.moment - log.moment) <= LOG_NEAR_IMAGE else None


def fraction_files_of(session: Session, case: Case) -> list[File]:
    """The images and logs of the plan's course, in order of time. Those set aside are among them."""
    files = [file for file in deliveries_near(session, case) if file.is_fraction]
    cases = _cases_near(session, files)

    def belongs(file: File) -> bool:
        image = _image_beside(file, files)
        return case in _courses_of(file, cases) or bool(image and belongs(image) and not file.paired_case_id)

    return list(filter(belongs, files)) if case.treated_from else []


def _courses_of(file: File, cases: Sequence[Case]) -> list[Case]:
    """Its own plan's and, unless that one was being treated then, those of its patient that were."""
    is_said, time = file.said_to_be == FRACTION, file.moment
    own = [c for c in cases if is_of(file, c) and c.treated_from and (is_said or c.has_begun(time))]
    if any(case.is_running(time) for case in own):
        return own
    begun = [case for case in _of_its_patient(file, cases) if case.treated_from]
    return [*own, *(case for case in begun if case.is_running(time))] or begun * is_said


def strays_of(session: Session, case: Case) -> list[File]:
    """Images of this plan from before its treatment, which another course holds until someone says why."""
    return [
        file
        for file in deliveries_near(session, case)
        if file.is_fraction and file.kind not in _LOG_KINDS and is_of(file, case)
        if not (file.said_to_be or file.aside or case.has_begun(file.moment))
    ]
