"""Energy deposited in water or in a panel's phosphor: fluence convolved with the Monte Carlo kernels."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, special
from scipy.interpolate import PchipInterpolator

from epidverify.core.arrays import Floats
from epidverify.core.resample import interpolate
from epidverify.simulate.parts import BINNING, COARSE, FINE
from epidverify.simulate.spectrum import RADII_MM, Spectrum, by_group, response, rings

_PADDED = 2 * COARSE.nx  # so that the kernels' tails do not wrap around
_HANDOVER_MM = (5.0, 20.0)  # radii over which a kernel passes from the fine grid to the coarse one


@dataclass(frozen=True, eq=False)
class Incident:
    """The beam at the isocentre, in MU: unscattered by energy group on FINE, and scattered on COARSE."""

    primary: Floats
    scatter: Floats


def binned(fine: Floats) -> Floats:
    rows = fine.reshape(-1, BINNING, fine.shape[1]).mean(axis=1)
    return np.asarray(sum(rows[:, start::BINNING] for start in range(BINNING)) / BINNING)


def radial_map(profile: Floats) -> Floats:
    """A profile over RADII_MM, turned about the axis onto FINE."""
    half_mm = FINE.x_mm[FINE.nx // 2 :]
    quarter = np.interp(np.hypot(half_mm, half_mm[:, None]), RADII_MM, profile).astype(np.float32)
    return np.pad(quarter, ((len(half_mm), 0),) * 2, mode="symmetric")


def _transfer(radii_mm: Floats, shares: Floats, size: int, spacing_mm: float) -> Floats:
    """The Fourier transforms of kernels made of thin rings, as rfft2 lays them out."""
    frequency = np.hypot(fft.fftfreq(size, spacing_mm)[:, None], fft.rfftfreq(size, spacing_mm))
    samples = np.linspace(0, frequency.max(), 1500)
    hankel = shares @ special.j0(2 * np.pi * np.outer(radii_mm, samples))
    return np.array([np.interp(frequency, samples, group) for group in hankel], dtype=np.float32)


class Detector:
    """One scoring slab in one beam. `glare` spreads shares of the signal over exponential tails."""

    def __init__(
        self,
        slab: str,
        spectrum: Spectrum,
        magnification: float = 1.0,
        glare: tuple[tuple[float, float], ...] = (),
    ) -> None:
        outer_mm, deposits = rings(slab)
        cumulative = np.pad(by_group(deposits.T * spectrum.primary[0]).cumsum(axis=1), ((0, 0), (1, 0)))
        edges_mm = np.append(0, np.geomspace(0.02, outer_mm[-1], 400))
        within = PchipInterpolator(np.append(0, outer_mm), cumulative / cumulative[:, -1:], axis=1)(edges_mm)
        within *= 1 - sum(share for _, share in glare)
        for range_mm, share in glare:
            within += share * (1 - (1 + edges_mm / range_mm) * np.exp(-edges_mm / range_mm))
        shares, radii_mm = np.diff(within), (edges_mm[1:] + edges_mm[:-1]) / 2 / magnification
        far = np.sin(np.interp(radii_mm, _HANDOVER_MM, (0, np.pi / 2))) ** 2
        self._near = _transfer(radii_mm, shares * (1 - far), FINE.nx, FINE.dx_mm)
        self._far = _transfer(radii_mm, shares * far, _PADDED, COARSE.dx_mm)
        self._primary_response = [radial_map(g) for g in by_group(spectrum.primary * response(slab))]
        self._scatter_response = by_group(spectrum.scatter * response(slab)).astype(np.float32)

    def absorbed(self, incident: Incident) -> Floats:
        """On FINE, in units that only a calibration gives meaning."""
        scatter = interpolate(incident.scatter, COARSE, FINE)
        near = far = np.zeros((), np.complex64)
        for group, primary in enumerate(incident.primary):
            released = primary * self._primary_response[group] + scatter * self._scatter_response[group]
            near = near + fft.rfft2(released) * self._near[group]
            far = far + fft.rfft2(binned(released), (_PADDED, _PADDED)) * self._far[group]
        tails = fft.irfft2(far)[: COARSE.ny, : COARSE.nx]
        return np.asarray(np.maximum(fft.irfft2(near) + interpolate(tails, COARSE, FINE), 0))


def on_axis(fine: Floats) -> float:
    middle = slice(FINE.nx // 2 - 1, FINE.nx // 2 + 1)
    return float(fine[middle, middle].mean())
