"""Which session of a course is to be judged next, and writing down what became of it.

A session is judged when the hash of all that it rests on differs from the stored one. That covers the
fractions before it, so the outcome depends on which files count, and not on the order in which they came.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.analysis.readiness import (
    Hold,
    counting,
    lack_of_plan,
    machine_for,
    remarks_on,
    without_replaced_slices,
)
from epidverify.clinic.analysis.recording import says_the_same
from epidverify.clinic.analysis.tasks import CourseSoFar
from epidverify.clinic.errors import revision_of
from epidverify.clinic.machines.installed import InstalledMachine
from epidverify.clinic.review.courses import fractions_of, latest_results, present_results
from epidverify.clinic.store.case_files import files_of, other_plans
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.folder import move_flushed
from epidverify.clinic.store.fraction_files import fraction_files_of, is_of, patients
from epidverify.clinic.store.records import Input, Request, Statements
from epidverify.clinic.store.tables import (
    BASELINE,
    DONE,
    INCOMPLETE,
    REMOVED,
    WAITING,
    Case,
    Course,
    File,
    Fraction,
    FractionVersion,
    LogEntry,
    Review,
)
from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Criteria, Verdict
from epidverify.machine.machine import DISTANCE_TOLERANCE_MM
from epidverify.match.fractions import in_sessions
from epidverify.match.matching import NO_IMAGE
from epidverify.patient.prediction import NO_CT
from epidverify.verify.transit.result import IS_BASELINE, FractionResult, has_ct
from epidverify.verify.verdict import verdict_of

_STAGE = CheckKind("stage")
_STATEMENTS_OF_THE_CHECK = {"times_asked", "reference", "correct_drift"}


@dataclass(eq=False)
class _Visit:
    """A session's files, with the rows that stand for them. There are several only if `transit` parts it."""

    files: list[File]
    rows: list[Fraction] = field(default_factory=list)
    results: list[FractionResult] = field(default_factory=list)


@dataclass(frozen=True)
class Due:
    """A session to judge. `stamp` is the hash that its rows get."""

    request: Request
    so_far: CourseSoFar
    began: datetime
    files: tuple[int, ...]
    rows: tuple[int, ...]
    stamp: str


def next_due(session: Session, course: Course, machines: Sequence[InstalledMachine]) -> Due | None:
    """The session to judge next. If there is none, or it cannot be judged, the course leaves the queue."""
    case = course.case
    statements, given = Statements.model_validate(case.statements), counting(case, files_of(session, case))
    machine = lack_of_plan(given) or machine_for(
        [file for file in given if file.is_plan], statements, machines
    )
    model = None if isinstance(machine, Hold) else machine.machine
    visits = _visits(session, case, (model.criteria if model else Criteria()).session_hours)
    chosen = _chosen(session, course, visits)
    shared = without_replaced_slices([file for file in given if file.kind in ("plan", "structures", "ct")])
    images = {file.sha256: Input.of(file) for visit in visits for file in visit.files}
    key = "" if isinstance(machine, Hold) else machine.key
    dues = {}
    for visit, (earlier, baseline) in zip(visits, _beside_each(visits, chosen), strict=True):
        request = _request(session, case, key, shared, visit.files)
        # A machine's successor does not reach the fractions that have been judged.
        rests_on = request.model_dump(exclude={"machine": True, "statements": _STATEMENTS_OF_THE_CHECK})
        own = revision_of(rests_on, course.times_asked, chosen and course.baseline_id)
        stamp = f"{own} {revision_of(baseline, [_bearing(each, images) for each in earlier])}"
        if not visit.rows or any(row.request != stamp for row in visit.rows):
            ids = (tuple(each.id for each in some) for some in (visit.files, visit.rows))
            so_far = CourseSoFar(earlier, images, baseline)
            dues[visit] = Due(request, so_far, visit.files[0].moment, next(ids), next(ids), stamp)
            # The chosen baseline is judged before the fractions that are held against it.
            if visit is chosen and not all(row.request.startswith(own) for row in visit.rows):
                dues = {visit: dues[visit]}
                break
    latest = [result for visit in visits for result in visit.results if result.dose_ratio][-1:]
    course.drift = "".join(result.drift.text for result in latest if result.drift)
    if dues and not isinstance(machine, Hold):
        return next(iter(dues.values()))
    course.status, course.summary = (
        (WAITING, machine.reason) if dues and isinstance(machine, Hold) else (DONE, "")
    )
    return None


