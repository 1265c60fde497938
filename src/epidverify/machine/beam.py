"""What a linac's head does to one beam quality. Lengths are scaled to the isocentre unless said otherwise."""

from typing import Self

from pydantic import Field, model_validator

from epidverify.core.criteria import Record
from epidverify.machine.curves import RadialCurve
from epidverify.machine.water import WaterModel

# Both doses of a verification lie at this depth, in the plane through the isocentre.
DEPTH_MM = 50.0


class BuildUp(Record):
    """A measured depth dose over the water kernel's, at ascending depths down to DEPTH_MM.

    Only the dose in a patient needs it. The first factor also holds nearer the skin.
    """

    depths_mm: tuple[float, ...] = Field(min_length=1)
    factors: tuple[float, ...]

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        if len(self.factors) != len(self.depths_mm) or list(self.depths_mm) != sorted(self.depths_mm):
            raise ValueError("it needs one factor for each of its ascending depths")
        return self


class JawModel(Record):
    """`blur_mm` is the penumbra's sigma beyond the source's; a positive `offset_mm` moves each jaw out.

    The jaw hides the filter from `source_distance_mm`, and over a further `depth_mm`.
    """

    source_distance_mm: float = Field(gt=150)
    blur_mm: float = Field(ge=0)
    offset_mm: float = 0.0
    transmission: float = Field(default=0.002, ge=0, lt=1)
    depth_mm: float = Field(default=0.0, ge=0, le=250)


class LeafModel(Record):
    """The MLC; docs/prediction.md explains each value.

    The lists by pair are empty or hold one value for each pair of the first layer. An effect whose value is
    None is left out.
    """

    source_distance_mm: float = Field(gt=150)
    height_mm: float | None = Field(default=None, ge=0, le=200)
    # Where the edges lie.
    gap_mm: float = 0.0
    thin_leaf_gap_mm: float | None = None
    second_layer_gap_mm: float | None = None
    level_tips_mm: float | None = Field(default=None, ge=0)
    gravity_gap_mm: tuple[float, float] = (0.0, 0.0)
    offset_mm: float = 0.0
    cross_offset_mm: float = 0.0
    tip_fraction: float = Field(ge=0, le=1)
    tip_length_mm: float = Field(gt=0)
    travel_blur_mm: float | None = Field(default=None, ge=0)
    tongue_groove_mm: float = Field(ge=0, lt=1.2)
    tongue_relief_mm: float = Field(default=2.0, gt=0)
    # What passes through the leaves, between them and beside them.
    transmission: float = Field(ge=0, lt=0.2)
    thin_leaf_transmission: float | None = Field(default=None, gt=0)
    bank_difference: float = Field(default=0.0, gt=-0.5, lt=0.5)
    transmission_falloff: float = Field(default=0.0, ge=0)
    interleaf_mm: float = Field(default=0.0, ge=0)
    beside_transmission: float = Field(default=0.002, ge=0, le=1.5)
    beside_margin_mm: float = Field(default=0.0, ge=0)
    carriage_margin_mm: float = Field(default=25.0, ge=10)
    carriage_factor: float = Field(default=1.0, ge=0, le=1)
    carriage_factor_beside: float = Field(default=1.0, ge=0, le=1)
    # What they scatter.
    scatter: float = Field(default=0.0, ge=0)
    scatter_sigma_mm: float = Field(default=70.0, gt=0)
    wide_scatter: float = Field(default=0.0, ge=0)
    scatter_growth: float = Field(default=0.0, ge=0, le=2)
    two_layer_scatter: float | None = Field(default=None, ge=0, le=1)
    transmission_factor_by_pair: tuple[float, ...] = ()
    extra_gap_by_pair_mm: tuple[float, ...] = ()
    extra_offset_by_pair_mm: tuple[float, ...] = ()
    interleaf_extra_by_pair_mm: tuple[float, ...] = ()


class HeadScatterModel(Record):
    """Two Gaussian sources at the flattening filter. Their sigmas are measured there.

    Scatter is aimed forward: at r mm off axis it is divided by 1 + `falloff` (r / 100)².
    `monitor_backscatter` is the output lost to the monitor chamber when the jaws close from 400 mm to 0.
    """

    source_distance_mm: float = Field(default=110.0, ge=0, le=150)
    narrow_weight: float = Field(ge=0)
    narrow_sigma_mm: float = Field(gt=0)
    broad_weight: float = Field(ge=0)
    broad_sigma_mm: float = Field(gt=0)
    falloff: float = Field(default=0.0, ge=0)
    monitor_backscatter: float = Field(default=0.0, gt=-0.1, lt=0.1)


class ChamberLeaves(Record):
    """The MLC as the clinic measured it with a chamber on the axis, in the 100 mm field."""

    transmission_percent: float | None = None
    dosimetric_gap_mm: float | None = None
    depth_mm: float
    ssd_mm: float


class BeamDataRecord(Record):
    """How many measurements of each kind a beam model was fitted to.

    `smallest_field_mm` is the equivalent square of the smallest field with an output factor.
    """

    profiles: int = 0
    depth_doses: int = 0
    outputs: int = 0
    smallest_field_mm: float | None = None
    chamber: ChamberLeaves | None = None


class BeamModel(Record):
    """`gy_per_fluence_mu` turns fluence convolved with the water kernel into Gy."""

    rests_on: str
    from_beam_data: bool = False
    dose_is_nominal: bool = True
    gy_per_fluence_mu: float = Field(default=0.01, gt=0)
    source_sigma_mm: float = Field(ge=0)
    off_axis: RadialCurve = RadialCurve()
    jaws_x: JawModel
    jaws_y: JawModel
    leaves: LeafModel
    head_scatter: HeadScatterModel
    water: WaterModel
    build_up: BuildUp | None = None
    beam_data: BeamDataRecord | None = None
