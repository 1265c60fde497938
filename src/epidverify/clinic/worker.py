"""The process in which analyses run, so that one that crashes or hangs cannot stop the service."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from epidverify.clinic import work
from epidverify.core.errors import EpidVerifyError

T = TypeVar("T")
LONGEST_S = 3600.0


class Stopped(Exception):
    """The service is stopping, and the work stays queued."""


class Worker:
    def __init__(self, longest_s: float = LONGEST_S) -> None:
        self._longest_s = longest_s
        self._pool: ProcessPoolExecutor | None = None
        self._pid: int | None = None
        self._stopped = False

    def __call__(self, task: Callable[..., T], *arguments: object) -> T:
        """A process that dies is given a second chance, as it may have died idle."""
        for _ in range(2):
            try:
                return self._started().submit(work.guarded, task, *arguments).result(self._longest_s)
            except BrokenProcessPool:
                self._end_process()
            except TimeoutError:
                self._end_process()
                raise EpidVerifyError(f"it was stopped after {self._longest_s / 60:.0f} minutes") from None
        if self._stopped:
            raise Stopped
        raise EpidVerifyError("the worker process ended unexpectedly, perhaps for want of memory")

    def stop(self) -> None:
        self._stopped = True
        self._end_process()

    def _started(self) -> ProcessPoolExecutor:
        if self._stopped:
            raise Stopped
        pool = self._pool
        if pool is None:
            pool = self._pool = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), work.start_worker
            )
            self._pid = pool.submit(os.getpid).result()
        return pool

    def _end_process(self) -> None:
        pool, self._pool = self._pool, None
        for child in multiprocessing.active_children():
            if child.pid == self._pid:
                child.kill()
        if pool:
            pool.shutdown(wait=False)
