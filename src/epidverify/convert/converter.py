"""What every converter offers."""

from dataclasses import dataclass
from typing import Protocol

from epidverify.core.image import PortalImage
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

    def convert(self, image: PortalImage) -> Conversion: ...
