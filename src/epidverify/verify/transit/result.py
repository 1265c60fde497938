"""What a fraction's images showed. docs/result.md describes the fields."""

from datetime import datetime
from typing import Literal

from epidverify.core.criteria import Record
from epidverify.diagnose.changes import Change, IsocentreDose
from epidverify.patient.prediction import NO_CT
from epidverify.verify.result import BeamResult, HashedFile, ImageFile, PlanResult
from epidverify.verify.verdict import decide

IS_BASELINE, PREDICTION_LOST = "is_baseline", "prediction_lost"
Basis = Literal["baseline", "prediction"]


class BaselineUsed(Record):
    """`passed` is true where the baseline itself agreed with the prediction."""

    fraction: int
    images: tuple[ImageFile, ...]
    chosen_by_user: bool
    transmission: float
    passed: bool


class PredictionUsed(Record):
    """`key` is the hash of all that the prediction rests on. The rest is as in its `PredictionFacts`."""

    key: str
    files: tuple[HashedFile, ...]
    standing: str
    network_share: float
    couch: str
    doubts: tuple[str, ...]
    notes: tuple[str, ...]


def has_ct(prediction: PredictionUsed | None) -> bool:
    return prediction is not None and NO_CT not in prediction.doubts


class FractionBeam(BeamResult):
    """All that one beam gave in one fraction: its images are added.

    `transmission` is their dose over the bare panel's. `can_be_baseline` says that nothing is known against
    them, and `is_baseline` that other fractions are held against them.
    """

    findings: tuple[Change, ...] = ()
    compared_with: Basis | None = None
    is_baseline: bool = False
    can_be_baseline: bool = False
    baseline: BaselineUsed | None = None
    prediction: PredictionUsed | None = None
    transmission: float | None = None
    isocentre_dose: IsocentreDose | None = None


class CourseDrift(Record):
    """The dose behind the patient has moved steadily by `percent` since `from_fraction`."""

    percent: float
    from_fraction: int
    text: str


class FractionResult(PlanResult):
    """One fraction of one plan. It is no check before treatment, and cannot be read as one.

    `fraction` counts the plan's sessions among the files from 1, in order of time. `images` are all that
    were taken for this fraction's, matched or not. `is_baseline` is true if any of its beams is one.
    """

    kind: Literal["fraction"] = "fraction"
    beams: tuple[FractionBeam, ...] = ()
    compared_with: Basis | None = None  # type: ignore[assignment]
    fraction: int | None = None
    planned_fractions: int | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    images: tuple[ImageFile, ...] = ()
    is_baseline: bool = False
    dose_ratio: float | None = None
    isocentre_dose: IsocentreDose | None = None
    drift: CourseDrift | None = None

    @property
    def needs_a_look(self) -> bool:
        """Whether it is held for anything but being the baseline."""
        return bool(decide(check for check in self.checks if check.code != IS_BASELINE)[1])
