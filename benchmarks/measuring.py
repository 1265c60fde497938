"""Time and peak memory of one command, in a process of its own. Needs POSIX."""

import os
import subprocess
import sys
import time


def measure(name: str, *words: object) -> None:
    command = [sys.executable, "-c", "from epidverify.cli.main import app; app()", *map(str, words)]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    print(
        f"{name}: {time.perf_counter() - start:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{usage.ru_maxrss / 1024:.0f} MB, exit code {os.waitstatus_to_exitcode(status)}",
        flush=True,
    )
