"""The gamma index (Low et al. 1998), as the exact distance to the dose surface (Ju et al. 2008)."""

import math
from dataclasses import dataclass

import numpy as np

from epidverify.compare.gamma_points import (
    covered_by,
    known_maximum_gy,
    sampled_gy,
    threshold_gy,
    without_gaps,
)
from epidverify.compare.gamma_search import distance_to_surface
from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose

# As a share of the maximum: a finer local tolerance is below what float32 doses resolve.
FINEST_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class GammaMap:
    """Gamma on the reference grid, NaN where a point is not scored.

    Each point of `over_threshold` is either scored or `uncovered`: one of the doses is unknown there.
    """

    grid: Grid
    values: Floats
    over_threshold: Mask
    uncovered: Mask

    @property
    def scored(self) -> Mask:
        return self.over_threshold & ~self.uncovered


def gamma(
    reference: Dose,
    evaluated: Dose,
    criteria: GammaCriteria,
    *,
    cap: float = math.inf,
    also_score: Mask | None = None,
) -> GammaMap:
    """Score each reference point over the threshold against the evaluated dose.

    Values above `cap` are given as `cap`. Points of `also_score` that lie under the threshold are scored the
    other way round: the evaluated dose there is the reference, and a match is sought in `reference`.
    """
    if not cap > 1:
        raise ValueError(f"a cap of {cap} would let every point pass")
    grid = reference.grid
    maximum_gy = known_maximum_gy(reference, "reference")
    known_maximum_gy(evaluated, "evaluated")
    lowest_gy = threshold_gy(reference, criteria)

    covered = covered_by(evaluated, grid)
    counted = without_gaps(reference) > lowest_gy
    if reference.masked is not None:
        # What a mask hides counts against coverage if either dose suggests that it is in the field.
        counted |= reference.masked & covered & (sampled_gy(evaluated, grid) > lowest_gy)
        covered &= ~reference.masked
    if not (counted & covered).any():
        raise ComparisonError(
            "The doses do not overlap: the evaluated dose has no value at any reference point above "
            f"{criteria.threshold_percent:g} % of the maximum. Check that both show the same plane, "
            "with the same origin."
        )

    def search(surface: Dose, gy: Floats, wanted: Mask) -> Floats:
        share = criteria.dose_percent / 100
        if criteria.local:
            tolerance_gy = np.maximum(share * gy, FINEST_TOLERANCE * maximum_gy)
        else:
            tolerance_gy = np.full(grid.shape, share * maximum_gy, dtype=np.float32)
        return distance_to_surface(surface, grid, gy, tolerance_gy, wanted, criteria.distance_mm, cap)

    values = search(evaluated, reference.gy, counted & covered)
    if also_score is not None and (extra := also_score & ~counted & covered).any():
        values[extra] = search(reference, sampled_gy(evaluated, grid), extra)[extra]
    if also_score is not None:
        counted |= also_score
    return GammaMap(
        grid,
        read_only(values, np.float32),
        read_only(counted, np.bool_),
        read_only(counted & ~covered, np.bool_),
    )
