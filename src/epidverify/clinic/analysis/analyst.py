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

from epidverify.clinic.analysis import tasks
from epidverify.clinic.analysis.readiness import Hold, hold_after, request_for
from epidverify.clinic.analysis.recording import record_hold, record_result, restore_verdict
from epidverify.clinic.logs import log
from epidverify.clinic.machines.commissioning import CommissionRequest, commission_machine
from epidverify.clinic.machines.installed import (
    InstalledMachine,
    installed_machines,
    machine_by_key,
    machines_stamp,
)
from epidverify.clinic.store.case_files import requeue
from epidverify.clinic.store.database import DISK_ERRORS, Store
from epidverify.clinic.store.folder import move_flushed
from epidverify.clinic.store.records import Request
from epidverify.clinic.store.tables import QUEUED, WAITING, Case, Job, LogEntry, Result
from epidverify.core.errors import EpidVerifyError
from epidverify.jobs.executor import Executor, Stopped, Supervision
from epidverify.verify.result import PlanResult

T = TypeVar("T")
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
        with self._store.reading() as session:
            job = session.scalar(select(Job).filter_by(status=QUEUED).order_by(Job.id).limit(1))
            now = time.time()
            quiet = ~Case.queued_at.between(now - self._quiet_s, now + self._quiet_s)
            due = select(Case.id).where(Case.status == QUEUED, quiet)
            case_id = session.scalar(due.order_by(Case.last_file_at.desc()).limit(1))
        scratch = self._store.folder.scratch()
        try:
            if job:
                self._do_job(job, scratch)
            elif case_id:
                self._do_case(case_id, scratch)
        except (*DISK_ERRORS, Stopped):
            raise
        except Exception:
            log.exception("gave up on %s %s", *(("job", job.id) if job else ("case", case_id)))
            self._give_up(job, case_id)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return bool(job or case_id)

    def drain(self) -> None:
        while self.step():
            pass

    def _run(self, task: Callable[..., T], *arguments: object) -> T:
        outcome: T | OSError = self._executor.call(tasks.guarded, task, *arguments)
        if isinstance(outcome, OSError):
            raise outcome  # It is no fault of the plan, which stays queued.
        return outcome

    def _give_up(self, job: Job | None, case_id: int | None) -> None:
        """Left in the queue, work that meets a bug would keep all the rest from its turn."""
        reason = "epidverify itself failed: please report it, with service.log"
        with self._store.writing() as session:
            if job:
                stored = session.get_one(Job, job.id)
                stored.status, stored.outcome = "failed", {"notes": [reason]}
            else:
                case = session.get_one(Case, case_id)
                case.status, case.summary, case.decision = WAITING, reason, None

    def _retry_if_machines_changed(self) -> None:
        if (stamp := machines_stamp(self._store)) != self._machines_stamp:
            with self._store.writing() as session:
                requeue(session, Case.status == WAITING)
            self._machines_stamp = stamp

    def _do_case(self, case_id: int, pictures: Path) -> None:
        with self._store.writing() as session:
            case, known = session.get_one(Case, case_id), installed_machines(self._store, session)
            request = request_for(session, case, known)
            if isinstance(request, Hold):
                record_hold(session, case, request)
            elif request.model_dump_json() == case.result_request:
                restore_verdict(session, case)
        if isinstance(request, Request) and case.status == QUEUED:
            case = self._analyse(case, request, machine_by_key(known, request.machine), pictures)
        log.info("case %d: %s", case_id, case.status)

    def _analyse(self, queued: Case, request: Request, machine: InstalledMachine, pictures: Path) -> Case:
        """If the case's input changes meanwhile, the outcome is dropped and the case stays queued."""
        folder = self._store.folder
        outcome: PlanResult | Hold
        try:
            outcome = self._run(tasks.analyse, folder, request, pictures, {}, machine.aliases)
        except EpidVerifyError as error:
            outcome = Hold(f"it could not be analysed: {error}")
        with self._store.writing() as session:
            case = session.get_one(Case, queued.id)
            if case.revision != queued.revision:
                return case
            if isinstance(outcome, Hold):
                record_hold(session, case, outcome)
            elif hold := hold_after(case, request, outcome, machine):
                record_hold(session, case, hold, outcome)
            else:
                record_result(session, folder, case, request, outcome, pictures)
        return case

    def _do_job(self, job: Job, scratch: Path) -> None:
        try:
            outcome = self._trial(job, scratch) if job.kind == "trial" else self._commission(job)
            status = "done"
        except EpidVerifyError as error:
            status, outcome = "failed", {"notes": [str(error)]}
        with self._store.writing() as session:
            stored = session.get_one(Job, job.id)
            stored.status, stored.outcome = status, outcome
            if job.kind == "commissioning":
                detail = f"{job.options['machine']}: {status}"
                session.add(LogEntry(user=job.user, action="ended commissioning", detail=detail))
        log.info("job %d: %s", job.id, status)

    def _trial(self, job: Job, pictures: Path) -> dict[str, Any]:
        folder = self._store.folder
        with self._store.reading() as session:
            version = session.get_one(Result, job.result_id)
        result = self._run(
            tasks.analyse, folder, Request.model_validate_json(version.request), pictures, job.options, ()
        )
        if _judged_with(result) != _judged_with(PlanResult.model_validate_json(version.document)):
            raise EpidVerifyError("the machine has changed since this version: analyse the plan again first")
        # An earlier try may have been cut off just after this step.
        shutil.rmtree(folder.pictures(job.folder), ignore_errors=True)
        move_flushed(pictures, folder.pictures(job.folder))
        return {"beams": [beam.model_dump(include=_TRIAL_FIELDS) for beam in result.beams]}

    def _commission(self, job: Job) -> dict[str, Any]:
        folder, request = self._store.folder, CommissionRequest.model_validate(job.options)
        return {"notes": self._run(commission_machine, folder, folder.commissioning(job.folder), request)}


def _judged_with(result: PlanResult) -> tuple[object, ...]:
    return result.machine, *(beam.learned_model and beam.learned_model.sha256 for beam in result.beams)
