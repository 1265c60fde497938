"""What the paper takes from two open squares: the network's frame and units, and the TDM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from epidverify.convert.paper_unet import Frame, PaperSettings
from epidverify.core.arrays import Floats, Mask
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.resample import interpolate
from epidverify.learn.examples import Example
from epidverify.learn.paper.network import STRIDE
from epidverify.learn.paper.samples import is_dense, resampled
from epidverify.machine.panel import PanelModel

NORMALISING_MM, TDM_MM = 80, 260
CROP_PIXELS = 32
# The network sees about 100 pixels to each side. At 1 mm it read a 200 mm square nearly 2 % low.
DEFAULT_SPACING_MM = 1.5
# The ratio of two penumbras is no off-axis ratio.
_PENUMBRA_MM = 8.0
_USUAL_MU = 100.0


@dataclass(frozen=True)
class References:
    settings: PaperSettings
    tdm_square: Example
    notes: tuple[str, ...]


def references_of(examples: Sequence[Example], panel: PanelModel, spacing_mm: float | None) -> References:
    normalising, wide = (_nearest_square(examples, mm) for mm in (NORMALISING_MM, TDM_MM))
    frame = _frame(wide, spacing_mm or DEFAULT_SPACING_MM)
    signal = frame.cropped_signal(normalising.image, normalising.acquisition, panel)
    axis, target = Grid(*normalising.offset_mm, 1, 1, 1, 1), normalising.target.dose
    target_gy = target.gy if target.masked is None else _from_nearest(target.gy, ~target.masked)
    unit_signal = float(interpolate(signal.values, signal.grid, axis)[0, 0])
    unit_gy = float(interpolate(target_gy, target.grid, axis)[0, 0])
    if min(unit_signal, unit_gy) <= 0:
        raise InputError(f"{normalising.name}: the square has no signal or no dose at its centre")
    notes = tuple(
        f"There is no {mm} mm square: {use} comes from the {square.square_mm:g} mm square, {square.name}."
        for mm, square, use in ((NORMALISING_MM, normalising, "normalisation"), (TDM_MM, wide, "the TDM"))
        if abs((square.square_mm or 0) - mm) > 1
    )
    return References(PaperSettings(frame=frame, unit_signal=unit_signal, unit_gy=unit_gy), wide, notes)


def true_dose_modulation(square: Example, inferred: Dose, frame: Frame) -> Floats:
    """The square's target over its inferred dose. Beyond its flat part, the nearest ratio continues."""
    target = square.target
    if is_dense(target, inferred.grid):
        target = Readings(resampled(target.dose, inferred.grid), inferred.grid.dx_mm)
    grid, read_gy = target.dose.grid, target.read(inferred.gy, inferred.grid)
    side_mm, (x_mm, y_mm) = square.square_mm or 0.0, square.offset_mm
    reach_mm = max(side_mm / 2 - _PENUMBRA_MM, side_mm / 4)
    flat = (np.abs(grid.x_mm - x_mm) <= reach_mm) & (np.abs(grid.y_mm - y_mm) <= reach_mm)[:, None]
    usable = flat & target.within(inferred.grid) & (read_gy > 0)
    if inferred.masked is not None:
        usable &= target.read(inferred.masked.astype(np.float32), inferred.grid) < 0.01
    if not usable.any():
        raise InputError(
            f"{square.name}: the network gives no dose for this square, so there is no TDM: "
            "train for more epochs, or with another seed"
        )
    ratio = _from_nearest(target.dose.gy / np.where(usable, read_gy, 1), usable)
    return interpolate(ratio, grid, frame.grid)


def _nearest_square(examples: Sequence[Example], side_mm: float) -> Example:
    squares = [each for each in examples if each.square_mm and abs(_turn_deg(each)) < 1]
    if not squares:
        raise InputError(
            f"unet-paper needs images of the {NORMALISING_MM} mm and {TDM_MM} mm open squares, and there is "
            "no open square: add the commissioning plan and its images"
        )

    def distance(square: Example) -> tuple[int, float]:
        return round(abs((square.square_mm or 0) - side_mm)), abs(square.beam.meterset_mu - _USUAL_MU)

    return min(squares, key=distance)


def _turn_deg(square: Example) -> float:
    return float((square.beam.collimator_deg[0] + 45) % 90 - 45)


def _frame(square: Example, spacing_mm: float) -> Frame:
    """Over the panel, never finer than its pixels, and of a size that can be pooled."""
    pixels = square.image.signal.grid
    spacing_mm = max(spacing_mm, pixels.dx_mm)
    nx, ny = (
        STRIDE * max(2, math.ceil(mm / spacing_mm / STRIDE - 1e-3))
        for mm in (pixels.nx * pixels.dx_mm, pixels.ny * pixels.dy_mm)
    )
    x0_mm, y0_mm = (
        pixels.x_mm.mean() - spacing_mm * (nx - 1) / 2,
        pixels.y_mm.mean() - spacing_mm * (ny - 1) / 2,
    )
    if spacing_mm > pixels.dx_mm:  # A pixel on the axis, as on every other grid.
        x0_mm, y0_mm = (spacing_mm * math.floor(mm / spacing_mm + 0.25) for mm in (x0_mm, y0_mm))
    crop_mm = CROP_PIXELS * pixels.dx_mm
    return Frame(
        grid=Grid(float(x0_mm), float(y0_mm), spacing_mm, spacing_mm, nx, ny),
        kept=pixels.box.grown(-crop_mm),
        crop_mm=crop_mm,
        sid_mm=square.acquisition.sid_mm,
    )


def _from_nearest(values: Floats, known: Mask) -> Floats:
    nearest = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    return np.asarray(values[tuple(nearest)])
