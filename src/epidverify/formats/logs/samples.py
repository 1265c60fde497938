"""What the readers and writers of logs share: scales, MLCs, and when the beam counts as on."""

import numpy as np

from epidverify.core.arrays import Floats, Mask
from epidverify.formats import limits
from epidverify.formats.dicom import Unusable

COPY_AGAIN = "copy it from the linac again"
OUTWARD = np.array([-1.0, 1.0])
# The widths of the leaf pairs, for each layer.
MILLENNIUM_80 = ((10.0,) * 40,)
MILLENNIUM_120 = ((10.0,) * 10 + (5.0,) * 40 + (10.0,) * 10,)
HD_120 = ((5.0,) * 14 + (2.5,) * 32 + (5.0,) * 14,)
HALCYON = ((10.0,) * 28, (10.0,) * 29)
AGILITY = ((5.0,) * 80,)
# At its lowest dose rates, a linac pulses about ten times a second.
_PULSES_APART_S = 0.12
# During a hold, a real TrueBeam's count crept up by 0.05 MU a second.
_CREEP_MU_PER_S = 0.25


def edges_of(widths_mm: tuple[tuple[float, ...], ...]) -> Floats:
    """The lower and the upper edge of each pair, with the shape (2, pairs)."""
    upper_mm = np.concatenate([np.cumsum(layer) - sum(layer) / 2 for layer in widths_mm])
    return np.stack([upper_mm - np.concatenate(widths_mm), upper_mm])


def unwrapped(angles_deg: Floats) -> Floats:
    """From a first angle between 0° and 360°, without the jumps of a full turn."""
    turns = np.round(np.diff(angles_deg, prepend=angles_deg[0] % 360) / 360).cumsum()
    return np.asarray(angles_deg - 360 * turns)


def check_samples(count: int) -> None:
    if count < 2:
        raise Unusable(f"the log holds no samples: {COPY_AGAIN}")
    if count > limits.LOG_SAMPLES:
        raise Unusable(f"{count:,} samples are past the limit of {limits.LOG_SAMPLES:,} for a log")


def rising(meter: Floats, most_fall: float) -> Floats:
    """The readings without their jitter. A meter that runs backward by more than that is damaged."""
    highest = np.maximum.accumulate(meter)
    if meter[0] < -most_fall or (highest - meter).max() > most_fall:
        raise Unusable(f"the log is damaged, since its MU run backward: {COPY_AGAIN}")
    return highest


def beam_is_on(mu: Floats, held: Mask, interval_s: float) -> Mask:
    """The samples just before and just after which dose was given, whatever the linac says of its state."""

    def rise_mu(samples: int) -> Floats:
        padded = np.pad(mu, samples, mode="edge")
        return np.asarray(np.minimum(mu - padded[: -2 * samples], padded[2 * samples :] - mu))

    is_pulsing = rise_mu(max(round(_PULSES_APART_S / interval_s), 1)) > 0
    return (rise_mu(1) > _CREEP_MU_PER_S * interval_s) | (is_pulsing & ~held)


def slack_of(meter: Floats, samples: float, resolution: float) -> Floats:
    """How far the meter moves in the time that may lie between its reading and the positions'."""
    steps = np.abs(np.diff(meter, prepend=meter[0], append=meter[-1]))
    return np.asarray(samples * np.maximum(steps[:-1], steps[1:]) + resolution)