def _visits(session: Session, case: Case, session_hours: float) -> list[_Visit]:
    """In order of time. A row stays with its files, and is removed once none of them counts."""
    groups = in_sessions(fraction_files_of(session, case), lambda file: file.moment, session_hours)
    visits = [_Visit(files) for files in groups if not all(file.aside for file in files)]
    of_file = {file.id: visit for visit in visits for file in visit.files}
    results = latest_results(session, case.id)
    for row in sorted(fractions_of(session, case.id, every=True), key=lambda row: row.status == REMOVED):
        if visit := next((of_file[number] for number in row.files if number in of_file), None):
            visit.rows.append(row)
            visit.results += [results[row.id]] if row.status != REMOVED else []
        else:
            row.request = ""
            _remove(session, row)
    return visits


def _chosen(session: Session, course: Course, visits: Sequence[_Visit]) -> _Visit | None:
    chosen = next((v for v in visits if v.results and course.baseline_id in [r.id for r in v.rows]), None)
    if course.baseline_id and not chosen:
        detail = "the first fraction, as the chosen one is no longer a fraction"
        session.add(LogEntry(action="chose the baseline", case_id=course.id, detail=detail))
        course.baseline_id = None
    return chosen


def _beside_each(
    visits: Sequence[_Visit], chosen: _Visit | None
) -> Iterator[tuple[list[FractionResult], int | None]]:
    """For each visit, the results that it is judged beside, and the number of the chosen baseline."""
    before = visits[: visits.index(chosen)] if chosen else []
    # The number that it will have once the sessions before it are judged.
    final = 1 + sum(len(visit.results) if visit.rows else 1 for visit in before)
    earlier: list[FractionResult] = []
    for visit in visits:
        if chosen is None:
            yield earlier, None
        elif visit is chosen:
            yield earlier, 1 + max((each.fraction or 0 for each in earlier), default=0)
        elif visit in before:
            yield [*earlier, chosen.results[0].model_copy(update={"fraction": final})], final
        else:
            yield earlier, chosen.results[0].fraction
        earlier = [*earlier, *visit.results]


def _bearing(result: FractionResult, images: Mapping[str, Input]) -> object:
    """What later fractions take from this one. Of a baseline, that is its files as they are read."""
    baselines = [
        (beam.number, [images.get(image.sha256) for image in beam.images], beam.verdict)
        for beam in result.beams
        if beam.is_baseline
    ]
    return result.fraction, result.compared_with, result.dose_ratio, baselines


def _request(session: Session, case: Case, machine: str, shared: list[File], files: list[File]) -> Request:
    statements, began = Statements.model_validate(case.statements), files[0].moment
    given = [file for file in files if not file.aside]
    # Of two copies of an image, the first is kept: it must be the one that was paired.
    inputs = [Input.of(file) for file in sorted(given, key=lambda file: file.paired_beam is None)]
    others = {file.sha256 for file in given if not is_of(file, case)}
    inputs = [each.model_copy(update={"beam": None}) if each.sha256 in others else each for each in inputs]
    if any(not file.plan_uid for file in given):
        running = {
            c.plan_uid for c in session.scalars(select(Case).where(patients(case))) if c.is_running(began)
        }
        shared = [*shared, *(plan for plan in other_plans(session, case) if plan.plan_uid in running)]
    return Request(
        plan_uid=case.plan_uid,
        machine=machine,
        inputs=(*map(Input.of, shared), *inputs),
        statements=statements,
        remarks=tuple(remarks_on(case, files, statements)),
        checks=tuple(_after_the_end(case, began)),
    )


def _after_the_end(case: Case, began: datetime) -> Iterator[Check]:
    if case.treated_until and began > case.treated_until:
        text = f"it was given after the treatment with this plan had ended, on {case.treated_until:%Y-%m-%d}"
        yield _STAGE.review("after_the_end", text, "find out whether this plan was due")


def lost_prediction(session: Session, course: Course, results: Sequence[FractionResult]) -> str:
    """Why these must not be recorded, or "".

    An error that the prediction shows on every day would pass against a baseline, and may against a
    body of water, so only a person may put one in its place.
    """
    stored = [] if course.baseline_id else present_results(session, course.id)
    predicted = [beam for result in stored for beam in result.beams if beam.compared_with == "prediction"]
    for beam in (b for result in results for b in result.beams if b.compared_with or b.is_baseline):
        mm = beam.images[-1].distance_mm
        before = [
            each.prediction
            for each in predicted
            if each.number == beam.number and abs(each.images[-1].distance_mm - mm) <= DISTANCE_TOLERANCE_MM
        ]
        is_lost, causes = bool(before), [check for check in beam.checks if check.name == "prediction"]
        if beam.compared_with == "prediction":
            is_lost = any(map(has_ct, before)) and not has_ct(beam.prediction)
            causes = [check for check in causes if check.code == NO_CT]
        if is_lost:
            return (
                f"beam {beam.number} was held against its prediction, and no longer can be"
                f"{f' ({causes[0].text})' if causes else ''}: put that right, or choose a baseline"
            )
    return ""


