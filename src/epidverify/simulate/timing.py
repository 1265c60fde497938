"""How long a delivery takes, and how far the leaves fall behind their plan meanwhile."""

from dataclasses import replace

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.plan import Beam

# Typical limits. The slowest part sets the pace of each step.
_MU_PER_S, _FFF_MU_PER_S = 10.0, 23.0
_LEAF_MM_PER_S, _GANTRY_DEG_PER_S = 25.0, 6.0


def step_seconds(beam: Beam) -> Floats:
    """The time from each control point to the next."""
    banks = (bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm))
    paces = [
        beam.step_mu / (_FFF_MU_PER_S if beam.quality.fff else _MU_PER_S),
        np.abs(np.diff(beam.gantry_deg)) / _GANTRY_DEG_PER_S,
        *(np.abs(np.diff(bank, axis=0)).max(axis=1) / _LEAF_MM_PER_S for bank in banks),
    ]
    return np.asarray(np.max(paces, axis=0))


def lagging(beam: Beam, lag_s: float) -> Beam:
    """The beam with its leaves late by this time. While the beam is off, they catch up."""
    behind = np.where(beam.step_mu > 0, lag_s / np.maximum(step_seconds(beam), lag_s or 1), 0)[:, None]

    def late(bank_mm: Floats) -> Floats:
        return np.vstack([bank_mm[:1], bank_mm[1:] - behind * np.diff(bank_mm, axis=0)])

    layers = (
        replace(each, bank1_mm=late(each.bank1_mm), bank2_mm=late(each.bank2_mm)) for each in beam.layers
    )
    return replace(beam, layers=tuple(layers))
