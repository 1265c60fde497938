"""Retaining the doses of the water tank after images have changed the model of the head.

Open fields in a tank hardly tell the head's scatter from the water's, so the tank's kernel makes up for what
its head has wrong. The images then correct the head, and the kernel must follow.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import lsq_linear

from epidverify.commission.beam_data.parameters import PARAMETERS
from epidverify.commission.beam_data.tank import Tank
from epidverify.core.arrays import Floats
from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.formats.beam_data import OpenField
from epidverify.machine.beam import DEPTH_MM, BeamDataRecord, BeamModel

_REFERENCE = (100.0, DEPTH_MM)
# By side and depth, how closely a square keeps its dose. Small fields are harder to measure.
_SIGMAS = {
    **{(mm, DEPTH_MM): 0.005 for mm in (5.0, 10.0)},
    **{(mm, DEPTH_MM): 0.001 for mm in (20.0, 30.0, 50.0, 70.0, 150.0, 200.0, 280.0)},
    **{(mm, depth_mm): 0.003 for mm in (30.0, 100.0, 200.0) for depth_mm in (100.0, 200.0)},
}
# A small square counts only if one of about its size was measured.
_SMALL_MM, _ALWAYS_FROM_MM, _SMALLER_BY = 10.0, 20.0, 0.8
_CORE = ("primary_range_scale", "core_scale")
_SCATTER = ("scatter_weight_scale", "scatter_range_scale", "attenuation_per_m", "scatter_growth_per_m")
_PRIORS = {each.key: each for each in PARAMETERS}
# The share of the source's variance, as the images showed it, that may be the panel's own blur.
_BLUR_SIGMA, _MOST_BLUR = 0.3, 0.85


def with_tank_doses(
    beam: BeamModel, tank_model: BeamModel, quality: BeamQuality, layers: Sequence[LeafLayer]
) -> BeamModel:
    """The beam with the kernel and the source for which its squares get the doses of the tank's model.

    An image cannot tell the source's blur from the panel's own, but a profile or a small field's output can.
    """
    record = tank_model.beam_data or BeamDataRecord()
    measured_mm = record.smallest_field_mm or _ALWAYS_FROM_MM
    if record.profiles and _SMALLER_BY * measured_mm > _SMALL_MM:
        # The penumbra of the profiles stands in for the small fields.
        measured_mm = 0.0
    squares = [square for square in _SIGMAS if square[0] >= min(_ALWAYS_FROM_MM, _SMALLER_BY * measured_mm)]
    sigmas = np.array([_SIGMAS[square] for square in squares])

    def doses(tank: Tank) -> Floats:
        return np.array(
            [
                tank.axis_gy_per_mu(OpenField(side_mm, side_mm), depth_mm, 1000 - depth_mm)
                for side_mm, depth_mm in (_REFERENCE, *squares)
            ]
        )

    # Without small fields nothing would stop the core from making up for errors of the head's scatter.
    names, most_blur = (
        ((*_CORE, *_SCATTER), _MOST_BLUR) if min(squares)[0] < _ALWAYS_FROM_MM else (_SCATTER, 0)
    )
    free = {name: _PRIORS[f"water.{name}"] for name in names if getattr(beam.water, name) is not None}
    start = np.array([*(getattr(beam.water, name) for name in free), 0.0])
    steps = np.array([*(each.sigma for each in free.values()), _BLUR_SIGMA])
    limits = np.array([*((each.low, each.high) for each in free.values()), (0, most_blur)]).T

    def model_at(point: Floats) -> BeamModel:
        *kernel, blur = (start + steps * point).tolist()
        water = beam.water.model_copy(update=dict(zip(free, kernel, strict=True)))
        return beam.model_copy(
            update={"water": water, "source_sigma_mm": beam.source_sigma_mm * (1 - blur) ** 0.5}
        )

    own, wanted = Tank(beam, quality, layers, 0.0), doses(Tank(tank_model, quality, layers, 0.0))

    def misfit(point: Floats) -> Floats:
        ratios = doses(own.varied(model_at(point), 0.0)) / wanted
        return np.asarray(np.log(ratios[1:] / ratios[0]) / sigmas)

    # The doses are so nearly linear in these values that one set of slopes serves.
    doses(own)
    point: Floats = np.zeros(len(start))
    off = misfit(point)
    slopes = np.column_stack([misfit(step) - off for step in np.eye(len(start))])
    low, high = (limits - start) / steps
    for _ in range(2):
        system = np.vstack([slopes, np.eye(len(start))]), np.r_[slopes @ point - off, np.zeros(len(start))]
        point = lsq_linear(*system, bounds=(np.minimum(low, 0), np.maximum(high, 1e-6)), method="bvls").x
        off = misfit(point)
    # Just inside the limits, or rounding could pass them.
    model = model_at(point * (1 - 1e-9))
    scale = wanted[0] / doses(own.varied(model, 0.0))[0]
    return model.model_copy(update={"gy_per_fluence_mu": model.gy_per_fluence_mu * float(scale)})
