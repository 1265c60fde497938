"""The build-up of a measured depth dose, which the water kernel knows only from TPR20,10."""

import math

import numpy as np

from epidverify.commission.beam_data.comparison import depth_dose
from epidverify.commission.beam_data.tank import Tank
from epidverify.formats.beam_data import BeamData, DepthDose
from epidverify.machine.beam import DEPTH_MM, BeamModel, BuildUp

# Nearer the surface, a chamber is not yet under water.
_DEPTHS_MM = np.array([4.0, 6, 8, 10, 13, 16, 20, 25, 32, 40])
# Electrons from the head grow with the field, and patients' fields are mostly about this wide.
_USUAL_SIDE_MM = 100.0
# A scan that needs more has its surface in the wrong place.
_LEAST_FACTOR, _MOST_FACTOR = 0.75, 1.35


def with_build_up(model: BeamModel, data: BeamData, tank: Tank) -> BeamModel:
    """From the scan whose field is nearest the usual one. Without such a scan, the model is unchanged."""
    scans = [scan for scan in data.every(DepthDose) if scan.depth_mm[0] <= _DEPTHS_MM[0]]
    if not scans:
        return model
    scan = min(scans, key=lambda each: abs(math.log(each.field.side_mm / _USUAL_SIDE_MM)))
    curves = depth_dose(tank, scan, np.r_[DEPTH_MM, _DEPTHS_MM])
    factors = np.roll(curves.measured / curves.modelled, -1).round(4)
    if not _LEAST_FACTOR <= factors.min() <= factors.max() <= _MOST_FACTOR:
        return model
    build_up = BuildUp(depths_mm=(*_DEPTHS_MM.tolist(), DEPTH_MM), factors=tuple(factors.tolist()))
    return model.model_copy(update={"build_up": build_up})
