"""The executor's workers on a Dask cluster."""

import logging
import time
from contextlib import suppress
from typing import Any

from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.jobs.executor import Call, Ending, JobError, on_one_thread

CONNECT_S = 10
WITHOUT_WORKERS_S = 60
_LOOK_AGAIN_S = 1


class Cluster:
    """One job for each worker at a time, so that a job that kills its worker takes no other with it."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise EpidVerifyError("a scheduler needs Dask: run pip install distributed") from None
        # A lost scheduler gets one message here, and would get pages of tracebacks there.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self._dask: Any = distributed
        self._address = address
        self._busy: dict[Any, Any] = {}
        try:
            self._client = self._dask.Client(address, timeout=CONNECT_S)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{address}: no Dask scheduler answers there ({error}): give the address that it printed"
            ) from None
        self._last_seen_s = time.monotonic()

    def has_room(self) -> bool:
        return len(self._busy) < max(1, self._worker_count())

    def start(self, key: Any, call: Call) -> None:
        self._busy[self._client.submit(on_one_thread, call, pure=False)] = key

    def ended(self) -> list[tuple[Any, Ending | None]]:
        with suppress(TimeoutError, self._dask.CancelledError):
            self._dask.wait(list(self._busy), timeout=_LOOK_AGAIN_S, return_when="FIRST_COMPLETED")
        self._worker_count()
        endings: list[tuple[Any, Ending | None]] = []
        for future in [future for future in self._busy if future.done()]:
            ending: Ending | None
            try:
                ending = future.result(timeout=WITHOUT_WORKERS_S)
            except (self._dask.KilledWorker, self._dask.CancelledError, TimeoutError):
                ending = None
            except Exception as error:
                ending = None, JobError(f"the worker could not run it: {type(error).__name__}: {error}")
            endings.append((self._busy.pop(future), ending))
        return endings

    def close(self) -> None:
        self._client.close()

    def _worker_count(self) -> int:
        remedy = "start it again, and repeat the command to resume"
        try:
            if self._client.status != "running":
                raise OSError
            count = len(self._client.nthreads())
        except OSError:
            raise EpidVerifyError(f"{self._address}: the scheduler no longer answers: {remedy}") from None
        if count:
            self._last_seen_s = time.monotonic()
        elif time.monotonic() - self._last_seen_s > WITHOUT_WORKERS_S:
            raise EpidVerifyError(f"{self._address}: the cluster has no worker: {remedy}")
        return count
