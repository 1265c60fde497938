"""Pairs the public TrueBeam images with their beams, and lays simulated images over them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.ndimage import median_filter
from scipy.optimize import least_squares

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Signal
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average
from epidverify.formats.discovery import discover

GRID = Grid.centred(190, 1.0)


@dataclass(frozen=True, eq=False)
class RealBeam:
    name: str
    beam: Beam
    values: Floats  # on GRID


def on_grid(signal: Signal, shift_mm: Floats | tuple[float, float] = (0.0, 0.0)) -> Floats:
    return area_average(signal.values, signal.grid.shifted(*shift_mm), GRID)


def without_hot_pixels(signal: Signal) -> Signal:
    usual = median_filter(signal.values, 3)
    return replace(
        signal, values=np.where(abs(signal.values - usual) > 0.1 * usual.max(), usual, signal.values)
    )


def real_beams(folder: Path, quality: str) -> Iterator[RealBeam]:
    """Every image in the folder that has a plan."""
    found = discover([folder])
    beams = {(plan.uid, beam.number): beam for plan in found.plans for beam in plan.beams}
    for image in sorted(found.images, key=lambda image: image.acquisition.source.name):
        header = image.acquisition
        if beam := beams.get((header.plan_uid, header.beam_number)):
            yield RealBeam(
                Path(header.source.name).stem.removeprefix("RI."),
                replace(beam, quality=BeamQuality.parse(quality)),
                on_grid(without_hot_pixels(image.load().signal)),
            )


def best_scale(simulated: Floats, real: Floats) -> float:
    return float(np.vdot(simulated, real) / np.vdot(simulated, simulated))


def best_shift_mm(simulated: Signal, real: Floats) -> Floats:
    def misfit(shift_mm: Floats) -> Floats:
        values = on_grid(simulated, shift_mm - 10).astype(float)
        return (best_scale(values, real) * values - real).ravel() / real.max()

    # Started away from zero, so that the relative step is 0.02 mm.
    return least_squares(misfit, [10.0, 10.0], diff_step=0.002, xtol=1e-4).x - 10
