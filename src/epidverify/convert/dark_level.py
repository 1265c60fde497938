"""The read-out offset that all blocks share, which the steps between them cannot show."""

import numpy as np

from epidverify.convert.cleaning import CleanImage
from epidverify.convert.deconvolution import InverseKernel, filtered
from epidverify.core.image import Acquisition
from epidverify.machine.panel import PanelModel

_COARSE_MM = 4.0


def dark_level(cleaned: CleanImage, panel: PanelModel, acquisition: Acquisition) -> float:
    """The signal that is left in the darkest places once the panel's own glare is taken out.

    Real scatter also lights those places. So the level is held where some blocks have not drifted at all,
    and a steady panel loses no signal.
    """
    low, high = cleaned.bands
    if low == high:
        return 0.0
    signal, inverse = cleaned.rebinned(_COARSE_MM), InverseKernel(panel.kernel(acquisition))
    per_signal = 1 / panel.response(signal.grid, acquisition, cleaned.signal.grid)
    levels = filtered(signal.values * per_signal, signal.grid, inverse) / filtered(
        per_signal, signal.grid, inverse
    )
    return float(np.clip(np.quantile(levels, 0.05), -high, -low))
