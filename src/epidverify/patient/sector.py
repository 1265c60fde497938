"""One direction of a beam through whatever lies in it: the primary, and the scene that scatters."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from epidverify.core.arrays import Floats, read_only
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.resample import area_average, interpolate
from epidverify.machine.beam import BeamModel
from epidverify.machine.transit import TransitModel, off_axis_shape
from epidverify.patient.portal_dose import BLUR_MM, PIXEL_MM
from epidverify.patient.prediction import SURROUND
from epidverify.patient.rays import Absorber, Rays
from epidverify.patient.scatter import SCATTER_CELLS, ScatterScene
from epidverify.predict.fluence import field_box, primary_fluence, scattered_fluence
from epidverify.predict.head_scatter import SCATTER_GRID

# Rays are traced this far apart, which is finer than the body's voxels.
RAY_MM = 2.0
# Beyond the jaws: the penumbra, and the furthest that a stored shift brings tissue from.
_MARGIN_MM = 20.0
# No panel sees further off axis, even when it is moved aside.
_WIDEST_MM = 240.0
# Where less than this share of a sector's MU arrives, the rays of SURROUND do.
_LIT_SHARE = 0.04


def field_grid_of(beam: Beam) -> Grid:
    box = field_box(beam).grown(_MARGIN_MM)
    edges_mm = np.clip([box.x_min_mm, box.x_max_mm, box.y_min_mm, box.y_max_mm], -_WIDEST_MM, _WIDEST_MM)
    return Grid.covering(Box(*edges_mm.tolist()), PIXEL_MM)


@lru_cache(maxsize=16)
def radius_mm(grid: Grid) -> Floats:
    return read_only(np.hypot(grid.x_mm, grid.y_mm[:, None]), np.float32)


@lru_cache(maxsize=16)
def _off_axis_factor(model: TransitModel, grid: Grid) -> Floats:
    return read_only(model.off_axis_factor(radius_mm(grid)), np.float32)


@dataclass(frozen=True, eq=False)
class Incident:
    """The fluence before the body as the panel would see it, in MU, by the three parts of its spectrum."""

    grid: Grid
    direct: Floats
    leakage: Floats
    head_scatter: Floats

    def total(self, model: TransitModel) -> Floats:
        return self.direct + self.leakage + model.head_scatter_scale * self.head_scatter

    def transmissions(self, model: TransitModel, thickness_mm: Floats) -> tuple[Floats, Floats, Floats]:
        """Of the three parts. Only the direct beam has passed the filter where it is thin."""
        factors = _off_axis_factor(model, self.grid), model.leakage_factor, model.head_scatter_factor
        direct, leakage, head = (model.spectrum.transmission(thickness_mm * each) for each in factors)
        return direct, leakage, head

    def behind(self, model: TransitModel, thickness_mm: Floats) -> Floats:
        direct, leakage, head = self.transmissions(model, thickness_mm)
        return (
            self.direct * direct
            + self.leakage * leakage
            + model.head_scatter_scale * self.head_scatter * head
        )


@dataclass(frozen=True, eq=False)
class SectorFluence:
    """`fine` is what comes from the target, on `grid`. `near` covers that at RAY_MM, and `wide` SURROUND."""

    grid: Grid
    fine: Floats
    near: Incident
    wide: Incident
    mu: float

    @classmethod
    def of(cls, part: Beam, seen: BeamModel, grid: Grid, blur_mm: float = BLUR_MM) -> "SectorFluence":
        fine = np.maximum(primary_fluence(part, seen, grid, blur_mm).mu, 0)
        head = scattered_fluence(part, seen, SCATTER_GRID).mu
        leaves, through = seen.leaves, seen.jaws_y.transmission
        if part.layers:
            through = leaves.transmission + leaves.interleaf_mm / np.diff(part.layers[0].boundaries_mm).mean()
            through **= 1 if leaves.level_tips_mm is not None else len(part.layers)

        def split(onto: Grid, head_scatter: Floats) -> Incident:
            """Whatever MU did not pass openly leaked, as far as so much arrived at all."""
            target = area_average(fine, grid, onto)
            shielded = np.maximum(part.meterset_mu * seen.off_axis.on(onto) - target, 0)
            leakage = np.minimum(target, np.float32(through / (1 - through)) * shielded)
            return Incident(onto, target - leakage, leakage, head_scatter)

        near = Grid.covering(grid.box.grown(-RAY_MM), RAY_MM)
        return cls(
            grid,
            fine,
            split(near, interpolate(head, SCATTER_GRID, near)),
            split(SURROUND, area_average(head, SCATTER_GRID, SURROUND)),
            part.meterset_mu,
        )


@dataclass(frozen=True, eq=False)
class Sector:
    """A fluence and the rays that it passes along, on the grids of its `near` and `wide` parts."""

    fluence: SectorFluence
    near: Rays
    wide: Rays
    model: TransitModel

    @classmethod
    def of(
        cls, fluence: SectorFluence, absorber: Absorber, gantry_deg: float, model: TransitModel
    ) -> "Sector":
        wide, grid = absorber.rays(gantry_deg, SURROUND), fluence.near.grid
        moments = np.array([interpolate(moment, SURROUND, grid) for moment in wide.moments])
        rows, columns = np.nonzero(fluence.near.direct > _LIT_SHARE * fluence.mu)
        if rows.size:
            more = round(_MARGIN_MM / RAY_MM)
            (x0, x1), (y0, y1) = (
                (max(int(lit.min()) - more, 0), min(int(lit.max()) + more + 1, count))
                for lit, count in ((columns, grid.nx), (rows, grid.ny))
            )
            lit_grid = replace(grid.shifted(x0 * RAY_MM, y0 * RAY_MM), nx=x1 - x0, ny=y1 - y0)
            moments[:, y0:y1, x0:x1] = absorber.rays(gantry_deg, lit_grid).moments
        return cls(fluence, Rays(grid, moments), wide, model)

    @cached_property
    def primary(self) -> Floats:
        """On the grid of the `near` rays."""
        return self.fluence.near.behind(self.model, self.near.thickness_mm)

    @cached_property
    def wide_primary(self) -> Floats:
        return self.fluence.wide.behind(self.model, self.wide.thickness_mm)

    def fine_primary(self) -> Floats:
        """The target's fluence keeps its detail. What the other two parts add to that is smooth."""
        near, grid = self.fluence.near, self.fluence.grid
        direct = self.model.spectrum.transmission(
            self.near.thickness_mm * _off_axis_factor(self.model, near.grid)
        )
        rest = self.primary - (near.direct + near.leakage) * direct
        return self.fluence.fine * interpolate(direct, near.grid, grid) + interpolate(rest, near.grid, grid)

    def scene(self, sid_mm: float, sad_mm: float, panel_softening: float) -> ScatterScene:
        """In signal, which off axis is more than the fluence by the panel's response to the softer beam."""
        grid = self.near.grid
        around = self.wide_primary * (1 - area_average(np.ones(grid.shape, np.float32), grid, SURROUND))

        def in_cells(near: Floats | float, wide: Floats | float) -> Floats:
            inner = area_average(self.primary * near, grid, SCATTER_CELLS)
            return inner + area_average(around * wide, SURROUND, SCATTER_CELLS)

        primary = np.maximum(in_cells(1.0, 1.0), 1e-20)
        lit = np.array(list(map(in_cells, self.near.moments, self.wide.moments))) / primary
        body = np.array([area_average(moment, SURROUND, SCATTER_CELLS) for moment in self.wide.moments])
        signal = primary * over_response(panel_softening)
        rays = Rays(SCATTER_CELLS, np.where(primary > 1e-20, lit, body)), Rays(SCATTER_CELLS, body)
        return ScatterScene(signal, *rays, self.model.spectrum, sid_mm, sad_mm)


def over_response(panel_softening: float) -> Floats:
    """On SCATTER_CELLS. The converter divides an image by this, and so divides its scatter too."""
    return np.asarray(1 + panel_softening * off_axis_shape(radius_mm(SCATTER_CELLS)), np.float32)
