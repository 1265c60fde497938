"""What a virtual linac is made of. Lengths are scaled to the isocentre unless a name says otherwise."""

from dataclasses import dataclass
from typing import Literal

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
    scatter_sources: tuple[tuple[float, float], ...]  # (sigma at the filter in mm, share of the primary)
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
    leaf_scatter: float  # share of the blocked beam that is scattered onward
    x_jaw_distance_mm: float | None
    y_jaw_distance_mm: float
    leakage_beside_leaves: float = 0.002  # through the jaws, where no leaf adds its shielding
    unshielded_share: float = 0.5  # of the filter's scatter that passes beside the outermost leaves
    jaw_offset_mm: float = 0.0  # outward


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
    offset_mm: tuple[float, float]
    sag_mm: tuple[float, float]
    blocks: tuple[int, int]  # read-out blocks: rows, columns
    block_gain_sd: float
    block_offset_sd: float  # for each MU, as a share of the open beam's signal
    noise_at_100_mu: float
    dead_pixels: int
    hot_pixels: int
