"""Stored pixels, which may run either way along either axis, on an ascending grid."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid

# The sine of 0.1°, which is 0.35 mm at the edge of a panel.
_ASKEW = 1.75e-3


@dataclass(frozen=True)
class Placement:
    """Where stored pixels go. They really lie `askew_deg` counter-clockwise about the grid's centre."""

    grid: Grid
    transposed: bool
    x_step: int
    y_step: int
    askew_deg: float = 0.0

    def arranged(self, stored: NDArray[Any]) -> NDArray[Any]:
        return (stored.T if self.transposed else stored)[:: self.y_step, :: self.x_step]


def axis_of(direction: Floats) -> int | None:
    """The axis that a unit vector lies along, if any."""
    axis = int(np.abs(direction).argmax())
    along = np.abs(np.abs(direction) - np.eye(len(direction))[axis]).max() <= _ASKEW
    return axis if along else None


def place(
    centre_mm: Floats, to_next_column_mm: Floats, to_next_row_mm: Floats, shape: tuple[int, int]
) -> Placement:
    """Place pixels of `shape` about their centre. The two steps are (x, y), and lie along different axes."""
    transposed = bool(abs(to_next_column_mm[1]) > abs(to_next_column_mm[0]))
    dx = float((to_next_row_mm if transposed else to_next_column_mm)[0])
    dy = float((to_next_column_mm if transposed else to_next_row_mm)[1])
    ny, nx = shape[::-1] if transposed else shape
    x0, y0 = float(centre_mm[0]) - abs(dx) * (nx - 1) / 2, float(centre_mm[1]) - abs(dy) * (ny - 1) / 2
    return Placement(Grid(x0, y0, abs(dx), abs(dy), nx, ny), transposed, int(np.sign(dx)), int(np.sign(dy)))
