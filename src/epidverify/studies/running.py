"""Running a study's beams in worker processes, keeping each as it ends so that a stopped run resumes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from epidverify.api.executor import Executor, JobError
from epidverify.core.criteria import Record
from epidverify.core.progress import Progress, silent
from epidverify.storage import staged_folder
from epidverify.studies.bench import PANELS, CommissionedLinac, StudyBeam, commissioned

Row = TypeVar("Row", bound=Record)
Work = Callable[[CommissionedLinac, StudyBeam], list[Row]]


def run_on_beams(
    work: Work[Row],
    row: type[Row],
    out: Path,
    beams: int,
    seed: int,
    progress: Progress,
    workers: int | None = None,
    scheduler: str | None = None,
    part: str | None = None,
) -> list[Row]:
    """`beams` on each virtual linac. `work` must be a module's own function, since workers import it.

    Results are kept in a folder named after the `part` of the study, or else after `row`.
    """
    rows, machines = TypeAdapter(list[row]), out.resolve() / "machines"  # type: ignore[valid-type]
    folder = out / (part or row.__name__.lower())
    files = {
        (name, index): folder / f"{name}-{seed}-{index}.json" for index in range(beams) for name in PANELS
    }
    with Executor(workers, scheduler) as executor:
        linacs = {name: (name, seed, machines) for name in reversed(PANELS)}
        for linac in list(executor.run(_commission, linacs, "Commissioning the virtual linacs", progress)):
            linac.result()
        jobs = {
            file: (work, name, seed, machines, index)
            for (name, index), file in files.items()
            if not file.exists()
        }
        errors = []
        for beam in executor.run(_one_beam, jobs, "Delivering and verifying beams", progress):
            if beam.error:
                errors.append(f"{beam.key.stem}: {beam.error}")
                continue
            with staged_folder(folder) as stage:
                (stage / beam.key.name).write_bytes(rows.dump_json(beam.result()))
    if errors:
        raise JobError(f"{len(errors)} of the beams failed, and the others are kept. {errors[0]}")
    return [each for file in files.values() for each in rows.validate_json(file.read_bytes())]


def _commission(name: str, seed: int, machines: Path) -> None:
    _linac(name, seed, machines)


@cache
def _linac(name: str, seed: int, machines: Path) -> CommissionedLinac:
    return commissioned(name, seed, machines, silent)


def _one_beam(work: Work[Row], name: str, seed: int, machines: Path, index: int) -> list[Row]:
    linac = _linac(name, seed, machines)
    return work(linac, linac.beam(index))