def record_fractions(
    session: Session,
    store: Store,
    course: Course,
    due: Due,
    results: Sequence[FractionResult],
    pictures: Path,
) -> None:
    rows = [session.get_one(Fraction, number) for number in due.rows]
    # A session of another plan gets a row too, so that it is not judged again.
    rows += [Fraction(case_id=course.id) for _ in range(max(len(results), 1) - len(rows))]
    session.add_all(rows)
    session.flush()
    for row in rows:
        row.files, row.request = list(due.files), due.stamp
    stored = latest_results(session, course.id)
    for row, result in zip(rows, results, strict=False):
        _record(session, store, row, result, stored.get(row.id), pictures / str(result.fraction))
    for row in rows[len(results) :]:
        _remove(session, row)
    used = {image.sha256 for result in results for image in result.images}
    unused = {file.file: file.reason for result in results for file in result.unused_files}
    for file in (session.get_one(File, number) for number in due.files):
        is_own = file.title not in unused if file.kind != "image" else file.sha256 in used
        if (results and is_own) or (is_of(file, course.case) and file.patient_key == course.case.patient_key):
            file.placed_case_id, file.unplaced_reason = course.id, ""
        elif file.placed_case_id in (None, course.id):
            file.placed_case_id = None
            file.unplaced_reason = unused.get(
                file.title, "it was taken during a course, but is of no fraction"
            )


def _record(
    session: Session,
    store: Store,
    row: Fraction,
    result: FractionResult,
    stored: FractionResult | None,
    pictures: Path,
) -> None:
    against = [c for c in result.checks if verdict_of(c) != Verdict.PASS and c.code != IS_BASELINE]
    # A missing image may still come, and is no finding.
    findings = [check for check in against if check.code != NO_IMAGE]
    row.number, row.started_at = result.fraction, result.started_at
    if findings:
        worst = max(findings, key=lambda check: verdict_of(check).severity)
        row.status, row.summary = result.verdict.value, worst.text
    elif against:
        row.status, row.summary = INCOMPLETE, against[0].text
    else:
        row.status, row.summary = BASELINE if result.reasons else result.verdict.value, ""
    if stored is None or not says_the_same(stored, result):
        row.version, name = row.version + 1, uuid.uuid4().hex
        pictures.mkdir(exist_ok=True)
        move_flushed(pictures, store.folder.pictures(name))
        kept = {"status": row.status, "summary": row.summary, "document": result.model_dump_json()}
        session.add(FractionVersion(fraction_id=row.id, version=row.version, pictures=name, **kept))
        detail = f"{row.title}, version {row.version}: {row.status.replace('_', ' ')}"
        session.add(LogEntry(action="judged a fraction", case_id=row.case_id, detail=detail))
    row.objections = _hash_of(result, against) if against else ""
    review = select(Review.user).filter_by(fraction_id=row.id, objections=row.objections)
    reviewer = session.scalar(review.order_by(Review.id.desc()).limit(1)) if against else None
    if findings and reviewer is None:
        row.held_version = row.held_version or row.version
    row.needs_a_look = bool(row.held_version or (against and reviewer is None))
    row.reviewed_by = "" if row.needs_a_look else reviewer or row.reviewed_by


def _hash_of(result: FractionResult, against: Sequence[Check]) -> str:
    """By codes and values, which stay when an earlier fraction comes late and changes the numbers."""
    of_beams = [check for beam in result.beams for check in beam.checks if check.is_objection]
    return revision_of(
        [(c.name, c.outcome, c.code, c.values | {"fraction": 0}) for c in (*against, *of_beams)]
    )


def _remove(session: Session, row: Fraction) -> None:
    """What was held stays in sight until it has been reviewed."""
    if row.status != REMOVED:
        session.add(LogEntry(action="removed a fraction", case_id=row.case_id, detail=row.title))
        row.status, row.summary, row.objections = REMOVED, "its files no longer count as a fraction", ""
        row.needs_a_look = bool(row.held_version)
