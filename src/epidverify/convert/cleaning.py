"""An image with the panel's electronic faults taken out."""

from dataclasses import dataclass

import numpy as np

from epidverify.convert.bad_pixels import repair_pixels, robust_peak
from epidverify.convert.bands import band_offsets
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.planes import Signal
from epidverify.core.resample import area_average, rotation_matrix, sample_mapped


@dataclass(frozen=True)
class CleanImage:
    """`band_range` is the spread of the read-out offsets that were removed, in the signal's unit."""

    signal: Signal
    peak: float
    band_range: float
    repaired_pixels: int
    masked_pixels: int

    def rebinned(self, spacing_mm: float, rotation_deg: float, blur_mm: float = 0.0) -> Signal:
        """On square pixels that lie wholly on the panel, with a small turn of the picture undone."""
        own = self.signal.grid
        grid = Grid.covering(own.box.grown(-1.5 * spacing_mm), spacing_mm)
        upright = sample_mapped(self.signal.values, own, rotation_matrix(rotation_deg), own)
        values = area_average(upright, own, grid, blur_mm)
        if blur_mm:
            values /= area_average(np.ones(own.shape, np.float32), own, grid, blur_mm)
        if self.signal.masked is None:
            return Signal(grid, values)
        return Signal(grid, values, area_average(self.signal.masked.astype(np.float32), own, grid) > 0.25)


def clean(image: PortalImage) -> CleanImage:
    repair = repair_pixels(image.signal)
    signal, peak = repair.signal, robust_peak(repair.signal.values)
    if peak <= 0:
        raise InputError(f"{image.acquisition.source.name}: the image holds no signal")
    offsets = band_offsets(signal, peak)
    return CleanImage(
        signal=Signal(signal.grid, signal.values - offsets.astype(np.float32), signal.masked),
        peak=peak,
        band_range=float(np.ptp(offsets)),
        repaired_pixels=repair.repaired_pixels,
        masked_pixels=0 if signal.masked is None else int(signal.masked.sum()),
    )
