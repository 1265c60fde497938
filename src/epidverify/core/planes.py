"""Signal, fluence and dose: separate frozen types, so that one is never passed for another."""

from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.grid import Grid


def _freeze(plane: "Signal | Fluence | Dose", name: str) -> None:
    values = read_only(getattr(plane, name), np.float32)
    if values.shape != plane.grid.shape:
        raise ValueError(f"{values.shape} values on a grid of {plane.grid.shape}")
    if not np.isfinite(values).all():
        raise ValueError("a plane holds values that are not finite")
    object.__setattr__(plane, name, values)


def _freeze_mask(plane: "Signal | Fluence | Dose") -> None:
    if plane.masked is not None:
        if plane.masked.shape != plane.grid.shape:
            raise ValueError(f"a mask of {plane.masked.shape} on a grid of {plane.grid.shape}")
        object.__setattr__(plane, "masked", read_only(plane.masked, np.bool_))


@dataclass(frozen=True, eq=False)
class Signal:
    """A panel's reading, rising linearly with dose, and not corrected for the panel's distance.

    `masked` is true where a pixel holds no measurement.
    """

    grid: Grid
    values: Floats
    masked: Mask | None = None

    def __post_init__(self) -> None:
        _freeze(self, "values")
        _freeze_mask(self)


@dataclass(frozen=True, eq=False)
class Fluence:
    """Fluence in monitor units of the unobstructed beam on its axis. `masked` is true where unknown."""

    grid: Grid
    mu: Floats
    masked: Mask | None = None

    def __post_init__(self) -> None:
        _freeze(self, "mu")
        _freeze_mask(self)

    def shifted(self, x_mm: float, y_mm: float) -> "Fluence":
        return replace(self, grid=self.grid.shifted(x_mm, y_mm))


@dataclass(frozen=True, eq=False)
class Dose:
    """A plane of dose in water.

    Parameters
    ----------
    grid
        Where the pixels lie.
    gy
        The finite dose of each pixel, indexed `[iy, ix]` with row 0 at −y. It is kept as read-only float32.
    masked
        An array of the same shape, which is true where the dose is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> dose = epidverify.Dose(epidverify.Grid(0, 0, 1, 1, nx=3, ny=2), np.full((2, 3), 2.0))
    >>> float(dose.gy.max())
    2.0
    """

    grid: Grid
    gy: Floats
    masked: Mask | None = None

    def __post_init__(self) -> None:
        _freeze(self, "gy")
        _freeze_mask(self)

    def shifted(self, x_mm: float, y_mm: float) -> "Dose":
        return replace(self, grid=self.grid.shifted(x_mm, y_mm))
