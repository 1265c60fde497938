"""Regular grids in the IEC 61217 gantry frame, scaled to the isocentre.

Seen from the source, x points right and y toward the gantry. Arrays on a grid are indexed
`[iy, ix]` and both axes ascend, so row 0 lies at −y: the reverse of a portal image's stored order.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.arrays import Floats


@dataclass(frozen=True)
class Box:
    x_min_mm: float
    x_max_mm: float
    y_min_mm: float
    y_max_mm: float

    def grown(self, margin_mm: float) -> "Box":
        return Box(
            self.x_min_mm - margin_mm,
            self.x_max_mm + margin_mm,
            self.y_min_mm - margin_mm,
            self.y_max_mm + margin_mm,
        )


@dataclass(frozen=True)
class Grid:
    """Where the pixels of a plane lie, at the isocentre. Seen from the source, y points toward the gantry.

    Parameters
    ----------
    x0_mm, y0_mm
        The centre of pixel `[0, 0]`, which has the least x and the least y.
    dx_mm, dy_mm
        The spacing of the columns and of the rows. Both are positive.
    nx, ny
        The numbers of columns and of rows.

    Examples
    --------
    >>> grid = epidverify.Grid(x0_mm=-2.5, y0_mm=0, dx_mm=2.5, dy_mm=1, nx=3, ny=2)
    >>> grid.shape, grid.x_mm.tolist()
    ((2, 3), [-2.5, 0.0, 2.5])
    """

    x0_mm: float
    y0_mm: float
    dx_mm: float
    dy_mm: float
    nx: int
    ny: int

    def __post_init__(self) -> None:
        finite = all(map(math.isfinite, (self.x0_mm, self.y0_mm, self.dx_mm, self.dy_mm)))
        if not finite or min(self.dx_mm, self.dy_mm, self.nx, self.ny) <= 0:
            raise ValueError(f"not a usable grid: {self}")

    @classmethod
    def covering(cls, box: Box, spacing_mm: float) -> "Grid":
        """The smallest grid that holds the box and whose pixel centres are multiples of the spacing."""
        x_first, y_first = math.floor(box.x_min_mm / spacing_mm), math.floor(box.y_min_mm / spacing_mm)
        nx = math.ceil(box.x_max_mm / spacing_mm) - x_first + 1
        ny = math.ceil(box.y_max_mm / spacing_mm) - y_first + 1
        return cls(x_first * spacing_mm, y_first * spacing_mm, spacing_mm, spacing_mm, nx, ny)

    @classmethod
    def centred(cls, half_width_mm: float, spacing_mm: float) -> "Grid":
        """A square grid with a pixel on the beam axis."""
        return cls.covering(Box(0, 0, 0, 0).grown(half_width_mm), spacing_mm)

    @property
    def shape(self) -> tuple[int, int]:
        return self.ny, self.nx

    @property
    def x_mm(self) -> Floats:
        return self.x0_mm + self.dx_mm * np.arange(self.nx, dtype=float)

    @property
    def y_mm(self) -> Floats:
        return self.y0_mm + self.dy_mm * np.arange(self.ny, dtype=float)

    @property
    def x_edges_mm(self) -> Floats:
        return self.x0_mm + self.dx_mm * (np.arange(self.nx + 1) - 0.5)

    @property
    def y_edges_mm(self) -> Floats:
        return self.y0_mm + self.dy_mm * (np.arange(self.ny + 1) - 0.5)

    @property
    def box(self) -> Box:
        """The outer edges of the pixels."""
        left, bottom = self.x0_mm - self.dx_mm / 2, self.y0_mm - self.dy_mm / 2
        return Box(left, left + self.nx * self.dx_mm, bottom, bottom + self.ny * self.dy_mm)

    def shifted(self, x_mm: float, y_mm: float) -> "Grid":
        return replace(self, x0_mm=self.x0_mm + x_mm, y0_mm=self.y0_mm + y_mm)

    def scaled(self, factor: float) -> "Grid":
        """Magnified about the beam axis."""
        x0_mm, y0_mm, dx_mm, dy_mm = (factor * mm for mm in (self.x0_mm, self.y0_mm, self.dx_mm, self.dy_mm))
        return Grid(x0_mm, y0_mm, dx_mm, dy_mm, self.nx, self.ny)

    def place_of(self, part: "Grid") -> tuple[slice, slice]:
        """The rows and columns of this grid that are `part`, whose pixels must be among its own."""
        row, column = (
            round((part.y0_mm - self.y0_mm) / self.dy_mm),
            round((part.x0_mm - self.x0_mm) / self.dx_mm),
        )
        return slice(row, row + part.ny), slice(column, column + part.nx)

    def extended_to(self, box: Box) -> tuple["Grid", tuple[slice, slice]]:
        """This grid with whole pixels added until it holds the box, and where the old grid lies in it."""
        own = self.box
        left = max(0, math.ceil((own.x_min_mm - box.x_min_mm) / self.dx_mm))
        right = max(0, math.ceil((box.x_max_mm - own.x_max_mm) / self.dx_mm))
        below = max(0, math.ceil((own.y_min_mm - box.y_min_mm) / self.dy_mm))
        above = max(0, math.ceil((box.y_max_mm - own.y_max_mm) / self.dy_mm))
        moved = self.shifted(-left * self.dx_mm, -below * self.dy_mm)
        extended = replace(moved, nx=self.nx + left + right, ny=self.ny + below + above)
        return extended, extended.place_of(self)
