"""Portal dose, in which transit images are compared with each other and with their prediction.

It is the fluence that the panel saw, in the Gy that the same fluence of the open beam stands for, scaled to
the isocentre. No water kernel spreads it, so each pixel belongs to one ray through the patient.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import clean
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.resample import area_average
from epidverify.machine.machine import Machine
from epidverify.machine.transit import SlabFit, TransitModel, generic_transit_model

# The blur calms the noise that undoing the panel's kernel sharpens. The prediction gets the same.
PIXEL_MM, BLUR_MM = 1.0, 1.0

Standing = Literal["commissioned", "no_slab_fit", "slab_fit_outdated", "other_distance"]


@dataclass(frozen=True)
class ChosenModel:
    """Without a slab `fit` that holds at the panel's distance, the model is generic. `standing` says why."""

    model: TransitModel
    standing: Standing
    fit: SlabFit | None = None


def transit_model_for(machine: Machine, quality: BeamQuality, sid_mm: float) -> ChosenModel:
    model = machine.qualities[str(quality)]
    fit = model.slab_fit(sid_mm)
    if fit and model.holds(fit):
        return ChosenModel(fit.model, "commissioned", fit)
    generic = generic_transit_model(model.beam, bool(quality.fff))
    if fit:
        return ChosenModel(generic, "slab_fit_outdated")
    return ChosenModel(generic, "other_distance" if model.slab_fits else "no_slab_fit")


def portal_dose(image: PortalImage, machine: Machine, quality: BeamQuality, beam: Beam | None) -> Dose:
    """One image, on pixels whose centres are whole mm. The beam gives only the angles for the panel's sag.

    It does not depend on a slab fit, so a stored baseline stays comparable. The panel may be at any distance:
    `transit_model_for` says whether a prediction holds there.
    """
    header, model = image.acquisition, machine.qualities[str(quality)]
    sid_mm = model.calibration.distances_mm[0] if model.calibration else header.sid_mm
    calibration = machine.calibration(quality, replace(header, sid_mm=sid_mm))
    x_mm, y_mm = calibration.offset.during(beam, header)
    fluence = AnalyticConverter(model.beam, calibration.panel).fluence_of(clean(image), header)
    own = fluence.grid.shifted(-x_mm, -y_mm)
    grid = Grid.covering(own.box.grown(-4 * BLUR_MM - PIXEL_MM), PIXEL_MM)
    gy = area_average(fluence.mu, own, grid, BLUR_MM) * model.beam.gy_per_fluence_mu
    if fluence.masked is None:
        return Dose(grid, gy)
    return Dose(grid, gy, area_average(fluence.masked.astype(np.float32), own, grid, BLUR_MM) > 0.05)
