"""How much a dose from a file looks like a beam's prediction. Nothing is rescaled or aligned to find out."""

from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.resample import area_average
from epidverify.formats.doses.phantom import mirrored

# A calculated dose is compared in squares of this grid, so that all of them share one sample of a beam.
_COARSE = Grid.centred(200.0, 4.0)
_LIT_SHARE = 0.05
_FEWEST_POINTS = 3
_MIRRORS = {"mirrored left to right": (-1, 1), "mirrored gun to target": (1, -1), "turned by 180°": (-1, -1)}
# A mirror must take away this much of the difference, and this share of it.
_MIRROR_GAIN, _MIRROR_SHARE = 0.03, 0.5
# Plans round their positions to 0.1 mm, and their angles and MU to a tenth.
_ROUNDING = 0.11


@dataclass(frozen=True)
class Likeness:
    """`score` is 1 − |P − D| / max(|P|, |D|): 1 if equal, 0.95 for a dose 5 % off, 0 if unrelated.

    `level` is |D| / |P|, and `shape` is the score with that taken out. They only explain a refusal.
    """

    score: float = 0.0
    shape: float = 0.0
    level: float = 0.0


def probe_of(readings: Readings, is_array: bool) -> Readings:
    """The points at which a file is compared."""
    if is_array:
        return readings
    dose = readings.dose
    known = np.ones_like(dose.gy) if dose.masked is None else (~dose.masked).astype(np.float32)
    gy, share = (area_average(values, dose.grid, _COARSE) for values in (dose.gy * known, known))
    return Readings(Dose(_COARSE, gy, share < 0.999), _COARSE.dx_mm)


class ExpectedReadings:
    """A beam's prediction in the gantry frame, as each layout of detectors would read it."""

    def __init__(self, predicted: Dose) -> None:
        self._predicted = predicted
        self._read: dict[tuple[Grid, float], Dose] = {}

    def likeness(self, probe: Readings) -> Likeness:
        expected, dose = self._as_read_by(probe), probe.dose
        known = np.ones(dose.grid.shape, bool)
        for masked in (expected.masked, dose.masked):
            if masked is not None:
                known &= ~masked
        planned, found = expected.gy[known].astype(float), dose.gy[known].astype(float)
        lit = (planned > _LIT_SHARE * self._predicted.gy.max()) | (found > _LIT_SHARE * dose.gy.max())
        planned, found = planned[lit], found[lit]
        sizes = np.linalg.norm([planned, found], axis=1)
        if len(found) < _FEWEST_POINTS or sizes.min() <= 0:
            return Likeness()
        score = 1 - np.linalg.norm(planned - found) / sizes.max()
        shape = 1 - np.linalg.norm(planned / sizes[0] - found / sizes[1])
        return Likeness(max(float(score), 0.0), max(float(shape), 0.0), float(sizes[1] / sizes[0]))

    def better_mirrored(self, probe: Readings) -> tuple[str, float] | None:
        """The way in which the dose would fit clearly better, if any, and its shape's score then."""
        shapes = {
            name: self.likeness(replace(probe, dose=mirrored(probe.dose, *signs))).shape
            for name, signs in _MIRRORS.items()
        }
        best, as_it_is = max(shapes, key=shapes.__getitem__), self.likeness(probe).shape
        is_better = shapes[best] - as_it_is > max(_MIRROR_GAIN, _MIRROR_SHARE * (1 - as_it_is))
        return (best, shapes[best]) if is_better else None

    def _as_read_by(self, probe: Readings) -> Dose:
        grid, own = probe.dose.grid, self._predicted.grid
        if (key := (grid, probe.detector_mm)) not in self._read:
            everywhere = replace(probe, dose=replace(probe.dose, masked=None))
            self._read[key] = Dose(grid, probe.read(self._predicted.gy, own), ~everywhere.within(own))
        return self._read[key]


def difference(calculated: Beam, delivered: Beam) -> str | None:
    """What sets apart two beams' doses at gantry zero. None for a beam and its copy on a phantom."""
    if not calculated.quality.admits(delivered.quality):
        return f"is {calculated.quality}, not {delivered.quality}"
    if abs(calculated.meterset_mu - delivered.meterset_mu) > _ROUNDING:
        return f"has {calculated.meterset_mu:.1f} MU, not {delivered.meterset_mu:.1f}"
    if len(calculated.step_mu) != len(delivered.step_mu):
        return f"has {len(calculated.cumulative_mu)} control points, not {len(delivered.cumulative_mu)}"
    turn_deg = np.abs((calculated.collimator_deg - delivered.collimator_deg + 180) % 360 - 180)
    if turn_deg.max() > _ROUNDING:
        first, second = (beam.collimator_deg[turn_deg.argmax()] % 360 for beam in (calculated, delivered))
        return f"has the collimator at {first:g}°, not {second:g}°"
    if [layer.axis for layer in calculated.layers] != [layer.axis for layer in delivered.layers]:
        return "has another MLC"
    tracks = [
        ("shares its MU otherwise", calculated.cumulative_mu, delivered.cumulative_mu),
        ("has other jaw positions", calculated.jaws_x_mm, delivered.jaws_x_mm),
        ("has other jaw positions", calculated.jaws_y_mm, delivered.jaws_y_mm),
    ]
    for own, other in zip(calculated.layers, delivered.layers, strict=True):
        tracks.append(("has another MLC", own.boundaries_mm, other.boundaries_mm))
        tracks.append(("has other leaf positions", own.bank1_mm, other.bank1_mm))
        tracks.append(("has other leaf positions", own.bank2_mm, other.bank2_mm))
    for what, first, second in tracks:
        if first is None or second is None:
            if first is not second:
                return what
        elif first.shape != second.shape or np.abs(first - second).max() > _ROUNDING:
            return what
    return None
