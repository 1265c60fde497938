"""What every converter offers."""

from typing import Protocol

from epidverify.convert.cleaning import CleanImage
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose


class Converter(Protocol):
    @property
    def name(self) -> str: ...

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        """In the panel's frame: the panel's offset is applied after matching."""
