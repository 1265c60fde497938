"""What the readers of text doses give, and what they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import BrokenError
from epidverify.formats.beam_data.scans import as_number

GRAY = "Gy"
AGAIN = "export it again"
CUT_SHORT = f"the file is cut short or damaged: {AGAIN}"
_GY_PER_UNIT = {"gy": 1.0, "cgy": 1e-2, "mgy": 1e-3, "ugy": 1e-6}
_MOST_ACROSS = 512
_ON_GRID_MM = 0.06


@dataclass(frozen=True, eq=False)
class TextDose:
    """`readings` are in `unit`, which is Gy wherever the file has a dose calibration.

    An array's readings are in the gantry frame. None, or "", is what the file does not state. `view` is the
    way that a plane lies in the patient, and a coronal one faces a beam at gantry zero.
    """

    source: SourceFile
    device: str
    is_array: bool
    readings: Readings
    unit: str
    view: str = "coronal"
    patient_id: str = ""
    energy_mv: float | None = None
    gantry_deg: float | None = None
    ssd_mm: float | None = None
    depth_mm: float | None = None
    simulated: bool = False

    def in_gray(self, gy_per_unit: float | None) -> Readings:
        """The user's factor serves an array without a calibration, and never rescales a dose."""
        if self.unit == GRAY:
            return self.readings
        if not self.is_array:
            raise InputError(f"{self.source.name}: the dose is relative: export it in Gy or cGy")
        if gy_per_unit is None:
            raise InputError(
                f"{self.source.name}: it is in {self.unit}, with no dose calibration: export it in Gy, "
                "or give the Gy for each unit with --array-factor"
            )
        dose = self.readings.dose
        return replace(self.readings, dose=replace(dose, gy=dose.gy * gy_per_unit))


def scale_of(unit: str) -> tuple[float, str]:
    """The factor to apply to values in a unit as it is written, and the unit that they are then in."""
    if factor := _GY_PER_UNIT.get(unit.casefold()):
        return factor, GRAY
    return 1.0, f"'{unit[:20]}'" if unit else "no stated unit"


def numbers_of(rows: Sequence[Sequence[str]], columns: int, what: str) -> Floats:
    if not rows:
        raise BrokenError(f"{what} has no values: {AGAIN}")
    for number, row in enumerate(rows, 1):
        if len(row) != columns:
            raise BrokenError(f"row {number} of {what} has {len(row)} values, not {columns}: {AGAIN}")
    cells = [cell for row in rows for cell in row]
    if "." in (written := "".join(cells)) and "," in written:
        raise BrokenError(f"{what} has both decimal points and commas: {AGAIN}")
    return np.array([as_number(cell, f"a value of {what}") for cell in cells]).reshape(-1, columns)


def at_detectors(x_mm: Floats, y_mm: Floats, values: Floats, detector_mm: float) -> Readings:
    """Readings on the coarsest grid that holds them all, whose other places are masked."""
    (x0_mm, dx_mm, columns), (y0_mm, dy_mm, rows) = _along(x_mm), _along(y_mm)
    grid = Grid(x0_mm, y0_mm, dx_mm, dy_mm, int(columns.max()) + 1, int(rows.max()) + 1)
    gy, empty = np.zeros(grid.shape), np.ones(grid.shape, bool)
    gy[rows, columns], empty[rows, columns] = values, False
    if np.count_nonzero(~empty) < len(values):
        raise BrokenError("it has two readings for one detector: export one measurement in each file")
    if not gy.max() > 0:
        raise BrokenError("no detector has a reading above zero: export the measurement of a beam")
    return Readings(Dose(grid, gy, empty if empty.any() else None), detector_mm)


def _along(mm: Floats) -> tuple[float, float, np.typing.NDArray[np.intp]]:
    """The first position, the pitch, and each position's index."""
    places_mm = np.unique(mm.round(3))
    if len(places_mm) < 2:
        raise BrokenError("its detectors lie on one line: export the whole array")
    span_mm = places_mm[-1] - places_mm[0]
    pitch_mm = span_mm / round(span_mm / np.diff(places_mm).min())
    steps = (mm - places_mm[0]) / pitch_mm
    uneven = np.abs(steps - steps.round()).max() * pitch_mm > _ON_GRID_MM
    if uneven or steps.max() > _MOST_ACROSS or np.abs(mm).max() > 500:
        raise BrokenError(f"its positions are not those of an array's detectors: {AGAIN}")
    return float(places_mm[0]), float(pitch_mm), steps.round().astype(np.intp)
