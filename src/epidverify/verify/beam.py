"""Judging one beam: its latest delivery, and every earlier one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from epidverify.core.checks import IMAGE, Check, Question
from epidverify.core.criteria import Verdict
from epidverify.core.delivery import between_mu
from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam, Plan
from epidverify.match import BeamMatch, Delivery
from epidverify.match.header_check import meterset_tolerance_mu
from epidverify.predict.choice import model_for
from epidverify.verify.bench import image_file
from epidverify.verify.checks.commissioning import COMMISSIONING
from epidverify.verify.checks.dose import COVERAGE, rate_text
from epidverify.verify.checks.identity import IDENTITY, identity_checks
from epidverify.verify.delivery import Judge, judge_delivery, planned_fields
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import BeamResult
from epidverify.verify.verdict import decide, verdict_of

EARLIER = Question("earlier_delivery")
# These say nothing against the delivery itself, and the latest one answers for them.
_NOT_OF_THE_DELIVERY = (COVERAGE.name, COMMISSIONING.name)


def judge_beam(match: BeamMatch, plan: Plan, judge: Judge) -> tuple[BeamResult, BeamMaps | None]:
    """Whatever is wrong with this beam's input makes it `not_evaluated`, and leaves the other beams alone."""
    beam, earlier, of_earlier = match.beam, [], []
    if match.latest is None:
        # The image of a beam that cannot be predicted is not recognised, though it may be there.
        causes = [*_not_commissioned(beam, judge)] or match.checks
        return BeamResult.of(causes, **planned_fields(beam, None), notes=match.notes), None
    latest, maps = _judged(beam, match.latest, plan, judge)
    for delivery in match.earlier:
        result, check = _judged_earlier(beam, delivery, plan, judge)
        earlier.append(result)
        of_earlier.append(check)
    return BeamResult.of(
        [*latest.checks, *match.checks, *of_earlier],
        **dict(latest)
        | {
            "notes": (*match.notes, *latest.notes),
            "match_method": match.method,
            "match_margin": match.margin,
            "earlier_images": [image_file(i.acquisition) for each in match.earlier for i in each.images],
            "earlier_deliveries": earlier,
        },
    ), maps


def _not_commissioned(beam: Beam, judge: Judge) -> Iterator[Check]:
    bench = judge.bench
    try:
        if not any(beam.quality.admits(quality) for quality in bench.qualities):
            bench.quality_of(beam)
        model_for(bench.machine, bench.qualities[0], beam)
    except EpidVerifyError as error:
        yield IMAGE.not_checked(error.code, str(error))


def _judged(beam: Beam, delivery: Delivery, plan: Plan, judge: Judge) -> tuple[BeamResult, BeamMaps | None]:
    headers = [image.acquisition for image in delivery.images]
    identity = identity_checks(plan, headers, judge.bench.machine, judge.criteria)
    try:
        judged = judge_delivery(beam, delivery, judge)
    except EpidVerifyError as error:
        checks = [IMAGE.not_checked(error.code, str(error)), *(check for check in identity if check.objects)]
        return BeamResult.of(checks, **planned_fields(beam, delivery)), None
    return BeamResult.of([*identity, *judged.result.checks], **dict(judged.result)), judged.maps


def _judged_earlier(beam: Beam, delivery: Delivery, plan: Plan, judge: Judge) -> tuple[BeamResult, Check]:
    """An earlier delivery's result, and what it means for the beam. A good repeat does not undo a fault."""
    judge = replace(judge, detectable=False)
    if judge.references and not judge.references.covers(delivery.images[-1]):
        judge = replace(judge, references=None)
    result, file = _judged(beam, delivery, plan, judge)[0], delivery.images[-1].acquisition.source.name
    which = f"an earlier delivery ({file})"
    verdict, against = _of_delivery(result)
    if verdict == Verdict.PASS:
        return result, EARLIER.passed("passed", f"{which} passed", file=file)
    if (stop_mu := _stop_mu(beam, delivery, result, judge)) is not None:
        text = f"{which} stopped at {stop_mu:.1f} of {beam.meterset_mu:.1f} MU, and was right until then"
        return result, EARLIER.passed("stopped", text, file=file, delivered_mu=stop_mu)
    rate = result.pass_rate_percent
    how = "could not be judged" if rate is None else f"did not pass, at {rate_text(rate)} %"
    return result, EARLIER.review(
        "not_judged" if rate is None else "did_not_pass",
        f"{which} {how} ({against[0].text})",
        "find out what was different then, since a repeat does not show that it cannot happen again",
        file=file,
        verdict=result.verdict.value,
        pass_rate_percent=rate,
    )


def _of_delivery(result: BeamResult) -> tuple[Verdict, list[Check]]:
    own = [check for check in result.checks if check.name not in _NOT_OF_THE_DELIVERY]
    verdict = decide(own)[0]
    return verdict, [check for check in own if verdict_of(check) == verdict]


def _stop_mu(beam: Beam, delivery: Delivery, result: BeamResult, judge: Judge) -> float | None:
    """Where a delivery stopped, if it passes as that much of the beam and no more."""
    stated_mu = sum(image.acquisition.meterset_mu or 0 for image in delivery.positions[-1])
    fitted_mu = (
        beam.meterset_mu + finding.value for finding in result.findings if finding.kind == "incomplete"
    )
    short_mu = beam.meterset_mu - meterset_tolerance_mu(beam, judge.criteria.tolerances)
    mu = stated_mu if 0 < stated_mu <= short_mu else next(fitted_mu, 0)
    if mu <= 0 or any(check.objects for check in result.checks if check.name in IDENTITY):
        return None
    with suppress(EpidVerifyError):
        part = judge_delivery(between_mu(beam, 0, mu), delivery, replace(judge, reference_doses=None))
        if _of_delivery(part.result)[0] == Verdict.PASS:
            return mu
    return None
