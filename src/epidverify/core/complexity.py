"""The modulation complexity score: 1 for an open rectangle, and nearer 0 the more a beam is modulated.

McNiven, Sharpe and Purdie, Med Phys 37:505 (2010), in the form of Masi et al., Med Phys 40:071718 (2013),
which averages each factor over the two ends of a step and so equals McNiven's for step-and-shoot.
As published, every leaf pair counts once, whatever its width.
"""

from collections.abc import Iterable

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.openings import ROUNDING_MM, strip_openings
from epidverify.core.plan import Beam


def _bank_variability(positions_mm: Floats) -> float:
    """One bank's factor of the leaf sequence variability, from its open leaves in order."""
    range_mm = np.ptp(positions_mm)
    return 1.0 if range_mm <= ROUNDING_MM else float(1 - np.abs(np.diff(positions_mm)).mean() / range_mm)


def modulation_complexity(beam: Beam) -> float | None:
    """None for a beam that has no MLC, or whose leaves never open."""
    if not beam.layers:
        return None
    _, low_mm, high_mm, is_open = strip_openings(beam)
    delivers = beam.step_mu > 0
    is_open &= (np.append(delivers, False) | np.append(False, delivers))[:, None]
    if not is_open.any():
        return None
    widest_mm = np.where(is_open, high_mm, -np.inf).max(axis=0) - np.where(is_open, low_mm, np.inf).min(
        axis=0
    )
    area = np.where(is_open, high_mm - low_mm, 0).sum(axis=1) / widest_mm[is_open.any(axis=0)].sum()
    has_shape = is_open.any(axis=1).astype(float)
    sequence = np.zeros(len(area))
    for point in np.flatnonzero(has_shape):
        leaves = is_open[point]
        sequence[point] = _bank_variability(low_mm[point, leaves]) * _bank_variability(high_mm[point, leaves])
    # A closed control point has no leaf sequence, so its step takes that of the other end.
    step_sequence = (sequence[:-1] + sequence[1:]) / np.maximum(has_shape[:-1] + has_shape[1:], 1)
    return float(np.average((area[:-1] + area[1:]) / 2 * step_sequence, weights=beam.step_mu))


def plan_complexity(beams: Iterable[Beam]) -> float | None:
    """The mean, weighted by MU, over the beams that have a score."""
    scored = [
        (score, beam.meterset_mu) for beam in beams if (score := modulation_complexity(beam)) is not None
    ]
    if not scored:
        return None
    scores, mu = zip(*scored, strict=True)
    return float(np.average(scores, weights=mu))
