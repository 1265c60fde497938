"""What every converter offers."""

from typing import Protocol

import numpy as np

from epidverify.convert.cleaning import CleanImage
from epidverify.core.arrays import Floats
from epidverify.core.errors import MachineError
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose

# Far above any beam's dose, and far below what overflows in the sums that follow.
_MOST_GY = 1e6


class Converter(Protocol):
    @property
    def name(self) -> str: ...

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        """In the panel's frame: the panel's offset is applied after matching."""


def checked_gy(gy: Floats, model: str) -> Floats:
    """A trained model's output, which is refused if it holds NaN or an absurd value."""
    if not (np.abs(gy) < _MOST_GY).all():
        raise MachineError(
            f"{model} gave values that are no dose (NaN, or beyond any beam's): train it again with another "
            "seed, or use the analytic converter"
        )
    return gy
