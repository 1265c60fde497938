"""A beam model with every effect off, unless a test asks for it."""

from epidverify.machine.beam import BeamModel, HeadScatterModel, JawModel, LeafModel
from epidverify.machine.water import WaterModel


def ideal_model(leaf_transmission=0.0, jaw_transmission=0.0, **leaves):
    jaw = JawModel(source_distance_mm=400, blur_mm=0, transmission=jaw_transmission)
    plain = {"source_distance_mm": 500, "tip_fraction": 0, "tip_length_mm": 1, "tongue_groove_mm": 0}
    return BeamModel(
        rests_on="nothing",
        source_sigma_mm=0,
        jaws_x=jaw,
        jaws_y=jaw,
        leaves=LeafModel(transmission=leaf_transmission, **plain | leaves),
        head_scatter=HeadScatterModel(narrow_weight=0, narrow_sigma_mm=8, broad_weight=0, broad_sigma_mm=20),
        water=WaterModel(tpr_20_10=0.68),
    )
