"""What is recorded about a learned converter. docs/training.md describes the format."""

import hashlib
from datetime import datetime
from typing import Final, Literal, get_args

from epidverify.core.criteria import Record
from epidverify.machine.machine import QualityModel

FORMAT_VERSION: Final = 2
ModelName = Literal["unet", "unet-paper", "mlp"]
MODEL_NAMES: tuple[ModelName, ...] = get_args(ModelName)
Span = tuple[float, float]


class Epoch(Record):
    """One pass over the training data, or one step of an optimiser that takes all of it at once."""

    stage: str = ""
    learning_rate: float | None = None
    training_loss: float
    validation_loss: float | None = None
    mean_gamma: float | None = None
    pass_rate_percent: float | None = None


class ValidRange(Record):
    """The images that a model may convert. `peak_gy` is absent where dose scales exactly with signal."""

    distance_mm: Span
    panel_x_mm: Span
    panel_y_mm: Span
    field_x_mm: Span
    field_y_mm: Span
    area_cm2: Span
    peak_gy: Span | None = None


class Disagreement(Record):
    """Between a model and the analytic converter, in % of the maximum: over the field, and at its worst."""

    rms_percent: float
    peak_percent: float


class Transfer(Record):
    """How much of one kind of error reached the converted dose, on the held-out beams."""

    error: str
    lowest_percent: float
    highest_percent: float


class Score(Record):
    """At 2 %/2 mm against the target."""

    mean_gamma: float
    pass_rate_percent: float


class TrainedModel(Record):
    """`file_sha256` names the model's files. `accepted` says that errors reach its dose at their size."""

    format_version: Literal[1, 2]
    name: ModelName
    trained_at: datetime
    software_version: str
    seed: int
    commissioning_sha256: str
    targets: Literal["predicted", "supplied"]
    simulated: bool
    accepted: bool
    beats_analytic: bool
    held_out_beams: int
    held_out: Score
    held_out_analytic: Score
    transfers: tuple[Transfer, ...]
    valid: ValidRange
    most_disagreement: Disagreement
    file_sha256: dict[str, str]
    image_sha256: tuple[str, ...]

    @property
    def may_be_default(self) -> bool:
        return self.accepted and self.beats_analytic


def commissioning_sha256(model: QualityModel) -> str:
    """Without defaults, so that it stays the same when a later release adds a field."""
    return hashlib.sha256(
        model.model_dump_json(exclude={"slab_fits"}, exclude_defaults=True).encode()
    ).hexdigest()
