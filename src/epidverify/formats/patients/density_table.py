"""Reading a clinic's table of CT numbers and densities."""

from itertools import pairwise
from pathlib import Path

from epidverify.core.errors import InputError
from epidverify.core.structures import DENSEST, DensityTable
from epidverify.formats.table import read_table

# Every scanner is calibrated to give water 0 HU and air −1000.
_WATER, _AIR_HU, _MOST_IN_AIR = (0.9, 1.1), -900, 0.2


def read_density_table(path: Path) -> DensityTable:
    """The columns are `hu` and `density`, the electron density relative to water. Rows are in any order."""
    rows = sorted(read_table(path, ["hu", "density"]), key=lambda row: row.number("hu"))
    for row in rows:
        if not 0 <= row.number("density") <= DENSEST:
            raise row.error(
                f"the density is {row.number('density'):g}: give it relative to water, which has 1"
            )
    for before, row in pairwise(rows):
        if row.number("hu") == before.number("hu") and row.number("density") != before.number("density"):
            raise row.error(f"{row.number('hu'):g} HU is listed twice, with different densities: remove one")
    hu, density = zip(*{row.number("hu"): row.number("density") for row in rows}.items(), strict=True)
    table = DensityTable(hu, density, f"the table {path}")
    if not _WATER[0] <= table.at(0) <= _WATER[1] or table.at(_AIR_HU) > _MOST_IN_AIR or hu[-1] <= 0:
        raise InputError(
            f"{path}: it gives {table.at(0):.2f} at 0 HU and {table.at(_AIR_HU):.2f} at {_AIR_HU} HU, "
            f"and ends at {hu[-1]:g} HU: list CT numbers from air, at −1000, through water, at 0, to bone"
        )
    return table
