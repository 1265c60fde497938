"""What an earlier delivery of a beam means for it. A good repeat does not undo a fault."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from epidverify.core.beams import between_mu
from epidverify.core.checks import Check, CheckKind
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam, Plan
from epidverify.match import Delivery
from epidverify.match.header_check import meterset_tolerance_mu
from epidverify.match.matching import EXPLAIN_EARLIER
from epidverify.match.result import Stretch
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.checks.positions import against_delivery
from epidverify.verify.configuration import Configuration
from epidverify.verify.logs import check_with_logs
from epidverify.verify.result import BeamResult

EARLIER = CheckKind("earlier_delivery")
_STOPPED = "stopped"


def earlier_check(
    plan: Plan,
    beam: Beam,
    delivery: Delivery,
    result: BeamResult,
    config: Configuration,
    previous: Check | None = None,
) -> Check:
    """`result` is that of the earlier `delivery`, and `previous` is this check of the one before it."""
    file = delivery.images[-1].acquisition.source.name
    which = f"an earlier delivery ({file})"
    if not (against := against_delivery(result.checks)):
        return EARLIER.passed("passed", f"{which} passed", file=file)
    for from_mu, stop_mu in _possible_stretches(beam, delivery, result, config, previous):
        if _passes_as(plan, between_mu(beam, from_mu, stop_mu), delivery, config):
            resumed = f" resumed at {from_mu:.1f} MU," if from_mu else ""
            stopped = f"stopped at {stop_mu:.1f} of {beam.meterset_mu:.1f} MU"
            text = f"{which}{resumed} {stopped}, and was right until then"
            return EARLIER.passed(
                _STOPPED, text, file=file, delivered_mu=stop_mu - from_mu, from_mu=from_mu, stop_mu=stop_mu
            )
    rate = result.pass_rate_percent
    how = "could not be judged" if rate is None else f"did not pass, at {rate_text(rate)} %"
    return EARLIER.review(
        "not_judged" if rate is None else "did_not_pass",
        f"{which} {how} ({against[0].text})",
        EXPLAIN_EARLIER,
        file=file,
        verdict=result.verdict.value,
        pass_rate_percent=rate,
    )


def _possible_stretches(
    beam: Beam, delivery: Delivery, result: BeamResult, config: Configuration, previous: Check | None
) -> Iterator[Stretch]:
    """What a delivery that stopped may have given: by its log, its header or else its dose."""
    stated_mu = sum(image.acquisition.meterset_mu or 0 for image in delivery.positions[-1])
    short_mu = beam.meterset_mu - meterset_tolerance_mu(beam, config.criteria.tolerances)
    for logged in delivery.logs:
        if (stretch_mu := logged.stretch_mu) and 0 < stretch_mu[1] - stretch_mu[0] <= short_mu:
            yield stretch_mu
    if 0 < stated_mu <= short_mu:
        yield 0.0, stated_mu
        from_mu = previous.values["stop_mu"] if previous and previous.code == _STOPPED else None
        if isinstance(from_mu, float) and from_mu + stated_mu <= short_mu:
            yield from_mu, from_mu + stated_mu
        return
    for finding in result.findings:
        if finding.kind == "incomplete" and beam.meterset_mu + finding.value > 0:
            yield 0.0, beam.meterset_mu + finding.value
    if delivery.stretch_mu:
        yield delivery.stretch_mu


def _passes_as(plan: Plan, stretch: Beam, delivery: Delivery, config: Configuration) -> bool:
    with suppress(EpidVerifyError):
        checked, _ = check_with_logs(plan, stretch, delivery, replace(config, reference=None))
        return not against_delivery(checked.checks)
    return False
