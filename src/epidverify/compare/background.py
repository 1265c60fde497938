"""An even background that the panel adds to a whole image, found where the beam is shielded.

The panel's dark level drifts during a long beam. The converter finds the part that differs between read-out
blocks, but only the plan can tell a level that all blocks share from scattered radiation.
"""

import numpy as np

from epidverify.core.planes import Dose

# The shielded places are the quarter of the panel with the least planned dose, if that is under this share.
_SHIELDED_QUANTILE, _SHIELDED_SHARE = 0.25, 0.08
# A background lies everywhere, so it is what all but this share of the shielded places exceed.
_FEW = 0.1
# The model of scatter errs by up to 0.4 % of the maximum there, on real and simulated images alike.
_MODEL_SHARE = 0.005
# Every fourth row and column still gives a quantile thousands of values.
_STRIDE = 4


def background_gy(predicted: Dose, measured: Dose, most_gy: float) -> float:
    """What to subtract from the measured dose, whose points must be among the predicted ones.

    It is mostly 0. A level over `most_gy` is radiation, and stays.
    """
    sparse, peak_gy = (slice(None, None, _STRIDE),) * 2, float(predicted.gy.max())
    planned, gy = predicted.gy[predicted.grid.place_of(measured.grid)][sparse], measured.gy[sparse]
    if measured.masked is not None:
        planned, gy = planned[~measured.masked[sparse]], gy[~measured.masked[sparse]]
    if (
        not planned.size
        or (highest_gy := np.quantile(planned, _SHIELDED_QUANTILE)) > _SHIELDED_SHARE * peak_gy
    ):
        return 0.0
    low_gy, high_gy = np.quantile((gy - planned)[planned <= highest_gy], (_FEW, 1 - _FEW))
    level_gy = max(low_gy - _MODEL_SHARE * peak_gy, 0) + min(high_gy + _MODEL_SHARE * peak_gy, 0)
    return float(level_gy) if abs(level_gy) <= most_gy else 0.0
