"""The beam's energy: from the header or, where that is silent, from which commissioned quality fits best."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from epidverify.compare.diagnosis.causes import OUTPUT, SHIFT_X, SHIFT_Y, Cause
from epidverify.compare.diagnosis.effects import rigid_effects
from epidverify.core.checks import Check, Question
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.match import Delivery, dose_of
from epidverify.predict.dose import field_grid
from epidverify.verify.bench import Bench

ENERGY = Question("energy")
# One quality fits clearly better if it leaves at most this share of the other's misfit.
_CLEARLY = 0.7
# Level alone is not enough, since a wrong output could give it: the shape may be at most this much worse.
_NO_WORSE = 1.2


@dataclass(frozen=True)
class _Misfit:
    """RMS of measured less predicted dose, in % of the prediction's: as it is, and once it is scaled."""

    percent: float
    shape_percent: float

    def is_clearly_under(self, other: "_Misfit") -> bool:
        return (
            self.percent < _CLEARLY * other.percent and self.shape_percent < _NO_WORSE * other.shape_percent
        )


def energy_check(beam: Beam, delivery: Delivery, quality: BeamQuality, analytic: Dose, bench: Bench) -> Check:
    """`analytic` is the delivery's dose as the planned `quality`. Matching has refused any other header."""
    headers = [image.acquisition for image in delivery.images]
    if all(header.quality and not header.energy_from_user for header in headers):
        return ENERGY.passed("as_planned", f"the image states {headers[-1].quality}", planned=str(quality))
    others = {}
    for other in (other for other in bench.qualities if other != quality):
        # A quality that lacks this panel distance cannot be tried.
        with suppress(EpidVerifyError):
            others[other] = _misfit(beam, other, _dose_as(other, beam, delivery, bench), bench)
    silent = "the image does not state its energy"
    if not others:
        return ENERGY.not_checked("not_in_header", silent)
    own, best = _misfit(beam, quality, analytic, bench), min(others, key=lambda other: others[other].percent)
    values = {"misfit_percent": own.percent, "other_misfit_percent": others[best].percent}
    if others[best].is_clearly_under(own):
        return ENERGY.review(
            "other_quality_fits",
            f"the image fits {best} clearly better than the planned {quality}",
            "check in the linac's record which energy was delivered",
            planned=str(quality),
            other=str(best),
            **values,
        )
    if own.percent < _CLEARLY * others[best].percent:
        text = f"the image fits {quality} clearly better than the machine's other qualities"
        return ENERGY.passed("fits_best", text, planned=str(quality), other=str(best), **values)
    text = f"{silent}, and does not tell {quality} from {best}"
    return ENERGY.not_checked("qualities_alike", text, planned=str(quality), other=str(best), **values)


def _dose_as(quality: BeamQuality, beam: Beam, delivery: Delivery, bench: Bench) -> Dose:
    analytic = bench.analytic_only()
    return dose_of(delivery, lambda image: analytic.measure(image, quality, beam).dose)


def _misfit(beam: Beam, quality: BeamQuality, measured: Dose, bench: Bench) -> _Misfit:
    scene = bench.scene(beam, quality, bench.predict(beam, quality, field_grid(beam)), measured)
    effects = {cause: scene.weighted(gy) for cause, gy in rigid_effects(scene, scene.planned_gy).items()}
    difference, size = scene.weighted(scene.measured - scene.planned_gy), np.linalg.norm(effects[OUTPUT])

    def left_percent(*causes: Cause) -> float:
        design = np.column_stack([effects[cause] for cause in causes])
        return float(np.linalg.norm(difference - design @ np.linalg.lstsq(design, difference)[0]) / size)

    # A shift of the panel says nothing about the energy.
    return _Misfit(left_percent(SHIFT_X, SHIFT_Y), left_percent(SHIFT_X, SHIFT_Y, OUTPUT))
