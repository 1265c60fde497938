"""Whether a field will fit on the panel, asked before it is delivered."""

from dataclasses import dataclass

from epidverify.core.grid import Box
from epidverify.core.image import Acquisition, PanelType
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.machine.machine import Machine

# The field is where gamma scores it: above 10 % of the maximum, as in AAPM TG-218.
_FIELD_SHARE = 0.1
# Only the outer penumbra misses the panel if less than 1 % of the field does, and nothing above 30 % of the
# maximum. Both are choices, and decide only whether a warning is given.
_MOST_LOST_SHARE, _EDGE_SHARE = 0.01, 0.3
# Of the common MLCs, only Elekta's Agility has 80 pairs.
_AGILITY_PAIRS = 80
# 1024 × 1024 pixels of 0.4 mm at 1600 mm, and 1024 × 768 pixels of 0.392 mm at 1000 mm.
_IVIEWGT, _AS1000 = Box(-128, 128, -128, 128), Box(-200, 200, -150, 150)


@dataclass(frozen=True)
class PanelArea:
    """`box` is scaled to the isocentre."""

    name: str
    box: Box

    @classmethod
    def of_image(cls, facts: Acquisition) -> "PanelArea":
        box = _box(facts.panel, facts.sad_mm / facts.sid_mm, *facts.panel_centre_mm)
        return cls("the panel where its image was taken", box)

    @classmethod
    def expected(cls, beam: Beam, machine: Machine | None, quality: BeamQuality) -> "PanelArea":
        """The machine's, centred at its nearest commissioned distance; else a common one for such an MLC."""
        calibration = machine.qualities[str(quality)].calibration if machine else None
        if machine and machine.panel and calibration:
            sid_mm = min(calibration.distances_mm)
            return cls(f"the centred panel at {sid_mm:.0f} mm", _box(machine.panel, beam.sad_mm / sid_mm))
        if beam.layers and beam.layers[0].pairs == _AGILITY_PAIRS:
            return cls("a centred iViewGT panel", _IVIEWGT)
        return cls("a centred aS1000 panel at 1000 mm", _AS1000)


def _box(panel: PanelType, shrink: float, x_mm: float = 0.0, y_mm: float = 0.0) -> Box:
    half_x_mm, half_y_mm = (pixels * panel.pixel_mm * shrink / 2 for pixels in (panel.columns, panel.rows))
    return Box(x_mm - half_x_mm, x_mm + half_x_mm, y_mm - half_y_mm, y_mm + half_y_mm)


def overhang_warning(predicted: Dose, panel: PanelArea) -> str | None:
    """None if the field lies on the panel, or so nearly that only its outer penumbra misses."""
    grid, box, top_gy = predicted.grid, panel.box, predicted.gy.max()
    off_x = (grid.x_mm < box.x_min_mm) | (grid.x_mm > box.x_max_mm)
    off_y = (grid.y_mm < box.y_min_mm) | (grid.y_mm > box.y_max_mm)
    off_gy = predicted.gy[off_y[:, None] | off_x]
    lost = (off_gy > _FIELD_SHARE * top_gy).sum() / max((predicted.gy > _FIELD_SHARE * top_gy).sum(), 1)
    if lost < _MOST_LOST_SHARE and not (off_gy > _EDGE_SHARE * top_gy).any():
        return None
    size = f"{box.x_max_mm - box.x_min_mm:.0f} × {box.y_max_mm - box.y_min_mm:.0f} mm at the isocentre"
    return (
        f"the field reaches beyond {panel.name} ({size}): about {max(100 * lost, 1):.0f} % of its coverage "
        "is lost, and the beam may irradiate the panel's electronics. Bring the panel closer, or move it "
        "under the field"
    )
