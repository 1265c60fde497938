"""What every model is trained on, and what its training gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from epidverify.convert.cleaning import CleanImage
from epidverify.core.image import Acquisition
from epidverify.core.openings import open_rectangle
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress, silent
from epidverify.core.readings import Readings
from epidverify.machine.trained import Epoch


@dataclass(frozen=True, eq=False)
class Example:
    """An image and the dose that it should convert to, both in the panel's frame.

    Examples of one `plan` stay on one side of every split. The field appears `offset_mm` from its true
    place. `beam` is for making faults and finding open fields: no model may take it as input. `sag_mm2`
    is the variance of the panel's position. `in_commissioning` says that the machine was fitted to this image
    or to its plan.
    """

    name: str
    plan: str
    beam: Beam
    image: CleanImage
    acquisition: Acquisition
    offset_mm: tuple[float, float]
    target: Readings
    sag_mm2: tuple[float, float] = (0.0, 0.0)
    in_commissioning: bool = False

    def in_gantry_frame(self, dose: Dose) -> Dose:
        return dose.shifted(-self.offset_mm[0], -self.offset_mm[1])

    @property
    def square_mm(self) -> float | None:
        """The side of an open square on the beam axis."""
        if (box := open_rectangle(self.beam)) is None:
            return None
        halves_mm = (-box.x_min_mm, box.x_max_mm, -box.y_min_mm, box.y_max_mm)
        return sum(halves_mm) / 2 if max(halves_mm) - min(halves_mm) < 1 else None


def modulated_beams(examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if open_rectangle(example.beam) is None]


@dataclass(frozen=True)
class TrainingRun:
    """None leaves a choice to the model. Training resumes from what it left in `checkpoints`."""

    seed: int = 0
    spacing_mm: float | None = None
    most_epochs: int | None = None
    folds: int | None = None
    checkpoints: Path | None = None
    progress: Progress = silent


@dataclass(frozen=True)
class Fitted:
    """`files`, by name, are all that the model's converter needs. `notes` go on its card."""

    files: Mapping[str, bytes]
    history: tuple[Epoch, ...] = ()
    notes: tuple[str, ...] = ()
