"""A beam's dose in water."""

from dataclasses import dataclass

import numpy as np

from epidverify.core.beams import open_field
from epidverify.core.filtering import convolve
from epidverify.core.grid import Grid
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose, Fluence
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import DEPTH_MM, BeamModel
from epidverify.predict.fluence import field_box, predict_fluence

# Fluence this far outside the jaws still scatters dose into the field.
MARGIN_MM = 30.0
# Without fluence beyond them, the outermost pixels would read low.
_BORDER_MM = 8.0


@dataclass(frozen=True)
class Phantom:
    """A plane in a water tank. Without an SSD, the plane passes through the isocentre."""

    depth_mm: float = DEPTH_MM
    ssd_mm: float | None = None

    def magnification(self, sad_mm: float) -> float:
        return 1.0 if self.ssd_mm is None else (self.ssd_mm + self.depth_mm) / sad_mm


ISOCENTRE_PLANE = Phantom()


def field_grid(beam: Beam, spacing_mm: float = 1.0) -> Grid:
    return Grid.covering(field_box(beam).grown(MARGIN_MM), spacing_mm)


def predict_dose(
    beam: Beam, model: BeamModel, grid: Grid | None = None, phantom: Phantom = ISOCENTRE_PLANE
) -> Dose:
    """Dose on a grid that is scaled to the isocentre; by default 1 mm around the field."""
    grid = grid or field_grid(beam)
    bordered, _ = grid.extended_to(grid.box.grown(_BORDER_MM))
    whole, _ = bordered.extended_to(field_box(beam).grown(MARGIN_MM))
    wanted = whole.place_of(grid)
    dose = dose_from_fluence(predict_fluence(beam, model, whole), model, phantom, beam.sad_mm)
    return Dose(grid, dose.gy[wanted])


def dose_from_fluence(fluence: Fluence, model: BeamModel, phantom: Phantom, sad_mm: float) -> Dose:
    grid, mu = fluence.grid, fluence.mu
    if phantom.depth_mm != DEPTH_MM:
        radius_mm = np.sqrt(grid.x_mm**2 + grid.y_mm[:, None] ** 2, dtype=np.float32)
        mu = mu * model.water.off_axis_factor(radius_mm, phantom.depth_mm)
    magnification = phantom.magnification(sad_mm)
    spread = convolve(mu, grid, model.water.kernel(phantom.depth_mm, magnification))
    return Dose(grid, spread * (model.gy_per_fluence_mu / magnification**2))


def axis_dose_gy(beam: Beam, model: BeamModel, phantom: Phantom = ISOCENTRE_PLANE) -> float:
    return float(predict_dose(beam, model, Grid(0, 0, 1, 1, 1, 1), phantom).gy[0, 0])


def reference_gy_per_mu(model: BeamModel, phantom: Phantom = ISOCENTRE_PLANE) -> float:
    """Dose on the axis of the 100 mm square."""
    return axis_dose_gy(open_field(BeamQuality(0, None), mu=1), model, phantom)


def with_reference_dose(model: BeamModel, gy_per_mu: float, phantom: Phantom = ISOCENTRE_PLANE) -> BeamModel:
    scale = gy_per_mu / reference_gy_per_mu(model, phantom)
    return model.model_copy(update={"gy_per_fluence_mu": model.gy_per_fluence_mu * scale})
