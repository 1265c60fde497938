"""What a commissioning plan must respect: the reach of each MLC, and the size of each panel.

An RT Plan states none of this, so an MLC is recognised by its leaf boundaries. The limits are
cautious ones, scaled to the isocentre; docs/commissioning-plan.md lists them.
"""

import math
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from epidverify.core.errors import InputError
from epidverify.core.plan import Beam

# Between a field's edge and the panel's, for the penumbra and for sag.
EDGE_MARGIN_MM = 4.0


@dataclass(frozen=True)
class MlcLimits:
    """`leaf_runs` gives each layer as runs of (pairs, width in mm), centred on the axis.

    `overtravel_mm` is how far a leaf may pass the axis, and `span_mm` how far apart two leaves of one
    bank may stand. `jaws` names the jaws that really move: a plan may list others.
    """

    name: str
    leaf_runs: tuple[tuple[tuple[int, float], ...], ...]
    panels: tuple[str, ...]
    jaws: Literal["xy", "y", ""]
    reach_mm: float
    overtravel_mm: float
    span_mm: float
    min_gap_mm: float
    speed_mm_per_s: float
    interdigitates: bool = True
    jaws_shape_squares: bool = False

    def shapes(self, beam: Beam) -> bool:
        """Whether the beam's leaves are this MLC's."""
        found = sorted((layer.boundaries_mm for layer in beam.layers if layer.axis == "x"), key=len)
        if [len(edges_mm) - 1 for edges_mm in found] != [sum(n for n, _ in runs) for runs in self.leaf_runs]:
            return False
        for edges_mm, runs in zip(found, self.leaf_runs, strict=True):
            own_mm = np.cumsum([0, *(width_mm for pairs, width_mm in runs for _ in range(pairs))])
            if not np.allclose(edges_mm, own_mm - own_mm[-1] / 2, atol=0.1):
                return False
        return True


_VARIAN = ("aS500", "aS1000", "aS1200")
_MILLENNIUM, _HD120 = ((10, 10.0), (40, 5.0), (10, 10.0)), ((14, 5.0), (32, 2.5), (14, 5.0))
MLCS = (
    MlcLimits("Agility", (((80, 5.0),),), ("iViewGT",), "y", 200, 150, 200, 5.0, 35),
    MlcLimits(
        "Millennium 120", (_MILLENNIUM,), _VARIAN, "xy", 200, 150, 145, 0.5, 25, jaws_shape_squares=True
    ),
    MlcLimits("HD120", (_HD120,), _VARIAN, "xy", 200, 150, 145, 0.5, 25, jaws_shape_squares=True),
    # Elekta's MLCi and Varian's 80-leaf MLC have the same boundaries, so these limits suit both.
    MlcLimits("40-pair MLC", (((40, 10.0),),), ("iViewGT", *_VARIAN), "xy", 200, 125, 145, 10.0, 20, False),
    MlcLimits("Halcyon", (((28, 10.0),), ((29, 10.0),)), ("Halcyon",), "", 140, 140, 280, 0.5, 50),
)


def recognise_mlc(beam: Beam) -> MlcLimits:
    if not beam.layers:
        raise InputError("the template has no MLC: use an IMRT or VMAT plan from this linac")
    for mlc in MLCS:
        if mlc.shapes(beam):
            jaws = {"x": beam.jaws_x_mm, "y": beam.jaws_y_mm}
            if lacking := [axis.upper() for axis in mlc.jaws if jaws[axis] is None]:
                raise InputError(
                    f"the template's leaves are those of the {mlc.name}, but it lacks that head's "
                    f"{lacking[0]} jaws: use a plan that states them"
                )
            return mlc
    found = " and ".join(f"{layer.pairs} pairs along {layer.axis.upper()}" for layer in beam.layers)
    raise InputError(
        f"the limits of travel of the template's MLC ({found}) are unknown, so no plan is written for it. "
        f"Known, with leaves along X: {', '.join(mlc.name for mlc in MLCS)}. Make the fields in the "
        "planning system instead, and commission from that plan"
    )


@dataclass(frozen=True)
class PanelSize:
    """The area that integrated images cover, measured on the panel, and where the panel can stand."""

    name: str
    width_mm: float
    height_mm: float
    nearest_mm: float = 950.0
    farthest_mm: float = 1800.0
    fixed_sid_mm: float | None = None
    largest_square_mm: float | None = None


PANELS = (
    # Dal Bosco et al. (2023) calibrate with 260 mm, which just covers the pixels.
    PanelSize("iViewGT", 409.6, 409.6, 1570, 1610, fixed_sid_mm=1600, largest_square_mm=260),
    PanelSize("aS500", 401.4, 301.1),
    PanelSize("aS1000", 401.4, 301.1),
    PanelSize("aS1200", 399.8, 399.8),
    PanelSize("Halcyon", 430.1, 430.1, 1530, 1550, fixed_sid_mm=1540),
)


@dataclass(frozen=True)
class PlacedPanel:
    """A panel centred on the beam axis."""

    size: PanelSize
    sid_mm: float

    def half_field_mm(self, sad_mm: float) -> tuple[float, float]:
        """How far along x and y a field may reach and still spare the electronics, in steps of 5 mm."""
        x_mm, y_mm = (
            5.0 * math.floor((side_mm / 2 * sad_mm / self.sid_mm - EDGE_MARGIN_MM) / 5)
            for side_mm in (self.size.width_mm, self.size.height_mm)
        )
        return x_mm, y_mm


def placed_panel(name: str, sid_mm: float | None = None) -> PlacedPanel:
    """A panel by its name, in any case. One that cannot move needs no distance."""
    plain = re.sub(r"[\s_-]", "", name).casefold()
    size = next((size for size in PANELS if size.name.casefold() == plain), None)
    if size is None:
        raise InputError(f"there is no panel '{name}': choose from {', '.join(p.name for p in PANELS)}")
    sid_mm = size.fixed_sid_mm if sid_mm is None else sid_mm
    if sid_mm is None:
        raise InputError(f"the {size.name} can move: state its distance from the source in mm (--sid)")
    if not size.nearest_mm <= sid_mm <= size.farthest_mm:
        raise InputError(
            f"the {size.name} panel stands {size.nearest_mm:g} to {size.farthest_mm:g} mm from the source, "
            f"not {sid_mm:g} mm"
        )
    return PlacedPanel(size, sid_mm)
