"""The `gamma` command."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from epidverify import __version__
from epidverify.compare.detectors import as_read_by, between_detectors, compare_at_detectors
from epidverify.compare.gamma import GammaMap
from epidverify.compare.statistics import GammaStatistics, compare
from epidverify.core.checks import Check
from epidverify.core.criteria import Criteria, DoseLimit, GammaCriteria
from epidverify.core.errors import ComparisonError, InputError
from epidverify.core.plan import Patient
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.source import SourceFile
from epidverify.diagnose.records import Finding
from epidverify.formats.discovery import discover
from epidverify.formats.doses.read import VIEWS, Cut, DoseFacts, DosePlane, check_comparable
from epidverify.formats.text_doses.dose import GRAY, TextDose
from epidverify.formats.text_doses.read import read_text_dose
from epidverify.match.belonging import same_patient
from epidverify.verify.checks.dose import (
    UNPLANNED,
    comparison_checks,
    dose_check,
    patch_check,
    statistics_checks,
    unplanned_findings,
)
from epidverify.verify.result import Judged
from epidverify.verify.verdict import decide


class GammaResult(Judged, GammaStatistics):
    """`detector_mm` is the side of an array's detectors, where they are the reference points."""

    format_version: Literal[1] = 1
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    reference: SourceFile
    evaluated: SourceFile
    criteria: Criteria
    detector_mm: float | None = None
    software_version: str = __version__


@dataclass(frozen=True, eq=False)
class _Side:
    """One of the two doses, in the frame that they share."""

    source: SourceFile
    dose: Dose
    array: Readings | None = None


def gamma(
    reference: Path,
    evaluated: Path,
    criteria: GammaCriteria | None = None,
    cut: Cut | None = None,
    *,
    gy_per_unit: float | None = None,
    centre_mm: tuple[float, float] | None = None,
) -> GammaResult:
    """Compare two doses as they are, with the default limits of a verdict. `cut` is for volumes.

    An array is always the reference, and `gy_per_unit` serves one without a dose calibration. `centre_mm` is
    the patient x and z at which an RT Dose meets the centre of an array or of a text plane.
    """
    return gamma_with_map(reference, evaluated, criteria, cut, gy_per_unit, centre_mm)[0]


def gamma_with_map(
    reference: Path | Dose,
    evaluated: Path | Dose,
    criteria: GammaCriteria | None = None,
    cut: Cut | None = None,
    gy_per_unit: float | None = None,
    centre_mm: tuple[float, float] | None = None,
) -> tuple[GammaResult, GammaMap]:
    """As `gamma`, with each point's value, and for doses in memory too."""
    criteria = criteria or GammaCriteria()
    # The command has no other way to set the limit on the dose, so a looser gamma widens that too.
    most_percent = min(max(DoseLimit().percent, criteria.dose_percent), DoseLimit().most_percent)
    limits = Criteria(
        gamma=criteria, dose=DoseLimit(percent=most_percent, leaf_gap_mm=0, most_percent=most_percent)
    )
    given = {"the reference": reference, "the evaluated dose": evaluated}
    names = [role if isinstance(each, Dose) else str(each) for role, each in given.items()]
    read = [
        _as_plane(each, role) if isinstance(each, Dose) else read_one_dose(each, cut)
        for role, each in given.items()
    ]
    if cut and not any(isinstance(each, DosePlane) and each.facts.frames > 1 for each in read):
        raise InputError(f"{names[0]} and {names[1]} are single planes: leave out --plane")
    first, second, notes = _sides(read[0], read[1], gy_per_unit, centre_mm)
    if second.array and not first.array:
        first, second = second, first
        notes.append(f"{first.source.name} is taken as the reference, since its detectors are the points")
    findings: list[Finding] = []
    try:
        if first.array:
            statistics, gamma_map, checks = _at_detectors(first.array, second, limits, notes)
        else:
            comparison = compare(first.dose, second.dose, limits.gamma, limits.patches)
            statistics, findings = comparison.statistics, unplanned_findings(comparison.unplanned)
            gamma_map, checks = comparison.gamma, comparison_checks(comparison, limits)
    except ComparisonError as error:
        raise ComparisonError(f"{names[0]} against {names[1]}: {error}") from error
    verdict, reasons = decide(checks)
    result = GammaResult(
        verdict=verdict,
        reasons=reasons,
        checks=tuple(checks),
        **statistics.model_dump(),
        findings=tuple(findings),
        notes=tuple(dict.fromkeys(notes)),
        reference=first.source,
        evaluated=second.source,
        criteria=limits,
        detector_mm=first.array.detector_mm if first.array else None,
    )
    return result, gamma_map


def _at_detectors(
    array: Readings, other: _Side, criteria: Criteria, notes: list[str]
) -> tuple[GammaStatistics, GammaMap, list[Check]]:
    if other.array:
        surface = between_detectors(other.array)
        notes.append(f"{other.source.name} is interpolated between its detectors")
    else:
        surface = as_read_by(other.dose, array.detector_mm)
        notes.append(f"{other.source.name} is averaged over the detectors' {array.detector_mm:g} mm")
    found = compare_at_detectors(array, surface, criteria.gamma)
    if beyond_mm2 := found.statistics.beyond_reference_mm2:
        notes.append(f"{beyond_mm2:.0f} mm² of the field lie beyond the array, and were not compared")
    checks = [
        *statistics_checks(found.statistics, criteria),
        dose_check((found.statistics.dose_ratio,), criteria.dose),
        patch_check(found.gamma, criteria.patches),
    ]
    if count := found.dark_detectors:
        text = f"{count} of the detectors read almost nothing, well inside the other dose's field"
        checks.append(
            UNPLANNED.review("dark_detectors", text, "check the array and its place", detectors=count)
        )
    return found.statistics, found.gamma, checks


