"""A beam in the patient: the gantry frame in DICOM patient coordinates, and an arc as a few directions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.beams import at_moments
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam

# Planning systems calculate arcs in steps of 2° to 4°.
SECTOR_DEG = 4.0
# The couch's X (to the right, facing the gantry), Y (toward the gantry) and Z (up), in the patient's axes.
_COUCH_AXES = {
    "HFS": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "HFP": ((-1, 0, 0), (0, 0, 1), (0, 1, 0)),
    "FFS": ((-1, 0, 0), (0, 0, -1), (0, -1, 0)),
    "FFP": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "HFDR": ((0, 1, 0), (0, 0, 1), (1, 0, 0)),
    "HFDL": ((0, -1, 0), (0, 0, 1), (-1, 0, 0)),
    "FFDR": ((0, -1, 0), (0, 0, -1), (1, 0, 0)),
    "FFDL": ((0, 1, 0), (0, 0, -1), (-1, 0, 0)),
}


@dataclass(frozen=True, eq=False)
class BeamView:
    """The rows of `axes` are the gantry frame's x and y, and the direction in which the beam travels."""

    source_mm: Floats
    axes: Floats
    sad_mm: float

    @classmethod
    def of(cls, beam: Beam, gantry_deg: float) -> "BeamView":
        """IEC 61217: the couch turns counter-clockwise seen from above, and the gantry toward +X."""
        isocentre_mm, couch_deg, _ = placement_of(beam)
        gantry, couch = math.radians(gantry_deg), math.radians(couch_deg)
        in_room = np.array(
            [[math.cos(gantry), 0, -math.sin(gantry)], [0, 1, 0], [-math.sin(gantry), 0, -math.cos(gantry)]]
        )
        couch_in_room = np.array(
            [[math.cos(couch), math.sin(couch), 0], [-math.sin(couch), math.cos(couch), 0], [0, 0, 1]]
        )
        axes = in_room @ couch_in_room.T @ couch_axes(beam)
        return cls(np.array(isocentre_mm) - beam.sad_mm * axes[2], axes, beam.sad_mm)

    def seen(self, points_mm: Floats) -> Floats:
        """Rows of (x, y) scaled to the isocentre, and of the distance from the source along the axis."""
        seen_mm: Floats = (points_mm - self.source_mm) @ self.axes.T
        seen_mm[:, :2] *= self.sad_mm / np.maximum(seen_mm[:, 2:], 1)
        return seen_mm


def couch_axes(beam: Beam) -> Floats:
    """Rows of the couch's directions in the patient: across it, along it and up."""
    return np.array(_COUCH_AXES[placement_of(beam)[2]], float)


def placement_of(beam: Beam) -> tuple[tuple[float, float, float], float, str]:
    """The isocentre, the couch angle and the patient's position, none of which is ever assumed."""
    if beam.isocentre_mm is None or beam.couch_deg is None:
        what = "isocentre" if beam.isocentre_mm is None else "couch angle"
        raise InputError(f"beam {beam.number} has no single {what}, so it cannot be placed in the patient")
    if beam.patient_position not in _COUCH_AXES:
        raise InputError(
            f"the patient's position for beam {beam.number} is {beam.patient_position or 'not stated'}: "
            f"export the plan with one of {', '.join(_COUCH_AXES)}"
        )
    return beam.isocentre_mm, beam.couch_deg, beam.patient_position


def sectors_of(beam: Beam, sector_deg: float = SECTOR_DEG) -> Iterator[tuple[float, Beam]]:
    """The parts of a beam between multiples of `sector_deg`, each with the middle of its sector.

    A beam with a still gantry is one part, at its own angle.
    """
    if not beam.is_arc:
        yield float(beam.gantry_deg[0] % 360), beam
        return
    places = beam.gantry_deg / sector_deg
    cuts = [
        step + (line - first) / (last - first)
        for step, (first, last) in enumerate(pairwise(places))
        for line in range(math.floor(min(first, last)) + 1, math.ceil(max(first, last)))
    ]
    moments = np.unique(np.r_[np.arange(len(places)), cuts].round(9))
    sectors = np.floor(np.interp((moments[:-1] + moments[1:]) / 2, np.arange(len(places)), places))
    mu = np.interp(moments, np.arange(len(places)), beam.cumulative_mu)
    for first, stop in pairwise([0, *(np.flatnonzero(np.diff(sectors)) + 1), len(sectors)]):
        if mu[stop] - mu[first] > 1e-9 * beam.meterset_mu:
            yield (
                float((sectors[first] + 0.5) * sector_deg % 360),
                at_moments(beam, moments[first : stop + 1]),
            )


def mean_gantry_deg(parts: Sequence[Beam]) -> float:
    """Weighted by MU. The parts lie within one sector, though perhaps a turn apart."""
    angles = np.radians([part.mean_over_mu(part.gantry_deg) for part in parts])
    return float(np.degrees(np.angle(np.exp(1j * angles) @ [part.meterset_mu for part in parts])))
