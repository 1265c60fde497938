"""The dose of a plan's beams in a body. Beams that share a direction are calculated together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Fluence
from epidverify.core.progress import Progress, silent
from epidverify.core.resample import area_average
from epidverify.core.threads import thread_pool
from epidverify.machine.beam import BeamModel
from epidverify.patient.beam_model import PIXEL_MM, fluence_mu, reach_of
from epidverify.patient.body import Density
from epidverify.patient.fan import fan_dose, outline_box
from epidverify.patient.geometry import BeamView, mean_gantry_deg, placement_of, sectors_of

# Where a beam gives less than this share of its MU, a difference is spread over its angles by MU alone.
_UNPLANNED_SHARE = 0.002
# The fluence ends beyond the body, at a multiple of this. Directions with equal grids share their matrices.
_GRID_STEP_MM = 25.0


@dataclass(frozen=True, eq=False)
class BeamInPatient:
    """A beam, the body that it meets, and how often it is given.

    `extra` is fluence that was measured beyond the beam's own. An image of an arc does not say at which
    angle that arose, so each pixel of it is shared among the angles as the beam's own fluence is.
    """

    beam: Beam
    model: BeamModel
    density: Density
    fractions: int = 1
    extra: Fluence | None = None

    @cached_property
    def _own_reach(self) -> Box:
        return reach_of(self.beam)

    @property
    def reach(self) -> Box:
        return self._own_reach if self.extra is None else _joined([self._own_reach, self.extra.grid.box])

    @cached_property
    def _extra_for_each_mu(self) -> Fluence | None:
        if self.extra is None or not self.beam.is_arc:
            return self.extra
        own_mu = self._own_mu(self.beam, self.extra.grid) + _UNPLANNED_SHARE * self.beam.meterset_mu
        return Fluence(self.extra.grid, self.extra.mu / own_mu)

    def fluence_of(self, part: Beam, grid: Grid) -> Floats:
        """The fluence of a part of the beam, over the whole course."""
        mu = self._own_mu(part, grid)
        if extra := self._extra_for_each_mu:
            share = mu + _UNPLANNED_SHARE * part.meterset_mu if self.beam.is_arc else 1
            mu = mu + share * area_average(extra.mu, extra.grid, grid)
        return mu * np.float32(self.fractions)

    def _own_mu(self, part: Beam, grid: Grid) -> Floats:
        """It ends at the same place whatever the grid, so that a plan and its delivery lack the same."""
        mu = np.zeros(grid.shape, np.float32)
        if own := _shared_grid(grid.box.grown(-PIXEL_MM / 2), self._own_reach):
            mu[grid.place_of(own)] = fluence_mu(part, self.model, own)
        return mu


def dose_at(
    points_mm: Floats, beams: Sequence[BeamInPatient], progress: Progress = silent, task: str = ""
) -> Floats:
    """Gy at rows of (x, y, z). Raises an InputError for a beam that cannot be placed in the patient."""
    directions: dict[object, list[tuple[BeamInPatient, Beam]]] = defaultdict(list)
    for each in beams:
        shared = placement_of(each.beam), each.beam.sad_mm, each.model, each.density, each.beam.is_arc
        for gantry_deg, part in sectors_of(each.beam):
            directions[shared, round(gantry_deg, 2)].append((each, part))
    points_mm, total = np.asarray(points_mm, np.float32), np.zeros(len(points_mm), np.float32)
    with thread_pool() as pool:
        # Added in a fixed order, so that the result does not depend on the threads.
        for done, gy in enumerate(
            pool.map(lambda parts: _from_one_direction(parts, points_mm), directions.values())
        ):
            progress(task, done, len(directions))
            total += gy
    return np.maximum(total, 0)


def _from_one_direction(parts: Sequence[tuple[BeamInPatient, Beam]], points_mm: Floats) -> Floats:
    first = parts[0][0]
    view = BeamView.of(first.beam, mean_gantry_deg([part for _, part in parts]))
    seen, reach = astuple(outline_box(view, first.density)), _joined([each.reach for each, _ in parts])
    body = Box(
        *(_GRID_STEP_MM * (np.floor(np.array(seen) / _GRID_STEP_MM) + np.array([0, 1, 0, 1]))).tolist()
    )
    if (grid := _shared_grid(body, reach)) is None:
        return np.zeros(len(points_mm), np.float32)
    mu = np.sum([each.fluence_of(part, grid) for each, part in parts], axis=0)
    return fan_dose(Fluence(grid, mu), first.model, view, first.density, points_mm, first.beam.is_arc)


def _shared_grid(first: Box, second: Box) -> Grid | None:
    """The fluence's pixels in both boxes, if there are any."""
    x0_mm, y0_mm = max(first.x_min_mm, second.x_min_mm), max(first.y_min_mm, second.y_min_mm)
    x1_mm, y1_mm = min(first.x_max_mm, second.x_max_mm), min(first.y_max_mm, second.y_max_mm)
    return (
        Grid.covering(Box(x0_mm, x1_mm, y0_mm, y1_mm), PIXEL_MM) if x0_mm < x1_mm and y0_mm < y1_mm else None
    )


def _joined(boxes: Sequence[Box]) -> Box:
    return Box(
        min(box.x_min_mm for box in boxes),
        max(box.x_max_mm for box in boxes),
        min(box.y_min_mm for box in boxes),
        max(box.y_max_mm for box in boxes),
    )
