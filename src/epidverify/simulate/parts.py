"""What a virtual linac is made of. Lengths are scaled to the isocentre unless a name says otherwise."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.image import PanelType

SAD_MM = 1000.0
# Everything is computed on FINE; what varies slowly, on COARSE, which bins it.
BINNING = 4
FINE = Grid(-255.75, -255.75, 0.5, 0.5, 1024, 1024)
COARSE = Grid(-255.0, -255.0, 2.0, 2.0, 256, 256)


@dataclass(frozen=True)
class Head:
    """The source and filter for 6 MV. Other energies are scaled from it."""

    peak_energy_ratio: float  # the electrons' energy over the nominal MV
    filter_iron_mm: float  # the flattening filter on its axis
    plate_iron_mm: float  # what takes its place in an FFF beam
    filter_distance_mm: float  # from the source
    horns: tuple[float, ...]  # dose without phantom scatter, at radii of 0, 25, 50 ... mm
    fff_profile: tuple[float, ...]
    spot_sigma_mm: tuple[float, float]  # at the target, along and across the leaves' travel
    filter_scatter: float  # on the axis of the widest field, over the primary beam
    filter_core_mm: float  # the radius at which the filter has a third of its central brightness
    fff_scatter_ratio: float
    monitor_backscatter: float  # output lost between wide open jaws and closed ones
    gy_per_mu: float  # 100 mm field, 50 mm deep, at the isocentre


@dataclass(frozen=True)
class Collimator:
    """Distances are from the source; they, the height and the radius are physical lengths."""

    boundaries_mm: tuple[float, ...]
    leaf_distance_mm: float
    leaf_height_mm: float  # of pure tungsten
    tip_radius_mm: float
    tip_offset_mm: float  # how far each tip stands back from its stated position
    overlap_mm: float  # where tongue and groove share the ray
    overlap_fill: float  # the share of that ray that is metal, with both leaves in
    x_jaw_distance_mm: float | None
    y_jaw_distance_mm: float | None
    lag_s: float  # by which a moving leaf follows its plan
    second_boundaries_mm: tuple[float, ...] = ()  # of a second layer of leaves
    thin_tip_offset_mm: float = 0.0  # further, for the narrow leaves in the middle of a bank
    backlash_mm: float = 0.03  # by which a gap narrows when its leaves travel up and down
    frame_mm: float = SAD_MM  # of shielding beyond the outermost leaves
    jaw_transmission: float = 0.0012
    jaw_offset_mm: float = 0.0  # outward

    @property
    def jaw_distances_mm(self) -> tuple[float | None, float | None]:
        return self.x_jaw_distance_mm, self.y_jaw_distance_mm

    @property
    def layers_mm(self) -> list[Floats]:
        """The leaf boundaries of each layer."""
        return [np.array(mm) for mm in (self.boundaries_mm, self.second_boundaries_mm) if mm]


@dataclass(frozen=True)
class Panel:
    """`offset_mm` and `sag_mm` say where the beam's axis appears: offset + sag × (sin, cos) of the gantry."""

    type: PanelType
    header: Literal["iviewgt", "c-series", "truebeam"]
    sid_mm: float
    slab: Literal["panel", "buildup"]  # its Monte Carlo table
    signal_per_mu: float  # 100 mm field, on the axis
    glare: tuple[tuple[float, float], ...]  # (range on the panel in mm, share of the light)
    arm_backscatter: float
    ghosting: float  # signal lost at the start of a beam
    afterglow: float  # the share of an image that is left in the next one
    offset_mm: tuple[float, float]
    sag_mm: tuple[float, float]
    blocks: tuple[int, int]  # read-out blocks: rows, columns
    block_gain_sd: float
    block_offset_sd: float  # for each MU, as a share of the open beam's signal
    dark_drift_sd: float  # the same, for what all pixels share in one day
    noise_at_100_mu: float
    dead_pixels: int
    hot_pixels: int
