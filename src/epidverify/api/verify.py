"""The `verify` command."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from epidverify.api.inputs import find_further_inputs, find_inputs, no_plan_error
from epidverify.convert.choice import Converters
from epidverify.core.criteria import Criteria
from epidverify.core.image import StoredImage
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import Inventory, Problem
from epidverify.formats.options import NO_OPTIONS, ReadOptions, entry_for
from epidverify.machine.folder import StoredMachine, load_machine
from epidverify.machine.machine import Machine
from epidverify.match import Matching, PlanMatch
from epidverify.report.folder import PlanReport, ReportFolder
from epidverify.verify.bench import Bench
from epidverify.verify.delivery import Judge
from epidverify.verify.drift import References
from epidverify.verify.maps import BeamMaps
from epidverify.verify.plan import ShowBeam, judge_plan
from epidverify.verify.reference import ReferenceDoses, ReferenceOptions
from epidverify.verify.result import BeamResult, MachineUsed, PlanResult


@dataclass(frozen=True)
class VerifyOptions:
    """`gamma` holds the fields of GammaCriteria that take the place of the machine's.

    `only_plan` is the UID of the one plan to judge, whose beams `pairings` then name; the other plans
    still claim their own images. `on_maps` receives each evaluated beam with its maps. With
    `reference`, gamma is taken against the planning system's doses. `collapsed_gantry_deg` is the one
    angle at which the beams were delivered, and `other_names` are further names of the linac.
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


def verify(
    paths: Sequence[Path],
    machine: Path,
    out: Path | None = None,
    options: VerifyOptions | None = None,
    progress: Progress = silent,
) -> list[PlanResult]:
    """One result for each plan under the paths, readable or not. With `out`, reports are written there.

    Raises an EpidVerifyError where no plan can be judged at all.
    """
    return start(paths, machine, out, options or VerifyOptions(), progress).in_turn(progress)


@dataclass(frozen=True)
class Verifier:
    """What turns a matched plan into its result and reports. `read` is what the files were read with."""

    stored: StoredMachine
    options: VerifyOptions
    read: ReadOptions
    judge: Judge

    @classmethod
    def of(
        cls,
        stored: StoredMachine,
        machine: Path,
        options: VerifyOptions,
        inventory: Inventory,
        read: ReadOptions,
    ) -> "Verifier":
        named = stored.machine.model_copy(
            update={"other_names": (*stored.machine.other_names, *options.other_names)}
        )
        judge = _judge(Bench(named, read.quality, Converters(machine, options.converter)), options)
        if options.reference:
            doses = ReferenceDoses(options.reference, inventory, read, judge.bench)
            judge = replace(judge, reference_doses=doses)
        return cls(stored, options, read, judge)

    @property
    def used(self) -> MachineUsed:
        source = self.stored.source
        return MachineUsed(name=self.stored.machine.name, folder=source.name, sha256=source.sha256)

    def result(
        self,
        match: PlanMatch,
        matching: Matching,
        problems: Sequence[Problem],
        report: PlanReport | None,
        progress: Progress = silent,
    ) -> PlanResult:
        show = _to_each(report.draw if report else None, self.options.on_maps)
        result = judge_plan(match, matching, problems, self.judge, show, progress)
        stated = tuple(_stated(self.read, result))
        result = result.model_copy(update={"machine": self.used, "stated_by_user": stated})
        result = _with_commissioning_images_noted(result, self.stored.machine)
        if self.judge.reference_doses:
            result = self.judge.reference_doses.recorded(result, match.plan)
        if report:
            progress("Writing reports", 0, 1)
            result = report.finish(result)
        return result


@dataclass(frozen=True)
class Run:
    """The files are found and the older reports set aside. `unreadable` is for the unreadable plans."""

    verifier: Verifier
    inventory: Inventory
    folder: ReportFolder | None
    unreadable: list[PlanResult]

    def in_turn(self, progress: Progress) -> list[PlanResult]:
        options, folder, problems = self.verifier.options, self.folder, self.inventory.problems
        progress("Matching images with beams", 0, 1)
        matching = self.verifier.judge.bench.match(self.inventory, options.pairings)
        results = [
            self.verifier.result(
                match, matching, problems, folder.start(match.plan) if folder else None, progress
            )
            for match in matching.plans
            if options.only_plan in (None, match.plan.uid)
        ]
        return results + self.unreadable


