"""A measured dose on the coarse grid where it is compared with many trial deliveries."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from epidverify.core.arrays import Floats, Mask, read_only
from epidverify.core.errors import ComparisonError
from epidverify.core.filtering import convolve
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.resample import area_average
from epidverify.core.threads import thread_pool
from epidverify.diagnose.sag import Smear, smear_of
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.machine.offset import PanelOffset
from epidverify.predict.fluence import field_box, primary_fluence, scattered_fluence

SPACING_MM = 1.25
_BORDER_MM = 14.0
# Keeps the fit about 10 mm from the panel's edge, where a field that runs over it is converted poorly.
_EDGE_BLUR_MM = 4.5
# The fit uses the points above this share of the maximum: twice what closed leaves let through.
_LIT_SHARE = 0.04
_FEWEST_POINTS, _MOST_POINTS = 40, 14_000
# A point's weight is one over the model's expected error there, which is largest where the dose is high or
# steep. For each 1 % of misfit it is 0.15 % of the maximum, 0.4 % of the local dose and 0.03 mm of distance.
# Only these ratios count, as the residual sets the scale. They were set by trial.
_ERROR_OF_PEAK, _ERROR_OF_DOSE, _ERROR_MM = 0.15, 0.4, 3.0


# Enough to keep the coarse grid from aliasing, and less than half of the narrowest leaf.
BLUR_MM = 1.1
_MOST_KEPT = 128


@dataclass(frozen=True)
class _Movements:
    """A beam that equals any other with the same movements."""

    beam: Beam = field(compare=False)
    digest: bytes

    @classmethod
    def of(cls, beam: Beam) -> "_Movements":
        leaves = (mm for each in beam.layers for mm in (each.boundaries_mm, each.bank1_mm, each.bank2_mm))
        angles = (beam.gantry_deg, beam.collimator_deg)
        tracks = (beam.cumulative_mu, *angles, beam.jaws_x_mm, beam.jaws_y_mm, *leaves)
        content = b"".join(track.tobytes() for track in tracks if track is not None)
        return cls(beam, hashlib.sha256(content).digest())


def _dose(delivery: _Movements, model: BeamModel, grid: Grid, is_primary: bool) -> Floats:
    beam = delivery.beam
    fluence = (
        primary_fluence(beam, model, grid, BLUR_MM) if is_primary else scattered_fluence(beam, model, grid)
    )
    gy = convolve(fluence.mu, grid, model.water.kernel(DEPTH_MM)) * model.gy_per_fluence_mu
    return read_only(gy, gy.dtype)


class Predictions:
    """The doses of variants of one planned beam. The same ones are asked for again, so they are kept."""

    def __init__(self) -> None:
        self._dose = lru_cache(_MOST_KEPT)(_dose)

    def primary_gy(self, beam: Beam, model: BeamModel, grid: Grid) -> Floats:
        return self._dose(_Movements.of(beam), model, grid, True)

    def scatter_gy(self, beam: Beam, model: BeamModel, grid: Grid) -> Floats:
        return self._dose(_Movements.of(beam), model, grid, False)


@dataclass(frozen=True, eq=False)
class FitData:
    """The measurement that the fit must explain, with the means to predict trial deliveries on its grid.

    `points` are flat indices of the measured pixels that the fit uses, and `weights` are for those.
    """

    beam: Beam
    model: BeamModel
    grid: Grid
    measured: Floats
    known: Mask
    points: NDArray[np.intp]
    weights: Floats
    peak_gy: float
    predictions: Predictions
    smear: Smear = field(default_factory=Smear)

    @classmethod
    def of(
        cls,
        beam: Beam,
        model: BeamModel,
        predicted: Dose,
        measured: Dose,
        offset: PanelOffset | None = None,
        predictions: Predictions | None = None,
    ) -> "FitData":
        """Deliveries of one beam may share their `predictions`."""
        grid = Grid.covering(_lit_box(predicted, field_box(beam)).grown(_BORDER_MM), SPACING_MM)
        seen = np.ones_like(measured.gy) if measured.masked is None else (~measured.masked).astype(np.float32)
        known = area_average(seen, measured.grid, grid, _EDGE_BLUR_MM) > 0.99
        known &= ndimage.binary_erosion(np.ones(grid.shape, bool), iterations=2)
        gy = area_average(measured.gy, measured.grid, grid, BLUR_MM)
        planned = area_average(predicted.gy, predicted.grid, grid, BLUR_MM)
        peak_gy, either = float(planned.max()), np.maximum(gy, planned)
        points = np.flatnonzero(known & ndimage.binary_dilation(either > _LIT_SHARE * peak_gy, iterations=2))
        if len(points) < _FEWEST_POINTS:
            raise ComparisonError("too little of the field was measured to fit the delivery")
        points = np.sort(np.random.default_rng(0).permutation(points)[:_MOST_POINTS])
        gradient = np.hypot(*np.gradient(either, SPACING_MM))
        error = _ERROR_OF_PEAK * peak_gy + _ERROR_OF_DOSE * either + _ERROR_MM * gradient
        data = cls(
            beam,
            model,
            grid,
            gy,
            known,
            points,
            1 / error.ravel()[points],
            peak_gy,
            predictions or Predictions(),
        )
        smear = smear_of(beam, offset or PanelOffset(), data.primary_gy, SPACING_MM)
        # The coarse grid misses the scatter from beyond it, so the measurement is made to miss it too.
        return replace(data, measured=gy - (planned - data.dose(beam)) - smear.gy, smear=smear)

    @cached_property
    def places_mm(self) -> tuple[Floats, Floats]:
        row, column = np.divmod(self.points, self.grid.nx)
        return self.grid.x_mm[column], self.grid.y_mm[row]

    @cached_property
    def planned_gy(self) -> Floats:
        return self.dose(self.beam)

    def is_measured(self, x_mm: Floats, y_mm: Floats) -> Mask:
        """False near the panel's edge and under a mask, and also off this grid, where there is no dose."""
        grid = self.grid
        row = np.clip(np.rint((y_mm - grid.y0_mm) / grid.dy_mm), 0, grid.ny - 1).astype(int)
        return np.asarray(
            self.known[row, np.clip(np.rint((x_mm - grid.x0_mm) / grid.dx_mm), 0, grid.nx - 1).astype(int)]
        )

    def weighted(self, gy: Floats) -> Floats:
        return gy.ravel()[self.points] * self.weights

    def moved(self, x_mm: float, y_mm: float) -> "FitData":
        """For predictions of a field that appears this far from its place."""
        return replace(self, grid=self.grid.shifted(-x_mm, -y_mm))

    def primary_gy(self, beam: Beam, model: BeamModel | None = None) -> Floats:
        return self.predictions.primary_gy(beam, model or self.model, self.grid)

    def scatter_gy(self, beam: Beam) -> Floats:
        return self.predictions.scatter_gy(beam, self.model, self.grid)

    def primary_changes(self, trials: Sequence[tuple[Beam, BeamModel]], base: Beam | None) -> list[Floats]:
        """For each trial, its weighted primary dose less that of `base`."""
        base_gy = 0.0 if base is None else self.primary_gy(base)
        with thread_pool() as pool:
            return list(pool.map(lambda trial: self.weighted(self.primary_gy(*trial) - base_gy), trials))

    def dose(self, beam: Beam) -> Floats:
        return self.primary_gy(beam) + self.scatter_gy(beam)


def _lit_box(predicted: Dose, jaws: Box) -> Box:
    lit, grid = predicted.gy > _LIT_SHARE * predicted.gy.max(), predicted.grid
    x_mm = np.clip(grid.x_mm[lit.any(axis=0)], jaws.x_min_mm, jaws.x_max_mm)
    y_mm = np.clip(grid.y_mm[lit.any(axis=1)], jaws.y_min_mm, jaws.y_max_mm)
    return Box(x_mm[0], x_mm[-1], y_mm[0], y_mm[-1])
