"""Running a study's beams in worker processes, keeping each as it ends so that a stopped run resumes."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from epidverify.core.criteria import Record
from epidverify.core.progress import Progress, silent
from epidverify.storage import staged_folder
from epidverify.studies.bench import PANELS, CommissionedLinac, StudyBeam, commissioned

Row = TypeVar("Row", bound=Record)
Work = Callable[[CommissionedLinac, StudyBeam], list[Row]]


def run_on_beams(
    work: Work[Row], row: type[Row], out: Path, beams: int, seed: int, progress: Progress
) -> list[Row]:
    """`beams` on each virtual linac. `work` must be a module's own function, since workers import it."""
    rows, machines = TypeAdapter(list[row]), out / "machines"  # type: ignore[valid-type]
    folder = out / row.__name__.lower()
    files = {
        (name, index): folder / f"{name}-{seed}-{index}.json" for index in range(beams) for name in PANELS
    }
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"), _one_thread) as pool:
        linacs = [pool.submit(_linac, name, seed, machines) for name in reversed(PANELS)]
        for done, linac in enumerate(linacs):
            progress("Commissioning the virtual linacs", done, len(linacs))
            linac.result()
        jobs = {
            pool.submit(_one_beam, work, name, seed, machines, index): file
            for (name, index), file in files.items()
            if not file.exists()
        }
        for done, job in enumerate(as_completed(jobs)):
            progress("Delivering and verifying beams", done, len(jobs))
            with staged_folder(folder) as stage:
                (stage / jobs[job].name).write_bytes(rows.dump_json(job.result()))
    return [each for file in files.values() for each in rows.validate_json(file.read_bytes())]


def _one_thread() -> None:
    import numba
    from threadpoolctl import threadpool_limits

    numba.set_num_threads(1)
    threadpool_limits(1)


@cache
def _linac(name: str, seed: int, machines: Path) -> CommissionedLinac:
    return commissioned(name, seed, machines, silent)


def _one_beam(work: Work[Row], name: str, seed: int, machines: Path, index: int) -> list[Row]:
    linac = _linac(name, seed, machines)
    return work(linac, linac.beam(index))
