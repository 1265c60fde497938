"""The fitted values as a physicist reads them: which came from the images, and which are assumed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from epidverify.commission.images.parameters import Models, Parameter
from epidverify.commission.images.solver import Solution
from epidverify.commission.water_view import chamber_readings
from epidverify.core.plan import LeafLayer
from epidverify.core.quality import BeamQuality
from epidverify.machine.beam import BeamModel

# A value counts as fitted once the images have narrowed its prior this far.
_FITTED_BELOW = 0.7


@dataclass(frozen=True)
class FittedValue:
    label: str
    prior: str
    value: str
    status: str


def summarised(parameters: list[Parameter], prior: Models, solution: Solution) -> tuple[FittedValue, ...]:
    """One row for each label. Values by leaf or by radius share a label, and show their range."""
    rows = []
    for label in dict.fromkeys(parameter.label for parameter in parameters):
        chosen = [parameter.label == label for parameter in parameters]
        group = list(compress(parameters, chosen))
        fitted = int(np.sum(solution.narrowing[chosen] < _FITTED_BELOW))
        status = {0: "assumed", len(group): "fitted"}.get(fitted, f"{fitted} of {len(group)} fitted")
        rows.append(FittedValue(label, _shown(group, prior), _shown(group, solution.models), status))
    if not any("tongue_groove_mm" in parameter.path for parameter in parameters):
        width = f"{prior.beam.leaves.tongue_groove_mm:.3g} mm"
        rows.append(FittedValue("Tongue and groove", width, width, "assumed"))
    rows.append(FittedValue("Panel rotation", "0°", f"{solution.models.panel.rotation_deg:.2f}°", "fitted"))
    ghosting_mu = solution.models.panel.ghosting_mu
    status = "assumed" if ghosting_mu is None else "fitted"
    rows.append(FittedValue("Ghosting", "0 MU", f"{ghosting_mu or 0:.2f} MU", status))
    status = "from beam data" if prior.beam.from_beam_data else "assumed"
    rows.append(FittedValue("Water kernel and the beam's off-axis profile", "", "", status))
    rows.append(
        FittedValue("Dose for each MU", "", "", "nominal" if prior.beam.dose_is_nominal else "measured")
    )
    return tuple(rows)


def leaves_in_water(beam: BeamModel, quality: BeamQuality, layers: Sequence[LeafLayer]) -> list[FittedValue]:
    """What a chamber should measure. The other values of the leaves are as the panel sees them."""
    if not layers:
        return []
    percent, gap_mm = chamber_readings(beam, quality, layers)
    chamber = beam.beam_data and beam.beam_data.chamber
    rows = (
        ("Leaf transmission in water", f"{percent:.2f} %", chamber and chamber.transmission_percent),
        ("Dosimetric leaf gap in water", f"{gap_mm:.2f} mm", chamber and chamber.dosimetric_gap_mm),
    )
    return [
        FittedValue(label, "", value, "from the panel's known response" if given is None else "measured")
        for label, value, given in rows
    ]


def _shown(group: list[Parameter], models: Models) -> str:
    values = [models.value(parameter.path) for parameter in group]
    ends = dict.fromkeys(f"{round(value, 6):.3g}" for value in (min(values), max(values)))
    return f"{' to '.join(ends)} {group[0].unit}".strip()
