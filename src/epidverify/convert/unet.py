"""The default learned converter: the analytic dose, corrected by a small U-net and a map of gains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.convert.converter import checked_gy
from epidverify.convert.runtime import Network
from epidverify.core.arrays import Floats
from epidverify.core.errors import MachineError
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose
from epidverify.core.resample import interpolate

NETWORK_FILE, MODULATION_FILE = "network.onnx", "modulation.safetensors"
# The nodes of the True Dose Modulation. They are too far apart to mimic a leaf.
MODULATION_GRID = Grid.centred(210.0, 15.0)

_STRIDE = 16
_LIT_SHARE, _MARGIN_PIXELS = 0.05, 24


@dataclass(frozen=True)
class Region:
    """The part of a dose that the network sees. It may reach past the last row and column."""

    rows: slice
    columns: slice

    @classmethod
    def around_field(cls, gy: Floats) -> Self:
        lit_gy = _LIT_SHARE * gy.max()

        def span(profile: Floats) -> slice:
            lit = np.flatnonzero(profile >= lit_gy)
            first = max(int(lit[0]) - _MARGIN_PIXELS, 0) // _STRIDE
            stop = -(-min(int(lit[-1]) + 1 + _MARGIN_PIXELS, len(profile)) // _STRIDE)
            return slice(first * _STRIDE, max(stop, first + 2) * _STRIDE)

        return cls(span(gy.max(axis=1)), span(gy.max(axis=0)))

    def cut(self, values: Floats) -> Floats:
        part = values[self.rows, self.columns]
        rows, columns = self.rows.stop - self.rows.start, self.columns.stop - self.columns.start
        return np.pad(part, ((0, rows - part.shape[0]), (0, columns - part.shape[1])), "edge")

    def grid_in(self, whole: Grid) -> Grid:
        moved = whole.shifted(self.columns.start * whole.dx_mm, self.rows.start * whole.dy_mm)
        return replace(moved, nx=self.columns.stop - self.columns.start, ny=self.rows.stop - self.rows.start)


@dataclass(frozen=True, eq=False)
class UnetConverter:
    """`correction` has no biases, so the dose scales exactly with the signal."""

    analytic: AnalyticConverter
    correction: Callable[[Floats], Floats]
    gains: Floats
    name: str = "unet"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], analytic: AnalyticConverter) -> Self:
        try:
            gains = load(files[MODULATION_FILE])["gains"].reshape(MODULATION_GRID.shape)
            return cls(analytic, Network(files[NETWORK_FILE]), gains)
        except (KeyError, ValueError, SafetensorError) as error:
            raise MachineError(
                "the files of unet are damaged, or from a newer epidverify: train it again"
            ) from error

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        dose = self.analytic.dose_of(cleaned, acquisition)
        region, gy = Region.around_field(dose.gy), dose.gy.copy()
        part = gy[region.rows, region.columns]
        part += self.correction(region.cut(dose.gy)[None])[: part.shape[0], : part.shape[1]]
        gy *= interpolate(self.gains, MODULATION_GRID, dose.grid)
        return replace(dose, gy=checked_gy(gy, self.name))
