"""How one beam quality passes through a body to the panel, and what slabs of solid water showed of it.

docs/transit-prediction.md gives the equations. A thickness is always water-equivalent, along the ray.
"""

import math
from datetime import datetime
from functools import lru_cache

import numpy as np
from pydantic import Field, PositiveFloat

from epidverify.core.arrays import Floats, read_only
from epidverify.core.criteria import Record
from epidverify.machine.beam import BeamModel
from epidverify.machine.curves import RadialCurve

ENERGIES_MEV = read_only(np.geomspace(0.1, 20, 24))
THICKEST_MM = 1000
# NIST's attenuation coefficients of water (Hubbell and Seltzer), by MeV, for each metre.
_WATER_PER_M = {
    0.05: 22.69, 0.1: 17.07, 0.2: 13.70, 0.3: 11.86, 0.5: 9.687, 0.8: 7.865, 1: 7.072, 1.5: 5.754,
    2: 4.942, 3: 3.969, 4: 3.403, 6: 2.770, 10: 2.219, 20: 1.813,
}  # fmt: skip
# And its coefficients of energy absorption.
_ABSORBED_PER_M = {0.1: 2.546, 0.2: 2.967, 0.5: 3.299, 1: 3.103, 2: 2.608, 4: 2.066, 10: 1.566, 20: 1.382}
# What Gd2O2S under 1 mm of copper absorbs of each unit of energy fluence, in cm²/g, by MeV. From Geant4
# between 0.1 and 6 MeV, and continued at both ends.
_PHOSPHOR = {0.05: 1.4, 0.1: 1.38, 0.25: 0.254, 0.5: 0.067, 1: 0.029, 2: 0.019, 4: 0.015, 6: 0.012, 20: 0.008}
# The width of a bremsstrahlung spectrum in the logarithm of energy. A flattening filter takes its soft end.
_FLATTENED_WIDTH, _UNFLATTENED_WIDTH = 0.72, 0.82
# The depths between which the water kernel's primary term gives a narrow beam's attenuation.
_NARROW_BEAM_MM = (60.0, 200.0)
# Tungsten is most transparent near 4 MeV. What passes the leaves has about this energy for a beam with a
# median of 1 MeV, and it grows as the median's square root.
_LEAKAGE_MEV = 2.2
_SOFTENING_AT_MM, _SOFTENING_ROUNDED_MM = 150.0, 50.0


def _in_table(table: dict[float, float], mev: Floats) -> Floats:
    return np.asarray(np.exp(np.interp(np.log(mev), np.log(list(table)), np.log(list(table.values())))))


def water_per_mm(mev: Floats) -> Floats:
    return _in_table(_WATER_PER_M, mev) / 1000


def phosphor_response(mev: Floats) -> Floats:
    return _in_table(_PHOSPHOR, mev)


def off_axis_shape(radius_mm: Floats) -> Floats:
    """0 on the axis and 1 at 150 mm, as the softening of the panel's and the water's models grows."""
    at_one = math.hypot(_SOFTENING_AT_MM, _SOFTENING_ROUNDED_MM) - _SOFTENING_ROUNDED_MM
    return np.asarray((np.hypot(radius_mm, _SOFTENING_ROUNDED_MM) - _SOFTENING_ROUNDED_MM) / at_one)


class Spectrum(Record):
    """Energy fluence on the axis: a normal distribution in the logarithm of energy."""

    median_mev: float = Field(ge=0.3, le=15)
    width: float = Field(ge=0.2, le=1.6)

    def energy_fluence(self) -> Floats:
        return np.asarray(np.exp(-0.5 * (np.log(ENERGIES_MEV / self.median_mev) / self.width) ** 2))

    def signal_shares(self) -> Floats:
        """What each of ENERGIES_MEV gives of the bare panel's signal."""
        signal = self.energy_fluence() * phosphor_response(ENERGIES_MEV)
        return np.asarray(signal / signal.sum())

    def transmission(self, thickness_mm: Floats) -> Floats:
        """The share of the panel's signal that the unscattered photons keep."""
        table = _transmissions(self)
        place = np.clip(thickness_mm, 0, THICKEST_MM - 1).astype(np.float32)
        whole = place.astype(np.intp)
        return np.asarray(table[whole] + (place - whole.astype(np.float32)) * np.diff(table)[whole])

    def attenuation_per_mm(self, thickness_mm: float) -> float:
        """The share of the unscattered signal that one more mm takes, behind so much water."""
        before, after = self.transmission(np.array([thickness_mm, thickness_mm + 1]))
        return math.log(before / after)


