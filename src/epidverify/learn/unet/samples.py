"""An example as the tensors that one training step needs."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.unet import MODULATION_GRID, Region
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.resample import interpolate
from epidverify.diagnose.causes import GAP, JAWS, OFFSET, Cause, delivered
from epidverify.learn.examples import Example
from epidverify.learn.scoring import CRITERIA
from epidverify.machine.beam import BeamModel
from epidverify.predict.dose import predict_dose

_SLOPE_REACH_MM = 1.0
_FAULTS = 2
_FAULT_SIGMA_MM = 0.7
# Gamma ignores dose under its threshold, but unplanned dose is looked for there.
_LOW_DOSE_WEIGHT = 0.2

Separable = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Sample:
    """Doses are shares of the analytic maximum. `per_gamma` turns an excess, or a lack, into gamma.

    `faults` holds predicted changes of the dose. `to_detectors` is None where the target is as fine as the
    dose. `from_nodes` interpolates the gains.
    """

    dose: Tensor
    faults: Tensor
    target: Tensor
    per_gamma: Tensor
    weights: Tensor
    to_detectors: Separable | None
    from_nodes: Separable


def sample_of(example: Example, analytic: AnalyticConverter, seed: int, device: torch.device) -> Sample:
    whole = analytic.dose_of(example.image, example.acquisition)
    region, peak_gy = Region.around_field(whole.gy), float(whole.gy.max())
    grid, dose = region.grid_in(whole.grid), region.cut(whole.gy) / peak_gy
    unknown = (
        np.zeros(whole.grid.shape, np.float32) if whole.masked is None else whole.masked.astype(np.float32)
    )

    is_fine = example.target.detector_mm <= 1.5 * grid.dx_mm
    target = _onto(example.target, grid) if is_fine else example.target
    counted = target.within(grid) & target.within(whole.grid)
    counted &= target.read(region.cut(unknown), grid) < 0.01
    if not counted.any():
        raise InputError(
            f"{example.name}: none of its target's points lies in the field that the image shows"
        )
    in_field = target.read(dose, grid) > CRITERIA.threshold_percent / 100
    inside, outside = counted & in_field, counted & ~in_field
    weights = inside / max(inside.sum(), 1) + _LOW_DOSE_WEIGHT * outside / max(outside.sum(), 1)
    slopes = np.stack([target.read(slope, grid) for slope in _slopes_per_mm(dose, grid.dx_mm)])
    tolerances = np.hypot(CRITERIA.dose_percent / 100, CRITERIA.distance_mm * slopes)

    def tensor(values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    along_y, along_x = target.averaging(grid)
    gantry_frame = grid.shifted(-example.offset_mm[0], -example.offset_mm[1])
    return Sample(
        dose=tensor(dose),
        faults=tensor(_faults(example.beam, analytic.beam, gantry_frame, seed) / peak_gy),
        target=tensor(target.dose.gy / peak_gy),
        per_gamma=tensor(1 / tolerances),
        weights=tensor(weights / weights.sum()),
        to_detectors=None if is_fine else (tensor(along_y.toarray()), tensor(along_x.toarray())),
        from_nodes=(
            tensor(_hats(MODULATION_GRID.y_mm, grid.y_mm)),
            tensor(_hats(MODULATION_GRID.x_mm, grid.x_mm)),
        ),
    )


def _slopes_per_mm(dose: Floats, spacing_mm: float) -> tuple[Floats, Floats]:
    """The steepest way down, and up. On a ridge, distance forgives a high dose but not a low one."""
    size = 2 * round(_SLOPE_REACH_MM / spacing_mm) + 1
    down, up = dose - ndimage.minimum_filter(dose, size), ndimage.maximum_filter(dose, size) - dose
    return down / _SLOPE_REACH_MM, up / _SLOPE_REACH_MM


def _onto(target: Readings, grid: Grid) -> Readings:
    own = target.dose
    masked = ~Readings(Dose(grid, np.zeros(grid.shape)), grid.dx_mm).within(own.grid)
    if own.masked is not None:
        masked |= interpolate(own.masked.astype(np.float32), own.grid, grid) > 0.01
    return Readings(Dose(grid, interpolate(own.gy, own.grid, grid), masked), grid.dx_mm)


def _hats(nodes_mm: Floats, points_mm: Floats) -> Floats:
    return np.column_stack([np.interp(points_mm, nodes_mm, node) for node in np.eye(len(nodes_mm))])


def _faults(beam: Beam, model: BeamModel, grid: Grid, seed: int) -> Floats:
    """Added to both sides of a pair, these teach the network to pass errors on and not to mend them."""
    random = np.random.default_rng(seed)
    causes = [GAP, OFFSET, *JAWS] + [
        Cause("leaf", side=side, index=pair, layer=index)
        for index, layer in enumerate(beam.layers)
        for side in (0, 1)
        for pair in range(layer.pairs)
    ]
    planned = predict_dose(beam, model, grid).gy
    faulty = []
    for share in np.geomspace(1, 0.2, _FAULTS):
        sizes_mm = random.normal(0, _FAULT_SIGMA_MM, len(causes)) * (random.random(len(causes)) < share)
        faulty.append(predict_dose(delivered(beam, dict(zip(causes, sizes_mm, strict=True))), model, grid).gy)
    changes: Floats = np.stack(faulty) - planned
    # On a narrow fence, such errors would be a different beam and not a faulty one.
    excess = np.abs(changes).max(axis=(1, 2), keepdims=True) / (0.3 * planned.max())
    scaled: Floats = changes / np.maximum(excess, 1)
    return scaled
