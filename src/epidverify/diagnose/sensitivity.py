"""The smallest errors that would have cost this beam its gamma pass, had all else been perfect."""

from collections.abc import Callable
from functools import cache

import numpy as np

from epidverify.compare.gamma import gamma
from epidverify.core.arrays import Floats
from epidverify.core.criteria import Criteria
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.resample import rotation_matrix, sample_mapped
from epidverify.diagnose.causes import COLLIMATOR, GAP, OUTPUT, Cause, delivered
from epidverify.diagnose.fit_data import FitData

# Errors past these are not searched.
LARGEST = {"output": 20.0, "leaf_gap": 8.0, "leaf": 10.0, "collimator": 15.0}
_GAP_KNOTS_MM = (0.0, 1.5, 4.0, LARGEST["leaf_gap"])
_HALVINGS = 6
_MOST_POINTS = 2500


def smallest_failing(data: FitData, criteria: Criteria, leaf: Cause | None) -> dict[Cause, float | None]:
    """For more output, a wider gap, a leaf drawn back and a turn. None if even the largest would pass."""
    beam, grid = data.beam, data.grid
    planned = data.planned_gy
    stride = max(1, round(np.sqrt(np.count_nonzero(planned > 0.1 * planned.max()) / _MOST_POINTS)))
    sparse = planned[::stride, ::stride]
    points = Grid(grid.x0_mm, grid.y0_mm, stride * grid.dx_mm, stride * grid.dy_mm, *sparse.shape[::-1])
    # Percentages of the whole dose's maximum, which the sparse points may miss.
    scale = float(planned.max() / sparse.max())
    rule = criteria.gamma
    changes = {"threshold_percent": rule.threshold_percent * scale}
    rule = rule.model_copy(
        update=changes | ({} if rule.local else {"dose_percent": rule.dose_percent * scale})
    )

    def fails(gy: Floats) -> bool:
        result = gamma(Dose(points, sparse), Dose(grid, gy), rule, cap=1.01)
        return 100 * float(np.mean(result.values[result.scored] <= 1)) < criteria.pass_percent

    scatter_gy = data.scatter_gy(beam)
    scatter_per_primary = scatter_gy / (planned - scatter_gy).sum()

    def with_moved(cause: Cause, mm: float) -> Floats:
        """Scatter is a small, smooth part of the dose, so here it only keeps step with the primary beam."""
        primary_gy = data.primary_gy(delivered(beam, {cause: mm}))
        return np.asarray(primary_gy + scatter_per_primary * primary_gy.sum())

    @cache
    def at_gap(knot: int) -> Floats:
        return with_moved(GAP, _GAP_KNOTS_MM[knot])

    def with_gap(gap_mm: float) -> Floats:
        knot = int(np.searchsorted(_GAP_KNOTS_MM, gap_mm))
        share = (gap_mm - _GAP_KNOTS_MM[knot - 1]) / (_GAP_KNOTS_MM[knot] - _GAP_KNOTS_MM[knot - 1])
        return at_gap(knot - 1) + share * (at_gap(knot) - at_gap(knot - 1))

    trials: dict[Cause, Callable[[float], Floats]] = {
        OUTPUT: lambda percent: planned * (1 + percent / 100),
        COLLIMATOR: lambda angle_deg: sample_mapped(planned, grid, rotation_matrix(-angle_deg), grid),
    }
    if leaf is not None:
        trials[GAP] = with_gap
        trials[leaf] = lambda mm: with_moved(leaf, mm * (2 * leaf.side - 1))
    return {cause: _smallest(dose, fails, LARGEST[cause.kind]) for cause, dose in trials.items()}


def _smallest(
    dose: Callable[[float], Floats], fails: Callable[[Floats], bool], largest: float
) -> float | None:
    if not fails(dose(largest)):
        return None
    low, high = largest / 200, largest
    for _ in range(_HALVINGS):
        middle = float(np.sqrt(low * high))
        low, high = (low, middle) if fails(dose(middle)) else (middle, high)
    return float(np.sqrt(low * high))
