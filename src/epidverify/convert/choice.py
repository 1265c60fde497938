"""Which converter an image gets: the one asked for, or the machine's default, or else the analytic one."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from epidverify.convert.cleaning import CleanImage
from epidverify.convert.learned import LearnedConverter
from epidverify.convert.remembering import RememberingConverter
from epidverify.convert.validity import disagreement, outside
from epidverify.core.errors import MachineError
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.machine.machine import Machine
from epidverify.machine.models import StoredModel, load_models
from epidverify.machine.trained import MODEL_NAMES, Disagreement, commissioning_sha256

ANALYTIC = "analytic"


@dataclass(frozen=True, eq=False)
class Conversion:
    """Both doses are on one grid, in the panel's frame. Without a `model`, they are the same.

    `note` says why a model was passed over.
    """

    dose: Dose
    analytic: Dose
    model: StoredModel | None = None
    note: str | None = None

    @property
    def converter(self) -> str:
        return self.model.record.name if self.model else ANALYTIC

    @cached_property
    def disagreement(self) -> Disagreement:
        return disagreement(self.dose, self.analytic)


@dataclass(frozen=True, eq=False)
class _Chosen:
    analytic: RememberingConverter
    learned: tuple[StoredModel, LearnedConverter] | None = None
    note: str | None = None


@dataclass(frozen=True, eq=False)
class Converters:
    """Without the machine's `folder`, there is only the analytic one. `asked` is the user's choice."""

    folder: Path | None = None
    asked: str | None = None
    _chosen: dict[BeamQuality, _Chosen] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.asked not in (None, ANALYTIC, *MODEL_NAMES):
            raise MachineError(
                f"there is no converter '{self.asked}': choose from {', '.join((ANALYTIC, *MODEL_NAMES))}"
            )

    def __reduce__(self) -> tuple[type["Converters"], tuple[Path | None, str | None]]:
        """Another process opens the networks for itself."""
        return Converters, (self.folder, self.asked)

    def convert(
        self, machine: Machine, quality: BeamQuality, cleaned: CleanImage, facts: Acquisition
    ) -> Conversion:
        """Refuses an image from a panel or a distance that was not commissioned."""
        panel = machine.calibration(quality, facts).panel
        if quality not in self._chosen:
            analytic = RememberingConverter(machine.qualities[str(quality)].beam, panel)
            self._chosen[quality] = self._choose(machine, quality, analytic)
        chosen = self._chosen[quality]
        dose = chosen.analytic.dose_of(cleaned, facts)
        if chosen.learned is None:
            return Conversion(dose, dose, note=chosen.note)
        model, converter = chosen.learned
        cause = outside(model.record.valid, dose, facts)
        if model.record.simulated and not facts.simulated:
            cause = "the image is real, and it was trained on simulated ones"
        if cause:
            return Conversion(
                dose, dose, note=f"the analytic converter took the place of {converter.name}: {cause}"
            )
        return Conversion(converter.dose_of(cleaned, facts), dose, model)

    def _choose(self, machine: Machine, quality: BeamQuality, analytic: RememberingConverter) -> _Chosen:
        if self.asked == ANALYTIC:
            return _Chosen(analytic)
        stored = load_models(self.folder, quality, self.asked) if self.folder else []
        if self.asked and not stored:
            raise MachineError(
                f"the machine has no converter '{self.asked}' for {quality}: run `train --model {self.asked}`"
            )
        wanted = [model for model in stored if self.asked or model.record.may_be_default]
        if not wanted:
            return _Chosen(analytic)
        model = max(wanted, key=lambda model: model.record.trained_at)
        if model.record.commissioning_sha256 != commissioning_sha256(machine.qualities[str(quality)]):
            stale = f"{model.record.name} was trained for another commissioning of {quality}: train it again"
            if self.asked:
                raise MachineError(stale)
            return _Chosen(analytic, note=f"the analytic converter was used, as {stale}")
        return _Chosen(
            analytic, (model, LearnedConverter.from_files(model.record.name, model.files, analytic))
        )
