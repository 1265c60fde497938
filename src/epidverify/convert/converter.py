"""What every converter offers."""

from dataclasses import dataclass
from typing import Protocol

from epidverify.convert.cleaning import CleanImage
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose


@dataclass(frozen=True)
class Conversion:
    """The dose is in the panel's frame: the panel's offset is applied after matching."""

    dose: Dose
    repaired_pixels: int
    masked_pixels: int


class Converter(Protocol):
    @property
    def name(self) -> str: ...

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose: ...
