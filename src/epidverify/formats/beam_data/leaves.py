"""The table of leaf transmissions and dosimetric leaf gaps."""

from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import BeamData, BrokenError, LeafReadings, checked
from epidverify.formats.beam_data.outputs import quality_in
from epidverify.formats.files import InputFile
from epidverify.formats.table import Row, read_table

TRANSMISSION, GAP = "leaf_transmission_percent", "dosimetric_leaf_gap_mm"


def read_leaves(source: SourceFile, file: InputFile) -> BeamData:
    """One row for each quality."""
    rows: dict[BeamQuality, Row] = {}
    readings = []
    for row in read_table(file, ("quality", "depth_mm", "ssd_mm"), (TRANSMISSION, GAP)):
        if (quality := quality_in(row)) in rows:
            raise row.error(f"{quality} is already on line {rows[quality].line}: keep one of them")
        if not (row.text(TRANSMISSION) or row.text(GAP)):
            raise row.error(f"it has neither {TRANSMISSION} nor {GAP}: fill one in, or remove the row")
        rows[quality] = row
        try:
            depth_mm = checked(row.number("depth_mm"), "depth_mm", 12, 300)
            values = _optional(row, TRANSMISSION, 0.1, 5, " %"), _optional(row, GAP, -1, 3.5, " mm")
            readings.append(LeafReadings(source, quality, row.number("ssd_mm"), depth_mm, *values))
        except BrokenError as error:
            raise row.error(f"{error}: lengths are in mm, and the transmission is in percent") from None
    return BeamData(tuple(readings))


def _optional(row: Row, name: str, low: float, high: float, unit: str) -> float | None:
    return checked(row.number(name), name, low, high, unit) if row.text(name) else None
