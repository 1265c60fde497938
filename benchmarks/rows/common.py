"""Timing one side of a comparison in a process of its own."""

import importlib
import json
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import cost_of

BENCHMARKS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(BENCHMARKS.parent / "tests"))
HEADS = (
    "Work",
    "Peer",
    "Answers",
    "Time",
    "Peer's time",
    "Ratio",
    "Peak memory, ours and peer's",
    "Ten times the size",
    "First run",
)


class Timing(NamedTuple):
    """`seconds` is the median of the calls after the first, and `mb` is of the whole process."""

    first_s: float
    seconds: float
    mb: float


@dataclass(frozen=True)
class Setup:
    data: Path
    folder: Path
    plans: int
    cpu: bool
    peer_python: str

    def prepare(self, row) -> None:
        if not (ready := self.folder / "ready").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            row.prepare(self)
            ready.touch()

    def cache(self, empty: bool = False) -> dict[str, Path]:
        """The environment for this row's own cache of compiled code."""
        if empty:
            shutil.rmtree(self.folder / "compiled", ignore_errors=True)
        return {"NUMBA_CACHE_DIR": self.folder / "compiled"}

    def seconds(self, cost) -> float:
        return cost.cpu_s if self.cpu else cost.wall_s

    def time(
        self, side, *arguments, repeats: int = 7, cold: bool = False, python=None, **environment
    ) -> Timing:
        """`side(*arguments)` returns the call to time, and a function that saves that call's answer."""
        job = json.dumps([side.__module__, side.__name__, list(map(str, arguments)), repeats, self.cpu])
        script = f"import sys; sys.path.insert(0, {str(BENCHMARKS)!r}); import rows.common as c; c.run_side()"
        cost = cost_of(python or sys.executable, "-c", script, job, **self.cache(cold), **environment)
        if cost.exit_code:
            raise SystemExit(cost.errors)
        first_s, *later_s = json.loads(cost.output.splitlines()[-1])
        return Timing(first_s, median(later_s or [first_s]), cost.mb)

    def first_run(self, side, *arguments) -> str:
        return duration(self.time(side, *arguments, repeats=0, cold=True).first_s)


def run_side() -> None:
    module, name, arguments, repeats, cpu = json.loads(sys.argv[1])
    call, save = getattr(importlib.import_module(module), name)(*arguments)
    clock, seconds = time.process_time if cpu else time.perf_counter, []
    for _ in range(1 + repeats):
        start = clock()
        answer = call()
        seconds.append(clock() - start)
    save(answer)
    print(json.dumps(seconds))


def agreed(holds: bool, figures: str) -> str:
    if not holds:
        raise SystemExit(f"The answers disagree: {figures}")
    return figures


def duration(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def faster(ours_s: float, peer_s: float) -> tuple[str, ...]:
    """The cells from "Time" to "Ratio"."""
    ratio = peer_s / ours_s
    shown = f"{ratio:,.{0 if ratio >= 20 else 1 if ratio >= 3 else 2}f}× faster"
    return duration(ours_s), duration(peer_s), shown


def memory(ours, peer) -> str:
    return f"{ours.mb:.0f} and {peer.mb:.0f} MB"


def growth(once_s: float, tenfold_s: float, mb: float) -> str:
    return f"{tenfold_s / once_s:.1f}× the time, {mb:.0f} MB"
