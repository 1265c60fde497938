"""The pencil kernel in water, (A e^(−ar) + B e^(−br)) / r.

Its depth dependence follows from TPR20,10 alone: Nyholm et al., Radiother Oncol 78:347 (2006), with
the corrigendum of 2011. That kernel was fitted to measured profiles, and so has the blur of a source and a
detector in it. Its first term is therefore split into a narrow core and a wider part.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from pydantic import Field

from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record

_NEUTRAL_DEPTH_MM = 50.0
# From fits to Geant4's kernels for 6 to 15 MV, 50 mm deep: the core's share of the first term by TPR20,10,
# the wider part's range over the published one, and the core's range over the wider part's.
_CORE_SHARE_BY_TPR = ((0.55, 0.632, 0.67, 0.716, 0.748, 0.82), (0.7, 0.57, 0.49, 0.4, 0.31, 0.2))
_WIDER_RANGE, CORE_RANGE = 1.3, 0.18
# Polynomials in TPR20,10, lowest power first. Lengths are in cm.
_COEFFICIENTS = {
    "A1": (0.0128018, -0.0577391, 0.1790839, -0.2467955, 0.1328192, -0.0194684),
    "A2": (16.7815028, -279.4672663, 839.0016549, -978.4915013, 470.5317337, -69.2485573),
    "A3": (-0.0889669, -0.2587584, 0.7069203, -0.3654033, 0.002976, -0.0003786),
    "A4": (0.0017089, -0.016915, 0.051465, -0.063953, 0.032449, -0.0049121),
    "A5": (0.1431447, -0.2134626, 0.5825546, -0.2969273, -0.0011436, 0.0002219),
    "B1": (-42.7607523, 264.342472, -633.4540368, 731.5311577, -402.5280374, 82.4936551),
    "B2": (0.2428359, -2.5029336, 7.6128101, -9.5273454, 4.824984, -0.7097852),
    "B3": (-0.091042, -0.2621605, 0.7157244, -0.3664126, 9.3e-05, -2.32e-05),
    "B4": (0.0017284, -0.0172146, 0.0522109, -0.0643946, 0.0322177, -0.0047015),
    "B5": (-30.4609625, 354.2866078, -1073.2952368, 1315.2670101, -656.3702845, 96.5983711),
    "a1": (-0.0065985, 0.0242136, -0.0647001, 0.0265272, 0.0072169, -0.0020479),
    "a2": (-26.3337419, 435.6865552, -1359.8342546, 1724.6602381, -972.7565415, 200.3468023),
    "b1": (-80.7027159, 668.1710175, -2173.2445309, 3494.239349, -2784.4670834, 881.227651),
    "b2": (3.4685991, -41.2468479, 124.9729952, -153.2610078, 76.5242757, -11.2624113),
    "b3": (-39.6550497, 277.7202038, -777.0749505, 1081.5724508, -747.1056558, 204.5432666),
    "b4": (0.6514859, -4.7179961, 13.6742202, -19.7521659, 14.1873606, -4.0478845),
    "b5": (0.4695047, -3.6644336, 10.0039321, -5.1195905, -0.0007387, 0.000236),
}


@lru_cache(maxsize=16)
def _values(tpr_20_10: float) -> dict[str, float]:
    return {name: float(np.polynomial.polynomial.polyval(tpr_20_10, c)) for name, c in _COEFFICIENTS.items()}


@dataclass(frozen=True)
class WaterKernel:
    """Each weight is the integral of its term over the plane.

    `core_share` of the primary term has CORE_RANGE times its range.
    """

    primary_weight: float
    primary_per_mm: float
    scatter_weight: float
    scatter_per_mm: float
    core_share: float = 0.0

    @property
    def terms(self) -> list[tuple[float, float]]:
        """The weight and the decay for each mm of every term, from the narrowest to the widest."""
        return [
            (self.primary_weight * self.core_share, self.primary_per_mm / CORE_RANGE),
            (self.primary_weight * (1 - self.core_share), self.primary_per_mm),
            (self.scatter_weight, self.scatter_per_mm),
        ]

    def transfer(self, k_per_mm: Floats) -> Floats:
        squared = k_per_mm**2
        return np.asarray(
            sum(weight / np.sqrt(1 + squared / rate**2) for weight, rate in self.terms if weight)
        )


class WaterModel(Record):
    """The scales are 1 for the published kernel; measured beam data adjusts them.

    The three rates do nothing at 50 mm, and serve to compare the model with data from other depths:
    attenuation beyond the kernel's own, the same 150 mm off axis where the beam is softer, and the
    growth of the scatter's weight. `core_scale` multiplies the typical share of the core. A model without it
    has the published first term.
    """

    tpr_20_10: float = Field(ge=0.55, le=0.82)
    primary_range_scale: float = Field(default=1.0, gt=0)
    core_scale: float | None = Field(default=None, ge=0, le=1.4)
    scatter_weight_scale: float = Field(default=1.0, ge=0)
    scatter_range_scale: float = Field(default=1.0, gt=0)
    attenuation_per_m: float = Field(default=0.0, ge=-3, le=3)
    off_axis_attenuation_per_m: float = Field(default=0.0, ge=-3, le=3)
    scatter_growth_per_m: float = Field(default=0.0, ge=-5, le=5)

    def off_axis_factor(self, radius_mm: Floats, depth_mm: float) -> Floats:
        """What the softer beam off axis has lost at this depth, relative to 50 mm."""
        softer = (np.hypot(radius_mm, 50) - 50) / (math.hypot(150, 50) - 50)
        deeper_m = (depth_mm - _NEUTRAL_DEPTH_MM) / 1000
        return np.asarray(np.exp(-self.off_axis_attenuation_per_m * deeper_m * softer))

    def kernel(self, depth_mm: float, magnification: float = 1.0) -> WaterKernel:
        """The kernel at a depth, for a plane this many times as far from the source as the isocentre."""
        value = _values(self.tpr_20_10)
        depth_cm = depth_mm / 10

        def at_depth(letter: str) -> float:
            height, build_up, slope, curve, surface = (value[f"{letter}{index}"] for index in range(1, 6))
            built_up = 1 - math.exp(build_up * math.hypot(depth_cm, surface))
            return height * built_up * math.exp(slope * depth_cm + curve * depth_cm**2)

        per_mm = magnification / 10
        deeper_m = (depth_mm - _NEUTRAL_DEPTH_MM) / 1000
        size = math.exp(-self.attenuation_per_m * deeper_m) / value["A1"]
        scatter_scale = self.scatter_weight_scale * math.exp(self.scatter_growth_per_m * deeper_m)
        range_scale = self.primary_range_scale * (1 if self.core_scale is None else _WIDER_RANGE)
        return WaterKernel(
            primary_weight=at_depth("A") * size,
            primary_per_mm=(value["a2"] + value["a1"] * depth_cm) * per_mm / range_scale,
            scatter_weight=at_depth("B") * size * scatter_scale,
            scatter_per_mm=at_depth("b") * per_mm / self.scatter_range_scale,
            core_share=(self.core_scale or 0) * float(np.interp(self.tpr_20_10, *_CORE_SHARE_BY_TPR)),
        )
