"""Photon spectra, on the energies of the Monte Carlo tables.

Rays are traced and convolved for three groups of those energies. Within a group the spectrum still sets the
attenuation, the kernel and the response at each radius.
"""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
from scipy.interpolate import PchipInterpolator

from epidverify.core.arrays import Floats
from epidverify.core.quality import BeamQuality
from epidverify.simulate.parts import Head

GROUPS = (slice(0, 3), slice(3, 5), slice(5, None))  # to 0.35 MeV, to 1 MeV, and above
RADII_MM = np.arange(0.0, 366.0)
_TARGET_TUNGSTEN_MM = 0.9
_FILTER_RADIUS_MM = 260.0
CONE_RADIUS_MM = 246.0  # the primary collimator's shadow


def table_rows(name: str) -> list[list[str]]:
    table = files("epidverify.simulate") / "tables" / f"{name}.csv"
    return [line.split(",") for line in table.read_text(encoding="utf-8").splitlines()]


@cache
def attenuation() -> tuple[Floats, Floats, Floats]:
    """The tables' energies in MeV, and the attenuation of tungsten and of iron there, per mm."""
    energy_mev, tungsten, iron = np.array(table_rows("attenuation")[1:], dtype=float).T
    return energy_mev, tungsten, iron


@cache
def rings(slab: str) -> tuple[Floats, Floats]:
    """The rings' outer radii, and what each takes from a pencil beam: cm²/g, by energy and ring."""
    header, *rows = table_rows(slab.partition("-")[0])
    return np.array(header[4:], dtype=float), np.array([r[4:] for r in rows if r[0] == slab], dtype=float)


def response(slab: str) -> Floats:
    """Dose for each unit of energy fluence in a broad beam, by energy."""
    return np.asarray(rings(slab)[1].sum(axis=1))


def by_group(values: Floats) -> Floats:
    """Sums over the last axis, the energies. The groups come first in the result."""
    return np.stack([values[..., group].sum(axis=-1) for group in GROUPS])


def _bremsstrahlung(peak_mev: float, iron_mm: Floats) -> Floats:
    """Kramers' thick-target energy fluence through the target and each thickness of iron."""
    nodes_mev, tungsten, iron = attenuation()
    energy_mev = np.linspace(nodes_mev[0], peak_mev, 600)

    def resampled(at_nodes: Floats) -> Floats:
        return np.asarray(np.interp(np.log(energy_mev), np.log(nodes_mev), at_nodes))

    depth = np.exp(resampled(np.log(tungsten))) * _TARGET_TUNGSTEN_MM
    depth = depth + np.outer(iron_mm, np.exp(resampled(np.log(iron))))
    shares = np.column_stack([resampled(node) for node in np.eye(len(nodes_mev))])
    fluence: Floats = ((peak_mev - energy_mev) * np.exp(-depth)) @ shares
    # One unit is what gives one unit of dose in water.
    return np.asarray(fluence / (fluence @ response("water-50"))[:, None])


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Energy fluence of the primary beam by radius (RADII_MM) and energy, and of scatter by energy."""

    primary: Floats
    scatter: Floats

    @classmethod
    def of(cls, head: Head, quality: BeamQuality) -> "Spectrum":
        scale = quality.energy_mv / 6
        peak_mev = quality.energy_mv * head.peak_energy_ratio
        cone = np.clip(1 - np.hypot(RADII_MM, 20.0) / _FILTER_RADIUS_MM, 0, None)
        iron_mm = head.plate_iron_mm + (0 if quality.fff else head.filter_iron_mm * scale) * cone / cone[0]
        # Bremsstrahlung narrows as the energy rises; a filter is cut to undo that.
        knots, radii_mm = (head.fff_profile, RADII_MM * scale) if quality.fff else (head.horns, RADII_MM)
        knots_mm = 25.0 * np.arange(-len(knots) + 1, len(knots))
        profile = PchipInterpolator(knots_mm, knots[:0:-1] + knots)(np.minimum(radii_mm, knots_mm[-1]))
        profile *= 0.002 + 0.998 / (1 + np.exp((RADII_MM - CONE_RADIUS_MM) / 4))
        scatter = _bremsstrahlung(0.75 * peak_mev, iron_mm[:1] / 2)[0]
        return cls(profile[:, None] * _bremsstrahlung(peak_mev, iron_mm), scatter)

    @property
    def dose_profile(self) -> Floats:
        """The primary beam's dose in water, by radius."""
        return np.asarray(self.primary @ response("water-50"))

    def through_tungsten(self, path_mm: Floats) -> Floats:
        """Each group's transmission along each path. The groups come last."""
        weights = self.primary[0] * response("water-50")
        passed = by_group(weights * np.exp(-path_mm[..., None] * attenuation()[1]))
        return np.asarray(np.moveaxis(passed, 0, -1) / by_group(weights))
