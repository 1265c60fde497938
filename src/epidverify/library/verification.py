"""Verifying one plan from a script, by the stages and checks of the `verify` command."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from epidverify.api.verify import RunInputs, VerifyOptions, read_inputs, verify_inputs
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import InputError, MachineError
from epidverify.core.image import PortalImage
from epidverify.core.plan import Plan
from epidverify.core.progress import silent
from epidverify.formats.in_memory import Source
from epidverify.jobs.executor import Executor
from epidverify.library.answers import Answer
from epidverify.library.arguments import StrPath, as_path, checked, is_many
from epidverify.library.reading import load_machine
from epidverify.machine.folder import StoredMachine
from epidverify.report.folder import ReportFolder
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.maps import BeamMaps
from epidverify.verify.patient.maps import PatientMaps
from epidverify.verify.patient.records import PatientDose
from epidverify.verify.result import BeamResult, PlanResult


@dataclass(frozen=True, eq=False, repr=False)
class Verification(Answer):
    """The verdict on one plan, with the maps of its beams.

    Attributes
    ----------
    result
        The beams, checks and findings, as `epidverify verify --json` prints them.
    maps
        By beam number: `predicted_gy`, `measured_gy` and `gamma` on one `grid`, for the latest delivery.
        A beam that gave no dose has none.
    patient_maps
        The doses in the patient as volumes, where its structures or CT were given.
    """

    _noun = "verification"

    result: PlanResult
    maps: Mapping[int, BeamMaps]
    patient_maps: PatientMaps | None = None

    def __repr__(self) -> str:
        beams = [f"  {beam_line(beam)}" for beam in self.result.beams]
        return "\n".join([str(self.verdict), *beams, *(f"  - {reason}" for reason in self.result.reasons)])


def beam_line(beam: BeamResult) -> str:
    """A pass rate is never shown without its verdict."""
    rate = "" if beam.pass_rate_percent is None else f", {rate_text(beam.pass_rate_percent)} % of points pass"
    return f"Beam {beam.number}: {beam.verdict}{rate}"


def verify_plan(
    inputs: Plan | StrPath | Iterable[Plan | PortalImage | StrPath],
    machine: StoredMachine | StrPath,
    options: VerifyOptions | None = None,
    *,
    criteria: GammaCriteria | None = None,
    out: StrPath | None = None,
) -> Verification:
    """Verify one plan from its portal images, with every check of `epidverify verify`.

    Parameters
    ----------
    inputs
        A file, folder or archive, or a list that may also hold a plan and images in memory.
    machine
        The commissioned machine, or its folder.
    options
        The command's options. Their `only_plan` chooses among several plans, by UID.
    criteria
        The gamma criteria, in place of the machine's. The result records the change.
    out
        A folder for the HTML, PDF and JSON reports.

    Returns
    -------
    Verification
        A beam that cannot be judged raises nothing: it is `not_evaluated`, and the plan does not pass.

    Raises
    ------
    EpidVerifyError
        If the inputs hold no plan or several, or if the machine cannot be read.

    Examples
    --------
    >>> verification = epidverify.verify_plan("export", "linac")
    >>> verification.passed, list(verification.maps)
    (True, [1])
    >>> plan = epidverify.read_plan("export")
    >>> print(epidverify.verify_plan([plan], "linac").verdict)  # without its image
    not_evaluated
    """
    sources, given = sources_of(inputs), checked(options, VerifyOptions, "options") or VerifyOptions()
    if (criteria := checked(criteria, GammaCriteria, "criteria")) and given.gamma:
        raise InputError("the gamma criteria are given twice: leave them out of the options")
    maps: dict[int, BeamMaps] = {}

    def keep(beam: BeamResult, of_beam: BeamMaps) -> None:
        maps[beam.number] = of_beam
        if given.on_maps:
            given.on_maps(beam, of_beam)

    in_patient: list[PatientMaps] = []

    def keep_patient(dose: PatientDose, volumes: PatientMaps) -> None:
        in_patient.append(volumes)
        if given.on_patient_maps:
            given.on_patient_maps(dose, volumes)

    options = replace(
        _with_paths(given),
        gamma=criteria.model_dump() if criteria else given.gamma,
        on_maps=keep,
        on_patient_maps=keep_patient,
        remarks=(*given.remarks, *remarks_on(sources, machine)),
    )
    folder = None if out is None else ReportFolder(as_path(out, "out"))
    linac = machine if isinstance(machine, StoredMachine) else as_path(machine, "machine")
    read = read_inputs(sources, linac, options, folder, silent)
    _check_one_plan(read, options.only_plan)
    with Executor(workers=1) as executor:
        results, _ = verify_inputs(read, options, folder, executor, silent)
    (result,) = *results.values(), *read.unreadable
    return Verification(
        result, {beam.number: maps[beam.number] for beam in result.beams if beam.number in maps}, *in_patient
    )


def sources_of(inputs: Any) -> list[Source]:
    """Lists within the list are opened, so that `[plan, images]` serves as well as `[plan, *images]`."""
    if is_many(inputs):
        return [source for each in inputs for source in sources_of(each)]
    is_object = isinstance(inputs, Plan | PortalImage)
    return [inputs if is_object else as_path(inputs, "an input", "a Plan, a PortalImage or ")]


def _with_paths(options: VerifyOptions) -> VerifyOptions:
    """The options, with strings taken as paths here too."""

    def paths(given: Any, name: str) -> tuple[Any, ...]:
        return tuple(as_path(each, name) for each in (given if is_many(given) else [given]))

    if reference := options.reference:
        table = None if reference.table is None else as_path(reference.table, "the reference's table")
        reference = replace(reference, paths=paths(reference.paths, "a reference"), table=table)
    return replace(
        options, reference=reference, reference_images=paths(options.reference_images, "a reference image")
    )


def remarks_on(sources: Sequence[Source], machine: StoredMachine | StrPath) -> Iterator[str]:
    """An object may have been changed since it was read, and its file's hash would not show that."""
    for each in sources:
        if isinstance(each, Plan | PortalImage):
            source = each.source if isinstance(each, Plan) else each.acquisition.source
            yield f"{source.name or 'an input'} was given in memory, and may differ from any file"
    if isinstance(machine, StoredMachine):
        with suppress(MachineError):
            if load_machine(machine.source.name).machine == machine.machine:
                return
        yield "the machine was given in memory, and differs from its folder"


def _check_one_plan(read: RunInputs, only_plan: str | None) -> None:
    """One verdict must never stand for plans that it is not about."""
    plans = [plan for plan in read.inventory.plans if only_plan in (None, plan.uid)]
    if only_plan and not plans:
        raise InputError(f"no readable plan among the inputs has the UID {only_plan}")
    if plans and read.unreadable:
        raise InputError(f"another plan among the inputs cannot be read: {read.unreadable[0].reasons[0]}")
    if (count := len(plans) + len(read.unreadable)) > 1:
        names = "".join(f", {plan.source.name} ({plan.uid})" for plan in plans[:3])
        raise InputError(
            f"the inputs hold {count} plans{names}: give one, choose one with "
            "VerifyOptions(only_plan=UID), or verify them all with epidverify.api.verify.verify"
        )
