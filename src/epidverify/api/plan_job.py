"""A batch as its workers see it."""

from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from epidverify.api.executor import JobError
from epidverify.api.fingerprints import Fingerprints, contents_of, software
from epidverify.api.verify import Verifier, VerifyOptions
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Plan
from epidverify.formats.discovery import Inventory, Problem
from epidverify.formats.files import InputFile
from epidverify.formats.options import ReadOptions
from epidverify.formats.plan import plan_from
from epidverify.machine.folder import load_machine
from epidverify.match import Matching, PlanMatch
from epidverify.report.folder import PlanReport
from epidverify.verify.result import PlanResult


@dataclass(frozen=True)
class Settings:
    """What all jobs share. `key` is the hash of all of it, of the files that it names, and of the software.

    `plan_files` are given only where one plan's result depends on the others.
    """

    key: str
    current_folder: Path
    machine: Path = field(compare=False)
    options: VerifyOptions = field(compare=False)
    read: ReadOptions = field(compare=False)
    plan_files: Sequence[InputFile] = field(compare=False)

    @classmethod
    def of(cls, verifier: Verifier, machine: Path, inventory: Inventory) -> "Settings":
        options, read = verifier.options, verifier.read
        # A planning system's dose is paired among all plans.
        shared = inventory.plan_files if options.reference else {}
        parts = (
            software(),
            verifier.stored.source,
            contents_of(machine / "models"),
            Fingerprints(read_paths=True).of(options),
            (read, verifier.judge.references, [plan.source for plan in shared]),
        )
        return cls(Fingerprints().of(parts), Path.cwd(), machine, options, read, list(shared.values()))


@dataclass(frozen=True)
class PlanJob:
    """All that one plan's result depends on beside the settings. It is the first plan of `matching`."""

    matching: Matching
    problems: Sequence[Problem]
    report: PlanReport | None

    @property
    def inputs(self) -> tuple[object, ...]:
        """Without what differs from run to run, such as the time."""
        return self.matching, self.problems, self.report and (self.report.folder, self.report.stem)


def verify_plan(settings: Settings, job: PlanJob) -> PlanResult:
    with working_in(settings) as verifier:
        match = job.matching.plans[0]
        if own := _prepared(settings)[1].get(match.plan.source.name):
            beams = (replace(each, beam=beam) for each, beam in zip(match.beams, own.beams, strict=True))
            match = PlanMatch(own, tuple(beams))
        return verifier.result(match, job.matching, job.problems, job.report)


@contextmanager
def working_in(settings: Settings) -> Iterator[Verifier]:
    """Paths stay as the user typed them, since results show them."""
    with chdir(settings.current_folder) if settings.current_folder.is_dir() else nullcontext():
        yield _prepared(settings)[0]


@lru_cache(maxsize=1)
def _prepared(settings: Settings) -> tuple[Verifier, dict[str, Plan]]:
    remedy = "every worker needs the same versions and the same files at the same paths"
    try:
        files = {plan_from(file, settings.read): file for file in settings.plan_files}
        inventory = Inventory(plans=tuple(files), plan_files=files)
        verifier = Verifier.of(
            load_machine(settings.machine), settings.machine, settings.options, inventory, settings.read
        )
    except EpidVerifyError as error:
        raise JobError(f"on the worker, {error}: {remedy}") from error
    if Settings.of(verifier, settings.machine, inventory) != replace(settings, current_folder=Path.cwd()):
        raise JobError(
            "the machine, a file in a reference's folder or the software is not as when the batch began: "
            f"run it again with --resume. On a cluster, {remedy}"
        )
    return verifier, {plan.source.name: plan for plan in files}
