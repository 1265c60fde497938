"""Running the jobs of a batch, a study or the service: here, in worker processes or on a Dask cluster."""

import multiprocessing
import os
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar, cast

from epidverify.core.errors import EpidVerifyError
from epidverify.core.progress import Progress, silent
from epidverify.crash_log import log_crash

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
Ending = tuple[Any, EpidVerifyError | None]
Call = Callable[[], Ending]

_TRIES = 2  # A worker may die through no fault of its job.
_one_job_at_a_time = threading.Lock()


class JobError(EpidVerifyError):
    """A job hung, took its worker down or ended in a bug, whose traceback is in the file that is named."""


class Stopped(Exception):
    """The executor was stopped from another thread. The job has no outcome, and can be run again."""


@dataclass(frozen=True)
class Supervision:
    """For a program that must outlive its jobs. Even a single worker is then a process of its own.

    A job is ended after `longest_s`. Each new worker first calls `prepare`, a module's own function.
    """

    longest_s: float
    prepare: Callable[[], None] | None = None


@dataclass(frozen=True)
class JobOutcome(Generic[Key, Value]):
    key: Key
    value: Value | None
    error: EpidVerifyError | None

    def result(self) -> Value:
        """The job's value. Raises its error if it has one."""
        if self.error:
            raise self.error
        return cast(Value, self.value)


class Workers(Protocol):
    def has_room(self) -> bool: ...

    def start(self, key: Any, call: Call) -> None: ...

    def ended(self) -> list[tuple[Any, Ending | None]]:
        """Waits for jobs to end. A job whose worker died has no ending."""

    def close(self) -> None: ...


class Executor:
    """Runs jobs on `workers` single-threaded processes (default: one for each core), or in this process if
    that is 1, or on the Dask cluster at `scheduler`. Workers live, with their caches, until the block ends.

    `supervision` applies to processes on this computer.
    """

    def __init__(
        self, workers: int | None = None, scheduler: str | None = None, supervision: Supervision | None = None
    ) -> None:
        count = workers or os.cpu_count() or 1
        self._workers: Workers
        if scheduler:
            from epidverify.jobs.cluster import Cluster

            self._workers = Cluster(scheduler)
        elif count == 1 and supervision is None:
            self._workers = _ThisProcess()
        else:
            self._workers = _Processes(count, supervision)

    @property
    def is_this_process(self) -> bool:
        """Whether jobs may be given what cannot be sent to another process, such as a callback."""
        return isinstance(self._workers, _ThisProcess)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._workers.close()

    def stop(self) -> None:
        """Kills the worker processes. A run in another thread, and any later one, raises `Stopped`."""
        if isinstance(self._workers, _Processes):
            self._workers.stop()

    def call(self, work: Callable[..., Value], *arguments: object) -> Value:
        """Runs one job, and returns its value or raises its error."""
        (outcome,) = self.run(work, {None: arguments})
        return outcome.result()

    def run(
        self,
        work: Callable[..., Value],
        jobs: Mapping[Key, tuple[Any, ...]],
        task: str = "Working",
        progress: Progress = silent,
    ) -> Iterator[JobOutcome[Key, Value]]:
        """Calls `work(*arguments)` for each job, in their order, and yields each outcome as it ends.

        `work` must be a module's own function, since workers import it, and paths must be absolute.
        Take all outcomes before the next run.
        """
        waiting, deaths, done = deque(jobs), Counter[Key](), 0
        while done < len(jobs):
            progress(task, done, len(jobs))
            while waiting and self._workers.has_room():
                key = waiting.popleft()
                self._workers.start(key, partial(_attempt, work, jobs[key]))
            for key, ending in self._workers.ended():
                deaths[key] += ending is None
                if ending is None and deaths[key] < _TRIES:
                    waiting.appendleft(key)
                    continue
                done += 1
                yield JobOutcome(
                    key,
                    *(ending or (None, JobError("its worker died twice: it may lack memory for the job"))),
                )


def _attempt(work: Callable[..., Any], arguments: tuple[Any, ...]) -> Ending:
    try:
        return work(*arguments), None
    except EpidVerifyError as error:
        return None, error
    except Exception as error:
        # Text, since not every exception survives the way between processes.
        where = log_crash(traceback.format_exc())
        return None, JobError(f"epidverify itself failed ({type(error).__name__}): {where}")


