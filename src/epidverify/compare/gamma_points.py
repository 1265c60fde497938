"""Where a dose is known, and which points count."""

import numpy as np
from numpy.typing import NDArray

from epidverify.compare.gamma_search import known_cells
from epidverify.core.arrays import Floats, Mask
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.resample import interpolate

# Files round their positions, so a point this near to a cell (in pixels) lies on it.
ROUNDING = 1e-3


def known_maximum_gy(dose: Dose, role: str) -> float:
    """The maximum outside the mask. Refuses a dose that cannot be compared."""
    if min(dose.grid.shape) < 2:
        raise ComparisonError(
            f"The {role} dose has {dose.grid.nx} × {dose.grid.ny} pixels. Supply a plane of at least 2 × 2."
        )
    maximum_gy = float(dose.gy.max(initial=0, where=True if dose.masked is None else ~dose.masked))
    if maximum_gy <= 0:
        raise ComparisonError(
            f"The {role} dose is zero, negative or masked everywhere. Check the file and the plane."
        )
    return maximum_gy


def threshold_gy(reference: Dose, criteria: GammaCriteria) -> float:
    return known_maximum_gy(reference, "reference") * criteria.threshold_percent / 100


def without_gaps(dose: Dose) -> Floats:
    """The dose with each masked pixel given its nearest known value: a guess at what counts, never scored."""
    if dose.masked is None or not dose.masked.any():
        return dose.gy
    from scipy import ndimage

    spacing_mm = dose.grid.dy_mm, dose.grid.dx_mm
    nearest = ndimage.distance_transform_edt(
        dose.masked, spacing_mm, return_distances=False, return_indices=True
    )
    filled: Floats = dose.gy[tuple(nearest)]
    return filled


def sampled_gy(dose: Dose, grid: Grid) -> Floats:
    """Bilinear values, which hold where `covered_by` is true. What lies under the mask never leaks in."""
    return interpolate(dose.gy if dose.masked is None else dose.gy * ~dose.masked, dose.grid, grid)


def covered_by(dose: Dose, grid: Grid) -> Mask:
    """True at the points of `grid` in or on a cell with four known corners. Nothing is extrapolated."""
    own = dose.grid
    below, above = _cells_touched((grid.y_mm - own.y0_mm) / own.dy_mm, own.ny)
    left, right = _cells_touched((grid.x_mm - own.x0_mm) / own.dx_mm, own.nx)
    if dose.masked is None:
        return np.asarray(((above > 0) & (below < own.ny))[:, None] & ((right > 0) & (left < own.nx)))
    cells = np.pad(known_cells(dose), 1)
    rows = cells[below] | cells[above]
    covered: Mask = rows.take(left, axis=1) | rows.take(right, axis=1)
    return covered


def _cells_touched(position: Floats, pixels: int) -> NDArray[np.intp]:
    """The cell on either side of each position, counted from 1; 0 and `pixels` are off the grid."""
    either_side = position + np.array([[-ROUNDING], [ROUNDING]])
    return np.asarray(np.clip(np.floor(either_side) + 1, 0, pixels), dtype=np.intp)
