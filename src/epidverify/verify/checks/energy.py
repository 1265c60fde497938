"""The beam's energy: from the header or, where that is silent, from which commissioned quality fits best."""

from contextlib import suppress

import numpy as np

from epidverify.core.checks import Check, CheckKind
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.diagnose.causes import SHIFT_X, SHIFT_Y
from epidverify.diagnose.effects import rigid_effects
from epidverify.match import Delivery, dose_of
from epidverify.predict.dose import field_grid
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import DeliveryDoses, fit_data_of, measure_image, panel_view_around

ENERGY = CheckKind("energy")


def energy_check(beam: Beam, delivery: Delivery, doses: DeliveryDoses, config: Configuration) -> Check:
    """`doses` are the delivery's as the planned quality. Matching has refused a header with any other."""
    quality, headers = doses.quality, [image.acquisition for image in delivery.images]
    if all(header.quality and not header.energy_from_user for header in headers):
        return ENERGY.passed("as_planned", f"the image states {headers[-1].quality}", planned=str(quality))
    others = {}
    for other in (other for other in config.qualities if other != quality):
        # A quality that lacks this panel distance cannot be tried.
        with suppress(EpidVerifyError):
            others[other] = _misfit_percent(beam, other, _dose_as(other, beam, delivery, config), config)
    silent = "the image does not state its energy"
    if not others:
        return ENERGY.not_checked("not_in_header", silent)
    own, best = _misfit_percent(beam, quality, doses.image_alone, config), min(others, key=others.__getitem__)
    values = {"misfit_percent": own, "other_misfit_percent": others[best]}
    limits = config.criteria.model

    def is_clearly_better(misfit: float, other_misfit: float) -> bool:
        return misfit < min(other_misfit * limits.energy_share_percent / 100, limits.energy_misfit_percent)

    if is_clearly_better(others[best], own):
        # Two energies differ mostly in the panel's signal for each MU, so the output is always a rival.
        return ENERGY.review(
            "other_quality_fits",
            f"either {best} was delivered, which the image fits clearly better than the planned {quality}, "
            f"or the output is off by about {own:.0f} %",
            "check in the linac's record which energy was delivered and, if it was right, measure the output",
            planned=str(quality),
            other=str(best),
            **values,
        )
    if is_clearly_better(own, others[best]):
        text = f"the image fits {quality} clearly better than the machine's other qualities"
        return ENERGY.passed("fits_best", text, planned=str(quality), other=str(best), **values)
    text = f"{silent}, and fits neither {quality} nor {best} clearly best"
    return ENERGY.not_checked("qualities_alike", text, planned=str(quality), other=str(best), **values)


def _dose_as(quality: BeamQuality, beam: Beam, delivery: Delivery, config: Configuration) -> Dose:
    return dose_of(delivery, lambda image: measure_image(image, quality, beam, config.analytic_only()).dose)


def _misfit_percent(beam: Beam, quality: BeamQuality, measured: Dose, config: Configuration) -> float:
    """Measured less predicted dose, as RMS in % of the predicted. A shift of the panel is left aside."""
    predicted = panel_view_around(field_grid(beam), beam, quality, config.machine)
    data = fit_data_of(beam, quality, predicted, measured, config.machine)
    effects = rigid_effects(data, data.planned_gy)
    shifts = np.column_stack([data.weighted(effects[cause]) for cause in (SHIFT_X, SHIFT_Y)])
    left = data.weighted(data.measured - data.planned_gy)
    left -= shifts @ np.linalg.lstsq(shifts, left)[0]
    return 100 * float(np.linalg.norm(left) / np.linalg.norm(data.weighted(data.planned_gy)))
