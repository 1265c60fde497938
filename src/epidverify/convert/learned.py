"""The learned converters, behind one face."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.convert.converter import Converter
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose, Fluence
from epidverify.core.readings import Readings
from epidverify.core.resample import interpolate
from epidverify.machine.trained import ModelName


@dataclass(frozen=True, eq=False)
class LearnedConverter:
    """A model whose dose comes on the analytic converter's points. What either does not know is masked."""

    model: Converter
    analytic: AnalyticConverter

    @classmethod
    def from_files(
        cls, name: ModelName, files: Mapping[str, bytes], analytic: AnalyticConverter
    ) -> "LearnedConverter":
        from epidverify.convert.mlp import MlpConverter
        from epidverify.convert.paper_unet import PaperUnetConverter
        from epidverify.convert.unet import UnetConverter

        opened: dict[str, Callable[[Mapping[str, bytes], AnalyticConverter], Converter]] = {
            "unet": UnetConverter.from_files,
            "unet-paper": PaperUnetConverter.from_files,
            "mlp": MlpConverter.from_files,
        }
        return cls(opened[name](files, analytic), analytic)

    @property
    def name(self) -> str:
        return self.model.name

    def fluence_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Fluence:
        """The analytic converter's, since the models are trained on dose alone."""
        return self.analytic.fluence_of(cleaned, acquisition)

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        analytic = self.analytic.dose_of(cleaned, acquisition)
        # A model refuses its own output if that overflows, and its message says all.
        with np.errstate(over="ignore", invalid="ignore"):
            own = self.model.dose_of(cleaned, acquisition)
        if own.grid == analytic.grid and own.masked is analytic.masked:
            return own
        masked = ~Readings(analytic, 0.0).within(own.grid)
        if own.masked is not None:
            masked |= interpolate(own.masked.astype(np.float32), own.grid, analytic.grid) > 0.25
        return Dose(
            analytic.grid, interpolate(own.gy, own.grid, analytic.grid), masked if masked.any() else None
        )
