"""Reading planes from RT Doses, and writing them.

A plane keeps the patient's coordinates in mm. Its (x, y) are the patient's (x, z) where it is coronal, as
written doses are; (x, y) where it is axial; and (y, z) where it is sagittal.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats
from epidverify.core.errors import ComparisonError, InputError
from epidverify.core.plan import Beam, Patient, Plan
from epidverify.core.planes import Dose
from epidverify.core.source import SourceFile
from epidverify.core.volumes import DoseVolume
from epidverify.formats import limits
from epidverify.formats.dicom import (
    Unusable,
    check_pixels,
    integer,
    items,
    missing,
    named,
    open_dataset,
    patient_of,
    reading,
    referenced_plan_uid,
    text,
)
from epidverify.formats.doses.geometry import Axis, Cut, maxima_along, plane_of, volume_of
from epidverify.formats.doses.write import write_dose
from epidverify.formats.files import InputFile

__all__ = [
    "VIEWS",
    "Cut",
    "DoseFacts",
    "DosePlane",
    "StoredDose",
    "check_comparable",
    "dose_of_one_delivery",
    "in_gray",
    "read_dose",
    "read_dose_plane",
    "stored_dose_from",
    "write_dose",
]

VIEWS = {"x": "sagittal", "y": "coronal", "z": "axial"}


@dataclass(frozen=True)
class DoseFacts:
    """`units` is GY or RELATIVE. `summation` is DICOM's DoseSummationType, or "" where it is absent."""

    source: SourceFile
    patient: Patient
    units: str
    summation: str
    plan_uid: str | None
    beam_numbers: tuple[int, ...]
    frames: int
    comment: str
    manufacturer: str = ""
    dose_type: str = ""
    frame_of_reference: str = ""


@dataclass(frozen=True, eq=False)
class DosePlane:
    """`dose.gy` is in `facts.units`."""

    dose: Dose
    facts: DoseFacts
    cut: Cut


@dataclass(frozen=True, eq=False)
class StoredDose:
    """A dose whose values stay on disk until `load` is called, which may raise InputError."""

    facts: DoseFacts
    file: InputFile

    def load(self, cut: Cut | None = None) -> DosePlane:
        return _load(self.file, cut)

    def load_volume(self) -> DoseVolume:
        """In Gy, as the file has it."""
        with reading(self.file.name):
            dataset, source = open_dataset(self.file, "dose")
            facts = _facts(dataset, source)
            if facts != self.facts:
                raise Unusable("the file has changed since it was found: run the command again")
            if facts.units != "GY":
                raise Unusable(f"the dose is {facts.units}: export it in Gy")
            return volume_of(dataset, facts.frames)

    def maxima_along(self, axis: Axis) -> tuple[Floats, Floats]:
        """The places of the planes across a patient axis, and the highest stored value in each."""
        with reading(self.file.name):
            dataset, source = open_dataset(self.file, "dose")
            return maxima_along(dataset, _facts(dataset, source).frames, axis)


def read_dose(path: Path, cut: Cut | None = None) -> Dose:
    """A plane in Gy, as the file has it: see `dose_of_one_delivery` for a single fraction of one beam."""
    return in_gray(read_dose_plane(path, cut))


def read_dose_plane(path: Path, cut: Cut | None = None) -> DosePlane:
    """A plane with what its file says about it. A volume needs `cut`, and is interpolated linearly."""
    return _load(InputFile(path), cut)


def stored_dose_from(file: InputFile) -> StoredDose:
    with reading(file.name):
        return StoredDose(_facts(*open_dataset(file, "dose")), file)


