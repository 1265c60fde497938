"""IBA's MatriXX arrays, in OmniPro's opg format."""

import numpy as np

from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import BrokenError
from epidverify.formats.beam_data.scans import as_number, stripped_lines
from epidverify.formats.text_doses.dose import AGAIN, CUT_SHORT, TextDose, at_detectors, numbers_of, scale_of

_ACROSS, _PITCH_MM = 32, 7.619
# The square with the area of a chamber, which is 4.5 mm across.
_CHAMBER_MM = 4.0
_MM_PER_UNIT = {"mm": 1.0, "cm": 10.0}


class _OpgHeader(dict[str, str]):
    def number(self, key: str) -> float | None:
        words = self.get(key, "").split()
        return as_number(words[0], key) if words else None

    def length_mm(self, key: str) -> float | None:
        value = self.number(key)
        return value * _mm_per(self[key].split()[-1], key) if value else None


def read_opg(source: SourceFile, content: bytes) -> TextDose:
    lines = [line for _, line in stripped_lines(content) if line]
    if lines.count("<asciibody>") > 1:
        raise BrokenError("it holds several planes: export the beam's integral alone")
    if "<asciibody>" not in lines or "</asciibody>" not in lines:
        raise BrokenError(CUT_SHORT)
    start, stop = lines.index("<asciibody>"), lines.index("</asciibody>")
    header = _OpgHeader((key, value.strip()) for key, _, value in (n.partition(":") for n in lines[:start]))
    if header.get("Plane") != "XY":
        raise BrokenError(f"Plane is {header.get('Plane', '')[:20]!r}: export the plane of the array, XY")
    if header.number("Device Rotation"):
        raise BrokenError("Device Rotation is not 0, so the orientation is unknown: measure with it upright")
    body = [line.replace(";", " ").split() for line in lines[start:stop]]
    if header.get("Separator", "").strip('"') == ",":
        body = [" ".join(words).replace(",", " ").split() for words in body]
    at = next((index for index, words in enumerate(body) if words and words[0].startswith("X[")), None)
    if at is None:
        raise BrokenError(CUT_SHORT)
    mm_per_unit = _mm_per(header.get("Length Unit", ""), "Length Unit")
    x_mm = mm_per_unit * numbers_of([body[at][1:]], len(body[at]) - 1, "X")[0]
    table = numbers_of(body[at + 2 :], len(x_mm) + 1, "the table")
    y_mm = mm_per_unit * table[:, 0]
    for mm in (x_mm, y_mm):
        if len(mm) != _ACROSS or np.abs(np.abs(np.diff(mm)) - _PITCH_MM).max() > 0.02:
            raise BrokenError(
                f"its {len(x_mm)} × {len(y_mm)} points are not a MatriXX's chambers, which are {_ACROSS} × "
                f"{_ACROSS} and {_PITCH_MM:.2f} mm apart: export the measurement on its own grid"
            )
    if (factor := header.number("Data Factor")) is None:
        raise BrokenError(f"Data Factor is missing, so the scale is unknown: {AGAIN}")
    scale, unit = scale_of(header.get("Data Unit", ""))
    if (kind := header.get("Data Type", "")).startswith(("Rel", "Counts")):
        scale, unit = 1.0, "counts" if kind == "Counts" else "relative dose"
    # The corners have no chamber, and hold the mean of their neighbours.
    chambers = np.ones((_ACROSS, _ACROSS), bool)
    chambers[:: _ACROSS - 1, :: _ACROSS - 1] = False
    x_mm, y_mm = np.meshgrid(x_mm, y_mm)
    ssd_mm, distance_mm = header.length_mm("SSD"), header.length_mm("SID")
    return TextDose(
        source,
        "IBA MatriXX",
        True,
        at_detectors(x_mm[chambers], y_mm[chambers], factor * scale * table[:, 1:][chambers], _CHAMBER_MM),
        unit,
        energy_mv=header.number("Energy") or None,
        # In a holder, the array faces the beam at every angle.
        gantry_deg=header.number("Gantry Angle") if header.get("Device Mounting") == "table_top" else None,
        ssd_mm=ssd_mm,
        depth_mm=distance_mm - ssd_mm if ssd_mm and distance_mm else None,
    )


def _mm_per(unit: str, key: str) -> float:
    if unit not in _MM_PER_UNIT:
        raise BrokenError(f"{key} is in {unit[:20]!r}: export it in mm or cm")
    return _MM_PER_UNIT[unit]
