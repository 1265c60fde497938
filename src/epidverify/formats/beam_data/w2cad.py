"""Tank scans in Varian's w2cad format, and the single curves that Eclipse's Beam Configuration exports."""

import re

import numpy as np

from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import (
    BeamData,
    BrokenError,
    DepthDose,
    Direction,
    LeftOutError,
    Measurement,
    OpenField,
    Profile,
    checked,
)
from epidverify.formats.beam_data.scans import (
    Block,
    as_number,
    ascending,
    cut_short,
    read_blocks,
    stripped_lines,
)

_CHAMBER_RADII_MM = {"CC01": 1.0, "CC04": 2.0, "CC08": 3.0, "CC13": 3.0, "IC10": 3.0, "IC15": 3.0}
_SOLID_STATE_RADIUS_MM = 0.6
_ON_AXIS_MM = 1.0


def read_w2cad(source: SourceFile, content: bytes) -> BeamData:
    blocks: list[Block] = []
    inside, announced = False, 0
    for number, line in stripped_lines(content):
        if count := re.fullmatch(r"\$NUMS\s+([0-9]{1,6})", line):
            announced += int(count[1])
        elif line.startswith(("$STOM", "$STOD", "$ENOM", "$ENOD")):
            if inside == line.startswith("$ST"):
                raise cut_short(source)
            inside = not inside
            blocks += [Block(number, {"$": line[:5]})] if inside else []
        elif inside and line.startswith("<") and line.endswith(">"):
            blocks[-1].rows.append(line[1:-1].split())
        elif inside and line.startswith(("%", "#")):
            key, *value = line[1:].split(":" if ":" in line else None, 1) or [""]
            blocks[-1].header[key.strip().upper()] = "".join(value).strip().upper()
        elif inside and line:
            raise InputError(f"{source.name}, line {number}: neither a keyword nor a point: export it again")
    if inside or announced != len(blocks):
        raise cut_short(source)
    return read_blocks(source, blocks, _scan)


def _scan(source: SourceFile, block: Block) -> Measurement:
    exported = block.header["$"] == "$STOD"
    points = block.number("NUMBER OF POINTS" if exported else "PNTS", len(block.rows))
    if points != len(block.rows):
        raise BrokenError(f"it has {len(block.rows)} of its {points:g} points")
    return _exported_curve(source, block) if exported else _measured_scan(source, block)


def _measured_scan(source: SourceFile, block: Block) -> Measurement:
    header = block.header
    if header.get("BMTY", "PHO") != "PHO":
        raise LeftOutError("it is not of a photon beam")
    if "TYPE" not in header:
        raise BrokenError("TYPE is missing")
    if header["TYPE"] not in ("OPD", "OPP", "DPR"):
        raise LeftOutError("it is not of an open field")
    sizes = header.get("FLSZ", "").split("*")
    if len(sizes) != 2:
        raise BrokenError("FLSZ is not two sizes, as in 100*100")
    field = OpenField(as_number(sizes[0], "FLSZ"), as_number(sizes[1], "FLSZ"))
    x_mm, y_mm, depth_mm, values = block.columns(4)
    moves_x, moves_y = (np.abs(mm).max() > _ON_AXIS_MM for mm in (x_mm, y_mm))
    quality, ssd_mm = _quality(block), block.number("SSD")
    if header["TYPE"] == "OPD":
        if moves_x or moves_y:
            raise LeftOutError("it does not pass through the beam axis")
        return DepthDose(source, quality, ssd_mm, field, *ascending(depth_mm, values))
    direction: Direction = "y" if moves_y or header.get("AXIS") == "Y" else "x"
    position_mm = y_mm if moves_y else x_mm
    if moves_x and moves_y:
        if np.abs(np.abs(x_mm) - np.abs(y_mm)).max() > 2 * _ON_AXIS_MM:
            raise LeftOutError("it runs along neither an axis nor a diagonal")
        direction, position_mm = "diagonal", np.copysign(np.hypot(x_mm, y_mm), x_mm)
    elif header["TYPE"] == "DPR":
        direction = "diagonal"
    if np.ptp(depth_mm) > 2 * _ON_AXIS_MM:
        raise BrokenError("a profile changes depth")
    depth = block.number("DPTH", float(np.median(depth_mm)))
    position_mm, values = ascending(position_mm, values)
    return Profile(source, quality, ssd_mm, field, depth, direction, position_mm, values, _radius_mm(block))


def _exported_curve(source: SourceFile, block: Block) -> Measurement:
    title = block.header.get("TITLE", "")
    if "PHOTON" not in block.header.get("BEAM", "PHOTON"):
        raise LeftOutError("it is not of a photon beam")
    if not re.fullmatch(r"(MEASURED|PROCESSED|CALCULATED) (PROFILES?|DEPTH DOSES?)", title):
        raise LeftOutError("its title is not that of a profile or a depth dose")
    size_mm, ssd_mm = block.number("FIELD SIZE"), block.number("SSD")
    field, curve = OpenField(size_mm, size_mm), ascending(*block.columns(2))
    if "DEPTH" in title:
        return DepthDose(source, None, ssd_mm, field, *curve)
    depth_mm = as_number((block.header.get("DEPTH", "").split() or [""])[-1], "depth")
    return Profile(source, None, ssd_mm, field, depth_mm, "x", *curve)


def _quality(block: Block) -> BeamQuality | None:
    """Eclipse writes the beam's name into a comment, as in `machine: HALCYON, 6X-FFF`."""
    named = re.search(r", *([0-9]{1,2}(?:\.[0-9])?)X(-FFF)?$", block.header.get("MACHINE", ""))
    energy_mv = block.number("ENERGY", float(named[1]) if named else 0)
    if not energy_mv:
        return None
    return BeamQuality(checked(energy_mv, "ENERGY", 1, 50, " MV"), bool(named[2]) if named else None)


def _radius_mm(block: Block) -> float | None:
    if block.header.get("DETY") in ("DIO", "DIA"):
        return _SOLID_STATE_RADIUS_MM
    return _CHAMBER_RADII_MM.get(re.sub(r"\W", "", block.header.get("DETECTOR", ""))[:4])
