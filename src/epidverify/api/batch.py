"""`verify` over an archive: with workers, a summary and resuming."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from epidverify.api.verify import VerifyOptions, read_inputs, verify_inputs
from epidverify.core.errors import InputError
from epidverify.core.progress import Progress, silent
from epidverify.jobs.executor import Executor
from epidverify.jobs.resuming import EarlierReports
from epidverify.report.folder import ReportFolder
from epidverify.report.summary import write_summary
from epidverify.verify.result import PlanResult

# Starting a worker takes about as long as verifying a small plan.
_PLANS_FOR_A_WORKER = 2


@dataclass(frozen=True)
class Batch:
    """`results` are those of `verify`, in its order. `reused` of them were kept from an earlier run."""

    results: list[PlanResult]
    reused: int = 0
    summary: Path | None = None


def verify_batch(
    paths: Sequence[Path],
    machine: Path,
    out: Path | None = None,
    options: VerifyOptions | None = None,
    progress: Progress = silent,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    resume: bool = False,
) -> Batch:
    """As `verify`, but on several workers, and `out` also gets a summary.

    With `resume`, a plan keeps its reports in `out` if nothing that they rest on has changed.
    A single plan is a batch only with `resume` or a `scheduler`.
    """
    options = options or VerifyOptions()
    if options.on_maps or options.only_plan:
        raise ValueError("on_maps and only_plan are for `verify`")
    if resume and not out:
        raise InputError("--resume needs --out, the folder with the reports of the run to resume")
    folder = ReportFolder(out) if out else None
    inputs = read_inputs(paths, machine, options, folder, progress)
    plans = len(inputs.inventory.plans)
    is_batch = resume or scheduler or plans + len(inputs.unreadable) > 1
    if folder and is_batch:
        folder.set_aside_summary()
    workers = workers or max(1, min(os.cpu_count() or 1, plans // _PLANS_FOR_A_WORKER))
    earlier = EarlierReports(out, resume) if out and is_batch else None
    with Executor(workers if is_batch else 1, scheduler) as executor:
        results, reused = verify_inputs(inputs, options, folder, executor, progress, earlier)
    summary = write_summary(folder, results, inputs.unreadable) if folder and is_batch else None
    return Batch([*results.values(), *inputs.unreadable], reused, summary)
