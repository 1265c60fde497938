"""The paper's measures of one converted dose, and how much of a planning error it shows."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from epidverify.compare.gamma import gamma
from epidverify.compare.gamma_points import covered_by, known_maximum_gy, sampled_gy
from epidverify.core.arrays import Floats
from epidverify.core.criteria import GammaCriteria, Record
from epidverify.core.grid import Box, Grid
from epidverify.core.planes import Dose
from epidverify.studies.mlp.published import CRITERIA, GRIDS_MM, THRESHOLD_PERCENT

Form = Literal["scaled", "absolute", "coarse"]
# The paper's global criteria, at the threshold that `verify` uses.
USUAL = GammaCriteria()
EXPOSURE_CRITERIA = tuple(
    each.model_copy(update={"threshold_percent": USUAL.threshold_percent})
    for each in CRITERIA
    if not each.local
)
_GAMMA_CAP = 1.001


class Rates(Record):
    """One beam's pass rates, in the order of CRITERIA.

    The form `scaled` has each map scaled to its own maximum. `coarse` is absolute, with the converted dose
    also cut down to the grid's points.
    """

    site: str
    image: str
    converter: str
    form: Form
    grid_mm: int
    pass_percent: tuple[float, ...]


class Exposure(Record):
    """One beam's converted dose against a faulty planning dose, with rates for EXPOSURE_CRITERIA.

    `shown_percent` is the projection of their difference onto the error that is really there.
    `difference_percent` is its median where the planning dose exceeds half its maximum.
    """

    site: str
    image: str
    converter: str
    shown_percent: float
    difference_percent: float
    pass_percent: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class PointPairs:
    """Doses at the same points, in percent of the reference's maximum."""

    reference: Floats
    converted: Floats


def on_grid(dose: Dose, grid: Grid) -> Dose:
    """The dose at the grid's points, as a planning system gives it."""
    return Dose(grid, sampled_gy(dose, grid), ~covered_by(dose, grid))


def pass_percent(reference: Dose, evaluated: Dose, criteria: GammaCriteria) -> float:
    """A point that the evaluated dose does not cover has failed."""
    found = gamma(reference, evaluated, criteria, cap=_GAMMA_CAP)
    counted = found.over_threshold if reference.masked is None else found.over_threshold & ~reference.masked
    return 100 * float(np.mean(found.values[counted] <= 1))


def rates_of(reference: Dose, converted: Dose, site: str, image: str, converter: str) -> list[Rates]:
    rows = []
    for grid_mm in GRIDS_MM:
        points = _near_field(reference, grid_mm)
        coarse = on_grid(converted, points.grid)
        # Both maxima are taken on the same points, since a coarse grid misses the peak.
        factor = known_maximum_gy(points, "reference") / known_maximum_gy(coarse, "converted")
        forms: dict[Form, Dose] = {
            "scaled": replace(converted, gy=converted.gy * factor),
            "absolute": converted,
        }
        if grid_mm == GRIDS_MM[0]:
            forms["coarse"] = coarse
        for form, evaluated in forms.items():
            rates = tuple(pass_percent(points, evaluated, criteria) for criteria in CRITERIA)
            rows.append(
                Rates(
                    site=site,
                    image=image,
                    converter=converter,
                    form=form,
                    grid_mm=grid_mm,
                    pass_percent=rates,
                )
            )
    return rows


def point_pairs(reference: Dose, converted: Dose) -> PointPairs:
    """At the points of the coarsest grid that lie above the threshold."""
    points = _near_field(reference, GRIDS_MM[0])
    per_gy = 100 / known_maximum_gy(points, "reference")
    used = covered_by(converted, points.grid) & covered_by(reference, points.grid)
    used &= points.gy * per_gy > THRESHOLD_PERCENT
    return PointPairs(points.gy[used] * per_gy, sampled_gy(converted, points.grid)[used] * per_gy)


def exposure_of(true: Dose, faulty: Dose, converted: Dose, site: str, image: str, converter: str) -> Exposure:
    planned = _near_field(faulty, 1)
    grid, maximum_gy = planned.grid, known_maximum_gy(planned, "planning")
    used = covered_by(converted, grid) & (planned.gy > maximum_gy * USUAL.threshold_percent / 100)
    error, seen = ((sampled_gy(dose, grid) - planned.gy)[used].astype(float) for dose in (true, converted))
    high = planned.gy[used] > maximum_gy / 2
    return Exposure(
        site=site,
        image=image,
        converter=converter,
        shown_percent=100 * float(seen @ error / (error @ error)),
        difference_percent=100 * float(np.median((seen / planned.gy[used])[high])),
        pass_percent=tuple(pass_percent(planned, converted, each) for each in EXPOSURE_CRITERIA),
    )


def _near_field(dose: Dose, spacing_mm: float) -> Dose:
    return on_grid(dose, Grid.covering(field_box_of(dose), spacing_mm))


def field_box_of(dose: Dose) -> Box:
    """What lies above the threshold, and room around it for gamma's search."""
    lit = dose.gy > known_maximum_gy(dose, "reference") * THRESHOLD_PERCENT / 100
    if dose.masked is not None:
        lit &= ~dose.masked
    x_mm, y_mm = dose.grid.x_mm[lit.any(axis=0)], dose.grid.y_mm[lit.any(axis=1)]
    return Box(x_mm[0], x_mm[-1], y_mm[0], y_mm[-1]).grown(10)
