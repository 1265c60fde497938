"""Works through the queued cases and jobs, one at a time.

The queue is the database itself. Nothing is marked as begun, so whatever a crash interrupts is still
queued at the next start; and an outcome is recorded in the transaction that takes it off the queue.
"""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.analysis import courses, log_placing, tasks
from epidverify.clinic.analysis.readiness import (
    Hold,
    counting,
    hold_after,
    question_of_late_files,
    request_for,
)
from epidverify.clinic.analysis.recording import (
    is_covered,
    is_news,
    record_hold,
    record_result,
    restore_verdict,
    step_back,
)
from epidverify.clinic.logs import log
from epidverify.clinic.machines import constancy, drafts
from epidverify.clinic.machines.commissioning import CommissionRequest, commission_draft
from epidverify.clinic.machines.installed import (
    InstalledMachine,
    installed_machines,
    machine_by_key,
    machines_stamp,
)
from epidverify.clinic.machines.techniques import all_techniques
from epidverify.clinic.store.case_files import WAITING_LOGS, files_of, requeue, retry_waiting
from epidverify.clinic.store.database import DISK_ERRORS, Store
from epidverify.clinic.store.folder import move_flushed
from epidverify.clinic.store.outbox import follow_up
from epidverify.clinic.store.records import Input, Request
from epidverify.clinic.store.tables import (
    DONE,
    FAILED,
    QUEUED,
    WAITING,
    Case,
    Course,
    File,
    Job,
    LogEntry,
    OpenField,
    Result,
)
from epidverify.core.criteria import Criteria
from epidverify.core.errors import EpidVerifyError
from epidverify.jobs.executor import Executor, Stopped, Supervision
from epidverify.verify.result import PlanResult

T = TypeVar("T")
Work = Job | OpenField | File | Case | Course
# A trial keeps numbers alone. It has no verdict that could be taken for the plan's.
_TRIAL_FIELDS = {"number", "name", "pass_rate_percent", "mean_gamma", "max_gamma", "points"}
# A task that crashes or hangs must not stop the service. No analysis or commissioning needs an hour.
SUPERVISION = Supervision(longest_s=3600.0, prepare=tasks.prepare_worker)


