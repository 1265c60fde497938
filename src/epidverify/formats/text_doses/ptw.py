"""PTW's Octavius arrays, whose mcc files hold a scan for each row of chambers."""

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.mcc import axis_sign, mcc_blocks
from epidverify.formats.beam_data.measurements import BrokenError
from epidverify.formats.beam_data.scans import Block
from epidverify.formats.text_doses.dose import AGAIN, TextDose, at_detectors, numbers_of, scale_of

# The side of a chamber in mm, by what the detector's name holds.
_CHAMBERS_MM = {"729": 5.0, "1000": 2.3, "1500": 4.4}
_AXES = ("CROSSPLANE_AXIS_DIR", "INPLANE_AXIS_DIR")
_SHARED = ("DETECTOR", "MEAS_UNIT", *_AXES)
_DIAGONALS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]) / np.sqrt(2)

_Points = dict[tuple[float, float], float]


def read_ptw(source: SourceFile, content: bytes) -> TextDose:
    blocks = mcc_blocks(source, content)
    rows = [block for block in blocks if _is_row(block)]
    if not rows:
        raise BrokenError("it has no crossplane scan: export the whole array")
    first = rows[0]
    for key in _SHARED:
        # One of the 1000's diagonals states the opposite inplane direction.
        if len({block.header.get(key) for block in (rows if key in _AXES else blocks)}) > 1:
            raise BrokenError(f"its scans differ in {key}: export one measurement in each file")
    model = _model(first.header.get("DETECTOR", ""))
    points: _Points = {}
    for block in rows:
        row = _placed(block, np.array([1, 0]), np.array([0, block.number("SCAN_OFFAXIS_INPLANE")]))
        if row.keys() & points.keys():
            raise BrokenError("it has two readings for one chamber: export one measurement in each file")
        points |= row
    for block in blocks:
        if not _is_row(block):
            points |= _across_rows(block, points)
    factor, unit = scale_of(first.header.get("MEAS_UNIT", ""))
    x_mm, y_mm = (np.array(list(points)) * [axis_sign(first, key) for key in _AXES]).T
    return TextDose(
        source,
        f"PTW Octavius {model}",
        True,
        at_detectors(x_mm, y_mm, factor * np.array(list(points.values())), _CHAMBERS_MM[model]),
        unit,
        energy_mv=first.number("ENERGY", 0) or None,
        gantry_deg=first.number("GANTRY", 0) or None,
        ssd_mm=first.number("SSD", 0) or None,
        # The software writes 0, whatever lies on the array.
        depth_mm=first.number("SCAN_DEPTH", 0) or None,
        simulated=first.header.get("COMMENT") == "SIMULATED",
    )


def _is_diagonal(block: Block) -> bool:
    return block.header.get("SCAN_DIAGONAL", "NOT_DIAGONAL") != "NOT_DIAGONAL"


def _is_row(block: Block) -> bool:
    if block.number("SCAN_ANGLE", 0):
        raise BrokenError("SCAN_ANGLE is not 0: export the measurement as it was taken, without turning it")
    return block.header.get("SCAN_CURVETYPE") == "CROSSPLANE_PROFILE" and not _is_diagonal(block)


def _model(detector: str) -> str:
    for model in _CHAMBERS_MM:
        if model in detector.replace("SEVEN29", "729"):
            return model
    raise BrokenError(
        f"DETECTOR is {detector[:40]!r}, whose chambers' size is unknown: "
        f"measure with an Octavius {', '.join(_CHAMBERS_MM)}"
    )


def _placed(block: Block, direction: Floats, origin_mm: Floats) -> _Points:
    # A third column, if any, is the chamber's number.
    scan = numbers_of([row[:2] for row in block.rows], 2, f"the scan at line {block.line}")
    places_mm = (origin_mm + scan[:, :1] * direction).round(1)
    points = {(x_mm, y_mm): value for (x_mm, y_mm), value in zip(places_mm, scan[:, 1], strict=True)}
    if len(points) < len(scan):
        raise BrokenError(f"the scan at line {block.line} has two readings for one chamber: {AGAIN}")
    return points


def _across_rows(block: Block, rows: _Points) -> _Points:
    """The 1000 has chambers on its inplane axis and diagonals that no row holds.

    The chambers that such a scan shares with the rows show which way it runs.
    """
    origin_mm = np.array([block.number("SCAN_OFFAXIS_CROSSPLANE", 0), 0])
    for direction in _DIAGONALS if _is_diagonal(block) else np.array([[0, 1]]):
        points = _placed(block, direction, origin_mm)
        shared = points.keys() & rows.keys()
        if shared and all(points[place] == rows[place] for place in shared):
            return points
    raise BrokenError(
        f"the scan at line {block.line} disagrees with the rows: export one measurement in each file"
    )
