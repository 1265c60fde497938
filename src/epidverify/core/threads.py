"""Numbers of threads, as the environment states them, and a pool of that size."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
# The Python between numpy's loops holds the GIL, so further threads would only wait.
_MOST_THREADS = 4


def thread_count(setting: str) -> int | None:
    """None unless it is from 1 to 999. Of a list, as in `2,1`, OpenMP gives the outer level the first."""
    found = re.fullmatch(r"\s*0*([1-9][0-9]{0,2})\s*", setting.partition(",")[0])
    return int(found[1]) if found else None


def thread_pool() -> ThreadPoolExecutor:
    """For numpy's work on several images at once."""
    stated = thread_count(os.environ.get("OMP_NUM_THREADS", ""))
    return ThreadPoolExecutor(min(_MOST_THREADS, stated or os.cpu_count() or 1))