def _as_plane(dose: Dose, name: str) -> DosePlane:
    """A dose in memory is placed as `predict` and `convert` write theirs: a coronal plane of one delivery."""
    facts = DoseFacts(SourceFile(name), Patient(), "GY", "BEAM_SESSION", None, (), 1, "", "epidverify")
    return DosePlane(dose, facts, Cut("y", 0.0))


def read_one_dose(path: Path, cut: Cut | None) -> DosePlane | TextDose:
    """The one dose that a file, folder or archive holds."""
    inventory = discover([path])
    if unreadable := [problem for problem in inventory.problems if problem.kind in ("dose", "unknown")]:
        raise InputError(str(unreadable[0]))
    # A folder with one RT Dose means that one, whatever else it holds.
    if (count := len(inventory.doses or inventory.text_doses)) != 1:
        kind = "doses as text" if count and not inventory.doses else "RT Doses"
        raise InputError(
            f"{path}: it holds {count or 'no'} {kind}: "
            "name one DICOM RT Dose, array file, or Monaco or XiO plane. "
            "`predict` and `convert` make RT Doses from plans and images"
        )
    if not inventory.doses:
        return read_text_dose(inventory.text_doses[0])
    dose = inventory.doses[0]
    if dose.facts.frames > 1 and cut is None:
        raise InputError(
            f"{dose.facts.source.name}: it is a volume of {dose.facts.frames} frames: "
            "choose a plane by its patient axis and mm, as in --plane y=50"
        )
    return dose.load(cut if dose.facts.frames > 1 else None)


def _sides(
    first: DosePlane | TextDose,
    second: DosePlane | TextDose,
    gy_per_unit: float | None,
    centre_mm: tuple[float, float] | None,
) -> tuple[_Side, _Side, list[str]]:
    texts = [each for each in (first, second) if isinstance(each, TextDose)]
    if gy_per_unit is not None and not any(text.is_array and text.unit != GRAY for text in texts):
        raise InputError("neither file is an array without a dose calibration: leave out --array-factor")
    if centre_mm is not None and len(texts) != 1:
        raise InputError("--centre places an RT Dose against an array or a text plane: leave it out")
    if isinstance(first, DosePlane) and isinstance(second, DosePlane):
        notes = check_comparable(first, second)
        return _Side(first.facts.source, first.dose), _Side(second.facts.source, second.dose), notes
    notes = []
    one, other = (
        _of_text(each, gy_per_unit, notes)
        if isinstance(each, TextDose)
        else _of_dicom(each, centre_mm, notes)
        for each in (first, second)
    )
    views = [each.view if isinstance(each, TextDose) else VIEWS[each.cut.axis] for each in (first, second)]
    # Which way a text plane's axes run in the patient is known for a coronal one only.
    if views[0] != views[1] or (len(texts) == 1 and views[0] != "coronal"):
        raise ComparisonError(
            f"{one.source.name} and {other.source.name} are {views[0]} and {views[1]} planes: "
            "export both as coronal ones, which is how an array lies"
        )
    patients = (e.patient_id if isinstance(e, TextDose) else e.facts.patient.id for e in (first, second))
    if not same_patient(*patients):
        notes.append("the doses are of different patients")
    return one, other, notes


def _of_text(text: TextDose, gy_per_unit: float | None, notes: list[str]) -> _Side:
    readings = text.in_gray(gy_per_unit)
    if text.unit != GRAY:
        notes.append(f"{text.source.name} was multiplied by {gy_per_unit:g} Gy a unit, on the user's word")
    if text.is_array and not text.simulated:
        notes.append(
            "no real measurement has confirmed an array's orientation: check it with an L-shaped field"
        )
    side = _Side(text.source, readings.dose)
    return replace(side, array=readings) if text.is_array else side


def _of_dicom(plane: DosePlane, centre_mm: tuple[float, float] | None, notes: list[str]) -> _Side:
    facts = plane.facts
    if facts.units != "GY":
        raise ComparisonError(f"{facts.source.name}: the dose is {facts.units}: export it in Gy")
    x_mm, z_mm = centre_mm or (0.0, 0.0)
    if centre_mm or facts.manufacturer != "epidverify":
        notes.append(
            f"{facts.source.name} is taken to be head first and supine, with the other's centre at "
            f"x = {x_mm:g}, z = {z_mm:g} mm" + ("" if centre_mm else ": if it is elsewhere, give --centre")
        )
    if not facts.summation.endswith("_SESSION"):
        notes.append(f"{facts.source.name} is summed as {facts.summation or 'unstated'}, and is not rescaled")
    return _Side(facts.source, plane.dose.shifted(-x_mm, -z_mm))
