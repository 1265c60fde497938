"""Making one dose of several images."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from epidverify.core.arrays import Floats, Mask
from epidverify.core.grid import Grid
from epidverify.core.image import StoredImage
from epidverify.core.planes import Dose
from epidverify.core.resample import interpolate
from epidverify.match.result import Delivery

# Near its edge a panel misses the scatter from beyond it.
_EDGE_MM = 20.0


def dose_of(delivery: Delivery, measure: Callable[[StoredImage], Dose]) -> Dose:
    """One delivery's dose. `measure` returns an image's dose, with the panel's offset already applied."""
    doses = [combine([measure(part) for part in parts], "add") for parts in delivery.positions]
    return combine([_without_edge(dose) for dose in doses] if delivery.without_edge else doses, "join")


def _without_edge(dose: Dose) -> Dose:
    known = _depth_mm(dose.grid, dose.grid) >= _EDGE_MM
    return _masked(dose.grid, dose.gy, known if dose.masked is None else known & ~dose.masked)


def combine(doses: Sequence[Dose], how: Literal["add", "join"]) -> Dose:
    """Add the parts of an interrupted beam, or join panel positions. Give the doses oldest first.

    A sum is known only where every part is. A join takes each point from one image, the latest unless
    another has it further from its edge: an average would halve an error.
    """
    if len(doses) == 1:
        return doses[0]
    grid = doses[-1].grid
    if how == "add":
        parts = [_on_grid(dose, grid) for dose in doses]
        known = np.all([inside for _, inside in parts], axis=0)
        return _masked(grid, np.sum([gy for gy, _ in parts], axis=0), known)
    for dose in doses[:-1]:
        grid, _ = grid.extended_to(dose.grid.box.grown(-1e-6))
    joined, best = np.zeros(grid.shape, np.float32), np.full(grid.shape, -np.inf)
    for dose in doses:
        gy, known = _on_grid(dose, grid)
        depth = np.minimum(_depth_mm(dose.grid, grid), _EDGE_MM)
        better = known & (depth >= best)
        joined[better], best[better] = gy[better], depth[better]
    return _masked(grid, joined, np.isfinite(best))


def _masked(grid: Grid, gy: Floats, known: Mask) -> Dose:
    return Dose(grid, gy, None if known.all() else ~known)


def _depth_mm(panel: Grid, grid: Grid) -> Floats:
    """How far inside the panel each point of the grid lies."""
    box = panel.box
    along_x = np.minimum(grid.x_mm - box.x_min_mm, box.x_max_mm - grid.x_mm)
    along_y = np.minimum(grid.y_mm - box.y_min_mm, box.y_max_mm - grid.y_mm)
    depth: Floats = np.minimum(along_y[:, None], along_x)
    return depth


def _on_grid(dose: Dose, grid: Grid) -> tuple[Floats, Mask]:
    known = _depth_mm(dose.grid, grid) >= 0
    if dose.masked is not None:
        known &= interpolate(dose.masked.astype(np.float32), dose.grid, grid) < 0.01
    return interpolate(dose.gy, dose.grid, grid), known
