"""The one way of a verification: `read_inputs`, and then `verify_inputs`.

`verify` takes it in this process, for the service and for scripts. The command line enters at
`batch.verify_batch`, which takes the same way with workers, a summary and resuming.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from epidverify.convert.choice import Converters
from epidverify.core.criteria import Criteria
from epidverify.core.image import StoredImage
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.core.structures import BodyOptions
from epidverify.formats.discovery import Inventory
from epidverify.formats.in_memory import Source, paths_among, with_objects
from epidverify.formats.inputs import find_further_inputs, find_inputs, no_plan_error
from epidverify.formats.options import NO_OPTIONS, ReadOptions, entry_for
from epidverify.jobs.executor import Executor
from epidverify.jobs.input_lists import files_under, key_of, match_inputs, program_inputs, source_line
from epidverify.jobs.resuming import EarlierReports
from epidverify.jobs.verification import PlanJob, SoftwareAndModels, match_in_jobs
from epidverify.machine.folder import StoredMachine, load_machine
from epidverify.machine.machine import Machine
from epidverify.match.lost_plans import may_be_plans
from epidverify.report.folder import ReportFolder
from epidverify.verify.configuration import Configuration
from epidverify.verify.drift import DriftReferences
from epidverify.verify.patient.during_verify import ShowPatient
from epidverify.verify.patient.files import PatientSearch
from epidverify.verify.plan import ShowBeam, plan_file
from epidverify.verify.reference import ReferenceDoses, ReferenceOptions, read_reference_doses
from epidverify.verify.result import MachineUsed, PlanResult

CRASHED = "crashed"


@dataclass(frozen=True)
class VerifyOptions:
    """What the user may say about a verification.

    Attributes
    ----------
    read
        What the files leave open, such as a beam quality or a scale factor.
    gamma
        The fields of `GammaCriteria` that take the place of the machine's.
    converter
        `analytic` or a trained model's name, in place of the machine's default.
    pairings
        Beam numbers by file name, where headers and content cannot tell.
    reference_images
        The day's open fields, to correct the panel's drift.
    only_plan
        The UID of the one plan to verify, whose beams `pairings` then name. The other plans still claim
        their own images.
    on_maps
        Receives each evaluated beam with its maps.
    reference
        The planning system's doses, against which gamma is then taken.
    collapsed_gantry_deg
        The one angle at which the beams were delivered.
    other_names
        Further names of the machine's linac.
    body
        The body's name, densities of structures and the table for CT numbers, for the dose in the patient.
    on_patient_maps
        Receives the dose in the patient with its volumes, if there is one.
    on_log_pictures
        Receives the figures of a plan's logs as PNG, by beam number.
    remarks
        Sentences for the result's `stated_by_user`.
    criteria
        What takes the place of all the machine's criteria. `gamma` and `collapsed_gantry_deg`
        change it further.
    """

    read: ReadOptions = NO_OPTIONS
    gamma: Mapping[str, float | bool] = field(default_factory=dict)
    converter: str | None = None
    pairings: Mapping[str, int] = field(default_factory=dict)
    reference_images: Sequence[Path] = ()
    only_plan: str | None = None
    on_maps: ShowBeam | None = None
    reference: ReferenceOptions | None = None
    collapsed_gantry_deg: float | None = None
    other_names: Sequence[str] = ()
    remarks: Sequence[str] = ()
    criteria: Criteria | None = None
    body: BodyOptions = field(default_factory=BodyOptions)
    on_patient_maps: ShowPatient | None = None
    on_log_pictures: Callable[[Mapping[int, bytes]], None] | None = None


@dataclass(frozen=True)
class RunInputs:
    """What the reading stage found. `unreadable` has a result for each plan that could not be read."""

    inventory: Inventory
    config: Configuration
    references: Mapping[Plan, ReferenceDoses]
    unreadable: list[PlanResult]


def verify(
    paths: Sequence[Path],
    machine: Path,
    out: Path | None = None,
    options: VerifyOptions | None = None,
    progress: Progress = silent,
) -> list[PlanResult]:
    """One result for each plan under the paths, readable or not. With `out`, reports are written there.

    A plan that meets a bug is `not_evaluated`. Raises an EpidVerifyError where no plan can be judged at all.
    """
    options, folder = options or VerifyOptions(), ReportFolder(out) if out else None
    inputs = read_inputs(paths, machine, options, folder, progress)
    with Executor(workers=1) as executor:
        results, _ = verify_inputs(inputs, options, folder, executor, progress)
    return [*results.values(), *inputs.unreadable]


def read_inputs(
    sources: Sequence[Source],
    machine: Path | StoredMachine,
    options: VerifyOptions,
    folder: ReportFolder | None,
    progress: Progress,
) -> RunInputs:
    """Read the machine and the files. The plans' older reports are set aside, also if reading fails."""
    paths, inventory = paths_among(sources), None
    try:
        stored = machine if isinstance(machine, StoredMachine) else load_machine(machine)
        # Scale tables that lie among the files add to what the user said.
        inventory, with_tables = find_inputs(paths, options.read, progress, options.reference_images)
        inventory = with_objects(inventory, sources)
        unreadable = [problem for problem in inventory.problems if problem.kind == "plan"]
        if not inventory.plans and not unreadable:
            raise no_plan_error(paths, inventory)
        used = MachineUsed(name=stored.machine.name, folder=stored.source.name, sha256=stored.source.sha256)
        config = configuration_of(
            stored.machine, Path(used.folder), used, replace(options, read=with_tables), options.read
        )
        references = read_reference_doses(options.reference, inventory, config) if options.reference else {}
    except BaseException:
        if folder:
            folder.set_aside_unread(paths, inventory and replace(inventory, plans=()))
        raise
    if folder:
        folder.reserve(inventory.plans)
    report_lost = folder is not None and folder.set_aside_unread(paths, inventory)
    results = [PlanResult.unverified("unreadable_plan", str(problem)) for problem in unreadable]
    for problem in () if options.only_plan else may_be_plans(inventory, options.pairings, report_lost):
        reason = f"a plan is missing, and this file may have been it: {problem}"
        results.append(PlanResult.unverified("unreadable_plan", reason))
    return RunInputs(inventory, config, references, results)


