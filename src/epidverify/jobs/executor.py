"""Independent jobs in this process, in worker processes or on a Dask cluster, behind one interface."""

import multiprocessing
import os
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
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
    """A job ended in a bug or took its worker down. A bug's message names the file with its traceback."""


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
    """

    def __init__(self, workers: int | None = None, scheduler: str | None = None) -> None:
        count = workers or os.cpu_count() or 1
        self._workers: Workers
        if scheduler:
            from epidverify.jobs.cluster import Cluster

            self._workers = Cluster(scheduler)
        else:
            self._workers = _ThisProcess() if count == 1 else _Processes(count)

    @property
    def is_this_process(self) -> bool:
        """Whether jobs may be given what cannot be sent to another process, such as a callback."""
        return isinstance(self._workers, _ThisProcess)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._workers.close()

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
    import numba
    from threadpoolctl import threadpool_limits

    with _one_job_at_a_time:
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
        threadpool_limits(1)
        numba.set_num_threads(1)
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


class _Processes:
    """A pool for each worker, since a death breaks its whole pool."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._idle: list[ProcessPoolExecutor] = []
        self._busy: dict[Future[Ending], tuple[Any, ProcessPoolExecutor]] = {}

    def has_room(self) -> bool:
        return len(self._busy) < self._count

    def start(self, key: Any, call: Call) -> None:
        spawn = multiprocessing.get_context("spawn")
        pool = self._idle.pop() if self._idle else ProcessPoolExecutor(1, spawn, _end_with_parent)
        try:
            self._busy[pool.submit(on_one_thread, call)] = key, pool
        except BrokenProcessPool:  # It died while idle.
            self.start(key, call)

    def ended(self) -> list[tuple[Any, Ending | None]]:
        endings: list[tuple[Any, Ending | None]] = []
        for future in wait(self._busy, return_when=FIRST_COMPLETED).done:
            key, pool = self._busy.pop(future)
            if isinstance(future.exception(), BrokenProcessPool):
                endings.append((key, None))
            else:
                self._idle.append(pool)
                endings.append((key, _attempt(future.result, ()) if future.exception() else future.result()))
        return endings

    def close(self) -> None:
        for pool in self._idle:
            pool.shutdown()
        for _, pool in self._busy.values():
            pool.shutdown(wait=False, cancel_futures=True)


def _end_with_parent() -> None:
    """A pool's workers would otherwise wait for ever once their program is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
