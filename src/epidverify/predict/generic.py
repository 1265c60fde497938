"""Models for a linac that has not been commissioned, chosen from its MLC and beam quality."""

from collections.abc import Sequence

import numpy as np

from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel, HeadScatterModel, JawModel, LeafModel
from epidverify.machine.curves import RadialCurve
from epidverify.machine.water import WaterModel
from epidverify.predict.dose import with_reference_dose


def generic_model(quality: BeamQuality, layers: Sequence[LeafLayer] = ()) -> BeamModel:
    """A quality that does not say whether it is flattened is taken as flattened."""
    fff = bool(quality.fff)
    agility = bool(layers) and layers[0].pairs == 80
    radii = np.arange(0.0, 281, 10)
    if fff:
        off_axis = (1 + (radii / (480 / quality.energy_mv)) ** 2) ** -0.36
    else:
        off_axis = 1 + 0.04 * np.tanh(radii / 80)
    off_axis *= np.interp(radii, [0, 230, 260], [1, 1, 0.02])
    tpr = (
        float(np.interp(quality.energy_mv, [4, 6, 10, 15, 18], [0.62, 0.67, 0.74, 0.765, 0.78])) - 0.04 * fff
    )
    model = BeamModel(
        rests_on="typical values",
        source_sigma_mm=0.6,
        off_axis=RadialCurve(radii_mm=tuple(radii), values=tuple(off_axis)),
        jaws_x=JawModel(source_distance_mm=400, blur_mm=0.6),
        jaws_y=JawModel(source_distance_mm=470 if agility else 320, blur_mm=0.8),
        leaves=LeafModel(
            source_distance_mm=350 if agility else 510,
            tip_fraction=0.25,
            tip_length_mm=1.2,
            transmission=0.004 if agility else 0.012,
            interleaf_mm=0.004,
            tongue_groove_mm=0.4,
            scatter=0.002,
            beside_transmission=1.0 if layers and layers[0].boundaries_mm[-1] == 110 else 0.002,
        ),
        head_scatter=HeadScatterModel(
            narrow_weight=0.01 if fff else 0.035,
            narrow_sigma_mm=8,
            broad_weight=0.015 if fff else 0.05,
            broad_sigma_mm=22,
            monitor_backscatter=0.01,
        ),
        water=WaterModel(tpr_20_10=tpr),
    )
    return with_reference_dose(model, 0.0093)
