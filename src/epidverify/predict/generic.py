"""Models for a linac that has not been commissioned, chosen from its MLC and beam quality.

generic_models.json holds those that were fitted to public beam data; tools/fit_generic_models.py writes it.
Any other takes its beam from the nearest of them. docs/generic-models.md says what each rests on.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from importlib import resources

import numpy as np
from pydantic import TypeAdapter

from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel
from epidverify.machine.curves import RadialCurve
from epidverify.predict.dose import Phantom, with_reference_dose
from epidverify.predict.heads import AGILITY, HALCYON, MILLENNIUM, HeadType, head_of

FittedModels = dict[str, dict[str, BeamModel]]
FITTED_FILE = "generic_models.json"
NOMINAL_GY_PER_MU, NOMINAL_SSD_MM = 0.01, 1000.0
# No convention of calibration moves the dose further than this from the nominal one.
PLAUSIBLE_OVER_NOMINAL = (0.7, 1.5)
_FITTED_HEADS = (AGILITY, MILLENNIUM, HALCYON)
_ENERGIES_MV = (2.5, 4, 6, 8, 10, 15, 18, 25)
_DMAX_MM = (7, 11, 15, 20, 23, 28, 33, 37)
_TPR_20_10 = {
    "Varian": (0.56, 0.62, 0.668, 0.71, 0.738, 0.762, 0.782, 0.80),
    "Elekta": (0.56, 0.635, 0.682, 0.715, 0.733, 0.76, 0.778, 0.80),
}
# Elekta raises an unflattened beam's energy until it penetrates like the flattened one. Varian does not.
_FFF_TPR_DROP = {"Varian": 0.036, "Elekta": 0.01}
_FFF_ENERGY_FACTOR = {"Varian": 1.0, "Elekta": 1.12}


def generic_model(quality: BeamQuality, layers: Sequence[LeafLayer] = ()) -> BeamModel:
    """A quality that does not say whether it is flattened is taken as flattened, except on a Halcyon."""
    head = head_of(layers)
    return _generic_model(
        BeamQuality(quality.energy_mv, head is HALCYON if quality.fff is None else quality.fff), head
    )


def with_typical_leaves(model: BeamModel, quality: BeamQuality, layers: Sequence[LeafLayer]) -> BeamModel:
    """A model that was commissioned before any plan showed the MLC, with that MLC's generic leaves."""
    return model.model_copy(update={"leaves": generic_model(quality, layers).leaves})


@lru_cache(maxsize=64)
def _generic_model(quality: BeamQuality, head: HeadType) -> BeamModel:
    return with_nominal_dose(derived_model(quality, head, _fitted_models()), quality)


@cache
def _fitted_models() -> FittedModels:
    stored = resources.files(__package__).joinpath(FITTED_FILE).read_bytes()
    return TypeAdapter(FittedModels).validate_json(stored)


def with_nominal_dose(model: BeamModel, quality: BeamQuality) -> BeamModel:
    """1 cGy/MU at the depth of maximum dose in the 100 mm square, at an SSD of 1000 mm."""
    dmax_mm = float(np.interp(quality.energy_mv, _ENERGIES_MV, _DMAX_MM))
    scaled = with_reference_dose(model, NOMINAL_GY_PER_MU, Phantom(dmax_mm, NOMINAL_SSD_MM))
    return scaled.model_copy(update={"from_beam_data": False, "dose_is_nominal": True})


def typical_tpr(quality: BeamQuality, head: HeadType) -> float:
    flattened = float(np.interp(quality.energy_mv, _ENERGIES_MV, _TPR_20_10[head.maker]))
    return flattened - _FFF_TPR_DROP[head.maker] * bool(quality.fff)


def derived_model(
    quality: BeamQuality, head: HeadType, fitted: Mapping[str, Mapping[str, BeamModel]]
) -> BeamModel:
    """From the fitted beam with the same filter, of the same maker if there is one, and nearest in energy."""
    candidates = [
        (donor_head, BeamQuality.parse(key), model)
        for donor_head in _FITTED_HEADS
        for key, model in fitted.get(donor_head.name, {}).items()
        if BeamQuality.parse(key).fff == quality.fff
    ]
    donor_head, donor_quality, donor = min(
        candidates,
        key=lambda c: (c[0].maker != head.maker, abs(math.log(c[1].energy_mv / quality.energy_mv))),
    )
    if (donor_head, donor_quality) == (head, quality):
        return donor
    tpr = donor.water.tpr_20_10 + typical_tpr(quality, head) - typical_tpr(donor_quality, donor_head)
    # The donor's own deviation from the typical value counts less at the energies far from it.
    tpr -= (donor.water.tpr_20_10 - typical_tpr(donor_quality, donor_head)) * min(
        abs(math.log(quality.energy_mv / donor_quality.energy_mv)) / 2, 1
    )
    changes: dict[str, object] = {
        "water": donor.water.model_copy(update={"tpr_20_10": min(max(tpr, 0.58), 0.81)})
    }
    if (head.jaws_x, head.jaws_y) != (donor_head.jaws_x, donor_head.jaws_y):
        changes |= {"jaws_x": head.jaws_x, "jaws_y": head.jaws_y}
    leaves = donor.leaves if head is donor_head else head.leaves
    # A beam's own curve of transmission is not known, only that a softer beam passes less.
    harder = _penetration(quality, head) / (_penetration(donor_quality, head) if head is donor_head else 1)
    changes["leaves"] = leaves.model_copy(update={"transmission": round(leaves.transmission * harder, 5)})
    if quality.fff:
        changes["off_axis"] = _narrowed(
            donor.off_axis, _energy_mv(quality, head) / _energy_mv(donor_quality, donor_head)
        )
    changes["rests_on"] = (
        f"typical collimators ({head.name}) and a typical TPR20,10 for {quality}, with no data of its own; "
        f"the rest is from the generic {donor_head.name} {donor_quality} model"
    )
    return donor.model_copy(update=changes)


def _penetration(quality: BeamQuality, head: HeadType) -> float:
    """Transmission through the leaves, relative to that of the quality that the head's figure is for."""
    if head is HALCYON:
        return 1.0
    return float(np.interp(typical_tpr(quality, head), (0.56, 0.63, 0.675, 0.74), (0.65, 0.85, 1.0, 1.15)))


def _energy_mv(quality: BeamQuality, head: HeadType) -> float:
    return quality.energy_mv * _FFF_ENERGY_FACTOR[head.maker]


def _narrowed(curve: RadialCurve, energy_ratio: float) -> RadialCurve:
    """An unflattened beam's peak narrows with energy. The primary collimator's shadow stays where it is."""
    radii_mm = np.array(curve.radii_mm)
    open_mm = np.minimum(radii_mm, 200)
    scaled_mm = open_mm * energy_ratio**0.9
    slope_per_mm = np.log(curve.at(np.array([200.0]))[0] / curve.at(np.array([160.0]))[0]) / 40
    peak = curve.at(np.minimum(scaled_mm, 200)) * np.exp(slope_per_mm * np.maximum(scaled_mm - 200, 0))
    values = peak * curve.at(radii_mm) / curve.at(open_mm)
    return RadialCurve(radii_mm=curve.radii_mm, values=tuple(values.clip(1e-3).round(5).tolist()))
