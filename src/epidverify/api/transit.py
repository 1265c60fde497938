"""The `transit` command: a course's files become one result for each fraction."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from pathlib import Path

from epidverify.api.verify import VerifyOptions, configuration_of
from epidverify.core.criteria import Criteria, TransitLimits
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.core.structures import BodyOptions
from epidverify.formats.discovery import Inventory
from epidverify.formats.in_memory import Source, paths_among, with_objects
from epidverify.formats.inputs import find_inputs, no_plan_error
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.machine.folder import StoredMachine, load_machine
from epidverify.match.belonging import same_patient
from epidverify.match.fractions import TreatmentSession
from epidverify.match.lost_plans import may_be_plans
from epidverify.report.course_folder import CourseReport
from epidverify.verify.configuration import Configuration
from epidverify.verify.maps import BeamMaps
from epidverify.verify.measure import image_file
from epidverify.verify.patient.files import PatientSearch
from epidverify.verify.result import ImageFile, MachineUsed, plan_file
from epidverify.verify.transit.course import Course, baselines_in, drift_of, identity_of
from epidverify.verify.transit.fractions import Fraction, beside_judged, fractions_of
from epidverify.verify.transit.predictions import Predictions
from epidverify.verify.transit.result import FractionResult

PREDICTIONS = "predictions"
Baseline = int | date | Path


@dataclass(frozen=True)
class TransitOptions:
    """What the user may say about a course.

    Attributes
    ----------
    read, pairings, body, other_names, remarks, criteria, only_plan
        As in `VerifyOptions`.
    gamma
        The fields of `GammaCriteria` that take the place of the machine's for fractions.
    baseline
        The fraction that the others are held against: its number, its day, or its images' file or folder.
    predictions
        A folder in which predictions are kept and found again, in place of `predictions` in `out`.
    earlier
        The results of fractions that are not to be judged again. They give the numbers, the baseline and the
        drift. Of their files, only those that `baseline_images` names are needed.
    on_maps
        Receives each fraction as it is judged, still without its drift, and its beams' maps by number.
    """

    read: ReadOptions = NO_OPTIONS
    gamma: Mapping[str, float | bool] = field(default_factory=dict)
    pairings: Mapping[str, int] = field(default_factory=dict)
    baseline: Baseline | None = None
    predictions: Path | None = None
    earlier: Sequence[FractionResult] = ()
    only_plan: str | None = None
    other_names: Sequence[str] = ()
    remarks: Sequence[str] = ()
    criteria: Criteria | None = None
    body: BodyOptions = field(default_factory=BodyOptions)
    on_maps: Callable[[FractionResult, Mapping[int, BeamMaps]], None] | None = None


def transit(
    sources: Sequence[Source],
    machine: Path | StoredMachine,
    out: Path | None = None,
    options: TransitOptions | None = None,
    progress: Progress = silent,
) -> list[FractionResult]:
    """One result for each fraction, in order of time. With `out`, each course's report is written there.

    Every image is taken to have gone through the patient. A plan without a fraction, and files without
    their plan, each get a result that is `not_evaluated`. Raises an EpidVerifyError if there is no plan.
    """
    options = options or TransitOptions()
    inventory, config = _read(sources, machine, options, progress)
    judged = {identity_of(image) for result in options.earlier for image in result.images}
    new = tuple(each for each in inventory.images if identity_of(image_file(each.acquisition)) not in judged)
    courses, without_plan = fractions_of(replace(inventory, images=new), options.pairings, config, progress)
    courses = {plan: own for plan, own in courses.items() if options.only_plan in (None, plan.uid)}
    earlier = {plan: [result for result in options.earlier if _is_of(result, plan)] for plan in courses}
    numbers = {plan: _numbered(own, earlier[plan]) for plan, own in courses.items()}
    chosen = {plan: _chosen(options.baseline, numbers[plan], earlier[plan]) for plan in courses}
    if options.baseline is not None and not any(chosen.values()):
        raise InputError(f"the baseline {options.baseline} names no fraction: give its number, day or file")
    results, hours = [], config.criteria.session_hours
    search = PatientSearch(inventory, ct_suffices=True)
    kept = options.predictions or (out and out / PREDICTIONS)
    for plan, own in numbers.items():
        own_config = replace(config, patient=search.files_of(plan))
        course = Course(plan, own_config, Predictions(plan, own_config, kept, progress), chosen[plan])
        found, report = [], CourseReport(out, plan) if out else None
        course.resume(earlier[plan], inventory.images, report.predicted_beams() if report else {})
        for done, number in enumerate(sorted(own, key=lambda number: number != chosen[plan])):
            progress("Judging fractions", done, len(own))
            fraction = course.judge(beside_judged(own[number], earlier[plan], hours), number)
            if options.on_maps:
                options.on_maps(fraction.result, fraction.maps)
            if report and (fraction.result.needs_a_look or number == max(own)):
                report.add_pictures(fraction.result, fraction.maps)
            found.append(fraction.result)
        found = list(_with_drift(found, earlier[plan], config.criteria.transit))
        if not found and not earlier[plan]:
            text = "no image of any fraction of this plan was found"
            found = [FractionResult.unverified("no_fraction", text, plan_file(plan), config.machine_used)]
        results += report.publish(found, earlier[plan]) if report else found
    if not options.only_plan:
        results += [*map(_without_plan, without_plan), *_unreadable(inventory, options)]
    return sorted(results, key=lambda result: result.started_at or datetime.max)


def baseline_images(earlier: Sequence[FractionResult], chosen: int | None = None) -> list[ImageFile]:
    """Of one plan's results, the images that must be given again to judge one more fraction."""
    return [image for _, beam in baselines_in(earlier, chosen).values() for image in beam.images]


