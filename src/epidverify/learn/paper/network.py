"""The paper's U-net: four poolings, from eight kernels."""

from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from epidverify.core.arrays import Floats

KERNELS = (8, 16, 32, 64, 128)
STRIDE = 2 ** (len(KERNELS) - 1)


def _block(channels: int, kernels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, kernels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(kernels, kernels, 3, padding=1),
        nn.ReLU(inplace=True),
    )


def _joined(convolution: nn.Conv2d, deep: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
    """The convolution of the up-sampled `deep` beside `skip`, in a way that shortens training by a third.

    A 3×3 kernel on pixels that were doubled is a transposed 4×4 kernel on the pixels as they were.
    """
    on_deep, on_skip = torch.split(convolution.weight, [deep.shape[1], skip.shape[1]], 1)
    padded = functional.pad(on_deep.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    kernel = functional.avg_pool2d(padded, 2, 1, divisor_override=1)
    spread = functional.conv_transpose2d(
        deep, kernel.contiguous(memory_format=torch.channels_last), stride=2, padding=1
    )
    return spread.add_(functional.conv2d(skip, on_skip, convolution.bias, padding=1))


class PaperUnet(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(_block(*sizes) for sizes in pairwise((1, *KERNELS)))
        self.decoder = nn.ModuleList(_block(deep + skip, skip) for deep, skip in pairwise(KERNELS[::-1]))
        self.pointwise = nn.Conv2d(KERNELS[0], 1, 1)
        random = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_uniform_(parameter, generator=random)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for block in self.encoder:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else image))
        features = skips.pop()
        for block in self.decoder:
            skip, (first, *others) = skips.pop(), block.children()
            if self.training:
                features = _joined(cast(nn.Conv2d, first), features, skip)
            else:  # The exported file has the paper's layers as they are.
                features = first(torch.cat([functional.interpolate(features, scale_factor=2.0), skip], 1))
            for layer in others:
                features = layer(features)
        # Half precision would round the dose itself.
        with torch.autocast(features.device.type, enabled=False):
            dose: torch.Tensor = self.pointwise(features.float())
        return dose

    def infer(self, channels: Floats) -> Floats:
        """As `runtime.Network` does, for scoring without an export."""
        image = torch.from_numpy(np.array(channels[None], np.float32)).to(self.pointwise.weight.device)
        with torch.no_grad():
            output: Floats = self(image)[0, 0].cpu().numpy()
        return output
