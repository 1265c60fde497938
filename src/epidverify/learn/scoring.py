"""How well a converted dose meets its target, by the measure of Dal Bosco et al. 2023."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from epidverify.compare.detectors import as_read_by
from epidverify.compare.gamma import gamma
from epidverify.compare.gamma_points import sampled_gy
from epidverify.compare.statistics import GammaStatistics, statistics_of
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.correction import corrected
from epidverify.core.criteria import GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.core.resample import area_average
from epidverify.learn.examples import Example
from epidverify.predict.dose import predict_dose

CRITERIA = GammaCriteria(dose_percent=2, distance_mm=2)
GAMMA_CAP = 2.0
SCORING_SPACING_MM = 1.0
SCREENING_PASS_PERCENT = 95.0


@dataclass(frozen=True)
class Dropped:
    name: str
    reason: str


def score(dose: Dose, target: Readings) -> GammaStatistics:
    """Gamma at the target's detectors. Whatever is finer than 1 mm is first averaged onto 1 mm pixels."""
    reference, evaluated = _coarsened(target.dose), _coarsened(dose)
    if target.detector_mm > 2 * evaluated.grid.dx_mm:
        evaluated = as_read_by(evaluated, target.detector_mm)
    found = gamma(reference, evaluated, CRITERIA, cap=GAMMA_CAP)
    values = found.values[found.scored]
    high = found.scored & (reference.gy > reference.gy[found.scored].max() / 2)
    ratios = sampled_gy(evaluated, reference.grid)[high] / reference.gy[high]
    return statistics_of(values, int(found.over_threshold.sum()), ratios, 0.0)


def analytic_with_plan(example: Example, analytic: AnalyticConverter) -> Dose:
    """The analytic dose as `verify` has it, with its correction from the plan."""
    beam, alone = example.beam, analytic.dose_of(example.image, example.acquisition)
    seen = analytic.panel.seen(analytic.beam, beam.meterset_mu)
    if seen == analytic.beam:
        return alone
    moved = example.in_gantry_frame(alone)
    predicted, panel_view = (predict_dose(beam, model, moved.grid) for model in (analytic.beam, seen))
    return replace(alone, gy=corrected(moved, predicted, panel_view, example.sag_mm2).gy)


def screen(examples: Sequence[Example], analytic: AnalyticConverter) -> tuple[list[Example], list[Dropped]]:
    """Leave out what the analytic converter finds to be a faulty delivery, or a wrong pair."""
    kept, dropped = [], []
    for example in examples:
        try:
            rate = score(analytic_with_plan(example, analytic), example.target).pass_rate_percent
        except ComparisonError as error:
            dropped.append(Dropped(example.name, str(error)))
            continue
        if rate > SCREENING_PASS_PERCENT:
            kept.append(example)
        else:
            reason = f"{rate:.1f} % of points pass at {CRITERIA} with the analytic converter"
            dropped.append(Dropped(example.name, f"{reason}; more than {SCREENING_PASS_PERCENT:g} % must"))
    return kept, dropped


def _coarsened(dose: Dose) -> Dose:
    own = dose.grid
    if max(own.dx_mm, own.dy_mm) > 0.9 * SCORING_SPACING_MM:
        return dose
    grid = Grid.covering(own.box.grown(-1.5 * SCORING_SPACING_MM), SCORING_SPACING_MM)
    masked = None if dose.masked is None else area_average(dose.masked.astype(np.float32), own, grid) > 0.01
    return Dose(grid, area_average(dose.gy, own, grid), masked)
