"""What a sagging panel does to the image of an arc.

The measured dose is corrected for the panel's mean offset. But each aperture is recorded where the panel
stood at its own gantry angle, and that can pass for leaves that are out of place.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats
from epidverify.core.beams import at_moments
from epidverify.core.plan import Beam
from epidverify.machine.offset import PanelOffset, harmonics

_STEP_DEG = 15.0
_FIRST_HARMONICS = slice(1, 3)
_UNCERTAIN_MM = 0.1
_SLOPE = np.array([1, -8, 0, 8, -1]) / 12


@dataclass(frozen=True, eq=False)
class Smear:
    """`gy` is what the commissioned sag adds to the dose, and each of `doubts` is one sigma of that."""

    gy: Floats | float = 0.0
    doubts: tuple[Floats, ...] = ()


def slope(gy: Floats, axis: int, spacing_mm: float) -> Floats:
    return np.asarray(ndimage.correlate1d(gy, _SLOPE / spacing_mm, axis, mode="nearest"))


def smear_of(beam: Beam, offset: PanelOffset, dose: Callable[[Beam], Floats], spacing_mm: float) -> Smear:
    if not beam.is_arc:
        return Smear()
    planned, beam = dose(beam), _in_short_steps(beam)
    terms = harmonics((beam.gantry_deg[:-1] + beam.gantry_deg[1:]) / 2)[:, _FIRST_HARMONICS]
    terms -= np.average(terms, axis=0, weights=beam.step_mu)
    # Dose is linear in MU, so reweighting the steps gives the dose times each term.
    moments = [
        2
        * (
            dose(replace(beam, cumulative_mu=np.append(0, np.cumsum(beam.step_mu * (1 + term / 2)))))
            - planned
        )
        for term in terms.T
    ]
    gy, doubts = np.zeros_like(planned), []
    for axis, sag_mm in enumerate(np.array([offset.y_mm, offset.x_mm])[:, _FIRST_HARMONICS]):
        for moment, mm in zip(moments, sag_mm, strict=True):
            per_mm = -slope(moment, axis, spacing_mm)
            gy += mm * per_mm
            doubts.append(_UNCERTAIN_MM * per_mm)
        variance = float(np.average((terms @ sag_mm) ** 2, weights=beam.step_mu)) / spacing_mm**2
        gy += variance / 2 * ndimage.correlate1d(planned, [1, -2, 1], axis, mode="nearest")
    return Smear(gy, tuple(doubts))


def _in_short_steps(beam: Beam) -> Beam:
    pieces = np.ceil(np.abs(np.diff(beam.gantry_deg)) / _STEP_DEG).clip(1).astype(int)
    moments = [step + piece / count for step, count in enumerate(pieces) for piece in range(count)]
    return at_moments(beam, np.array([*moments, len(pieces)]))
