"""How far the fit of a faultless delivery strays from zero on this machine."""

from pydantic import PositiveFloat

from epidverify.core.criteria import Record


class Spread(Record):
    """Standard deviations that hold both day-to-day variation and the model's own error.

    The defaults are typical. Commissioning updates them from images that it held out of the fit.
    """

    output_percent: PositiveFloat = 0.45
    leaf_gap_mm: PositiveFloat = 0.06
    leaf_offset_mm: PositiveFloat = 0.15
    jaw_mm: PositiveFloat = 0.3
    collimator_deg: PositiveFloat = 0.08
    shift_mm: PositiveFloat = 0.25
    leaf_mm: PositiveFloat = 0.04
    held_out_images: int = 0