def by_plan(results: Sequence[FractionResult]) -> list[list[FractionResult]]:
    """Each plan's course. A result without a plan stands alone."""
    courses: dict[object, list[FractionResult]] = {}
    for place, result in enumerate(results):
        courses.setdefault(result.plan or place, []).append(result)
    return list(courses.values())


def latest_of(results: Sequence[FractionResult]) -> list[FractionResult]:
    """Each plan's latest fraction, and whatever has no time and so may be later."""
    dated = [[result for result in course if result.started_at][-1:] for course in by_plan(results)]
    return [each for each in results if not each.started_at or any([each] == last for last in dated)]


def _read(
    sources: Sequence[Source], machine: Path | StoredMachine, options: TransitOptions, progress: Progress
) -> tuple[Inventory, Configuration]:
    stored = machine if isinstance(machine, StoredMachine) else load_machine(machine)
    paths = paths_among(sources)
    inventory, read = find_inputs(paths, options.read, progress)
    inventory = with_objects(inventory, sources)
    if not inventory.plans:
        raise no_plan_error(paths, inventory)
    used = MachineUsed(name=stored.machine.name, folder=stored.source.name, sha256=stored.source.sha256)
    criteria = options.criteria or stored.machine.criteria
    limits = TransitLimits.model_validate(criteria.transit.model_dump() | dict(options.gamma))
    remarks = ("the images were taken through the patient", *options.remarks)
    shared = VerifyOptions(
        read,
        other_names=options.other_names,
        remarks=remarks + (f"the baseline is {options.baseline}",) * (options.baseline is not None),
        criteria=criteria.model_copy(update={"transit": limits}).in_transit(),
        body=options.body,
    )
    return inventory, configuration_of(stored.machine, Path(used.folder), used, shared, read)


def _is_of(result: FractionResult, plan: Plan) -> bool:
    own = result.plan
    return own is not None and own.uid == plan.uid and same_patient(own.patient_id, plan.patient.id)


def _numbered(fractions: Sequence[Fraction], earlier: Sequence[FractionResult]) -> dict[int, Fraction]:
    """In order of time. One that comes late takes the first number after its time that is free."""
    numbered: dict[int, Fraction] = {}
    for fraction in fractions:
        start = fraction.started_at or datetime.max
        before = [each.fraction or 0 for each in earlier if each.started_at and each.started_at <= start]
        number = max([0, *before, *numbered]) + 1
        while any(each.fraction == number for each in earlier):
            number += 1
        numbered[number] = fraction
    return numbered


def _chosen(
    baseline: Baseline | None, fractions: Mapping[int, Fraction], earlier: Sequence[FractionResult]
) -> int | None:
    """The number of the plan's fraction that the user named."""
    if baseline is None:
        return None
    facts = {each.fraction: (each.started_at, each.images) for each in earlier}
    for number, fraction in fractions.items():
        facts[number] = fraction.started_at, tuple(image_file(image.acquisition) for image in fraction.images)
    if isinstance(baseline, Path):
        place = baseline.resolve()
        files = {number: [Path(image.file).resolve() for image in own] for number, (_, own) in facts.items()}
        named = [number for number, own in files.items() if any(file.is_relative_to(place) for file in own)]
    else:
        named = [n for n, (time, _) in facts.items() if n and baseline in (n, time and time.date())]
    if len(named) > 1:
        raise InputError(f"the baseline {baseline} fits fractions {named[0]} and {named[1]}: give a number")
    return named[0] if named else None


def _with_drift(
    found: Sequence[FractionResult], earlier: Sequence[FractionResult], limits: TransitLimits
) -> Iterator[FractionResult]:
    course = sorted([*earlier, *found], key=lambda each: each.fraction or 0)
    for count, result in enumerate(course, 1):
        if any(result is each for each in found):
            yield result.model_copy(update={"drift": drift_of(course[:count], limits.drift_percent)})


def _without_plan(session: TreatmentSession) -> FractionResult:
    names = [*(image.acquisition.source.name for image in session.images), *map(str, session.problems)]
    text = f"no plan was given for these files: {', '.join(names)}"
    first, last = min(session.times, default=None), max(session.times, default=None)
    images = tuple(image_file(image.acquisition) for image in session.images)
    result = FractionResult.unverified("no_plan", text)
    return result.model_copy(update={"started_at": first, "ended_at": last, "images": images})


def _unreadable(inventory: Inventory, options: TransitOptions) -> Iterator[FractionResult]:
    damaged = [problem for problem in inventory.problems if problem.kind == "plan"]
    for problem in (*damaged, *may_be_plans(inventory, options.pairings, report_lost=False)):
        yield FractionResult.unverified("unreadable_plan", str(problem))
