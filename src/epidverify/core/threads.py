"""Numbers of threads, as the environment states them, and the one rule that sizes every pool."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
# The Python between numpy's loops holds the GIL, so further threads would only wait.
_MOST_THREADS_WITH_GIL = 4


def thread_count(setting: str) -> int | None:
    """None unless it is from 1 to 999. Of a list, as in `2,1`, OpenMP gives the outer level the first."""
    found = re.fullmatch(r"\s*0*([1-9][0-9]{0,2})\s*", setting.partition(",")[0])
    return int(found[1]) if found else None


def pool_size() -> int:
    """The cores that this process may use, or fewer if `NUMBA_NUM_THREADS` or `OMP_NUM_THREADS` says so."""
    from numba.core import config

    cores: int = config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return min(cores, thread_count(os.environ.get("OMP_NUM_THREADS", "")) or cores)


def thread_pool(*, compiled: bool = False) -> ThreadPoolExecutor:
    """For several pieces of work at once. `compiled` work never takes the GIL, and so can use every core."""
    return ThreadPoolExecutor(pool_size() if compiled else min(pool_size(), _MOST_THREADS_WITH_GIL))
