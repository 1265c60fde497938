"""A fitted value as a physicist would say it."""

import numpy as np

from epidverify.core.plan import Beam
from epidverify.diagnose.causes import DROPPED_SHARE, Cause
from epidverify.diagnose.motion import lag_distance_mm
from epidverify.diagnose.regression import FittedSize

UNITS = {
    "output": "%",
    "collimator": "°",
    "incomplete": "MU",
    "dropped_segment": "MU",
    "leaf_lag": "control points",
    "jaw_tracking": "",
}


def wording(cause: Cause, reading: FittedSize, beam: Beam | None = None) -> str:
    size, more = _size(cause, reading), reading.value > 0
    match cause.kind:
        case "output":
            return f"the output is {size} too {'high' if more else 'low'}"
        case "leaf_gap":
            return f"the leaf gap is {size} {'wider' if more else 'narrower'} than planned"
        case "collimator":
            return f"the collimator is turned {size} too far {'counter-' if more else ''}clockwise"
        case "shift":
            return f"the field lies {size} toward {'+' if more else '−'}{cause.axis} on the panel"
        case "jaw":
            return f"the {side_name(cause)} jaw is {too_far(cause, reading)}"
        case "leaf_offset":
            return f"both banks are {size} toward bank {2 if more else 1}"
        case "pair":
            return f"both leaves of pair {pair_name(cause, beam)} are {size} toward bank {2 if more else 1}"
        case "leaf":
            return f"{side_name(cause)} leaf {pair_name(cause, beam)} is {too_far(cause, reading)}"
        case "leaf_lag":
            distance = f", which is {lag_distance_mm(beam, reading.value):.1f} mm (RMS)" if beam else ""
            return f"the leaves {'lag' if more else 'lead'} the plan by {size}{distance}"
        case "jaw_tracking":
            place = "where they began" if cause.index else "at their widest"
            return f"the jaws did not track the leaves, and stood {place}"
        case "incomplete":
            return f"the beam stopped {size} early"
        case "dropped_segment":
            number = np.count_nonzero(beam.step_mu[: cause.index + 1]) if beam else cause.index + 1
            if beam and not is_dropped(cause, reading, beam):
                return f"segment {number} got {size} too {'many' if more else 'few'}"
            return f"segment {number} was not delivered: {size} are missing"


def is_dropped(segment: Cause, reading: FittedSize, beam: Beam) -> bool:
    return bool(reading.value < -DROPPED_SHARE * beam.step_mu[segment.index])


def _size(cause: Cause, reading: FittedSize) -> str:
    digits = 2 if reading.sigma < 0.095 else 1
    unit = UNITS.get(cause.kind, "mm")
    return f"{abs(reading.value):.{digits}f} ± {reading.sigma:.{digits}f}{'' if unit == '°' else ' '}{unit}"


def too_far(cause: Cause, reading: FittedSize) -> str:
    """Out is away from the opposite side, which opens the field."""
    return f"{_size(cause, reading)} too far {'out' if (reading.value > 0) == bool(cause.side) else 'in'}"


def side_name(cause: Cause) -> str:
    return f"{cause.axis.upper()}{cause.side + 1}"


def pair_name(cause: Cause, beam: Beam | None) -> str:
    return f"{cause.index + 1}" + (f" of layer {cause.layer + 1}" if beam and len(beam.layers) > 1 else "")