def configuration_of(
    machine: Machine, folder: Path, used: MachineUsed, options: VerifyOptions, drift_read: ReadOptions
) -> Configuration:
    """`folder` holds the machine's trained models. The images for drift are read with `drift_read`."""
    criteria = options.criteria or machine.criteria
    changes: dict[str, object] = {"gamma": {**criteria.gamma.model_dump(), **options.gamma}}
    if options.collapsed_gantry_deg is not None:
        changes["collapsed_gantry_deg"] = options.collapsed_gantry_deg % 360
    config = Configuration(
        machine.model_copy(update={"other_names": (*machine.other_names, *options.other_names)}),
        options.read,
        Converters(folder.absolute(), options.converter),
        used,
        Criteria.model_validate(criteria.model_dump() | changes),
        remarks=tuple(options.remarks),
        body=options.body,
    )
    if not options.reference_images:
        return config
    return replace(
        config, drift=DriftReferences(find_further_inputs(options.reference_images, drift_read)[0], config)
    )


def verify_inputs(
    inputs: RunInputs,
    options: VerifyOptions,
    folder: ReportFolder | None,
    executor: Executor,
    progress: Progress,
    earlier: EarlierReports | None = None,
) -> tuple[dict[Plan, PlanResult], int]:
    """Match the files as one, then verify and report each plan. Also counts the results that were resumed."""
    # Match. A plan whose matching crashed is not verified.
    config, inventory = inputs.config, _deliveries_only(inputs, options)
    matching, crashes = match_in_jobs(inventory, options.pairings, config, executor, progress)
    matches = {m.plan: m for m in matching.plans if options.only_plan in (None, m.plan.uid)}
    to_verify = {plan: match for plan, match in matches.items() if plan not in crashes}

    search = PatientSearch(inventory)
    patients = {plan: search.files_of(plan) for plan in to_verify}

    # Resume.
    software = None
    if (models := config.converters.folder) and (earlier or not executor.is_this_process):
        software = SoftwareAndModels(models, program_inputs(models))
    results: dict[Plan, PlanResult] = {}
    keys: dict[Plan, str] = {}
    if folder and earlier and software:
        shared = [*software.inputs, *_shared_inputs(inputs, options)]
        keys = {
            plan: key_of([*shared, *match_inputs(match), *patients[plan].input_lines()])
            for plan, match in to_verify.items()
        }
        results = earlier.still_standing(keys, folder, progress)
    resumed = len(results)

    # Verify each other plan, and publish its report as soon as it is done.
    jobs = {}
    for plan in (plan for plan in to_verify if plan not in results):
        plan_config = replace(config, reference=inputs.references.get(plan), patient=patients[plan])
        job = PlanJob(matches[plan], plan_config, with_pages=folder is not None, expected=software)
        if executor.is_this_process:
            job = replace(
                job,
                on_maps=options.on_maps,
                on_patient_maps=options.on_patient_maps,
                on_log_pictures=options.on_log_pictures,
                progress=progress if len(matches) == 1 else silent,
            )
        jobs[plan] = (job,)
    for done in executor.run(PlanJob.run, jobs, "Verifying plans", progress):
        if done.error:
            crashes[done.key] = f"it could not be verified: {done.error}"
            continue
        result, pages = done.result()
        results[done.key] = folder.report_of(done.key).publish(result, pages) if folder and pages else result
        if earlier:
            earlier.keep(keys[done.key], results[done.key])
    for plan, cause in crashes.items():
        results[plan] = PlanResult.unverified(CRASHED, cause, plan_file(plan), config.machine_used)
    return {plan: results[plan] for plan in matches}, resumed


def set_aside_reports(paths: Sequence[Path], out: Path | None) -> None:
    """After a run that stopped before it knew its plans, so that no earlier report is taken for its own."""
    if out:
        ReportFolder(out).set_aside_unread(paths)


def _deliveries_only(inputs: RunInputs, options: VerifyOptions) -> Inventory:
    """Without the references for drift, since an image scaled by its own ratio would always agree."""
    drift = inputs.config.drift
    images = (image for image in inputs.inventory.images if not (drift and drift.includes(image)))
    return replace(inputs.inventory, images=tuple(_given_to_only_plan(image, options) for image in images))


def _given_to_only_plan(image: StoredImage, options: VerifyOptions) -> StoredImage:
    """A paired image, as one of the only plan: other plans may have its beam's number."""
    if not options.only_plan or entry_for(image.acquisition.source.name, options.pairings) is None:
        return image
    return replace(image, acquisition=replace(image.acquisition, given_to_plan_uid=options.only_plan))


def _shared_inputs(inputs: RunInputs, options: VerifyOptions) -> list[str]:
    """What every plan's result rests on, beside the program."""
    lines = [
        f"machine {inputs.config.machine_used!r}",
        f"options {options!r}",
        f"read with {inputs.config.read!r}",
    ]
    lines += files_under(options.reference_images)
    if reference := options.reference:
        # A planning system's dose is paired among all plans.
        lines += [source_line("other plan", plan.source) for plan in inputs.inventory.plans]
        lines += files_under([*reference.paths, *filter(None, [reference.table])])
    return lines
