"""A beam's fluence in the gantry frame."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.beams import at_moments
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Fluence
from epidverify.core.resample import interpolate, rebinning, rotation_matrix, sample_mapped
from epidverify.machine.beam import BeamModel
from epidverify.predict.aperture import REACH_MM, Aperture, transmitted
from epidverify.predict.head_scatter import SCATTER_GRID, scattered_mu

_STRIP_PIXEL_MM = 0.25
_COLLIMATOR_STEP_DEG = 1.0


def predict_fluence(beam: Beam, model: BeamModel, grid: Grid, blur_mm: float = 0.0) -> Fluence:
    """The mean fluence over each pixel, after a further Gaussian blur of `blur_mm`."""
    mu = primary_fluence(beam, model, grid, blur_mm).mu + scattered_fluence(beam, model, grid).mu
    return Fluence(grid, np.maximum(mu, 0))


def primary_fluence(beam: Beam, model: BeamModel, grid: Grid, blur_mm: float = 0.0) -> Fluence:
    """What comes straight from the target."""
    sigma_mm = math.hypot(model.source_sigma_mm, blur_mm)
    mu = np.zeros(grid.shape, np.float32)
    for aperture, frame in _steady_collimator_parts(beam, model):
        own_grid, own_sigma_mm = frame.working_grid(grid, sigma_mm)
        mu += frame.place(_primary_mu(aperture, own_grid, own_sigma_mm), own_grid, grid)
    return Fluence(grid, mu * model.off_axis.on(grid))


def scattered_fluence(beam: Beam, model: BeamModel, grid: Grid) -> Fluence:
    mu = np.zeros(grid.shape, np.float32)
    for aperture, frame in _steady_collimator_parts(beam, model):
        mu += frame.place(scattered_mu(aperture, model, beam.sad_mm), SCATTER_GRID, grid)
    return Fluence(grid, mu)


def field_box(beam: Beam) -> Box:
    """A box in the gantry frame around all that the jaws leave open."""
    beam = _in_small_turns(beam)
    x_mm, y_mm = (
        np.tile([-200.0, 200.0], (len(beam.cumulative_mu), 1)) if jaws is None else jaws
        for jaws in (beam.jaws_x_mm, beam.jaws_y_mm)
    )
    turn = np.exp(1j * np.radians(beam.collimator_deg))[:, None, None]
    corners = (x_mm[:, :, None] + 1j * y_mm[:, None, :]) * turn
    extremes = (corners.real.min(), corners.real.max(), corners.imag.min(), corners.imag.max())
    return Box(*np.clip(extremes, -REACH_MM, REACH_MM).tolist())


def _primary_mu(aperture: Aperture, grid: Grid, sigma_mm: float) -> Floats:
    along_mm = math.hypot(sigma_mm, aperture.leaves.travel_blur_mm or 0)
    # Far enough out for the blur, and for the leaves' tips, to reach the grid from there.
    box = grid.box.grown(5 * along_mm + 6 * aperture.leaves.tip_length_mm)
    strips = transmitted(aperture, box, _STRIP_PIXEL_MM)
    along_y = rebinning(strips.y_edges_mm, grid.y_edges_mm, sigma_mm)
    along_x = rebinning(strips.x_edges_mm, grid.x_edges_mm, along_mm)
    return np.asarray(along_y @ (along_x @ strips.mu.T).T)


def _with_monitor_backscatter(aperture: Aperture, model: BeamModel) -> Aperture:
    """Closed jaws scatter into the monitor chamber, which then ends the beam early."""
    open_share = np.ones(len(aperture.step_mu))
    for jaws_mm in (aperture.along_jaws_mm, aperture.cross_jaws_mm):
        width = np.clip(jaws_mm[:, 1] - jaws_mm[:, 0], 0, 400) / 400
        open_share *= np.sqrt((width[:-1] + width[1:]) / 2)
    lost = model.head_scatter.monitor_backscatter * (1 - open_share)
    return replace(aperture, step_mu=aperture.step_mu * (1 - lost))


def _in_small_turns(beam: Beam) -> Beam:
    """The beam with a control point at each degree that the collimator turns while the beam is on."""
    turns_deg = np.abs(np.diff(beam.collimator_deg))
    if not turns_deg.any():
        return beam
    pieces = np.where(beam.step_mu > 0, np.ceil(turns_deg / _COLLIMATOR_STEP_DEG), 1).clip(1).astype(int)
    moments = [step + piece / count for step, count in enumerate(pieces) for piece in range(count)]
    return at_moments(beam, np.array([*moments, len(pieces)]))


def _steady_collimator_parts(beam: Beam, model: BeamModel) -> Iterator[tuple[Aperture, "_Frame"]]:
    beam = _in_small_turns(beam)
    aperture = _with_monitor_backscatter(Aperture.of(beam, model), model)
    angles_deg = (beam.collimator_deg[:-1] + beam.collimator_deg[1:]) / 2
    turned = np.floor(np.abs(angles_deg - beam.collimator_deg[0]) / _COLLIMATOR_STEP_DEG)
    for first, stop in pairwise([0, *(np.flatnonzero(np.diff(turned)) + 1), len(angles_deg)]):
        part = aperture.during(first, stop)
        if part.step_mu.any():
            angle_deg = float(np.average(angles_deg[first:stop], weights=part.step_mu))
            yield part, _Frame(angle_deg, part.transposed)


class _Frame:
    """The aperture's frame, as the matrix that takes a point of the gantry frame into it."""

    def __init__(self, collimator_deg: float, transposed: bool) -> None:
        right_angles = round(collimator_deg / 90)
        # This close to a right angle, no point of a field moves by more than 0.02 mm.
        self.is_aligned = abs(collimator_deg - 90 * right_angles) < 0.005
        matrix = rotation_matrix(-collimator_deg)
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
        return sample_mapped(values, own_grid, self.matrix, grid)
