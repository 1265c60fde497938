"""Where a beam meets the patient: its isocentre, the couch angle and the patient's position.

A portal image on the bare panel depends on none of them. So a value that is missing, damaged or changes
during the beam is None, and does not exclude the beam.
"""

from contextlib import suppress

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats
from epidverify.formats.dicom import Unusable, integer, items, numbers, text

# Planning systems round a repeated value differently by less than this, in mm or degrees.
_SAME = 0.01


def isocentre_mm(points: list[Dataset]) -> tuple[float, float, float] | None:
    stated = _stated(points, "IsocenterPosition", 3)
    if stated is None or np.abs(stated - stated[0]).max() > _SAME:
        return None
    x_mm, y_mm, z_mm = map(float, stated[0])
    return x_mm, y_mm, z_mm


def couch_deg(points: list[Dataset]) -> float | None:
    stated = _stated(points, "PatientSupportAngle", 1)
    if stated is None or np.abs((stated - stated[0] + 180) % 360 - 180).max() > _SAME:
        return None
    return float(stated[0, 0] % 360)


def patient_position(plan: Dataset, beam: Dataset) -> str | None:
    """From the setup that the beam references. If it references none, all setups must agree."""
    with suppress(Unusable):
        wanted = integer(beam, "ReferencedPatientSetupNumber")
        positions = {
            text(setup, "PatientPosition").upper()
            for setup in items(plan, "PatientSetupSequence")
            if wanted is None or wanted == integer(setup, "PatientSetupNumber")
        }
        if len(positions) == 1:
            return positions.pop() or None
    return None


def _stated(points: list[Dataset], keyword: str, count: int) -> Floats | None:
    """A row for each control point that states the value, which the first one must."""
    with suppress(Unusable):
        rows = [numbers(point, keyword, count) for point in points]
        if rows[0] is not None:
            return np.array([row for row in rows if row is not None])
    return None