def check_comparable(reference: DosePlane, evaluated: DosePlane) -> list[str]:
    """Refuse planes in different units or orientations, and return the other differences, to be shown."""
    first, second = reference.facts, evaluated.facts
    both = f"{first.source.name} and {second.source.name}"
    if first.units != second.units:
        raise ComparisonError(f"{both} are in {first.units} and {second.units}: export both in Gy")
    if reference.cut.axis != evaluated.cut.axis:
        views = f"{VIEWS[reference.cut.axis]} and {VIEWS[evaluated.cut.axis]}"
        raise ComparisonError(f"{both} are {views} planes: export both in the same orientation")
    notes = []
    if first.units != "GY":
        notes.append("both doses are relative, so the comparison says nothing of absolute dose")
    if first.summation != second.summation:
        notes.append(
            f"the doses are summed as {first.summation or 'unstated'} and {second.summation or 'unstated'}"
        )
    if first.beam_numbers and second.beam_numbers and first.beam_numbers != second.beam_numbers:
        notes.append(f"the doses are of beams {list(first.beam_numbers)} and {list(second.beam_numbers)}")
    if abs(apart_mm := reference.cut.position_mm - evaluated.cut.position_mm) > 0.5:
        notes.append(f"the planes lie {abs(apart_mm):.1f} mm apart along the patient's {reference.cut.axis}")
    return notes


def dose_of_one_delivery(plane: DosePlane, plan: Plan, beam: Beam) -> Dose:
    """The dose of one fraction of a beam, where the tags make that exact."""
    facts, dose = plane.facts, in_gray(plane)
    remedy = "export a dose for each beam, with its plan"
    if facts.plan_uid != plan.uid:
        raise InputError(f"{facts.source.name}: it does not reference the plan {plan.source.name}: {remedy}")
    only_beam = len(plan.beams) == 1 and all(other.skipped for other in plan.excluded)
    if facts.summation in ("BEAM", "BEAM_SESSION"):
        is_this_beam = facts.beam_numbers == (beam.number,)
    else:
        is_this_beam = only_beam and facts.summation in ("PLAN", "FRACTION", "FRACTION_SESSION")
    if not is_this_beam:
        raise InputError(f"{facts.source.name}: it is not the dose of beam {beam.number} alone: {remedy}")
    if facts.summation.endswith("_SESSION"):
        return dose
    if beam.fractions is None or beam.fractions < 1:
        raise InputError(
            f"{facts.source.name}: it is the dose of all fractions, and the plan does not say how many: "
            f"export the plan with {named('NumberOfFractionsPlanned')}"
        )
    return replace(dose, gy=dose.gy / beam.fractions)


def in_gray(plane: DosePlane) -> Dose:
    if plane.facts.units != "GY":
        raise InputError(f"{plane.facts.source.name}: the dose is {plane.facts.units}: export it in Gy")
    return plane.dose


def _facts(dataset: Dataset, source: SourceFile) -> DoseFacts:
    units = text(dataset, "DoseUnits").upper()
    if not units:
        raise missing("DoseUnits", "the dose's scale")
    frames = integer(dataset, "NumberOfFrames") or 1
    if frames * (integer(dataset, "Rows") or 0) * (integer(dataset, "Columns") or 0) > limits.DOSE_VOXELS:
        raise Unusable(f"it is past the limit of {limits.DOSE_VOXELS:,} voxels: export a plane")
    check_pixels(dataset, limits.DOSE_SIDE, frames)
    beams = [
        integer(beam, "ReferencedBeamNumber")
        for plan in items(dataset, "ReferencedRTPlanSequence")
        for group in items(plan, "ReferencedFractionGroupSequence")
        for beam in items(group, "ReferencedBeamSequence")
    ]
    return DoseFacts(
        source=source,
        patient=patient_of(dataset),
        units=units,
        summation=text(dataset, "DoseSummationType").upper(),
        plan_uid=referenced_plan_uid(dataset),
        beam_numbers=tuple(number for number in beams if number is not None),
        frames=frames,
        comment=text(dataset, "DoseComment"),
        manufacturer=text(dataset, "Manufacturer"),
        dose_type=text(dataset, "DoseType").upper(),
        frame_of_reference=text(dataset, "FrameOfReferenceUID"),
    )


def _load(file: InputFile, cut: Cut | None) -> DosePlane:
    with reading(file.name):
        dataset, source = open_dataset(file, "dose")
        facts = _facts(dataset, source)
        dose, cut = plane_of(dataset, facts.frames, cut)
        return DosePlane(dose, facts, cut)
