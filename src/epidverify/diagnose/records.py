"""What the fit gives a result: estimates, findings, and the smallest errors that it would have found."""

from typing import Literal

from epidverify.core.criteria import Record

FitFindingKind = Literal[
    "output",
    "leaf_gap",
    "bank",
    "leaf",
    "stuck_leaf",
    "jaw",
    "collimator",
    "shift",
    "dropped_segment",
    "segment_mu",
    "incomplete",
    "leaf_lag",
    "jaw_tracking",
    "unplanned_dose",
    "unexplained",
]
# A fraction's findings add what changed in it. They are no checks, and so have no next step.
FindingKind = Literal[
    FitFindingKind,
    "tissue",
    "patient_shift",
    "output_or_tissue",
    "no_patient",
    "baseline_without_patient",
    "other_field",
    "delivery",
]


class Estimate(Record):
    """Delivered minus planned."""

    value: float
    sigma: float


class Detectable(Record):
    """The smallest error that gamma would have failed, and that the fit would have found.

    None means that no error up to `searched_up_to` would have been.
    """

    gamma: float | None
    fit: float | None
    searched_up_to: float


class Finding(Record):
    """`text` says it in plain words. `place_mm` is marked on the difference map."""

    kind: FindingKind
    value: float
    sigma: float | None
    unit: str
    text: str
    past_tolerance: bool
    leaf_pair: int | None = None
    bank: str | None = None
    place_mm: tuple[float, float] | None = None


def place_text(x_mm: float, y_mm: float) -> str:
    return f"around x = {round(x_mm)}, y = {round(y_mm)} mm"
