"""The dose in the patient from a script, as the `recalculate` and `dvh` commands give it."""

from collections.abc import Iterable
from dataclasses import dataclass

from epidverify.api import dvh as dvh_api
from epidverify.api import recalculate as recalculate_api
from epidverify.core.errors import InputError
from epidverify.core.structures import BodyOptions
from epidverify.core.volumes import DoseVolume
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.library.answers import Answer
from epidverify.library.arguments import StrPath, as_path, checked, is_many
from epidverify.library.reading import as_machine
from epidverify.machine.folder import StoredMachine
from epidverify.verify.patient.maps import PatientMaps
from epidverify.verify.result import PlanResult


@dataclass(frozen=True, eq=False, repr=False)
class Recalculation(Answer):
    """The verdict on the planning system's dose, with the doses behind it.

    Attributes
    ----------
    result
        The checks, and the structures' doses in `patient`, as `epidverify recalculate --json` prints them.
    dose
        Our dose for the whole course, never scaled. It is None if none could be calculated.
    maps
        The doses as they were compared, their gamma, and the density.
    """

    _noun = "recalculation"

    result: PlanResult
    dose: DoseVolume | None
    maps: PatientMaps | None

    def __repr__(self) -> str:
        return "\n".join([str(self.verdict), *(f"  - {check.text}" for check in self.result.checks)])


def recalculate_plan(
    inputs: StrPath | Iterable[StrPath],
    machine: StoredMachine | StrPath | None = None,
    *,
    body: BodyOptions | None = None,
    options: ReadOptions = NO_OPTIONS,
    out: StrPath | None = None,
) -> Recalculation:
    """Calculate one plan's dose in the patient, and compare it with the planning system's.

    Parameters
    ----------
    inputs
        Files, folders or archives with the plan, its RT Dose, its structures and, if there is one, its CT.
    machine
        The commissioned machine, or its folder. Without one, a generic model judges the dose's shape only.
    body
        The body's name, densities of structures and the table for CT numbers.
    options
        What the plan leaves open, such as its beam quality.
    out
        A folder for the reports and the RT Dose.

    Returns
    -------
    Recalculation
        A file that is missing or refused gives the verdict `not_evaluated`, with the reason.

    Raises
    ------
    InputError
        If there is not exactly one plan.

    Examples
    --------
    >>> print(epidverify.recalculate_plan("export").verdict)
    not_evaluated
    """
    paths = [as_path(each, "inputs") for each in (inputs if is_many(inputs) else [inputs])]  # type: ignore[union-attr]
    found = recalculate_api.recalculate(
        paths,
        None if machine is None else as_machine(machine),
        None if out is None else as_path(out, "out"),
        checked(body, BodyOptions, "body"),
        checked(options, ReadOptions, "options") or NO_OPTIONS,
        keeps_doses=True,
    )
    if len(found) != 1:
        raise InputError(f"the inputs hold {len(found)} plans: name the files of one")
    return Recalculation(found[0].result, found[0].dose, found[0].maps)


def dvh(structures: StrPath, dose: StrPath, *, out: StrPath | None = None) -> dvh_api.Histograms:
    """Give each structure's volume and dose-volume histogram.

    Parameters
    ----------
    structures
        An RT Structure Set, or a folder or archive with one.
    dose
        An RT Dose in the same frame of reference. It is taken as it is, whatever its number of fractions.
    out
        A PNG, PDF or SVG file for a plot.

    Returns
    -------
    Histograms
        `structures` has each one's `name`, `volume_cc`, `mean_gy`, `d95_gy`, `d5_gy` and curve.

    Raises
    ------
    InputError
        If a file cannot be used, or the two are of different frames of reference or patients.

    Examples
    --------
    >>> histograms = epidverify.dvh("patient/RS.dcm", "patient/RD.dcm")
    >>> [(each.name, round(each.mean_gy)) for each in histograms.structures]
    [('Body', 18), ('PTV', 18), ('Cord', 18)]
    """
    plot = None if out is None else as_path(out, "out")
    return dvh_api.dvh(as_path(structures, "structures"), as_path(dose, "dose"), plot)
