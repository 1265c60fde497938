"""All that the dose in a body takes from the commissioned beam model: fluence, and the kernel in water."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from epidverify.core.arrays import Floats, read_only
from epidverify.core.filtering import Kernel, convolve
from epidverify.core.grid import Box, Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose, Fluence
from epidverify.core.resample import area_average
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.predict.dose import MARGIN_MM, Phantom, predict_dose
from epidverify.predict.fluence import field_box, predict_fluence

PIXEL_MM = 1.0
# Gaussians this close together give the water kernel's transform within 0.1 %.
SIGMAS_MM = np.array([0.0, 0.5, 1.1, 2.4, 5.3, 12, 26, 58, 128])
DEPTH_STEP_MM = 0.5
# The published kernel was fitted to less than this depth. Beyond it, the dose falls on exponentially.
_FITTED_MM, _DEEPEST_MM = 350, 1000
_DEPTHS_MM = np.r_[0:20:1, 20:50:2.5, 50 : _FITTED_MM + 1 : 10]
_FREQUENCIES_PER_MM = np.r_[0, np.geomspace(2e-3, np.pi / PIXEL_MM, 60)]


def reach_of(beam: Beam) -> Box:
    """A box in the gantry frame, outside which a beam's fluence is left out."""
    return field_box(beam).grown(MARGIN_MM)


def fluence_mu(beam: Beam, model: BeamModel, grid: Grid) -> Floats:
    return predict_fluence(beam, model, grid).mu


def kernel_weights(model: BeamModel) -> Floats:
    """The kernel as a sum of Gaussians: `[depth, sigma]`, at multiples of DEPTH_STEP_MM."""
    gaussians = np.exp(-0.5 * np.outer(_FREQUENCIES_PER_MM, SIGMAS_MM) ** 2)
    # The integral, which is the dose of a broad beam, is kept exactly.
    emphasis = np.where(_FREQUENCIES_PER_MM == 0, 30.0, 1.0)
    fitted = np.array(
        [
            optimize.nnls(
                gaussians * emphasis[:, None], model.water.kernel(mm).transfer(_FREQUENCIES_PER_MM) * emphasis
            )[0]
            for mm in _DEPTHS_MM.tolist()
        ]
    )
    return _by_depth(fitted, model)


def primary_and_scatter(model: BeamModel) -> Floats:
    """A broad beam's dose from first collisions, and from scattered photons: `[depth, part]`."""
    kernels = map(model.water.kernel, _DEPTHS_MM.tolist())
    return _by_depth(np.array([(kernel.primary_weight, kernel.scatter_weight) for kernel in kernels]), model)


def _by_depth(fitted: Floats, model: BeamModel) -> Floats:
    if model.build_up:
        factors = np.interp(_DEPTHS_MM, model.build_up.depths_mm, model.build_up.factors)
        fitted = fitted * np.reshape(factors, (-1, 1))
    depths_mm = np.arange(0, _DEEPEST_MM, DEPTH_STEP_MM)
    weights = np.column_stack([np.interp(depths_mm, _DEPTHS_MM, column) for column in fitted.T])
    per_mm = min(np.log(fitted[-1].sum() / fitted[-2].sum()) / (_DEPTHS_MM[-1] - _DEPTHS_MM[-2]), 0)
    return read_only(weights * np.exp(per_mm * np.maximum(depths_mm - _FITTED_MM, 0))[:, None], np.float32)


def softening_per_mm(model: BeamModel, radius_mm: Floats) -> Floats:
    """How much faster than on the axis the dose falls beyond DEPTH_MM, as the beam is softer off axis."""
    return np.asarray(-np.log(model.water.off_axis_factor(radius_mm, DEPTH_MM + 100)) / 100, np.float32)


def dose_in_water(beam: Beam, model: BeamModel, grid: Grid, depth_mm: float, distance_mm: float) -> Floats:
    """Under a flat surface, at a distance from the source. The grid is scaled to the isocentre."""
    return predict_dose(
        beam, model, grid, Phantom(min(depth_mm, _FITTED_MM), distance_mm - min(depth_mm, _FITTED_MM))
    ).gy


@dataclass(frozen=True)
class _Undoing:
    kernel: Kernel

    def transfer(self, k_per_mm: Floats) -> Floats:
        return 1 / self.kernel.transfer(k_per_mm)


def unexplained_fluence(measured: Dose, beam: Beam, model: BeamModel) -> Fluence:
    """The fluence that `beam` lacks to give the dose that was measured in water, and 0 where none was.

    Starting from the dose keeps every correction of the image. The engine spreads this fluence by the same
    kernel again, so the noise that is sharpened here does not reach the patient's dose.
    """
    whole, known = measured.grid.extended_to(reach_of(beam))
    gy = measured.gy - predict_dose(beam, model, whole).gy[known]
    if measured.masked is not None:
        gy = np.where(measured.masked, 0, gy)
    grid = Grid.covering(measured.grid.box, PIXEL_MM)
    mu = convolve(area_average(gy, measured.grid, grid), grid, _Undoing(model.water.kernel(DEPTH_MM)))
    return Fluence(grid, mu / model.gy_per_fluence_mu)