def on_one_thread(call: Call) -> Ending:
    """How a worker makes a call: the other cores belong to the other workers."""
    from threadpoolctl import threadpool_limits

    with _one_job_at_a_time:
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
        threadpool_limits(1)
        return call()


class _ThisProcess:
    def __init__(self) -> None:
        self._jobs: list[tuple[Any, Call]] = []

    def has_room(self) -> bool:
        return not self._jobs

    def start(self, key: Any, call: Call) -> None:
        self._jobs.append((key, call))

    def ended(self) -> list[tuple[Any, Ending | None]]:
        key, call = self._jobs.pop()
        return [(key, call())]

    def close(self) -> None:
        self._jobs.clear()


class _WorkerProcess:
    """One worker. It has a pool to itself, since a death breaks the whole pool."""

    def __init__(self, prepare: Callable[[], None] | None) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_process, (prepare,))
        self._pid = self.pool.submit(os.getpid)

    def kill(self) -> None:
        with suppress(BrokenProcessPool):
            pid = self._pid.result()
            for child in multiprocessing.active_children():
                if child.pid == pid:
                    child.kill()
        self.pool.shutdown(wait=False)


@dataclass(frozen=True)
class _RunningJob:
    key: Any
    process: _WorkerProcess
    started_s: float


class _Processes:
    def __init__(self, count: int, supervision: Supervision | None) -> None:
        self._count = count
        self._longest_s = supervision.longest_s if supervision else None
        self._prepare = supervision.prepare if supervision else None
        self._idle: list[_WorkerProcess] = []
        self._busy: dict[Future[Ending], _RunningJob] = {}
        # `stop` comes from another thread, and must not miss a process that is just starting.
        self._lock, self._stopped = threading.RLock(), False

    def has_room(self) -> bool:
        return self._stopped or len(self._busy) < self._count

    def start(self, key: Any, call: Call) -> None:
        with self._lock:
            if self._stopped:
                raise Stopped
            process = self._idle.pop() if self._idle else _WorkerProcess(self._prepare)
            try:
                # A single worker shares the cores with no other.
                future = process.pool.submit(call if self._count == 1 else partial(on_one_thread, call))
            except BrokenProcessPool:  # It died while idle.
                self.start(key, call)
            else:
                self._busy[future] = _RunningJob(key, process, time.monotonic())

    def ended(self) -> list[tuple[Any, Ending | None]]:
        done = wait(self._busy, self._time_left_s(), FIRST_COMPLETED).done
        with self._lock:
            if self._stopped:
                raise Stopped
            return [self._finish(future) for future in done] or self._end_overdue()

    def _finish(self, future: Future[Ending]) -> tuple[Any, Ending | None]:
        job = self._busy.pop(future)
        if isinstance(future.exception(), BrokenProcessPool):
            return job.key, None
        self._idle.append(job.process)
        return job.key, _attempt(future.result, ()) if future.exception() else future.result()

    def _time_left_s(self) -> float | None:
        """Of the job that has run longest, which is the first."""
        if self._longest_s is None:
            return None
        return max(0.0, next(iter(self._busy.values())).started_s + self._longest_s - time.monotonic())

    def _end_overdue(self) -> list[tuple[Any, Ending | None]]:
        """A job that hung is not tried again: it would hold up the others once more."""
        job = self._busy.pop(next(iter(self._busy)))
        job.process.kill()
        minutes = (time.monotonic() - job.started_s) / 60
        return [(job.key, (None, JobError(f"it was stopped after {minutes:.0f} minutes")))]

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in (*self._idle, *(job.process for job in self._busy.values())):
                process.kill()

    def close(self) -> None:
        for process in self._idle:
            process.pool.shutdown()
        for job in self._busy.values():
            job.process.pool.shutdown(wait=False, cancel_futures=True)


def _start_process(prepare: Callable[[], None] | None) -> None:
    def end_with_parent() -> None:
        # A pool's workers would otherwise wait for ever once their program is killed.
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    if prepare:
        prepare()
