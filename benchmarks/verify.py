"""Time and peak memory of `verify` with both reports, each run in a process of its own. Needs POSIX.

python benchmarks/verify.py PATH MACHINE    one folder of a clinic's files
python benchmarks/verify.py                 simulated plans of 2 and 20 beams
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(name: str, path: Path, machine: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        words = ["verify", str(path), "--machine", str(machine), "--out", out]
        command = [sys.executable, "-c", "from epidverify.cli.main import app; app()", *words]
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        print(
            f"{name}: {time.perf_counter() - start:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
            f"{usage.ru_maxrss / 1024:.0f} MB, exit code {os.waitstatus_to_exitcode(status)}"
        )


def simulated() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from builders import l_shaped_beam
    from clinic import Clinic

    with tempfile.TemporaryDirectory() as scratch:
        clinic = Clinic(Path(scratch, "linac"))
        for count in (2, 20):
            case = Path(scratch, str(count))
            clinic.case(case, [l_shaped_beam(17.0 * number, number=number) for number in range(1, count + 1)])
            measure(f"{count} simulated beams", case, clinic.folder)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        for run in ("first run, which may compile", "second run"):
            measure(run, Path(sys.argv[1]), Path(sys.argv[2]))
    else:
        simulated()
