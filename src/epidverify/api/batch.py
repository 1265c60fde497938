"""`verify` over an archive. Files are found and matched as in any run; each plan is then a job."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from epidverify.api.batch_matching import match_archive
from epidverify.api.executor import Executor
from epidverify.api.fingerprints import Fingerprints
from epidverify.api.plan_job import PlanJob, Settings, verify_plan
from epidverify.api.resuming import Receipts
from epidverify.api.verify import Run, VerifyOptions, start
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.report.summary import write_summary
from epidverify.verify.plan import bearing_on, plan_file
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
    """As `verify`, but a plan that crashes is `not_evaluated`, and `out` also gets a summary.

    With `resume`, a plan keeps its reports in `out` if nothing that they rest on has changed.
    A single plan is a batch only with `resume` or a `scheduler`.
    """
    options = options or VerifyOptions()
    if options.on_maps or options.only_plan:
        raise ValueError("on_maps and only_plan are for `verify`")
    if resume and not out:
        raise InputError("--resume needs --out, the folder with the reports of the run to resume")
    run = start(paths, machine, out, options, progress)
    plans = run.inventory.plans
    if len(plans) + len(run.unreadable) == 1 and not (resume or scheduler):
        return Batch(run.in_turn(progress))
    if run.folder:
        run.folder.set_aside_summary()
    workers = workers or max(1, min(os.cpu_count() or 1, len(plans) // _PLANS_FOR_A_WORKER))
    with Executor(workers, scheduler) as executor:
        found, reused = _judged(run, machine, Receipts(out) if out else None, resume, executor, progress)
    summary = write_summary(run.folder, found, run.unreadable) if run.folder else None
    return Batch([*found.values(), *run.unreadable], reused, summary)


def _judged(
    run: Run, machine: Path, receipts: Receipts | None, resume: bool, executor: Executor, progress: Progress
) -> tuple[dict[Plan, PlanResult], int]:
    settings = Settings.of(run.verifier, machine, run.inventory)
    matching, doubted = match_archive(run.verifier.judge.bench, run.inventory, settings, executor, progress)
    jobs = {
        match.plan: PlanJob(
            *bearing_on(match, matching, run.inventory.problems),
            run.folder.start(match.plan) if run.folder else None,
        )
        for match in matching.plans
        if match.plan not in doubted
    }
    fingerprints = Fingerprints()
    keys = {plan: fingerprints.of((settings.key, job.inputs)) for plan, job in jobs.items() if receipts}
    results = {}
    for done, (plan, key) in enumerate(keys.items() if resume else ()):
        progress("Checking earlier reports", done, len(keys))
        if receipts and (earlier := receipts.bring_back(key, jobs[plan].report)):
            results[plan] = earlier
    reused = len(results)
    left = {plan: (settings, job) for plan, job in jobs.items() if plan not in results}
    for outcome in executor.run(verify_plan, left, "Verifying plans", progress):
        if outcome.error:
            doubted[outcome.key] = f"it could not be verified: {outcome.error}"
            continue
        results[outcome.key] = outcome.result()
        if receipts:
            receipts.keep(keys[outcome.key], outcome.result())
    for plan, cause in doubted.items():
        results[plan] = PlanResult.unverified(
            "crashed", cause, plan=plan_file(plan), machine=run.verifier.used
        )
    return {plan: results[plan] for plan in run.inventory.plans}, reused
