"""How well a fitted machine reproduces one commissioning image, judged as `verify` would judge it."""

from dataclasses import dataclass, replace

import numpy as np

from epidverify.commission.images.forward import found_offset_mm
from epidverify.commission.images.pairing import Pair
from epidverify.commission.images.parameters import Models
from epidverify.commission.panel_checks import PanelObservation
from epidverify.compare.background import DARK_DRIFT, background_gy
from epidverify.compare.statistics import GammaStatistics, compare
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.core.arrays import Floats
from epidverify.core.criteria import Criteria
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.resample import interpolate
from epidverify.predict.dose import predict_dose, reference_gy_per_mu

_CRITERIA = Criteria()
# Below this share of the open beam's dose an image is mostly leakage, which is never modelled as closely.
_FAINT_SHARE = 0.06
_FAINT_FAIL_BELOW_PERCENT = 40.0
_DARK_SIGMAS = 2
_KEPT_SPACING_MM = 1.0


@dataclass(frozen=True, eq=False)
class Assessment:
    """`misfit` says what is wrong, if anything. `seen` is None for an image that was left out of the fit."""

    file: str
    beam_name: str
    statistics: GammaStatistics
    misfit: str | None
    cannot_be_right: bool
    difference_percent: Floats
    grid: Grid
    seen: PanelObservation | None

    @property
    def used(self) -> bool:
        return self.seen is not None


def assess(pair: Pair, image: CleanImage, models: Models, own: Floats | None) -> Assessment:
    beam, acquisition = pair.beam, pair.image.acquisition
    on_panel = AnalyticConverter(models.beam, models.panel).dose_of(image, acquisition)
    x_mm, y_mm = models.offset.during(beam, acquisition)
    measured = on_panel.shifted(-x_mm, -y_mm)
    predicted = predict_dose(beam, models.panel.seen(models.beam, beam.meterset_mu), measured.grid)
    open_gy = beam.meterset_mu * models.beam.gy_per_fluence_mu
    dark_gy = background_gy(predicted, measured, open_gy, _CRITERIA.corrections.background_percent)
    measured = replace(measured, gy=measured.gy - dark_gy)
    peak_gy = float(predicted.gy.max())
    # An image of leakage alone cannot agree more closely than the panel's dark signal is known.
    percent = max(_CRITERIA.gamma.dose_percent, round(100 * _DARK_SIGMAS * DARK_DRIFT * open_gy / peak_gy))
    criteria = _CRITERIA.gamma.model_copy(update={"dose_percent": percent})
    comparison = compare(predicted, measured, criteria)
    rate = comparison.statistics.pass_rate_percent
    is_faint = peak_gy < _FAINT_SHARE * beam.meterset_mu * reference_gy_per_mu(models.beam)
    is_unplanned = bool(comparison.unplanned) and not is_faint
    misfit = "dose where none was planned" if is_unplanned else None
    if rate < _CRITERIA.pass_percent:
        misfit = f"{rate:.1f} % of points pass at {criteria}"
    too_few = rate < (_FAINT_FAIL_BELOW_PERCENT if is_faint else _CRITERIA.fail_below_percent)
    grid, seen = Grid.covering(on_panel.grid.box.grown(-2), _KEPT_SPACING_MM), None
    if own is not None:
        found_mm = found_offset_mm(beam, acquisition, models, own)
        seen = PanelObservation(beam, _on(grid, on_panel), _on(grid, predicted), found_mm)
    return Assessment(
        file=acquisition.source.name,
        beam_name=beam.name,
        statistics=comparison.statistics,
        misfit=misfit,
        cannot_be_right=too_few or is_unplanned,
        difference_percent=100 / peak_gy * _on(grid, comparison.difference).gy,
        grid=grid,
        seen=seen,
    )


def _on(grid: Grid, dose: Dose) -> Dose:
    masked = None if dose.masked is None else interpolate(dose.masked.astype(np.float32), dose.grid, grid) > 0
    return Dose(grid, interpolate(dose.gy, dose.grid, grid), masked)
