"""Writes simulated chamber arrays and tank scans as PTW mcc files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from epidverify.core.arrays import Floats
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality

_AXES = {"INPLANE_AXIS_DIR": "TARGET_GUN", "CROSSPLANE_AXIS_DIR": "LEFT_RIGHT", "DEPTH_AXIS_DIR": "UP_DOWN"}
_ORIGIN = {"PROGRAM": "epidverify simulate", "COMMENT": "SIMULATED"}
_Scan = tuple[dict[str, str], Iterable[str]]


@dataclass(frozen=True, eq=False)
class TankProfile:
    """A scan through the axis of a square field. Positions are those in the tank, at the scan's depth."""

    machine_name: str
    quality: BeamQuality
    field_mm: float
    ssd_mm: float
    depth_mm: float
    axis: Literal["x", "y"]
    position_mm: Floats
    gy: Floats


def _write(path: Path, scans: Iterable[_Scan]) -> None:
    lines = ["BEGIN_SCAN_DATA", "\tFORMAT=CC-Export V1.9"]
    for number, (header, rows) in enumerate(scans, 1):
        lines += [f"\tBEGIN_SCAN  {number}", *(f"\t\t{key}={value}" for key, value in header.items())]
        lines += ["\t\tBEGIN_DATA", *(f"\t\t\t{row}" for row in rows), "\t\tEND_DATA"]
        lines.append(f"\tEND_SCAN  {number}")
    path.write_text("\n".join([*lines, "END_SCAN_DATA", ""]), encoding="utf-8", newline="\r\n")


def write_array(path: Path, dose: Dose, ssd_mm: float, depth_mm: float) -> None:
    """An Octavius 729 measurement: one crossplane scan for each row of chambers, from −y."""

    def scan(row: int) -> _Scan:
        header = {"TASK_NAME": "DOSE", **_ORIGIN, **_AXES}
        header |= {"SCAN_DEVICE": "OCTAVIUS", "DETECTOR": "OCTAVIUS_729"}
        header |= {"SCAN_CURVETYPE": "CROSSPLANE_PROFILE", "SSD": f"{ssd_mm:.2f}"}
        header |= {"SCAN_DEPTH": f"{depth_mm:.2f}"}
        header |= {"SCAN_OFFAXIS_INPLANE": f"{dose.grid.y_mm[row]:.2f}", "SCAN_ANGLE": "0.00"}
        header |= {"SCAN_DIAGONAL": "NOT_DIAGONAL", "MEAS_UNIT": "GY"}
        return header, [
            f"{x_mm:.2f}\t\t{gy:.4E}\t\t#{row + 1 + column * dose.grid.ny}"
            for column, (x_mm, gy) in enumerate(zip(dose.grid.x_mm, dose.gy[row], strict=True))
        ]

    _write(path, map(scan, range(dose.grid.ny)))


def write_profiles(path: Path, profiles: Sequence[TankProfile]) -> None:
    def scan(profile: TankProfile) -> _Scan:
        field = f"{profile.field_mm:.2f}"
        header = {"TASK_NAME": "tba PDD Profiles", **_ORIGIN, "LINAC": profile.machine_name}
        header |= {"MODALITY": "X", "ISOCENTER": "1000.00", **_AXES}
        header |= {"ENERGY": f"{profile.quality.energy_mv:.2f}", "SSD": f"{profile.ssd_mm:.2f}"}
        header |= {"FILTER": "FFF" if profile.quality.fff else "FF", "WEDGE_ANGLE": "0.00"}
        header |= {"FIELD_INPLANE": field, "FIELD_CROSSPLANE": field, "FIELD_TYPE": "RECTANGULAR"}
        header |= {"GANTRY": "0.00", "COLL_ANGLE": "0.00"}
        header |= {"COLL_OFFSET_INPLANE": "0.00", "COLL_OFFSET_CROSSPLANE": "0.00"}
        header |= {"SCAN_DEVICE": "MP3", "REF_FIELD_DEFINED": "ISOCENTER"}
        header["SCAN_CURVETYPE"] = "CROSSPLANE_PROFILE" if profile.axis == "x" else "INPLANE_PROFILE"
        header |= {"SCAN_DEPTH": f"{profile.depth_mm:.2f}"}
        header |= {"SCAN_OFFAXIS_INPLANE": "0.00", "SCAN_OFFAXIS_CROSSPLANE": "0.00", "SCAN_ANGLE": "0.00"}
        header |= {"SCAN_DIAGONAL": "NOT_DIAGONAL", "MEAS_MEDIUM": "WATER", "MEAS_UNIT": "GY"}
        points = zip(profile.position_mm, profile.gy, strict=True)
        return header, [f"{position_mm:.2f}\t\t{gy:.4E}" for position_mm, gy in points]

    _write(path, map(scan, profiles))