class Analyst:
    """A case is left until no file has come for `quiet_s`, so that one export gives one version.

    Without an `executor`, tasks run in this process.
    """

    def __init__(self, store: Store, executor: Executor | None = None, quiet_s: float = 0.0) -> None:
        self._store, self._executor, self._quiet_s = store, executor or Executor(1), quiet_s
        self._machines_stamp: object = None

    def step(self) -> bool:
        """Do one piece of work, if there is any."""
        self._retry_if_machines_changed()
        if (work := self._next_work()) is None:
            return False
        scratch = self._store.folder.scratch()
        try:
            if isinstance(work, Job):
                self._do_job(work, scratch)
            elif isinstance(work, OpenField):
                self._do_open_field(work)
            elif isinstance(work, File):
                self._place_logs(scratch)
            elif isinstance(work, Course):
                self._do_course(work.id, scratch)
            else:
                self._do_case(work.id, scratch)
        except (*DISK_ERRORS, Stopped):
            raise
        except Exception:
            log.exception("gave up on %s %d", type(work).__name__.lower(), work.id)
            self._give_up(work)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return True

    def _next_work(self) -> Work | None:
        """Plans and courses come last, since the others can change what they are judged with."""
        now = time.time()
        quiet = ~Case.queued_at.between(now - self._quiet_s, now + self._quiet_s)
        cases = select(Case).where(Case.status == QUEUED, quiet).order_by(Case.last_file_at.desc())
        logs = select(File).where(WAITING_LOGS, File.unplaced_reason == "")
        logs = logs.where(~File.received_at.between(now - self._quiet_s, now + self._quiet_s))
        treated = select(Course).filter_by(status=QUEUED).order_by(Course.queued_at.desc())
        treated = treated.where(~Course.queued_at.between(now - self._quiet_s, now + self._quiet_s))
        with self._store.reading() as session:
            return (
                session.scalar(select(Job).filter_by(status=QUEUED).order_by(Job.id).limit(1))
                or session.scalar(select(OpenField).filter_by(status=QUEUED).limit(1))
                or session.scalar(logs.limit(1))
                or session.scalar(cases.limit(1))
                or session.scalar(treated.limit(1))
            )

    def drain(self) -> None:
        while self.step():
            pass

    def _run(self, task: Callable[..., T], *arguments: object) -> T:
        outcome: T | OSError = self._executor.call(tasks.guarded, task, *arguments)
        if isinstance(outcome, OSError):
            raise outcome  # It is no fault of the plan, which stays queued.
        return outcome

    def _give_up(self, work: Work) -> None:
        """Left in the queue, work that meets a bug would keep all the rest from its turn."""
        reason = "epidverify itself failed: please report it, with service.log"
        with self._store.writing() as session:
            if isinstance(work, Job):
                job = session.get_one(Job, work.id)
                job.status, job.outcome = FAILED, {"notes": [reason]}
            elif isinstance(work, OpenField):
                field = session.get_one(OpenField, work.id)
                field.status, field.problem = FAILED, reason
            elif isinstance(work, File):
                session.get_one(File, work.id).unplaced_reason = reason
            elif isinstance(work, Course):
                course = session.get_one(Course, work.id)
                course.status, course.summary = WAITING, reason
            else:
                case = session.get_one(Case, work.id)
                case.status, case.summary, case.decision, case.in_question = WAITING, reason, None, []
                follow_up(session, case)

    def _retry_if_machines_changed(self) -> None:
        if (stamp := machines_stamp(self._store)) != self._machines_stamp:
            with self._store.writing() as session:
                retry_waiting(session)
            self._machines_stamp = stamp

    def _do_case(self, case_id: int, pictures: Path) -> None:
        with self._store.writing() as session:
            case, known = session.get_one(Case, case_id), installed_machines(self._store, session)
            step_back(session, case)
            request = request_for(session, case, known)
            if isinstance(request, Hold):
                record_hold(session, case, request)
            elif is_covered(session, case, request):
                restore_verdict(session, case)
            else:
                judging = _judging(session, case, machine := machine_by_key(known, request.machine))
        if isinstance(request, Request) and case.status == QUEUED:
            case = self._analyse(case, request, judging, machine, pictures)
        log.info("case %d: %s", case_id, case.status)

    def _analyse(
        self,
        queued: Case,
        request: Request,
        judging: tasks.Judging,
        machine: InstalledMachine,
        pictures: Path,
    ) -> Case:
        """If the case's input changes meanwhile, the outcome is dropped and the case stays queued."""
        outcome: tasks.Analysis | Hold
        try:
            outcome = self._run(tasks.analyse, self._store.folder, request, pictures, judging)
        except EpidVerifyError as error:
            outcome = Hold(f"it could not be analysed: {error}")
        with self._store.writing() as session:
            case = session.get_one(Case, queued.id)
            if case.revision != queued.revision:
                return case
            hours = (machine.machine.criteria if machine.machine else Criteria()).session_hours
            question = question_of_late_files(session, case, hours)
            if isinstance(outcome, Hold):
                record_hold(session, case, question or outcome)
                return case
            hold = hold_after(session, case, request, outcome.result, machine)
            # A plan that has no version yet learns nothing from another plan's images.
            if question and (is_news(session, case, outcome.result) if case.result_id else not hold):
                record_hold(session, case, question)
            elif hold:
                record_hold(session, case, hold, outcome.result)
            else:
                record_result(session, self._store, case, request, outcome, pictures)
        return case

    def _do_course(self, case_id: int, pictures: Path) -> None:
        """One session at a time, so that a long course keeps no plan waiting, and a crash loses little."""
        with self._store.writing() as session:
            course, known = session.get_one(Course, case_id), installed_machines(self._store, session)
            if due := courses.next_due(session, course, known):
                judging = _judging(session, course.case, machine_by_key(known, due.request.machine))
        if not due:
            log.info("course %d: %s", case_id, course.status)
            return
        results, error = [], ""
        try:
            given = due.request, pictures, judging, due.so_far
            results = self._run(tasks.judge_session, self._store.folder, *given)
        except EpidVerifyError as failure:
            error = str(failure)
        with self._store.writing() as session:
            if (now := session.get_one(Course, case_id)).revision != course.revision:
                return
            if error := error or courses.lost_prediction(session, now, results):
                summary = f"the session of {due.began:%Y-%m-%d %H:%M} could not be judged: {error}"
                now.status, now.summary = WAITING, summary
            else:
                courses.record_fractions(session, self._store, now, due, results, pictures)

    def _do_open_field(self, queued: OpenField) -> None:
        key, image = queued.file.open_field_of, Input.of(queued.file)

        def plans() -> list[Input]:
            with self._store.reading() as session:
                return constancy.plans_of_open_fields(session, key)

        try:
            measured = self._run(
                constancy.measure_open_field, self._store.folder, key, image, used := plans()
            )
        except EpidVerifyError as error:
            measured = ("", "", None, str(error))
        with self._store.writing() as session:
            field = session.get_one(OpenField, queued.id)
            if (field.file.open_field_of, Input.of(field.file), plans()) == (key, image, used):
                field.quality, field.model_sha256, field.percent, field.problem = measured
                field.status = FAILED if field.percent is None else DONE
                detail = field.problem or f"it read {field.percent:+.2f} % from commissioning"
                entry = LogEntry(
                    action="measured an open field", file_id=field.file_id, machine=key, detail=detail
                )
                session.add(entry)
                requeue(session, Case.id.in_(constancy.plans_affected(key, field.file.taken_at)))

    def _place_logs(self, scratch: Path) -> None:
        """If a plan comes meanwhile, those that found no patient are tried again."""
        with self._store.reading() as session:
            logs = log_placing.untried_logs(session)
            given, plans = list(map(Input.of, logs)), log_placing.plans_for(session, logs)
        try:
            owners = self._run(log_placing.owners_of, self._store.folder, given, plans, scratch)
        except EpidVerifyError as error:
            owners = {each.sha256: log_placing.LogOwner(why_not=str(error)) for each in given}
        with self._store.writing() as session:
            is_current = set(log_placing.plans_for(session, logs)) <= set(plans)
            for file in session.scalars(
                select(File).where(WAITING_LOGS, File.id.in_([f.id for f in logs]))
            ).all():
                if (owner := owners.get(file.sha256, log_placing.LogOwner())).patient_id or is_current:
                    log_placing.record_owner(session, file, owner)

    def _do_job(self, queued: Job, scratch: Path) -> None:
        try:
            outcome = (self._trial if queued.kind == "trial" else self._commission)(queued, scratch)
            with self._store.writing() as session:
                job = session.get_one(Job, queued.id)
                job.status, job.outcome = DONE, outcome
                if job.kind == "commissioning":
                    drafts.offer(self._store, session, job)
        except EpidVerifyError as error:
            with self._store.writing() as session:
                job = session.get_one(Job, queued.id)
                job.status, job.outcome = FAILED, {"notes": [str(error)]}
                if job.kind == "commissioning":
                    detail = f"{job.options['machine']}: {error}"
                    session.add(LogEntry(user=job.user, action="failed to commission", detail=detail))
        log.info("job %d: %s", job.id, job.status)

    def _trial(self, job: Job, pictures: Path) -> dict[str, Any]:
        folder = self._store.folder
        with self._store.reading() as session:
            version = session.get_one(Result, job.result_id)
        request, judged = (
            Request.model_validate_json(version.request),
            PlanResult.model_validate_json(version.document),
        )
        judging = tasks.Judging(
            criteria=judged.criteria if isinstance(judged.criteria, Criteria) else None, gamma=job.options
        )
        result = self._run(tasks.analyse, folder, request, pictures, judging).result
        if _judged_with(result) != _judged_with(judged):
            raise EpidVerifyError("the machine has changed since this version: analyse the plan again first")
        _put(pictures, folder.pictures(job.folder))
        return {"beams": [beam.model_dump(include=_TRIAL_FIELDS) for beam in result.beams]}

    def _commission(self, job: Job, draft: Path) -> dict[str, Any]:
        folder = self._store.folder
        request = CommissionRequest.model_validate(job.options)
        with self._store.reading() as session:
            machines = installed_machines(self._store, session)
        aliases = [name for each in machines if each.key == request.machine for name in each.aliases]
        outcome = self._run(
            commission_draft, folder, folder.commissioning(job.folder), request, aliases, draft
        )
        _put(draft, folder.draft(job.folder))
        return outcome


def _judging(session: Session, case: Case, machine: InstalledMachine) -> tasks.Judging:
    plan = [file for file in counting(case, files_of(session, case)) if file.is_plan][-1]
    return tasks.Judging(machine.aliases, all_techniques(session), plan.sha256, machine.practice.table())


def _put(made: Path, place: Path) -> None:
    # An earlier try may have been cut off just after this step.
    shutil.rmtree(place, ignore_errors=True)
    move_flushed(made, place)


def _judged_with(result: PlanResult) -> tuple[object, ...]:
    return result.machine, *(beam.learned_model and beam.learned_model.sha256 for beam in result.beams)
