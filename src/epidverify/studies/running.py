"""Running a study's beams in worker processes, keeping each as it ends so that a stopped run resumes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from epidverify.core.criteria import Record
from epidverify.core.progress import Progress, silent
from epidverify.jobs.executor import Executor, JobError
from epidverify.storage import staged_folder
from epidverify.studies.linacs import PANELS, CommissionedLinac, StudyBeam, commissioned
from epidverify.studies.real_plans import Installation, beams_in

Row = TypeVar("Row", bound=Record)
Work = Callable[[CommissionedLinac, StudyBeam], list[Row]]


@dataclass(frozen=True)
class BeamStudy:
    """The beams are those of the folder `plans` or, without one, of plans that the virtual linacs make."""

    out: Path
    seed: int
    progress: Progress
    plans: Path | None = None
    workers: int | None = None
    scheduler: str | None = None

    def run(self, work: Work[Row], row: type[Row], beams: int, part: str) -> list[Row]:
        """On `beams` of each plan, or of each virtual linac. Results are kept in a folder named `part`.

        `work` must be a module's own function, since workers import it.
        """
        rows, machines = TypeAdapter(list[row]), self.out.resolve() / "machines"  # type: ignore[valid-type]
        cases = {self.out / part / f"{name}.json": case for name, case in self._cases(beams).items()}
        left = {file: (work, machines, *case) for file, case in cases.items() if not file.exists()}
        linacs = {linac: (linac, machines) for _, _, linac, _ in reversed(left.values())}
        errors = []
        with Executor(self.workers, self.scheduler) as executor:
            for linac in list(
                executor.run(_commission, linacs, "Commissioning the virtual linacs", self.progress)
            ):
                linac.result()
            for beam in executor.run(_one_beam, left, "Delivering and verifying beams", self.progress):
                if beam.error:
                    errors.append(f"{beam.key.stem}: {beam.error}")
                    continue
                with staged_folder(self.out / part) as stage:
                    (stage / beam.key.name).write_bytes(rows.dump_json(beam.result()))
        if errors:
            raise JobError(f"{len(errors)} of the beams failed, and the others are kept. {errors[0]}")
        return [each for file in cases for each in rows.validate_json(file.read_bytes())]

    def left_out(self) -> list[str]:
        return beams_in(self.plans, self.seed).left_out if self.plans else []

    def _cases(self, beams: int) -> dict[str, tuple["_Sister", int] | tuple[Installation, StudyBeam]]:
        if self.plans and beams:
            found = beams_in(self.plans, self.seed, beams).beams
            return {f"{self.seed}-{case.name}": (linac, case) for linac, case in found}
        return {
            f"{name}-{self.seed}-{index}": (_Sister(name, self.seed), index)
            for index in range(beams)
            for name in PANELS
        }


@dataclass(frozen=True)
class _Sister:
    name: str
    seed: int

    def commissioned(self, machines: Path) -> CommissionedLinac:
        return commissioned(self.name, self.seed, machines, silent)


def _commission(linac: _Sister | Installation, machines: Path) -> None:
    _commissioned(linac, machines)


@cache
def _commissioned(linac: _Sister | Installation, machines: Path) -> CommissionedLinac:
    return linac.commissioned(machines)


def _one_beam(
    work: Work[Row], machines: Path, linac: _Sister | Installation, case: int | StudyBeam
) -> list[Row]:
    ready = _commissioned(linac, machines)
    return work(ready, ready.beam(case) if isinstance(case, int) else case)
