"""Filtering an image that the panel's edge cuts off."""

from dataclasses import dataclass

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.filtering import Kernel, convolve
from epidverify.core.grid import Grid
from epidverify.machine.panel import PanelKernel


@dataclass(frozen=True)
class InverseKernel:
    """Undoes a panel's kernel. That holds a point, so its transform never falls to 0."""

    panel: PanelKernel

    def transfer(self, k_per_mm: Floats) -> Floats:
        return 1 / self.panel.transfer(k_per_mm)


def filtered(spread: Floats, grid: Grid, kernel: Kernel) -> Floats:
    """Past the panel's edge the signal is taken to fade, rather than to stop, which would ring."""
    wide, inner = grid.extended_to(grid.box.grown(30))
    fade_y, fade_x = (
        np.exp(-(((mm - np.clip(mm, own[0], own[-1])) / 18) ** 2)).astype(np.float32)
        for mm, own in ((wide.y_mm, grid.y_mm), (wide.x_mm, grid.x_mm))
    )
    margins = [(part.start, length - part.stop) for part, length in zip(inner, wide.shape, strict=True)]
    faded = np.pad(spread, margins, "edge")
    faded *= fade_y[:, None]
    faded *= fade_x
    return convolve(faded, wide, kernel, inner)
