"""A beam's fluence in the gantry frame."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.compiled import compiled
from epidverify.core.delivery import at_moments
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Fluence
from epidverify.core.resample import interpolate, rebinning
from epidverify.machine.beam import BeamModel
from epidverify.predict.aperture import REACH_MM, Aperture, transmitted
from epidverify.predict.head_scatter import SCATTER_GRID, scattered_mu

_STRIP_PIXEL_MM = 0.25
_COLLIMATOR_STEP_DEG = 1.0


def predict_fluence(beam: Beam, model: BeamModel, grid: Grid, blur_mm: float = 0.0) -> Fluence:
    """The mean fluence over each pixel, after a further Gaussian blur of `blur_mm`."""
    sigma_mm = math.hypot(model.source_sigma_mm, blur_mm)
    primary = np.zeros(grid.shape, np.float32)
    scatter = np.zeros_like(primary)
    for aperture, angle_deg in _steady_collimator_parts(beam, model):
        aperture = _with_monitor_backscatter(aperture, model)
        frame = _Frame(angle_deg, aperture.transposed)
        own_grid, own_sigma_mm = frame.working_grid(grid, sigma_mm)
        primary += frame.place(_primary_mu(aperture, own_grid, own_sigma_mm), own_grid, grid)
        scatter += frame.place(scattered_mu(aperture, model.head_scatter, beam.sad_mm), SCATTER_GRID, grid)
    return Fluence(grid, np.maximum(primary * model.off_axis.on(grid) + scatter, 0))


def field_box(beam: Beam) -> Box:
    """A box in the gantry frame around all that the jaws leave open."""
    x_mm, y_mm = (
        np.tile([-200.0, 200.0], (len(beam.cumulative_mu), 1)) if jaws is None else jaws
        for jaws in (beam.jaws_x_mm, beam.jaws_y_mm)
    )
    turn = np.exp(1j * np.radians(beam.collimator_deg))[:, None, None]
    corners = (x_mm[:, :, None] + 1j * y_mm[:, None, :]) * turn
    extremes = (corners.real.min(), corners.real.max(), corners.imag.min(), corners.imag.max())
    return Box(*np.clip(extremes, -REACH_MM, REACH_MM).tolist())


def _primary_mu(aperture: Aperture, grid: Grid, sigma_mm: float) -> Floats:
    strips = transmitted(aperture, _STRIP_PIXEL_MM)
    along_y = rebinning(strips.y_edges_mm, grid.y_edges_mm, sigma_mm)
    along_x = rebinning(strips.x_edges_mm, grid.x_edges_mm, sigma_mm)
    return np.asarray(along_y @ (along_x @ strips.mu.T).T)


def _with_monitor_backscatter(aperture: Aperture, model: BeamModel) -> Aperture:
    """Closed jaws scatter into the monitor chamber, which then ends the beam early."""
    open_share = np.ones(len(aperture.step_mu))
    for jaws_mm in (aperture.along_jaws_mm, aperture.cross_jaws_mm):
        width = np.clip(jaws_mm[:, 1] - jaws_mm[:, 0], 0, 400) / 400
        open_share *= np.sqrt((width[:-1] + width[1:]) / 2)
    lost = model.head_scatter.monitor_backscatter * (1 - open_share)
    return replace(aperture, step_mu=aperture.step_mu * (1 - lost))


def _steady_collimator_parts(beam: Beam, model: BeamModel) -> Iterator[tuple[Aperture, float]]:
    turns_deg = np.abs(np.diff(beam.collimator_deg))
    if turns_deg.sum() < 0.01:
        yield Aperture.of(beam, model), float(beam.collimator_deg[0])
        return
    pieces = np.where(beam.step_mu > 0, np.ceil(turns_deg / _COLLIMATOR_STEP_DEG), 1).clip(1).astype(int)
    moments = [step + piece / count for step, count in enumerate(pieces) for piece in range(count)]
    beam = at_moments(beam, np.array([*moments, len(pieces)]))
    aperture = Aperture.of(beam, model)
    angles_deg = (beam.collimator_deg[:-1] + beam.collimator_deg[1:]) / 2
    changes = np.flatnonzero(np.diff(np.floor(angles_deg / _COLLIMATOR_STEP_DEG))) + 1
    for first, stop in pairwise([0, *changes, len(angles_deg)]):
        part = aperture.during(first, stop)
        if part.step_mu.any():
            yield part, float(np.average(angles_deg[first:stop], weights=part.step_mu))


class _Frame:
    """The aperture's frame, as the matrix that takes a point of the gantry frame into it."""

    def __init__(self, collimator_deg: float, transposed: bool) -> None:
        right_angles = round(collimator_deg / 90)
        # This close to a right angle, no point of a field moves by more than 0.02 mm.
        self.is_aligned = abs(collimator_deg - 90 * right_angles) < 0.005
        angle = math.radians(collimator_deg)
        matrix = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        matrix = matrix.round() if self.is_aligned else matrix
        self.matrix = matrix[::-1].copy() if transposed else matrix

    def working_grid(self, grid: Grid, sigma_mm: float) -> tuple[Grid, float]:
        """A grid in this frame to compute on, and the blur that gives `sigma_mm` once it is placed."""
        corners = self.matrix @ np.reshape(np.meshgrid(grid.x_mm[[0, -1]], grid.y_mm[[0, -1]]), (2, 4))
        (x0_mm, y0_mm), (x1_mm, y1_mm) = corners.min(axis=1), corners.max(axis=1)
        if self.is_aligned and self.matrix[0, 0]:
            return replace(grid, x0_mm=x0_mm, y0_mm=y0_mm), sigma_mm
        if self.is_aligned:
            return Grid(x0_mm, y0_mm, grid.dy_mm, grid.dx_mm, grid.ny, grid.nx), sigma_mm
        box = Box(*np.clip([x0_mm, x1_mm, y0_mm, y1_mm], -REACH_MM - 4, REACH_MM + 4).tolist())
        # A working pixel and the interpolation together blur by a quarter of its width squared.
        pixel_mm = min(grid.dx_mm, grid.dy_mm)
        spacing_mm = max(pixel_mm / 2, 0.5)
        variance = sigma_mm**2 + (grid.dx_mm * grid.dy_mm - 3 * spacing_mm**2) / 12
        return Grid.covering(box, spacing_mm), math.sqrt(max(variance, 0))

    def place(self, values: Floats, own_grid: Grid, grid: Grid) -> Floats:
        if self.is_aligned:
            turned = self.working_grid(grid, 0)[0]
            values = values if turned == own_grid else interpolate(values, own_grid, turned)
            values = values[:: int(self.matrix[1].sum()), :: int(self.matrix[0].sum())]
            return values if self.matrix[0, 0] else values.T
        to_pixels = self.matrix / [[own_grid.dx_mm], [own_grid.dy_mm]]
        origin = np.array([own_grid.x0_mm / own_grid.dx_mm, own_grid.y0_mm / own_grid.dy_mm])
        return _sample(np.ascontiguousarray(values, np.float32), to_pixels, origin, grid.x_mm, grid.y_mm)


@compiled
def _sample(values: Floats, to_pixels: Floats, origin: Floats, x_mm: Floats, y_mm: Floats) -> Floats:
    rows, columns = values.shape
    sampled = np.zeros((len(y_mm), len(x_mm)), np.float32)
    for iy in range(len(y_mm)):
        for ix in range(len(x_mm)):
            u = to_pixels[0, 0] * x_mm[ix] + to_pixels[0, 1] * y_mm[iy] - origin[0]
            v = to_pixels[1, 0] * x_mm[ix] + to_pixels[1, 1] * y_mm[iy] - origin[1]
            if -1e-6 <= u <= columns - 1 + 1e-6 and -1e-6 <= v <= rows - 1 + 1e-6:
                column, row = min(int(u), columns - 2), min(int(v), rows - 2)
                u, v = u - column, v - row
                lower = (1 - u) * values[row, column] + u * values[row, column + 1]
                upper = (1 - u) * values[row + 1, column] + u * values[row + 1, column + 1]
                sampled[iy, ix] = (1 - v) * lower + v * upper
    return sampled
