"""What a plan's beams say together about the settings that they share."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Tolerances
from epidverify.diagnose.causes import COLLIMATOR, GAP, OUTPUT, tolerance
from epidverify.diagnose.diagnosis import fit_key
from epidverify.diagnose.records import Estimate
from epidverify.diagnose.regression import FittedSize, spread_of
from epidverify.diagnose.selection import SIGMAS
from epidverify.diagnose.wording import wording
from epidverify.machine.machine import Machine
from epidverify.verify.checks.findings import NEXT_STEPS
from epidverify.verify.result import BeamResult, PooledFit

_SHARED = (OUTPUT, GAP, COLLIMATOR)
_POOLED = CheckKind("pooled_fit")
# A beam's own sigma counts as at least this share of the common one, so that no beam takes all the weight.
# It is a choice, and was not measured.
_LEAST_OWN_SHARE = 0.3


def pooled_fits(beams: Sequence[BeamResult], machine: Machine) -> Iterator[PooledFit]:
    """One for each beam quality with several fitted beams."""
    for quality, model in machine.qualities.items():
        own = [beam for beam in beams if beam.fit and beam.model and beam.model.quality == quality]
        own = [beam for beam in own if all(finding.kind != "unexplained" for finding in beam.findings)]
        if len(own) < 2 or model.calibration is None:
            continue
        fit = {}
        for cause in _SHARED:
            if estimates := [beam.fit[fit_key(cause)] for beam in own if fit_key(cause) in beam.fit]:
                fit[fit_key(cause)] = _pooled(estimates, spread_of(cause, model.calibration.spread))
        yield PooledFit(quality=quality, beams=tuple(beam.number for beam in own), fit=fit)


def _pooled(estimates: Sequence[Estimate], common_sigma: float) -> Estimate:
    """The machine's own spread is common to a day's beams, so no number of them averages it away."""
    values = np.array([estimate.value for estimate in estimates])
    weights = 1 / np.array(
        [max(each.sigma**2 - common_sigma**2, (_LEAST_OWN_SHARE * common_sigma) ** 2) for each in estimates]
    )
    mean = float(np.average(values, weights=weights))
    disagreement = max(1.0, float(weights @ (values - mean) ** 2) / max(len(values) - 1, 1))
    return Estimate(value=mean, sigma=math.sqrt(disagreement / weights.sum() + common_sigma**2))


def pooled_checks(
    pooled: Sequence[PooledFit], beams: Sequence[BeamResult], tolerances: Tolerances
) -> Iterator[Check]:
    """For what no single beam was sure enough of."""
    already = {finding.kind for beam in beams for finding in beam.findings if finding.past_tolerance}
    for each in pooled:
        for cause in _SHARED:
            if cause.kind not in already and (estimate := each.fit.get(fit_key(cause))):
                reading = FittedSize(estimate.value, estimate.sigma)
                if reading.sigmas_from_zero > SIGMAS and abs(reading.value) > tolerance(cause, tolerances):
                    text = f"over the {len(each.beams)} beams at {each.quality}, {wording(cause, reading)}"
                    yield _POOLED.review(cause.kind, text, NEXT_STEPS[cause.kind], **estimate.model_dump())
