"""Examples as the network sees them: cropped, filled and normalised."""

from dataclasses import dataclass

import numpy as np
import torch

from epidverify.convert.paper_unet import PaperSettings
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.resample import area_average, interpolate
from epidverify.learn.examples import Example
from epidverify.machine.panel import PanelModel

_DENSE_MM = 1.0


@dataclass(frozen=True, eq=False)
class PaperSample:
    """`target` and `known` are on the network's pixels, or at the detectors that `averaging` leads to."""

    image: torch.Tensor
    target: torch.Tensor
    known: torch.Tensor
    averaging: tuple[torch.Tensor, torch.Tensor] | None = None

    def squared_error(self, output: torch.Tensor) -> torch.Tensor:
        if self.averaging:
            output = self.averaging[0] @ output @ self.averaging[1].T
        return ((output - self.target).square() * self.known).sum() / self.known.sum()


def sample_of(
    example: Example, settings: PaperSettings, panel: PanelModel, device: torch.device
) -> PaperSample:
    def tensor(values: Floats) -> torch.Tensor:
        return torch.from_numpy(np.array(values, np.float32)).to(device)

    frame, target = settings.frame, example.target
    signal = frame.cropped_signal(example.image, example.acquisition, panel)
    part = signal.grid
    unmeasured = (
        np.zeros(part.shape, np.float32) if signal.masked is None else signal.masked.astype(np.float32)
    )
    averaging = None
    if is_dense(target, part):
        dose = resampled(target.dose, part)
        known = frame.filled(np.where(np.asarray(dose.masked), 0, 1 - unmeasured), part) > 0
        target_gy = frame.filled(dose.gy, part)
    else:
        known = target.within(part) & (target.read(unmeasured, part) < 0.01)
        along_y, along_x = target.averaging(frame.grid)
        target_gy, averaging = target.dose.gy, (tensor(along_y.toarray()), tensor(along_x.toarray()))
    if not known.any():
        raise InputError(f"{example.name}: none of its dose lies on the panel")
    image = tensor(frame.filled(signal.values / settings.unit_signal, part))
    return PaperSample(
        image, tensor(target_gy / settings.unit_gy), torch.from_numpy(known).to(device), averaging
    )


def is_dense(target: Readings, grid: Grid) -> bool:
    """Whether its detectors are small and leave no gaps, so that it can be resampled onto `grid`."""
    pitch_mm = max(target.dose.grid.dx_mm, target.dose.grid.dy_mm)
    return pitch_mm <= 1.01 * target.detector_mm and target.detector_mm <= max(_DENSE_MM, grid.dx_mm)


def resampled(dose: Dose, grid: Grid) -> Dose:
    """Masked where `dose` does not fill a pixel."""
    known = np.ones(dose.grid.shape, np.float32) if dose.masked is None else (~dose.masked).astype(np.float32)
    resample = interpolate if grid.dx_mm < dose.grid.dx_mm else area_average
    return Dose(grid, resample(dose.gy, dose.grid, grid), area_average(known, dose.grid, grid) < 0.999)
