"""Numbers of threads, as the environment states them."""

import re

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


def thread_count(setting: str) -> int | None:
    """None unless it is from 1 to 999. Of a list, as in `2,1`, OpenMP gives the outer level the first."""
    found = re.fullmatch(r"\s*0*([1-9][0-9]{0,2})\s*", setting.partition(",")[0])
    return int(found[1]) if found else None
