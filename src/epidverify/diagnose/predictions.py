"""Doses of trial deliveries on the coarse grid. The same ones are asked for again, so they are kept."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache

from epidverify.core.arrays import Floats, read_only
from epidverify.core.filtering import convolve
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.predict.fluence import primary_fluence, scattered_fluence

# Enough to keep the coarse grid from aliasing, and far less than the narrowest leaf.
BLUR_MM = 0.8
_MOST_KEPT = 128


@dataclass(frozen=True)
class _Movements:
    """A beam that equals any other with the same movements."""

    beam: Beam = field(compare=False)
    digest: bytes

    @classmethod
    def of(cls, beam: Beam) -> "_Movements":
        leaves = (mm for each in beam.layers for mm in (each.boundaries_mm, each.bank1_mm, each.bank2_mm))
        angles = (beam.gantry_deg, beam.collimator_deg)
        tracks = (beam.cumulative_mu, *angles, beam.jaws_x_mm, beam.jaws_y_mm, *leaves)
        content = b"".join(track.tobytes() for track in tracks if track is not None)
        return cls(beam, hashlib.sha256(content).digest())


def _dose(delivery: _Movements, model: BeamModel, grid: Grid, is_primary: bool) -> Floats:
    beam = delivery.beam
    fluence = (
        primary_fluence(beam, model, grid, BLUR_MM) if is_primary else scattered_fluence(beam, model, grid)
    )
    gy = convolve(fluence.mu, grid, model.water.kernel(DEPTH_MM)) * model.gy_per_fluence_mu
    return read_only(gy, gy.dtype)


class Predictions:
    """For variants of one planned beam."""

    def __init__(self) -> None:
        self._dose = lru_cache(_MOST_KEPT)(_dose)

    def primary_gy(self, beam: Beam, model: BeamModel, grid: Grid) -> Floats:
        return self._dose(_Movements.of(beam), model, grid, True)

    def scatter_gy(self, beam: Beam, model: BeamModel, grid: Grid) -> Floats:
        return self._dose(_Movements.of(beam), model, grid, False)