@lru_cache(maxsize=16)
def _transmissions(spectrum: Spectrum) -> Floats:
    kept = np.exp(-np.outer(np.arange(THICKEST_MM + 1), water_per_mm(ENERGIES_MEV)))
    return read_only(kept @ spectrum.signal_shares(), np.float32)


class ScatterFactors(Record):
    """A scatter model is multiplied by `scale` behind 200 mm, and by exp(`growth`) for each 200 mm more."""

    scale: PositiveFloat = 1.0
    growth: float = 0.0

    def at(self, thickness_mm: float) -> float:
        return self.scale * math.exp(self.growth * (thickness_mm / 200 - 1))


class TransitModel(Record):
    """The parts of a beam differ in spectrum, so each meets a body as if that were so many times as thick.

    Off axis, the factor is 1 + `softening` s + `softening_bend` s (s − 1), where s is `off_axis_shape`.
    `leakage_factor` is for the beam through the leaves, and `head_scatter_factor` for the head's scatter.

    At its distance for transit images, the bare panel reads `gain` times what its own model says, with
    `head_scatter_scale` times the head's scatter, and the fields lie `offset_mm` further.
    `network_factors` belong to the scatter network whose file has the hash `network_sha256`.
    """

    spectrum: Spectrum
    softening: float = Field(gt=-0.2, lt=0.5)
    softening_bend: float = Field(default=0.0, gt=-0.2, lt=0.2)
    leakage_factor: PositiveFloat
    head_scatter_factor: PositiveFloat = 1.15
    physical_factors: ScatterFactors = ScatterFactors()
    network_factors: ScatterFactors = ScatterFactors()
    network_sha256: str | None = None
    gain: RadialCurve = RadialCurve()
    head_scatter_scale: PositiveFloat = 1.0
    offset_mm: tuple[float, float] = (0.0, 0.0)
    couch_mm: float | None = Field(default=None, ge=0)

    def off_axis_factor(self, radius_mm: Floats) -> Floats:
        shape = off_axis_shape(radius_mm)
        return np.asarray(1 + shape * (self.softening + self.softening_bend * (shape - 1)), np.float32)


class SlabFit(Record):
    """A transit model that was fitted to images of slabs, with the panel at `distance_mm`.

    It holds only beside the model of the bare panel whose hash is `quality_sha256`. The residuals are those
    of the images' means in the field.
    """

    commissioned_at: datetime
    software_version: str
    input_sha256: tuple[str, ...] = ()
    quality_sha256: str
    distance_mm: PositiveFloat
    simulated: bool = False
    images: int
    thickest_mm: float
    largest_residual_percent: float
    model: TransitModel


@lru_cache(maxsize=16)
def generic_transit_model(beam: BeamModel, fff: bool) -> TransitModel:
    """With the spectrum that water attenuates as it does the primary term of the beam's water kernel."""
    near, far = (beam.water.kernel(mm).primary_weight for mm in _NARROW_BEAM_MM)
    width = _UNFLATTENED_WIDTH if fff else _FLATTENED_WIDTH
    medians_mev = np.geomspace(0.5, 12, 40)
    kept = np.exp(-np.outer(water_per_mm(ENERGIES_MEV), _NARROW_BEAM_MM))
    kept *= _in_table(_ABSORBED_PER_M, ENERGIES_MEV)[:, None]
    fluences = (
        np.array([Spectrum(median_mev=mev, width=width).energy_fluence() for mev in medians_mev]) @ kept
    )
    median_mev = float(np.interp(far / near, fluences[:, 1] / fluences[:, 0], medians_mev))
    per_m = 1000 * math.log(near / far) / float(np.ptp(_NARROW_BEAM_MM))
    spectrum = Spectrum(median_mev=median_mev, width=width)
    leakage_per_mm = water_per_mm(np.array(_LEAKAGE_MEV * math.sqrt(median_mev)))
    return TransitModel(
        spectrum=spectrum,
        leakage_factor=float(leakage_per_mm / spectrum.attenuation_per_mm(100)),
        softening=min(max(beam.water.off_axis_attenuation_per_m / per_m, 0), 0.15),
    )
