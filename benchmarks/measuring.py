"""Time and peak memory of one command, in a process of its own. Needs POSIX."""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

EPIDVERIFY = (sys.executable, "-c", "from epidverify.cli.main import app; app()")


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    mb: float
    exit_code: int
    output: str
    errors: str


def cost_of(*command: object, **environment: object) -> Cost:
    """Through this small script, since a child's peak memory starts at its parent's."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    words = [sys.executable, __file__, *map(str, command)]
    done = subprocess.run(words, env=variables, capture_output=True, text=True, check=False)
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    if done.returncode:
        raise SystemExit(done.stderr)
    return Cost(*json.loads(figures), output.strip(), done.stderr)


def measure(name: str, *words: object) -> None:
    cost = cost_of(*EPIDVERIFY, *words)
    times = f"{cost.wall_s:.1f} s, {cost.cpu_s:.1f} s of CPU"
    print(f"{name}: {times}, {cost.mb:.0f} MB, exit code {cost.exit_code}", flush=True)


if __name__ == "__main__":
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
    seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print("\n" + json.dumps([*seconds, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status)]))
