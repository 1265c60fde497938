"""An image with the panel's electronic faults taken out."""

from dataclasses import dataclass, replace

import numpy as np

from epidverify.convert.bad_pixels import repair_pixels, robust_peak
from epidverify.convert.bands import band_offsets
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Signal
from epidverify.core.resample import area_average, rotation_matrix, sample_mapped

# The largest field is 400 mm square, with corners that the primary collimator cuts at about 250 mm.
_FLOOD_HALF_SIDE_MM, _FLOOD_RADIUS_MM = 194.0, 238.0


@dataclass(frozen=True)
class CleanImage:
    """`bands` holds the low and the high read-out offsets that were removed, about their mean."""

    signal: Signal
    peak: float
    bands: tuple[float, float]
    repaired_pixels: int
    masked_pixels: int

    def rebinned(
        self, spacing_mm: float, rotation_deg: float = 0.0, enlargement: float = 1.0, blur_mm: float = 0.0
    ) -> Signal:
        """On square pixels that lie wholly on the panel, with a small turn and enlargement undone."""
        own = self.signal.grid.scaled(1 / enlargement)
        grid = Grid.covering(own.box.grown(-1.5 * spacing_mm), spacing_mm)
        upright = self.signal.values
        if rotation_deg:
            upright = sample_mapped(upright, own, rotation_matrix(rotation_deg), own)
        values = area_average(upright, own, grid, blur_mm)
        if blur_mm:
            values /= area_average(np.ones(own.shape, np.float32), own, grid, blur_mm)
        if self.signal.masked is None:
            return Signal(grid, values)
        return Signal(grid, values, area_average(self.signal.masked.astype(np.float32), own, grid) > 0.25)


def clean(image: PortalImage) -> CleanImage:
    repair = repair_pixels(image.signal)
    signal = _within_flood_field(repair.signal)
    peak = robust_peak(signal.values)
    if peak <= 0:
        raise InputError(f"{image.acquisition.source.name}: the image holds no signal")
    offsets = band_offsets(signal, peak)
    return CleanImage(
        signal=Signal(signal.grid, signal.values - offsets.astype(np.float32), signal.masked),
        peak=peak,
        bands=(float(np.quantile(offsets, 0.2)), float(np.quantile(offsets, 0.8))),
        repaired_pixels=repair.repaired_pixels,
        masked_pixels=0 if repair.signal.masked is None else int(repair.signal.masked.sum()),
    )


def _within_flood_field(signal: Signal) -> Signal:
    """Without the rim and corners that the largest field misses: no flood field calibrated them."""
    grid = signal.grid
    x_mm, y_mm = grid.x_mm - grid.x_mm.mean(), grid.y_mm - grid.y_mm.mean()
    columns, rows = (np.flatnonzero(np.abs(mm) <= _FLOOD_HALF_SIDE_MM) for mm in (x_mm, y_mm))
    grid = replace(grid, x0_mm=grid.x_mm[columns[0]], y0_mm=grid.y_mm[rows[0]], nx=len(columns), ny=len(rows))
    kept = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    reach_mm = np.sqrt(_FLOOD_RADIUS_MM**2 - y_mm[rows, None] ** 2)
    ends_mm = np.clip(x_mm[columns[[0, -1]]], -reach_mm, reach_mm)
    lit_ends = np.rint((ends_mm - x_mm[0]) / grid.dx_mm).astype(int) - columns[0]
    cut_rows = np.flatnonzero((lit_ends != (0, grid.nx - 1)).any(axis=1))
    if not cut_rows.size and grid.shape == signal.grid.shape:
        return signal
    values = signal.values[kept].copy()
    masked = np.zeros(grid.shape, bool) if signal.masked is None else signal.masked[kept].copy()
    for row, (first, last) in zip(cut_rows.tolist(), lit_ends[cut_rows].tolist(), strict=True):
        values[row, :first], values[row, last + 1 :] = values[row, first], values[row, last]
        masked[row, :first] = masked[row, last + 1 :] = True
    return Signal(grid, values, masked if masked.any() else None)
