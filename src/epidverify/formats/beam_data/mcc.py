"""Tank scans in PTW's mcc format."""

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
from epidverify.formats.beam_data.scans import Block, ascending, cut_short, read_blocks, stripped_lines
from epidverify.formats.text_doses.kinds import is_array_scan

_DIRECTIONS: dict[str, Direction] = {"CROSSPLANE_PROFILE": "x", "INPLANE_PROFILE": "y"}
# Each name runs from the negative end of its axis to the positive one.
_AXIS_SIGNS = {
    "CROSSPLANE_AXIS_DIR": {"LEFT_RIGHT": 1, "RIGHT_LEFT": -1},
    "INPLANE_AXIS_DIR": {"TARGET_GUN": 1, "GUN_TARGET": -1},
    "DEPTH_AXIS_DIR": {"UP_DOWN": 1, "DOWN_UP": -1},
}
_AXIS_OF_CURVE = {
    "CROSSPLANE_PROFILE": "CROSSPLANE_AXIS_DIR",
    "INPLANE_PROFILE": "INPLANE_AXIS_DIR",
    "PDD": "DEPTH_AXIS_DIR",
}
_MUST_BE_ZERO = {
    "WEDGE_ANGLE": "it has a wedge",
    "COLL_OFFSET_INPLANE": "its field is off centre",
    "COLL_OFFSET_CROSSPLANE": "its field is off centre",
    "GANTRY": "the gantry was not at 0°",
    "SCAN_ANGLE": "it runs at an angle to the field",
}
_SOLID_STATE_RADIUS_MM = 0.6


def read_mcc(source: SourceFile, content: bytes) -> BeamData:
    return read_blocks(source, mcc_blocks(source, content), _scan)


def mcc_blocks(source: SourceFile, content: bytes) -> list[Block]:
    blocks: list[Block] = []
    inside = in_data = closed = False
    for number, line in stripped_lines(content):
        word = line.split(maxsplit=1)[0] if line else ""
        if word in ("BEGIN_SCAN", "END_SCAN"):
            if in_data or inside == (word == "BEGIN_SCAN"):
                raise cut_short(source)
            inside, closed = not inside, False
            blocks += [Block(number)] if inside else []
        elif not inside:
            closed = closed or word == "END_SCAN_DATA"
        elif word in ("BEGIN_DATA", "END_DATA"):
            in_data = word == "BEGIN_DATA"
        elif in_data and line:
            blocks[-1].rows.append(line.split())
        else:
            key, _, value = line.partition("=")
            blocks[-1].header[key.strip()] = value.strip().upper()
    if not closed:
        raise cut_short(source)
    return blocks


def axis_sign(block: Block, key: str) -> int:
    """1 if a scan's axis runs toward +x, toward the gantry or down into the water, and −1 if reversed."""
    if (stated := block.header.get(key, "")) not in _AXIS_SIGNS[key]:
        raise BrokenError(
            f"{key} is {stated[:30]!r}, not {' or '.join(_AXIS_SIGNS[key])}, so its axes are unknown"
        )
    return _AXIS_SIGNS[key][stated]


def _sign(block: Block, key: str) -> int:
    """Scripts that write tank scans often leave the direction out."""
    return axis_sign(block, key) if block.header.get(key) else 1


def _scan(source: SourceFile, block: Block) -> Measurement:
    _check_is_open_field(block)
    curve = block.header.get("SCAN_CURVETYPE", "")
    if curve != "PDD" and curve not in _DIRECTIONS:
        raise LeftOutError("it is neither a profile nor a depth dose")
    field = OpenField(block.number("FIELD_CROSSPLANE"), block.number("FIELD_INPLANE"))
    collimator_deg = block.number("COLL_ANGLE", 0) % 180
    if collimator_deg and (collimator_deg != 90 or field.x_mm != field.y_mm):
        raise LeftOutError("the collimator was turned")
    written_mm, readings = block.columns(2)
    position_mm, values = ascending(_sign(block, _AXIS_OF_CURVE[curve]) * written_mm, readings)
    if curve == "PDD":
        return DepthDose(source, _quality(block), block.number("SSD"), field, position_mm, values)
    direction = _DIRECTIONS[curve]
    if block.header.get("SCAN_DIAGONAL", "NOT_DIAGONAL") != "NOT_DIAGONAL":
        if field.x_mm != field.y_mm:
            raise LeftOutError("it is the diagonal of an oblong field")
        direction = "diagonal"
    elif collimator_deg:
        direction = "y" if direction == "x" else "x"
    ssd_mm, depth_mm = block.number("SSD"), block.number("SCAN_DEPTH")
    if _sign(block, "DEPTH_AXIS_DIR") < 0:
        depth_mm = abs(depth_mm)
    return Profile(
        source, _quality(block), ssd_mm, field, depth_mm, direction, position_mm, values, _radius_mm(block)
    )


def _check_is_open_field(block: Block) -> None:
    header = block.header
    if is_array_scan(header):
        raise LeftOutError("it is from a chamber array, not a tank")
    if header.get("MODALITY", "X") != "X":
        raise LeftOutError("it is not of a photon beam")
    if header.get("MEAS_MEDIUM", "WATER") != "WATER":
        raise LeftOutError("it was not measured in water")
    if header.get("FIELD_TYPE", "RECTANGULAR") != "RECTANGULAR":
        raise LeftOutError("its field is not a rectangle")
    if abs(block.number("ISOCENTER", 1000) - 1000) > 1:
        raise LeftOutError("its isocentre is not 1000 mm from the source")
    for key, reason in _MUST_BE_ZERO.items():
        if block.number(key, 0) % 360:
            raise LeftOutError(reason)
    if max(abs(block.number(f"SCAN_OFFAXIS_{axis}", 0)) for axis in ("INPLANE", "CROSSPLANE")) > 1:
        raise LeftOutError("it does not pass through the beam axis")


def _quality(block: Block) -> BeamQuality | None:
    if not (energy_mv := block.number("ENERGY", 0)):
        return None
    # Before the format had FILTER, clinics marked an unflattened beam as a block.
    stated = {block.header.get("FILTER"), block.header.get("BLOCK")}
    fff = True if "FFF" in stated else False if "FF" in stated else None
    return BeamQuality(checked(energy_mv, "ENERGY", 1, 50, " MV"), fff)


def _radius_mm(block: Block) -> float | None:
    if radius_mm := block.number("DETECTOR_RADIUS", 0):
        return checked(radius_mm, "DETECTOR_RADIUS", 0, 20)
    detector = block.header.get("DETECTOR", "")
    return _SOLID_STATE_RADIUS_MM if "DIODE" in detector or "DIAMOND" in detector else None
