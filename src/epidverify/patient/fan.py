"""The dose of one fluence from one direction: the water kernel, and what density changes in it.

Density acts on a fan of cells, 3 mm wide in the field and wider around it. What the fluence holds in finer
detail is spread in its own pixels, and added at each point. docs/patient-dose.md explains the method.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

from epidverify.core.arrays import Floats, read_only
from epidverify.core.errors import InputError
from epidverify.core.grid import Box
from epidverify.core.planes import Fluence
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.patient import transport
from epidverify.patient.beam_model import (
    DEPTH_STEP_MM,
    PIXEL_MM,
    SIGMAS_MM,
    kernel_weights,
    primary_and_scatter,
    softening_per_mm,
)
from epidverify.patient.body import VOXEL_MM, Density
from epidverify.patient.geometry import BeamView

# In pixels of the fluence.
_CELL, _OUTER_CELL, _AROUND_FIELD = 3, 12, 15
# In a wide sector of an arc, the other sectors even out what wider cells miss of the body's shape.
_ARC_CELL, _WIDE_FIELD = 5, 100
_LAYER_MM = 3.0
# Fluence above this share of its maximum is in the field. Leaves transmit less.
_FIELD_SHARE = 0.04
# The Gaussians that are no more than a few cells wide have finer detail than the cells hold.
_WITH_DETAIL = 5
# No gantry leaves less room between the target and the patient.
_CLEARANCE_MM = 300.0
# Rays this far off axis get no dose that matters, and would only take time.
_WIDEST_MM = 450.0


class _Carrier(NamedTuple):
    """One way in which energy travels before it is absorbed, as exponentials across and along the beam.

    `share` is of the primary dose for electrons, whose ranges are in units of _ELECTRON_MM, and of the
    scattered dose for photons, whose ranges are in mm. `drift` is the share of the loss along the beam that
    goes by distance, as particles that have turned aside leave even through air.
    """

    share: float
    across: float
    along: float
    drift: float


# From Geant4's dose in slabs of lung and of bone, by tools/slabs/fit.py. A beam model's own kernel cannot
# serve: water alone does not tell an electron's range from the blur of the source and the detector.
_ELECTRONS = (_Carrier(0.42, 0.33, 0.6, 0.4), _Carrier(0.41, 1.0, 2.12, 0.4))
_PHOTONS = (_Carrier(0.35, 8.7, 3, 0.3), _Carrier(0.6, 31, 55, 0.3))
# How far electrons carry the effect of bone, in the same units.
_BONE_RANGE = 1.3
# By TPR20,10.
_ELECTRON_MM = ((0.55, 0.665, 0.725, 0.775, 0.82), (1.0, 1.9, 2.6, 5.0, 6.5))


class _KernelTables(NamedTuple):
    """What `superpose` takes, and the share of each Gaussian in the detail."""

    weights: Floats
    term_weights: Floats
    across_mm: Floats
    along_layers: Floats
    drift: Floats
    detail_shares: Floats


@dataclass(frozen=True, eq=False)
class _Cells:
    """The fan along one axis. Pixel n is centred at n × PIXEL_MM, and `edges` are the cells' first pixels."""

    edges: NDArray[np.int_]
    fine: range

    @classmethod
    def around(cls, field: range, low_mm: float, high_mm: float, is_of_arc: bool) -> "_Cells":
        """Narrow cells over the field's pixels, with one in the middle of the beam, and wide ones beyond."""
        cell = _ARC_CELL if is_of_arc and len(field) > _WIDE_FIELD else _CELL
        first = cell * ((field.start - _AROUND_FIELD) // cell) - cell // 2
        stop = cell * math.ceil((field.stop + _AROUND_FIELD) / cell) - cell // 2
        before = np.arange(first - _OUTER_CELL, low_mm / PIXEL_MM - 1.5 * _OUTER_CELL, -_OUTER_CELL)[::-1]
        after = np.arange(stop + _OUTER_CELL, high_mm / PIXEL_MM + 1.5 * _OUTER_CELL, _OUTER_CELL)
        return cls(np.r_[before, first : stop + 1 : cell, after].astype(int), range(first, stop))

    @property
    def centres(self) -> Floats:
        return np.asarray((self.edges[:-1] + self.edges[1:] - 1) / 2)

    @property
    def widths_mm(self) -> Floats:
        return (np.diff(self.edges) * PIXEL_MM).astype(np.float32)

    def cell_of(self, pixels: range) -> Floats:
        """The fractional cell of each pixel."""
        return np.interp(pixels, self.centres, np.arange(len(self.edges) - 1)).astype(np.float32)

    def blurs(self) -> Floats:
        """For each of the kernel's Gaussians, the matrix that spreads the cells' values to their centres."""
        half_pixels = 2 * self.edges - (self.edges[:-1] + self.edges[1:])[:, None]
        below = _normal_integrals()
        return np.asarray(np.diff(below.take(half_pixels + below.shape[1] // 2, axis=1, mode="clip")))


@cache
def _normal_integrals() -> Floats:
    """`[sigma, distance]`, in steps of half a pixel to either side."""
    steps = math.ceil(8 * SIGMAS_MM[-1] / PIXEL_MM)
    distances_mm = np.arange(-steps, steps + 1) * PIXEL_MM / 2
    integrals = special.ndtr(distances_mm / np.maximum(SIGMAS_MM, 1e-3)[:, None])
    # Values too small for float32's normal range would slow every product with them.
    return read_only(integrals.round(7), np.float32)


@lru_cache(maxsize=16)
def _tables(model: BeamModel) -> _KernelTables:
    weights, (primary, scatter) = kernel_weights(model), primary_and_scatter(model).T
    usual = weights[round(DEPTH_MM / DEPTH_STEP_MM), :_WITH_DETAIL]
    share, across, along, drift = np.array([*_ELECTRONS, *_PHOTONS]).T
    is_electron = np.arange(len(share)) < len(_ELECTRONS)
    unit_mm = np.where(is_electron, np.interp(model.water.tpr_20_10, *_ELECTRON_MM), 1)
    tables = (
        np.column_stack([weights, weights[:, :_WITH_DETAIL].sum(axis=1)]),
        share[:, None] * np.where(is_electron[:, None], primary, scatter),
        across * unit_mm,
        along * unit_mm / _LAYER_MM,
        drift,
        usual / usual.sum(),
    )
    return _KernelTables(*(read_only(table, np.float32) for table in tables))


def outline_box(view: BeamView, density: Density) -> Box:
    """What the source sees of the body, scaled to the isocentre."""
    seen_mm = view.seen(density.hull_mm)
    if not _CLEARANCE_MM < np.median(seen_mm[:, 2]) < 2 * view.sad_mm:
        raise InputError("the isocentre is far from the body: check that the plan is of this patient")
    (x0_mm, y0_mm), (x1_mm, y1_mm) = np.clip(
        [seen_mm.min(axis=0), seen_mm.max(axis=0)], -_WIDEST_MM, _WIDEST_MM
    )[:, :2]
    return Box(x0_mm, x1_mm, y0_mm, y1_mm)


def fan_dose(
    fluence: Fluence,
    model: BeamModel,
    view: BeamView,
    density: Density,
    points_mm: Floats,
    is_of_arc: bool = False,
) -> Floats:
    """Gy at rows of (x, y, z). The fluence's pixels are of PIXEL_MM, and centred on its multiples."""
    grid, box = fluence.grid, outline_box(view, density)
    size = np.abs(fluence.mu)
    if not size.any():
        return np.zeros(len(points_mm), np.float32)
    origin = round(grid.x0_mm / PIXEL_MM), round(grid.y0_mm / PIXEL_MM)
    lit_x, lit_y = (
        np.flatnonzero(size.max(axis=axis) >= _FIELD_SHARE * size.max()) + origin[axis] for axis in (0, 1)
    )
    x = _Cells.around(range(lit_x[0], lit_x[-1] + 1), box.x_min_mm, box.x_max_mm, is_of_arc)
    y = _Cells.around(range(lit_y[0], lit_y[-1] + 1), box.y_min_mm, box.y_max_mm, is_of_arc)
    pixels_x, pixels_y = range(x.edges[0], x.edges[-1]), range(y.edges[0], y.edges[-1])

    # The fluence in the cells, and as each of the kernel's Gaussians spreads it in water.
    pixel_mu = _window(fluence.mu, origin, pixels_x, pixels_y)
    mu = np.add.reduceat(
        np.add.reduceat(pixel_mu, y.edges[:-1] - y.edges[0]), x.edges[:-1] - x.edges[0], axis=1
    )
    mu /= np.outer(np.diff(y.edges), np.diff(x.edges))
    blurred = y.blurs() @ mu @ x.blurs().transpose(0, 2, 1)
    tables = _tables(model)
    shares = tables.detail_shares
    detail = _detail(fluence.mu, origin, np.tensordot(shares, blurred[:_WITH_DETAIL], 1), shares, x, y)

    distances_mm = view.seen(density.hull_mm)[:, 2]
    first = math.floor(max(distances_mm.min(), _CLEARANCE_MM) / _LAYER_MM)
    layers_mm = _LAYER_MM * np.arange(first, max(math.ceil(distances_mm.max() / _LAYER_MM), first) + 2)
    x_mm, y_mm = x.centres * PIXEL_MM, y.centres * PIXEL_MM
    source = (view.source_mm - [mm[0] for mm in density.voxels.axes_mm]) / VOXEL_MM
    cells = transport.trace(
        density.values, source, view.axes / VOXEL_MM, x_mm / view.sad_mm, y_mm / view.sad_mm, layers_mm
    )
    dose = transport.superpose(
        cells,
        mu,
        blurred,
        tables.weights,
        tables.term_weights,
        _LAYER_MM / DEPTH_STEP_MM,
        np.r_[layers_mm / view.sad_mm, 1].astype(np.float32),
        x.widths_mm,
        y.widths_mm,
        tables.across_mm,
        tables.along_layers,
        tables.drift,
        _BONE_RANGE * float(np.interp(model.water.tpr_20_10, *_ELECTRON_MM)) / _LAYER_MM,
        softening_per_mm(model, np.hypot(x_mm, y_mm[:, None])) * np.float32(DEPTH_STEP_MM),
        DEPTH_MM / DEPTH_STEP_MM,
    )
    to_fan = np.column_stack([view.axes, -view.axes @ view.source_mm]) / _LAYER_MM
    to_fan[:2] *= view.sad_mm / PIXEL_MM
    gy = transport.read_off(
        dose,
        detail,
        x.cell_of(pixels_x),
        y.cell_of(pixels_y),
        read_only(points_mm, np.float32),
        to_fan.astype(np.float32),
        np.array([pixels_x.start, pixels_y.start, first], np.float32),
        np.array([x.fine.start - pixels_x.start, y.fine.start - pixels_y.start], np.float32),
    )
    return gy * np.float32(model.gy_per_fluence_mu)


def _window(mu: Floats, origin: tuple[int, int], pixels_x: range, pixels_y: range) -> Floats:
    """The fluence in these pixels, which is 0 beyond its own."""
    window = np.zeros((len(pixels_y), len(pixels_x)), np.float32)
    own, wanted = [], []
    for first, count, pixels in zip(origin[::-1], mu.shape, (pixels_y, pixels_x), strict=True):
        low = max(first, pixels.start)
        high = max(min(first + count, pixels.stop), low)
        own.append(slice(low - first, high - first))
        wanted.append(slice(low - pixels.start, high - pixels.start))
    window[tuple(wanted)] = mu[tuple(own)]
    return window


def _detail(
    mu: Floats, origin: tuple[int, int], in_cells: Floats, shares: Floats, x: _Cells, y: _Cells
) -> Floats:
    """What the narrow Gaussians give in the fluence's own pixels, beyond what they give in the cells."""
    margin = math.ceil(3 * SIGMAS_MM[_WITH_DETAIL - 1] / PIXEL_MM)
    wide_x, wide_y = (
        range(
            c.fine.start - margin, c.fine.start - margin + fft.next_fast_len(len(c.fine) + 2 * margin, True)
        )
        for c in (x, y)
    )
    kx, ky = 2 * np.pi * fft.rfftfreq(len(wide_x), PIXEL_MM), 2 * np.pi * fft.fftfreq(len(wide_y), PIXEL_MM)
    # Reading between pixels blurs by a sixth of a pixel squared on average, which is undone here.
    along_x, along_y = (
        (
            np.exp(-0.5 * np.outer(SIGMAS_MM[:_WITH_DETAIL], k) ** 2).round(7)
            * (1 + (k * PIXEL_MM) ** 2 / 12)
        ).astype(np.float32)
        for k in (kx, ky)
    )
    spectrum = fft.rfft2(_window(mu, origin, wide_x, wide_y)) * ((along_y.T * shares) @ along_x)
    fine = fft.irfft2(spectrum, (len(wide_y), len(wide_x)))
    for axis, cells in enumerate((y, x)):
        places = cells.cell_of(cells.fine)
        lower = np.minimum(places.astype(int), len(cells.edges) - 3)
        part = (places - lower).astype(np.float32).reshape((-1, 1) if axis == 0 else -1)
        in_cells = in_cells.take(lower, axis) * (1 - part) + in_cells.take(lower + 1, axis) * part
    return np.asarray(
        fine[margin : margin + len(y.fine), margin : margin + len(x.fine)] - in_cells, np.float32
    )
