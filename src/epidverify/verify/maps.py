"""The part of a beam's planes that its report shows."""

from dataclasses import dataclass, replace

import numpy as np

from epidverify.compare.statistics import Comparison
from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose

_BORDER_MM = 12.0  # shown round what was compared; no verdict depends on it


@dataclass(frozen=True, eq=False)
class BeamMaps:
    """NaN is an unknown dose, or a point that was not scored. `uncovered` points should have been."""

    grid: Grid
    predicted_gy: Floats
    measured_gy: Floats
    gamma: Floats
    uncovered: Mask

    @classmethod
    def of(cls, predicted: Dose, comparison: Comparison) -> "BeamMaps":
        """Cropped to the points that count, unplanned dose among them."""
        grid, counted, difference = predicted.grid, comparison.gamma.over_threshold, comparison.difference
        rows, columns = _rows_with(counted, grid.dy_mm), _rows_with(counted.T, grid.dx_mm)
        measured_gy = (predicted.gy + difference.gy)[rows, columns].copy()
        if difference.masked is not None:
            measured_gy[difference.masked[rows, columns]] = np.nan
        moved = grid.shifted(columns.start * grid.dx_mm, rows.start * grid.dy_mm)
        return cls(
            replace(moved, nx=measured_gy.shape[1], ny=measured_gy.shape[0]),
            predicted.gy[rows, columns].copy(),
            measured_gy,
            comparison.gamma.values[rows, columns].copy(),
            comparison.gamma.uncovered[rows, columns].copy(),
        )


def _rows_with(wanted: Mask, spacing_mm: float) -> slice:
    indices, border = np.flatnonzero(wanted.any(axis=1)), round(_BORDER_MM / spacing_mm)
    return slice(max(int(indices[0]) - border, 0), int(indices[-1]) + border + 1)