def start(
    paths: Sequence[Path], machine: Path, out: Path | None, options: VerifyOptions, progress: Progress
) -> Run:
    folder, inventory = ReportFolder(out) if out else None, None
    try:
        stored = load_machine(machine)
        inventory, read = find_inputs(paths, options.read, progress, options.reference_images)
        unreadable = [problem for problem in inventory.problems if problem.kind == "plan"]
        if not inventory.plans and not unreadable:
            raise no_plan_error(paths, inventory)
        verifier = Verifier.of(stored, machine, options, inventory, read)
    except BaseException:
        if folder:
            folder.set_aside_unread(paths, inventory and replace(inventory, plans=()))
        raise
    if folder:
        folder.reserve(inventory.plans)
        folder.set_aside_unread(paths, inventory)
    if references := verifier.judge.references:
        # An image scaled by its own ratio would always agree with its plan.
        others = tuple(image for image in inventory.images if not references.includes(image))
        inventory = replace(inventory, images=others)
    if options.only_plan:
        inventory = replace(inventory, images=tuple(_referenced(i, options) for i in inventory.images))
    return Run(
        verifier,
        inventory,
        folder,
        [PlanResult.unverified("unreadable_plan", str(problem)) for problem in unreadable],
    )


def set_aside_reports(paths: Sequence[Path], out: Path | None) -> None:
    """After a run that stopped before it knew its plans, so that no earlier report is taken for its own."""
    if out:
        ReportFolder(out).set_aside_unread(paths)


def _referenced(image: StoredImage, options: VerifyOptions) -> StoredImage:
    """A paired image, as one that references the only plan: other plans may have its beam's number."""
    if entry_for(image.acquisition.source.name, options.pairings) is None:
        return image
    return replace(image, acquisition=replace(image.acquisition, plan_uid=options.only_plan))


def _to_each(*shows: ShowBeam | None) -> ShowBeam:
    def show_each(beam: BeamResult, maps: BeamMaps) -> None:
        for show in filter(None, shows):
            show(beam, maps)

    return show_each


def _judge(bench: Bench, options: VerifyOptions) -> Judge:
    own = bench.machine.criteria
    changes: dict[str, object] = {"gamma": {**own.gamma.model_dump(), **options.gamma}}
    if options.collapsed_gantry_deg is not None:
        changes["collapsed_gantry_deg"] = options.collapsed_gantry_deg % 360
    references = None
    if options.reference_images:
        references = References(find_further_inputs(options.reference_images, options.read)[0], bench)
    return Judge(bench, Criteria.model_validate(own.model_dump() | changes), references)


def _with_commissioning_images_noted(result: PlanResult, machine: Machine) -> PlanResult:
    fitted = {sha256 for model in machine.qualities.values() for sha256 in model.input_sha256}
    note = "the machine was commissioned with this image, so agreement with it is no independent check"
    beams = tuple(
        beam.model_copy(update={"notes": (*beam.notes, note)})
        if any(image.sha256 in fitted for image in beam.images)
        else beam
        for beam in result.beams
    )
    return result.model_copy(update={"beams": beams})


def _stated(read: ReadOptions, result: PlanResult) -> Iterator[str]:
    """What the user said that bears on the dose, for the record."""
    if read.quality:
        yield f"beam quality {read.quality}"
    if read.scale_factor is not None:
        yield f"scale factor {read.scale_factor:g} for images that have none"
    for image in (image for beam in result.beams for image in beam.images):
        if entry := entry_for(image.file, read.scale_factors):
            yield f"scale factor {read.scale_factors[entry]:g} for {image.file}"
    if read.inverted is not None:
        yield f"MOSAIQ pixels {'fall' if read.inverted else 'rise'} with dose"
    if read.unity_centre_pixel:
        yield "beam axis at column {:g}, row {:g}".format(*read.unity_centre_pixel)
