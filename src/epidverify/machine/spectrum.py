"""How the panel's view of a beam differs from water's, because the beam's parts differ in spectrum.

The panel's phosphor responds most to soft photons. The leaves take those out of the beam that passes through
them, and scatter is rich in them. A beam model describes the beam as water sees it.
"""

import math
from typing import Self

from pydantic import Field, PositiveFloat

from epidverify.core.criteria import Record
from epidverify.machine.beam import BeamModel

# Of the hardened beam that passes one tip, a level tip stops three quarters for a point source, and less for
# a real one, which sees the two at different places. Half is taken, and each bank has half of the gap.
_LEVEL_SHARE, _LEAST_LEVEL_MM = 0.5 / 2, 1e-6


class SpectralResponse(Record):
    """The panel's response over water's, relative to the open beam's.

    `leaves` is for the beam through the leaves, and `scatter` for the head's and the leaves' scatter. The
    rounded tips harden the beam too, so the gap seems `gap_mm` narrower. Off axis the open beam is softer,
    which adds `falloff` to the fall of the transmission. `blur_mm2` is the variance of the panel's own blur,
    as far as the fit took it for the source's. `scale` makes both views agree in the 100 mm field.
    """

    leaves: PositiveFloat
    scatter: PositiveFloat
    gap_mm: float = 0.0
    falloff: float = 0.0
    blur_mm2: float = 0.0
    scale: float = Field(default=1.0, gt=0)

    def seen(self, beam: BeamModel) -> BeamModel:
        """The model whose dose in water is what the analytic converter makes of this beam's images."""
        leaves, head = beam.leaves, beam.head_scatter
        seen_leaves = {
            "transmission": leaves.transmission * self.leaves,
            "interleaf_mm": leaves.interleaf_mm * self.leaves,
            "interleaf_extra_by_pair_mm": tuple(mm * self.leaves for mm in leaves.interleaf_extra_by_pair_mm),
            "level_tips_mm": leaves.level_tips_mm
            and max(leaves.level_tips_mm - _LEVEL_SHARE * self.gap_mm, _LEAST_LEVEL_MM),
            "gap_mm": leaves.gap_mm - self.gap_mm,
            "transmission_falloff": max(leaves.transmission_falloff + self.falloff, 0.0),
            "scatter": leaves.scatter * self.scatter,
            "wide_scatter": leaves.wide_scatter * self.scatter,
        }
        seen_head = {
            "narrow_weight": head.narrow_weight * self.scatter,
            "broad_weight": head.broad_weight * self.scatter,
        }
        return beam.model_copy(
            update={
                "source_sigma_mm": math.sqrt(max(beam.source_sigma_mm**2 + self.blur_mm2, 0)),
                "leaves": leaves.model_copy(update=seen_leaves),
                "head_scatter": head.model_copy(update=seen_head),
                "gy_per_fluence_mu": beam.gy_per_fluence_mu * self.scale,
            }
        )

    def inverse(self) -> Self:
        """The response that leads from the panel's view back to water's."""
        return type(self)(
            leaves=1 / self.leaves,
            scatter=1 / self.scatter,
            gap_mm=-self.gap_mm,
            falloff=-self.falloff,
            blur_mm2=-self.blur_mm2,
            scale=1 / self.scale,
        )
