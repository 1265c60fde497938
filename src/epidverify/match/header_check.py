"""An image's header against the plan, where the header can be trusted.

The gantry angle never counts: QA beams are often delivered at another, and an arc's image has only its last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Objection, Tolerances, Verdict
from epidverify.core.image import Acquisition
from epidverify.core.plan import Beam

MU_TOLERANCE_PERCENT = 1.0
MU_TOLERANCE = 1.0
# A difference typed as exactly the tolerance counts, whichever way binary rounds it.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class HeaderCheck:
    """`checked` names what the headers allowed to be compared."""

    checked: tuple[str, ...]
    objections: tuple[Objection, ...]


def check_headers(
    beam: Beam, positions: Sequence[Sequence[Acquisition]], tolerances: Tolerances
) -> HeaderCheck:
    """`positions` holds, for each place of the panel, the parts that make up the beam."""
    outcomes = [outcome for parts in positions for outcome in _compared(beam, parts, tolerances)]
    return HeaderCheck(
        tuple(dict.fromkeys(what for what, _ in outcomes)),
        tuple(Objection(Verdict.REVIEW, f"the image's header has {fault}") for _, fault in outcomes if fault),
    )


def _compared(
    beam: Beam, parts: Sequence[Acquisition], tolerances: Tolerances
) -> Iterator[tuple[str, str | None]]:
    if all(part.meterset_trusted and part.meterset_mu is not None for part in parts):
        yield "MU", _meterset_fault(beam.meterset_mu, sum(part.meterset_mu or 0 for part in parts))
    for part in parts:
        for axis, planned_mm, stated_mm in (
            ("X", beam.jaws_x_mm, part.jaws_x_mm),
            ("Y", beam.jaws_y_mm, part.jaws_y_mm),
        ):
            if planned_mm is not None and stated_mm is not None:
                for side in (0, 1):
                    name = f"{axis}{side + 1}"
                    yield "jaws", _jaw_fault(name, planned_mm[:, side], stated_mm[side], tolerances.jaw_mm)
        if part.collimator_deg is not None:
            yield (
                "collimator",
                _collimator_fault(beam.collimator_deg, part.collimator_deg, tolerances.collimator_deg),
            )


def _meterset_fault(planned_mu: float, stated_mu: float) -> str | None:
    if abs(stated_mu - planned_mu) < max(MU_TOLERANCE, planned_mu * MU_TOLERANCE_PERCENT / 100) - _ROUNDING:
        return None
    return f"{stated_mu:.1f} MU, and the plan {planned_mu:.1f} MU"


def _jaw_fault(name: str, planned_mm: Floats, stated_mm: float, tolerance_mm: float) -> str | None:
    """The header holds one position, which for a moving jaw may be any along its way."""
    low_mm, high_mm = float(planned_mm.min()), float(planned_mm.max())
    if max(low_mm - stated_mm, stated_mm - high_mm) < tolerance_mm - _ROUNDING:
        return None
    planned = f"at {low_mm:.1f}" if high_mm - low_mm < 0.1 else f"between {low_mm:.1f} and {high_mm:.1f}"
    return f"the {name} jaw at {stated_mm:.1f} mm, and the plan {planned} mm"


def _collimator_fault(planned_deg: Floats, stated_deg: float, tolerance_deg: float) -> str | None:
    low_deg, high_deg = float(planned_deg.min()), float(planned_deg.max())
    from_middle_deg = abs((stated_deg - (low_deg + high_deg) / 2 + 180) % 360 - 180)
    if from_middle_deg - (high_deg - low_deg) / 2 < tolerance_deg - _ROUNDING:
        return None
    planned = f"at {low_deg % 360:.1f}°"
    if np.ptp(planned_deg) >= 0.1:
        planned = f"between {low_deg % 360:.1f}° and {high_deg % 360:.1f}°"
    return f"the collimator at {stated_deg:.1f}°, and the plan {planned}"
