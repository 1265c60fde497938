"""What a patient does to a beam's image: a smooth loss of the beam itself, and a faint veil of scatter."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats, Mask

# A body changes over this length, and the edges of leaves and jaws over a few mm.
BODY_MM = 12.0
# Scatter from a patient reaches the panel about this far from its ray, scaled to the isocentre.
_SCATTER_MM = 60.0
# The veil is read where the beam itself gives less than this share of its maximum.
_SHIELDED_SHARE = 0.06
# Within one field, the transmission stays within this factor of its mean: 200 mm of water at 6 MV.
_WIDEST_FACTOR = 2.5


@dataclass(frozen=True, eq=False)
class Transmission:
    """An image is about `share` times the bare panel's, plus `scatter_gy`."""

    share: Floats
    scatter_gy: Floats


def smoothed(values: Floats, weights: Floats, sigma_pixels: float) -> Floats:
    """The weighted mean around each point."""
    total, weight = (
        ndimage.gaussian_filter(each, sigma_pixels, mode="constant") for each in (values * weights, weights)
    )
    return np.asarray(total / np.maximum(weight, 1e-9 * weight.max()))


def transmission_of(
    bare_gy: Floats, measured_gy: Floats, known: Mask, spacing_mm: float, smooth_mm: float = BODY_MM
) -> Transmission:
    """The two planes share their points. `bare_gy` is what the beam gives with nobody in it."""
    veil = ndimage.gaussian_filter(bare_gy, _SCATTER_MM / spacing_mm, mode="constant", truncate=3)
    weights = (bare_gy / bare_gy.max()) ** 2 * known
    shielded = known & (bare_gy < _SHIELDED_SHARE * bare_gy.max()) & (veil > 0.2 * veil.max())
    if not weights.any():
        return Transmission(np.zeros_like(bare_gy), np.zeros_like(bare_gy))
    lit_gy, scatter_gy = np.maximum(bare_gy, 1e-4 * bare_gy.max()), np.zeros_like(bare_gy)
    for _ in range(2 * bool(shielded.any())):
        mean = np.average((measured_gy - scatter_gy) / lit_gy, weights=weights)
        scale = np.median((measured_gy - mean * bare_gy)[shielded] / veil[shielded])
        scatter_gy = veil * max(float(scale), 0)
    ratio = (measured_gy - scatter_gy) / lit_gy
    mean = max(float(np.average(ratio, weights=weights)), 0.0)
    share = smoothed(ratio, weights, smooth_mm / spacing_mm)
    return Transmission(share.clip(mean / _WIDEST_FACTOR, mean * _WIDEST_FACTOR), scatter_gy)
