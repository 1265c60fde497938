"""Where a planned beam meets its phantom."""

from dataclasses import dataclass

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.plan import Beam
from epidverify.formats.dicom import (
    Unusable,
    integer,
    items,
    named,
    number,
    numbers,
    open_dataset,
    reading,
    text,
)
from epidverify.formats.files import InputFile

# At gantry and couch 0: the signs that take the patient's x, y and z to the gantry's x, depth and y.
_SIGNS = {"HFS": (1, 1, 1), "FFS": (-1, 1, -1), "HFP": (-1, -1, 1), "FFP": (1, -1, -1)}
_COUCH_ANGLES = ("PatientSupportAngle", "TableTopEccentricAngle", "TableTopPitchAngle", "TableTopRollAngle")
_ZERO_DEG = 0.1
_REPLAN = "calculate each beam on a flat phantom, with gantry and couch at 0° and the collimator as planned"


@dataclass(frozen=True, eq=False)
class Placing:
    isocentre_mm: Floats
    signs: tuple[int, int, int]
    ssd_mm: float | None
    frame_of_reference: str

    def below_isocentre_mm(self, y_mm: Floats) -> Floats:
        return np.asarray(self.signs[1] * (y_mm - self.isocentre_mm[1]))


def is_turned(angles_deg: Floats) -> bool:
    return bool(np.abs((angles_deg + 180) % 360 - 180).max() > _ZERO_DEG)


def placing_of(file: InputFile, beam: Beam) -> Placing:
    with reading(file.name):
        dataset, _ = open_dataset(file, "plan")
        item = next(b for b in items(dataset, "BeamSequence") if integer(b, "BeamNumber") == beam.number)
        points, own_setup = items(item, "ControlPointSequence"), integer(item, "ReferencedPatientSetupNumber")
        postures = {
            text(setup, "PatientPosition") or "HFS"
            for setup in items(dataset, "PatientSetupSequence")
            if own_setup in (None, integer(setup, "PatientSetupNumber"))
        } or {"HFS"}
        couch_deg = np.array([number(point, angle) or 0 for point in points for angle in _COUCH_ANGLES])
        isocentre_mm = numbers(points[0], "IsocenterPosition", 3)
        ssd_mm = number(points[0], "SourceToSurfaceDistance") or None
        frame = text(dataset, "FrameOfReferenceUID")
    if is_turned(beam.gantry_deg):
        how = "as an arc" if beam.is_arc else f"with the gantry at {beam.gantry_deg[0] % 360:g}°"
        raise Unusable(f"it was calculated {how}: {_REPLAN}")
    if is_turned(couch_deg):
        raise Unusable(f"it was calculated with the couch turned or tilted: {_REPLAN}")
    if len(postures) > 1 or not postures <= _SIGNS.keys():
        raise Unusable(f"its phantom lies as {', '.join(sorted(postures))[:40]}: set it up supine or prone")
    if isocentre_mm is None:
        raise Unusable(f"its plan has no {named('IsocenterPosition')}: export the plan with it")
    return Placing(isocentre_mm, _SIGNS[postures.pop()], ssd_mm, frame)
