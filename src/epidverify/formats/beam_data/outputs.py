"""The table of output factors and reference doses."""

from collections import defaultdict

import numpy as np

from epidverify.core.errors import InputError
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.beam_data.measurements import BeamData, BrokenError, OpenField, Outputs, checked
from epidverify.formats.files import InputFile
from epidverify.formats.table import Row, read_table

COLUMNS = ("quality", "field_x_mm", "field_y_mm", "depth_mm", "ssd_mm", "output_factor")
MOST_ROWS = 2000
_REFERENCE = OpenField(100, 100)


def read_outputs(source: SourceFile, file: InputFile) -> BeamData:
    """Rows of one quality, depth and SSD make one series."""
    rows = read_table(file, COLUMNS, ("dose_gy", "mu"))
    if len(rows) > MOST_ROWS:
        raise InputError(f"{source.name}: {len(rows):,} rows are past the limit of {MOST_ROWS:,}")
    series: dict[tuple[BeamQuality, float, float], dict[OpenField, Row]] = defaultdict(dict)
    for row in rows:
        try:
            quality, field = quality_in(row), OpenField(row.number("field_x_mm"), row.number("field_y_mm"))
            checked(row.number("output_factor"), "output_factor", 0.1, 1.6, "")
            depth_mm = checked(row.number("depth_mm"), "depth_mm", 12, 300)
            same_setup = series[quality, depth_mm, checked(row.number("ssd_mm"), "ssd_mm", 600, 1500)]
        except BrokenError as error:
            raise row.error(f"{error}: lengths are in mm, and factors are not in percent") from None
        if field in same_setup:
            raise row.error(f"{field} is already on line {same_setup[field].line}: keep one of them")
        same_setup[field] = row
    return BeamData(tuple(_series(source, *setup, by_field) for setup, by_field in series.items()))


def quality_in(row: Row) -> BeamQuality:
    try:
        quality = BeamQuality.parse(row.text("quality")[:40])
    except InputError as error:
        raise row.error(str(error)) from None
    if not 1 <= quality.energy_mv <= 50:
        raise row.error(f"{quality} is not a linac's beam quality: write it as 6x or 6fff")
    return quality


def _series(
    source: SourceFile, quality: BeamQuality, depth_mm: float, ssd_mm: float, rows: dict[OpenField, Row]
) -> Outputs:
    factors = {field: row.number("output_factor") for field, row in rows.items()}
    dosed = [field for field, row in rows.items() if row.text("dose_gy") or row.text("mu")]
    if len(dosed) > 1:
        raise rows[dosed[1]].error("a second row has a dose or MU: give them on the reference row alone")
    if _REFERENCE not in factors and 1 not in factors.values():
        factors[_REFERENCE] = 1.0
    first = _REFERENCE if _REFERENCE in factors else next(f for f, value in factors.items() if value == 1)
    if first.side_mm < 40:
        raise rows[first].error(f"the reference field is {first}: write field sizes in mm, not cm")
    gy_per_mu = _gy_per_mu(rows[dosed[0]]) * factors[first] / factors[dosed[0]] if dosed else None
    fields = (first, *sorted(factors.keys() - {first}, key=lambda field: (field.side_mm, field.x_mm)))
    relative = np.array([factors[field] for field in fields]) / factors[first]
    return Outputs(source, quality, ssd_mm, depth_mm, fields, relative, gy_per_mu)


def _gy_per_mu(row: Row) -> float:
    if not (row.text("dose_gy") and row.text("mu")):
        raise row.error("the reference row needs both dose_gy and mu")
    gy, mu = row.number("dose_gy"), row.number("mu")
    if mu <= 0 or not 0.001 < gy / mu < 0.02:
        raise row.error(f"{gy:g} Gy for {mu:g} MU is far from 0.01 Gy/MU: give the dose in Gy, not cGy")
    return gy / mu
