"""The dose planes that Monaco and XiO export as text."""

from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import BrokenError
from epidverify.formats.beam_data.scans import as_number, stripped_lines
from epidverify.formats.text_doses.dose import AGAIN, CUT_SHORT, GRAY, TextDose, numbers_of, scale_of

_VIEWS = {"C:": "coronal", "T:": "axial", "S:": "sagittal"}
# No SSD is this short in mm, or this long in cm.
_LONGEST_SSD_CM = 300


def read_monaco(source: SourceFile, content: bytes) -> TextDose:
    # A spreadsheet pads the header's lines with commas.
    filled = (line.rstrip(", \t") for _, line in stripped_lines(content))
    lines = [[cell.strip().strip('"') for cell in line.split(",")] for line in filled if line]
    last = next((index for index, cells in enumerate(lines) if cells[0] == "DoseResmm"), None)
    if last is None:
        raise BrokenError(f"it has no line that starts with DoseResmm and a comma: {AGAIN}")
    header = {cells[0]: cells[1:] for cells in lines[: last + 1]}

    def numbers(key: str, count: int) -> list[float]:
        if len(header.get(key, ())) != count:
            raise BrokenError(f"{key} does not have {count} number{'s' * (count > 1)}: {AGAIN}")
        return [as_number(cell, key) for cell in header[key]]

    def stated(key: str) -> float | None:
        return value if key in header and (value := numbers(key, 1)[0]) > 0 else None

    (columns, rows), (left_mm, top_mm) = numbers("DosePtsxy", 2), numbers("Upperleft", 2)
    (pitch_mm,) = numbers("DoseResmm", 1)
    if not 0.01 <= pitch_mm <= 100 or max(abs(left_mm), abs(top_mm)) > 1e4:
        raise BrokenError(f"DoseResmm or Upperleft is beyond any plane's: {AGAIN}")
    if len(lines) - last - 1 != rows:
        raise BrokenError(f"it has {len(lines) - last - 1} rows of {rows:g}, so {CUT_SHORT}")
    values = numbers_of(lines[last + 1 :], int(columns), "the dose")
    units = header.get("DoseUnits") or [""]
    scale, unit = scale_of(units[0])
    if unit != GRAY or units[-1].casefold() != "abs":
        scale, unit = 1.0, "relative dose"
    grid = Grid(left_mm, top_mm - pitch_mm * (rows - 1), pitch_mm, pitch_mm, int(columns), int(rows))
    ssd, depth = stated("QAssd"), stated("QAdepth")
    mm_per_unit = 10 if ssd and ssd < _LONGEST_SSD_CM else 1
    # A plane that is given by its SSD and depth faces its beam.
    view = _VIEWS.get("".join(header.get("PlaneDesc", ()))[:2], "coronal" if ssd and depth else "unnamed")
    return TextDose(
        source,
        "Monaco or XiO plane",
        False,
        Readings(Dose(grid, scale * values[::-1]), pitch_mm),
        unit,
        view,
        patient_id=",".join(header.get("PatientID", ())),
        ssd_mm=ssd and ssd * mm_per_unit,
        depth_mm=depth and depth * mm_per_unit,
    )
