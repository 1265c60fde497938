"""What an earlier delivery of a beam means for it. A good repeat does not undo a fault."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from epidverify.core.beams import between_mu
from epidverify.core.checks import Check, Question
from epidverify.core.criteria import Verdict
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam, Plan
from epidverify.match import Delivery
from epidverify.match.header_check import meterset_tolerance_mu
from epidverify.verify.checks.commissioning import COMMISSIONING
from epidverify.verify.checks.dose import COVERAGE, rate_text
from epidverify.verify.configuration import Configuration
from epidverify.verify.delivery import check_delivery
from epidverify.verify.result import BeamResult
from epidverify.verify.verdict import decide, verdict_of

EARLIER = Question("earlier_delivery")
# These say nothing against the delivery itself, and the latest one answers for them.
_NOT_OF_THE_DELIVERY = (COVERAGE.name, COMMISSIONING.name)


def earlier_check(
    plan: Plan, beam: Beam, delivery: Delivery, result: BeamResult, config: Configuration
) -> Check:
    """`result` is that of the earlier `delivery`."""
    file = delivery.images[-1].acquisition.source.name
    which = f"an earlier delivery ({file})"
    if not (against := _against(result.checks)):
        return EARLIER.passed("passed", f"{which} passed", file=file)
    if (stop_mu := _stop_mu(plan, beam, delivery, result, config)) is not None:
        text = f"{which} stopped at {stop_mu:.1f} of {beam.meterset_mu:.1f} MU, and was right until then"
        return EARLIER.passed("stopped", text, file=file, delivered_mu=stop_mu)
    rate = result.pass_rate_percent
    how = "could not be judged" if rate is None else f"did not pass, at {rate_text(rate)} %"
    return EARLIER.review(
        "not_judged" if rate is None else "did_not_pass",
        f"{which} {how} ({against[0].text})",
        "find out what was different then, since a repeat does not show that it cannot happen again",
        file=file,
        verdict=result.verdict.value,
        pass_rate_percent=rate,
    )


def _against(checks: Sequence[Check]) -> list[Check]:
    """The gravest checks that speak against the delivery itself."""
    own = [check for check in checks if check.name not in _NOT_OF_THE_DELIVERY]
    verdict = decide(own)[0]
    return [check for check in own if verdict_of(check) == verdict != Verdict.PASS]


def _stop_mu(
    plan: Plan, beam: Beam, delivery: Delivery, result: BeamResult, config: Configuration
) -> float | None:
    """Where a delivery stopped, if it passes as that much of the beam and no more."""
    stated_mu = sum(image.acquisition.meterset_mu or 0 for image in delivery.positions[-1])
    fitted_mu = (
        beam.meterset_mu + finding.value for finding in result.findings if finding.kind == "incomplete"
    )
    short_mu = beam.meterset_mu - meterset_tolerance_mu(beam, config.criteria.tolerances)
    if (mu := stated_mu if 0 < stated_mu <= short_mu else next(fitted_mu, 0)) <= 0:
        return None
    with suppress(EpidVerifyError):
        part = check_delivery(plan, between_mu(beam, 0, mu), delivery, replace(config, reference=None))
        return None if _against(part.checks) else mu
    return None
