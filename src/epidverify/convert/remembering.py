"""An analytic converter for work that asks it about the same image more than once."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose


@dataclass(frozen=True)
class RememberingConverter(AnalyticConverter):
    """It keeps each dose for as long as its image lives."""

    _doses: WeakKeyDictionary[CleanImage, Dose] = field(default_factory=WeakKeyDictionary, compare=False)

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        if cleaned not in self._doses:
            self._doses[cleaned] = super().dose_of(cleaned, acquisition)
        return self._doses[cleaned]
