"""Tabulated functions of the distance from an axis."""

from functools import lru_cache
from typing import Self

import numpy as np
from pydantic import PositiveFloat, model_validator

from epidverify.core.arrays import Floats, read_only
from epidverify.core.criteria import Record
from epidverify.core.grid import Grid


class RadialCurve(Record):
    """Linear between its points, and constant beyond the last."""

    radii_mm: tuple[float, ...] = (0.0,)
    values: tuple[PositiveFloat, ...] = (1.0,)

    @model_validator(mode="after")
    def _is_a_function(self) -> Self:
        if not self.values or len(self.values) != len(self.radii_mm) or (np.diff(self.radii_mm) <= 0).any():
            raise ValueError("radii_mm must ascend and be as many as the values")
        return self

    def at(self, radius_mm: Floats) -> Floats:
        return np.interp(radius_mm, self.radii_mm, self.values)

    def on(self, grid: Grid) -> Floats:
        return _on_grid(self, grid)


@lru_cache(maxsize=8)
def _on_grid(curve: RadialCurve, grid: Grid) -> Floats:
    return read_only(curve.at(np.sqrt(grid.y_mm[:, None] ** 2 + grid.x_mm**2)), np.float32)
