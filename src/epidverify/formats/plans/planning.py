"""What a plan says of the dose in the patient: its structures, prescriptions, bolus and point doses.

A portal image depends on none of it. So a value that is damaged counts as not stated, and refuses nothing.
"""

from collections.abc import Callable
from typing import TypeVar

from pydicom.dataset import Dataset

from epidverify.core.plan import BeamPlanning, Planning, PointDose
from epidverify.formats.dicom import Unusable, integer, items, number, numbers, text

T = TypeVar("T")
_TILTS = ("TableTopEccentricAngle", "TableTopPitchAngle", "TableTopRollAngle", "GantryPitchAngle")
# Under 1 mm at 100 mm from the isocentre.
_LEVEL_DEG = 0.5
# Stands for a bolus whose structure is not named, and matches none.
UNKNOWN_BOLUS = -1


def planning_of(plan: Dataset) -> Planning:
    references = {
        _stated(integer, reference, "ReferencedBeamNumber"): reference
        for group in items(plan, "FractionGroupSequence")
        for reference in items(group, "ReferencedBeamSequence")
    }
    beams = {
        beam_number: _of_beam(beam, references.get(beam_number, Dataset()))
        for beam in items(plan, "BeamSequence")
        if (beam_number := _stated(integer, beam, "BeamNumber")) is not None
    }
    prescriptions = tuple(
        (text(target, "DoseReferenceDescription"), gy)
        for target in items(plan, "DoseReferenceSequence")
        if text(target, "DoseReferenceStructureType") != "COORDINATES"
        if (gy := _stated(number, target, "TargetPrescriptionDose"))
    )
    sets = items(plan, "ReferencedStructureSetSequence")
    structure_set_uid = text(sets[0], "ReferencedSOPInstanceUID") if sets else ""
    return Planning(text(plan, "FrameOfReferenceUID"), structure_set_uid, prescriptions, beams)


def _stated(read: Callable[[Dataset, str], T | None], dataset: Dataset, keyword: str) -> T | None:
    try:
        return read(dataset, keyword)
    except Unusable:
        return None


def _of_beam(beam: Dataset, reference: Dataset) -> BeamPlanning:
    points = items(beam, "ControlPointSequence") or [Dataset()]
    stated = [
        _stated(integer, each, "ReferencedROINumber") for each in items(beam, "ReferencedBolusSequence")
    ]
    boli = _stated(integer, beam, "NumberOfBoli")
    if boli and not stated:
        stated = [None]
    tilts_deg = [_stated(number, points[0], keyword) or 0 for keyword in _TILTS]
    return BeamPlanning(
        ssd_mm=_stated(number, points[0], "SourceToSurfaceDistance"),
        bolus=frozenset(UNKNOWN_BOLUS if each is None else each for each in stated),
        is_couch_tilted=any(abs((deg + 180) % 360 - 180) > _LEVEL_DEG for deg in tilts_deg),
        point_dose=_point_dose(reference, points),
    )


def _point_dose(reference: Dataset, points: list[Dataset]) -> PointDose | None:
    """The depth stands beside the dose, or at the control points, where it must be of one point only."""
    gy = _stated(number, reference, "BeamDose")
    point_mm = _stated(numbers, reference, "BeamDoseSpecificationPoint")
    if not gy or gy < 0 or point_mm is None or len(point_mm) != 3:
        return None
    place_mm = float(point_mm[0]), float(point_mm[1]), float(point_mm[2])
    for keyword in ("BeamDosePointEquivalentDepth", "BeamDosePointDepth"):
        at_points = [
            (index, _stated(integer, each, "ReferencedDoseReferenceNumber"), mm)
            for index, point in enumerate(points)
            for each in items(point, "ReferencedDoseReferenceSequence")
            if (mm := _stated(number, each, keyword))
        ]
        depths_mm = tuple((index, mm) for index, _, mm in at_points)
        if len({of for _, of, _ in at_points}) != 1:
            depths_mm = ((0, mm),) if (mm := _stated(number, reference, keyword)) else ()
        if depths_mm:
            return PointDose(gy, place_mm, depths_mm, keyword == "BeamDosePointEquivalentDepth")
    return PointDose(gy, place_mm)
