"""The network with its True Dose Modulation, and their loss."""

import numpy as np
import torch
from torch import Tensor, nn

from epidverify.convert.unet import MODULATION_GRID
from epidverify.learn.unet.network import Corrector
from epidverify.learn.unet.samples import Sample

_GAIN_SCALE = 0.01
_ROUGHNESS_COST, _GAIN_COST = 0.1, 0.01
# Under this gamma the loss turns from absolute to squared.
_SMOOTH_GAMMA = 0.1
_FAULTY_SHARE = 0.5


class Model(nn.Module):
    def __init__(self, corrector: Corrector) -> None:
        super().__init__()
        self.corrector, self.modulation = corrector, nn.Parameter(torch.zeros(MODULATION_GRID.shape))

    @property
    def gains(self) -> Tensor:
        return 1 + _GAIN_SCALE * self.modulation

    def loss(self, sample: Sample, random: np.random.Generator) -> Tensor:
        """About the mean gamma. Where an edge lies varies from day to day, so steep places count little."""
        shown = sample.dose
        if len(sample.faults) and random.random() < _FAULTY_SHARE:
            shown = shown + random.uniform(-1, 1) * sample.faults[random.integers(len(sample.faults))]
        # Mirrored at random, the network cannot learn a shift.
        axes = [axis for axis in (0, 1) if random.random() < 0.5]
        correction = self.corrector(shown.flip(axes)[None, None])[0, 0].flip(axes)
        along_y, along_x = sample.from_nodes
        dose = (sample.dose + correction) * (along_y @ self.gains @ along_x.T)
        if sample.to_detectors:
            dose = sample.to_detectors[0] @ dose @ sample.to_detectors[1].T
        excess = dose - sample.target
        gamma = excess * torch.where(excess > 0, *sample.per_gamma)
        smooth = nn.functional.smooth_l1_loss(
            gamma, torch.zeros_like(gamma), reduction="none", beta=_SMOOTH_GAMMA
        )
        return (smooth * sample.weights).sum() + self._penalty()

    def _penalty(self) -> Tensor:
        """Gains stay smooth, and return to 1 where no field has been."""
        roughness = self.modulation.diff(dim=0).square().mean() + self.modulation.diff(dim=1).square().mean()
        return _ROUGHNESS_COST * roughness + _GAIN_COST * self.modulation.square().mean()
