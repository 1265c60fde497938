"""Sun Nuclear's MapCHECK arrays, whose files hold one table for each step from counts to dose."""

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import BrokenError
from epidverify.formats.beam_data.scans import as_number, stripped_lines
from epidverify.formats.text_doses.dose import AGAIN, CUT_SHORT, GRAY, TextDose, at_detectors, numbers_of

_DIODE_MM = 0.8
_MOVED = "is not 0, so the diodes' places are unknown: measure with the array centred and upright"
_MUST_BE_ZERO = {
    "Overrange Error": "is set, so a diode was saturated: measure again",
    **dict.fromkeys(("Orientation", "Shift X", "Shift Y", "Rotation"), _MOVED),
}


def read_mapcheck(source: SourceFile, content: bytes) -> TextDose:
    lines = [line for _, line in stripped_lines(content) if line]
    after_maker = (lines[at + 1] for at, line in enumerate(lines[:-1]) if line.startswith("Sun Nuclear"))
    device = " ".join(next(after_maker, "").lstrip("0123456789").split())[:40]
    if not device.startswith("MapCHECK"):
        raise BrokenError(f"it is from {device!r}: of Sun Nuclear's devices, only a MapCHECK is read")
    header = {key: value.split() for key, _, value in (line.partition(":") for line in lines) if value}

    def stated(key: str) -> float:
        return as_number(header[key][0], key) if key in header else 0.0

    for key, cause in _MUST_BE_ZERO.items():
        if stated(key):
            raise BrokenError(f"{key} {cause}")
    calibrated = stated("Dose per Count") > 0
    shape = int(stated("Rows")), int(stated("Cols"))
    x_mm, y_mm, values = _table(lines, "Dose Counts" if calibrated else "Corrected Counts", shape)
    # The lowest bit marks a diode. The places between hold interpolated values, or none.
    diodes = _table(lines, "Data Flags", shape)[2] % 2 == 1
    if not diodes.any():
        raise BrokenError(f"Data Flags marks no diode: {AGAIN}")
    scale, unit = (0.01, GRAY) if calibrated else (1.0, "counts")
    readings = at_detectors(x_mm[diodes], y_mm[diodes], scale * values[diodes], _DIODE_MM)
    return TextDose(source, f"Sun Nuclear {device}", True, readings, unit)


def _table(lines: list[str], title: str, shape: tuple[int, int]) -> tuple[Floats, Floats, Floats]:
    """The x and y of each place, and its value. Rows begin with their y and number, and x is beneath."""
    if lines.count(title) != 1:
        raise BrokenError(f"it has {lines.count(title)} tables named {title}, not one: {AGAIN}")
    rows, columns = shape
    start = lines.index(title) + 2
    table = [line.split() for line in lines[start : start + rows + 2]]
    if rows < 2 or len(table) != rows + 2 or table[-1][0] != "Xcm":
        raise BrokenError(CUT_SHORT)
    body = numbers_of(table[:rows], columns + 2, title)
    x_mm, y_mm = np.meshgrid(10 * numbers_of([table[-1][1:]], columns, "Xcm"), 10 * body[:, 0])
    return x_mm, y_mm, body[:, 2:]
