"""The network. It has no biases and only rectifiers, so twice the dose gets exactly twice the correction."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTHS = (16, 16, 24, 24)
# Corrections are a few percent of the dose, and its detail a small part of it: both are brought near 1.
_CORRECTION_SCALE, _DETAIL_SCALE = 0.03, 10.0


def _layer(inputs: int, outputs: int, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=False)
    nn.init.kaiming_normal_(convolution.weight, a=1.0)
    return nn.Sequential(convolution, nn.ReLU())


class Trunk(nn.Module):
    """From dose at 0.5 mm to features at 1 mm, each of which sees about 80 mm around it."""

    def __init__(self) -> None:
        super().__init__()
        steps = list(pairwise(_WIDTHS))
        self.first = _layer(5, _WIDTHS[0])
        self.down = nn.ModuleList(_layer(narrow, wide) for narrow, wide in steps)
        self.bottom = nn.ModuleList(_layer(_WIDTHS[-1], _WIDTHS[-1], dilation) for dilation in (2, 4))
        self.project = nn.ModuleList(nn.Conv2d(wide, narrow, 1, bias=False) for narrow, wide in steps[::-1])
        self.up = nn.ModuleList(_layer(narrow, narrow) for narrow, _ in steps[::-1])

    def forward(self, dose: Tensor) -> Tensor:
        level = functional.avg_pool2d(dose, 2)
        smooth = functional.avg_pool2d(level, 3, stride=1, padding=1, count_include_pad=False)
        detail = _DETAIL_SCALE * (functional.pixel_unshuffle(dose, 2) - smooth)
        features: Tensor = self.first(
            torch.cat([level, detail], 1).contiguous(memory_format=torch.channels_last)
        )
        skipped = []
        for down in self.down:
            skipped.append(features)
            features = down(functional.avg_pool2d(features, 2))
        for bottom in self.bottom:
            features = features + bottom(features)
        for project, up in zip(self.project, self.up, strict=True):
            coarse = functional.interpolate(project(features), scale_factor=2.0, mode="bilinear")
            features = up(coarse + skipped.pop())
        return features


class Corrector(nn.Module):
    """What to add to the analytic dose. A new one adds nothing."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk, self.head = trunk, nn.Conv2d(_WIDTHS[0], 4, 1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, dose: Tensor) -> Tensor:
        return _CORRECTION_SCALE * functional.pixel_shuffle(self.head(self.trunk(dose)), 2)


def new_corrector(seed: int) -> Corrector:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Corrector(Trunk())
