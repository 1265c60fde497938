"""The photons that a body scatters onto the panel, by a physical model.

Each lit cell of a coarse grid is a source. Its first scatter follows Klein and Nishina, attenuated on the way
in and out as in a slab of the ray's own thickness, and weighted by the phosphor's response. Later scatter is
a broad term. docs/transit-prediction.md gives the equations.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from scipy.interpolate import CubicSpline

from epidverify.core.arrays import Floats, read_only
from epidverify.core.compiled import compiled
from epidverify.core.grid import Grid
from epidverify.machine.transit import ENERGIES_MEV, Spectrum, phosphor_response, water_per_mm
from epidverify.patient.rays import Rays

CELL_MM, CELLS = 16.0, 32
SCATTER_CELLS = Grid(CELL_MM * (1 - CELLS) / 2, CELL_MM * (1 - CELLS) / 2, CELL_MM, CELL_MM, CELLS, CELLS)
# Scatter is smooth, so it is summed only at these places along each axis.
_NODES_MM = np.array([-248.0, -190, -145, -110, -80, -52, -26, 0, 26, 52, 80, 110, 145, 190, 248])
_ELECTRON_MEV, _ELECTRON_RADIUS_MM, _WATER_ELECTRONS_PER_MM3 = 0.511, 2.818e-12, 3.343e20
# The kernel's table: rows by thickness, and columns by the square root of 1 − cos θ, up to 75°.
_ROW_MM, _ROWS, _COLUMN, _COLUMNS = 25.0, 29, 0.01, 87
# Photons that were scattered more than once: their signal straight ahead, for each steradian and for the
# square of the thickness in mean free paths, relative to the primary's. They leave as diffuse light does,
# with cos θ.
_MULTIPLE_PER_SR = 0.2
# A cell with less than this share of the strongest source is left out.
_FAINT_SHARE = 1e-4
# Nothing comes nearer to the panel's phosphor than its cover allows.
_NEAREST_MM = 40.0


@dataclass(frozen=True, eq=False)
class ScatterScene:
    """All that either model of scatter knows of one direction of a beam, on SCATTER_CELLS.

    `primary` is the unscattered signal behind the body. `lit` are the rays that it passed along, averaged
    with its weight, and `body` is the plain average of all rays, also of those outside the field.
    """

    primary: Floats
    lit: Rays
    body: Rays
    spectrum: Spectrum
    sid_mm: float
    sad_mm: float

    @property
    def source(self) -> Floats:
        """Proportional to the first scatter that leaves each cell straight ahead."""
        return np.maximum(self.primary * self.lit.thickness_mm, 0)

    def typical(self, values: Floats) -> float:
        """The mean over where the scatter comes from."""
        return float((values * self.source).sum() / max(self.source.sum(), 1e-30))

    @property
    def gap_mm(self) -> float:
        """From the body's far side to the panel."""
        return self.sid_mm - self.sad_mm - self.typical(self.lit.centre_mm + self.lit.half_length_mm)


def physical_scatter(scene: ScatterScene) -> Floats:
    """The scatter's signal on SCATTER_CELLS, in the unit of the scene's primary."""
    rows, columns = np.nonzero(scene.source > _FAINT_SHARE * scene.source.max())
    lit, slopes = scene.lit, SCATTER_CELLS.x_mm / scene.sad_mm
    scatter = np.zeros((len(_NODES_MM),) * 2, np.float32)
    # Two points stand for the length of each ray, as in Gauss's rule.
    for along in (-1 / math.sqrt(3), 1 / math.sqrt(3)):
        distances_mm = scene.sad_mm + (lit.centre_mm + along * lit.half_length_mm)[rows, columns]
        _add_sources(
            scatter,
            scene.source[rows, columns].astype(float) / 2,
            lit.thickness_mm[rows, columns].astype(float) / _ROW_MM,
            slopes[columns],
            slopes[rows],
            np.minimum(distances_mm, scene.sid_mm - _NEAREST_MM).astype(float),
            _NODES_MM * scene.sid_mm / scene.sad_mm,
            float(scene.sid_mm),
            _kernel(scene.spectrum),
        )
    in_cells = np.exp(_between_nodes() @ np.log(np.maximum(scatter, 1e-30)) @ _between_nodes().T)
    return np.asarray(in_cells * (CELL_MM * scene.sid_mm / scene.sad_mm) ** 2, np.float32)


@cache
def _between_nodes() -> Floats:
    return read_only(CubicSpline(_NODES_MM, np.eye(len(_NODES_MM)))(SCATTER_CELLS.x_mm))


@lru_cache(maxsize=8)
def _kernel(spectrum: Spectrum) -> Floats:
    """Scatter for each steradian, mm of water and unit of primary behind it: `[thickness, angle]`."""
    thickness_mm = np.maximum(_ROW_MM * np.arange(_ROWS), 0.01)[:, None, None]
    cosine = 1 - (_COLUMN * np.arange(_COLUMNS))[:, None] ** 2
    kept = 1 / (1 + ENERGIES_MEV / _ELECTRON_MEV * (1 - cosine))
    per_sr = _ELECTRON_RADIUS_MM**2 / 2 * kept**2 * (kept + 1 / kept - 1 + cosine**2)
    seen = kept * phosphor_response(kept * ENERGIES_MEV) / phosphor_response(ENERGIES_MEV)
    way_in = water_per_mm(ENERGIES_MEV) * thickness_mm
    longer = water_per_mm(kept * ENERGIES_MEV) * thickness_mm / cosine - way_in + 1e-9
    primary = spectrum.signal_shares() * np.exp(-way_in)
    primary /= primary.sum(axis=-1, keepdims=True)
    first = _WATER_ELECTRONS_PER_MM3 * per_sr * seen * -np.expm1(-longer) / longer
    multiple = _MULTIPLE_PER_SR * way_in**2 / thickness_mm * cosine
    return read_only(((first + multiple) * primary).sum(axis=-1), np.float32)


@compiled
def _add_sources(
    scatter: Floats,
    strengths: Floats,
    rows: Floats,
    slopes_x: Floats,
    slopes_y: Floats,
    distances_mm: Floats,
    panel_mm: Floats,
    sid_mm: float,
    kernel: Floats,
) -> None:
    for source in range(len(strengths)):
        row = min(int(rows[source]), len(kernel) - 2)
        by_angle = kernel[row] + np.float32(min(rows[source] - row, 1)) * (kernel[row + 1] - kernel[row])
        u, v, ahead_mm = slopes_x[source], slopes_y[source], sid_mm - distances_mm[source]
        slant = math.sqrt(1 + u * u + v * v)
        for iy in range(len(panel_mm)):
            y_mm = panel_mm[iy] - v * distances_mm[source]
            for ix in range(len(panel_mm)):
                x_mm = panel_mm[ix] - u * distances_mm[source]
                squared = x_mm * x_mm + y_mm * y_mm + ahead_mm * ahead_mm
                cosine = (x_mm * u + y_mm * v + ahead_mm) / (slant * math.sqrt(squared))
                place = min(math.sqrt(max(1 - cosine, 0.0)) / _COLUMN, _COLUMNS - 1.001)
                column = int(place)
                per_sr = by_angle[column] + (place - column) * (by_angle[column + 1] - by_angle[column])
                scatter[iy, ix] += strengths[source] * per_sr / squared
