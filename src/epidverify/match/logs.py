"""Giving each log to its beam and, where it is known to be of the same delivery, to that beam's images."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from epidverify.compare.logs import turn_deg
from epidverify.core.image import StoredImage
from epidverify.core.log import StoredLog
from epidverify.core.plan import Beam, Plan
from epidverify.formats.discovery import Inventory, Problem
from epidverify.formats.logs.marks import name_hints
from epidverify.formats.plans.read import IMAGING_MU
from epidverify.match.belonging import same_patient
from epidverify.match.header_check import trusted_mu
from epidverify.match.logged import Candidate, Giving, LoggedBeam, givings_of, is_named_for, is_treatment
from epidverify.match.matching import match_images, unused_of
from epidverify.match.result import BeamMatch, Delivery, Matching, PlanMatch, UnusedInput

Images = tuple[StoredImage, ...]
LOG_KINDS = ("log", "record")
NO_BEAM = "its leaves and jaws are those of no beam among the plans"
NO_MU = "it is the log of a setup or imaging field, without MU"
# A TrueBeam's image and log hold one reading of the MU, the log in single precision. In 17 real pairs they
# agree to that precision, and so does the collimator's angle, which differs from day to day.
_SAME_MU, _SINGLE_PRECISION, _SAME_COLLIMATOR_DEG = 1e-5, 1.2e-7, 1e-4
# A header may round its MU. Past this, the image is of another delivery.
_OTHER_MU = 0.15
# An imager and a linac may each have a clock. On one clock, real images are dated within 73 s of their log.
_CLOCKS_DIFFER, _ONE_CLOCK = timedelta(minutes=10), timedelta(seconds=75)
# Beams whose cost differs by less than the first are equal. Up to the second, the time may decide.
EQUAL_MM, _ALIKE_MM = 0.003, 0.3


@dataclass(frozen=True, eq=False)
class _Link:
    giving: Giving
    candidate: Candidate
    images: Images


def with_logs(
    matching: Matching, logs: Sequence[StoredLog], problems: Sequence[Problem], session_hours: float
) -> Matching:
    """The matching of images, with the logs added to its beams and deliveries."""
    damaged = [problem for problem in problems if problem.kind in LOG_KINDS]
    if not logs and not damaged:
        return matching
    plans = [match.plan for match in matching.plans]
    givings = givings_of(logs, plans, timedelta(hours=session_hours))
    links = _linked(givings, matching)
    linked = {link.giving for link in links}
    by_images, others = defaultdict(list), defaultdict(list)
    for link in links:
        by_images[link.images].append(link.candidate.logged)
    for giving in (giving for giving in givings if giving not in linked):
        for candidate in equal_candidates(giving):
            others[candidate.logged.beam].append(candidate.logged)

    def of_delivery(delivery: Delivery) -> Delivery:
        found = [logged for parts in delivery.positions for logged in by_images[parts]]
        return replace(delivery, logs=tuple(sorted(found, key=lambda logged: not logged.facts.is_sampled)))

    def of_beam(match: BeamMatch) -> BeamMatch:
        latest, earlier = match.latest and of_delivery(match.latest), tuple(map(of_delivery, match.earlier))
        return replace(match, latest=latest, earlier=earlier, other_logs=tuple(others[match.beam]))

    strays = [giving.log for giving in givings if not giving.candidates]
    matches = (replace(match, beams=tuple(map(of_beam, match.beams))) for match in matching.plans)
    unused = [(log, NO_BEAM) for log in strays] + [(log, NO_MU) for log in logs if not is_treatment(log)]
    return replace(
        matching,
        plans=tuple(_with_unused(match, plans, unused, damaged) for match in matches),
        unmatched_logs=tuple(unused),
    )


def of_images(
    givings: Sequence[Giving], inventory: Inventory
) -> tuple[dict[Giving, Candidate], dict[Candidate, datetime | None]]:
    """For each giving that is known to be of an image, that image's beam, and when it was taken."""
    links = _linked(givings, match_images(inventory.plans, inventory.images))
    times = {link.candidate: link.images[-1].acquisition.taken_at for link in links}
    return {link.giving: link.candidate for link in links}, times


def equal_candidates(giving: Giving) -> list[Candidate]:
    return [each for each in giving.candidates if each.cost_mm <= giving.candidates[0].cost_mm + EQUAL_MM]


def _deliveries(match: BeamMatch) -> tuple[Delivery, ...]:
    return (*match.earlier, match.latest) if match.latest else ()


def _linked(givings: Sequence[Giving], matching: Matching) -> list[_Link]:
    """By the MU where header and log hold the same reading, and otherwise by time."""
    images: dict[Beam | None, list[Images]] = {
        match.beam: [parts for delivery in _deliveries(match) for parts in delivery.positions]
        for plan in matching.plans
        for match in plan.beams
    }
    possible = [
        _Link(giving, candidate, parts)
        for giving in givings
        for candidate in giving.candidates
        for parts in images[candidate.logged.beam]
        if _may_be_one(candidate.logged, parts)
    ]
    links = _unrivalled([link for link in possible if _share_a_reading(link.candidate.logged, link.images)])
    groups: dict[tuple[Beam | None, str], list[_Link]] = defaultdict(list)
    for link in sorted(possible, key=_behind_best_mm):
        if _behind_best_mm(link) <= _ALIKE_MM and _is_near(link, _CLOCKS_DIFFER):
            groups[link.candidate.logged.beam, link.giving.log.facts.format].append(link)
    for group in groups.values():
        taken = {key for link in links for key in _ends(link)}
        links += _by_time([link for link in group if taken.isdisjoint(_ends(link))])
    return links


def _ends(link: _Link) -> tuple[object, object]:
    """What a link uses up. An image may have both a log and a treatment record."""
    return link.giving, (link.images, link.giving.log.facts.format)


def _behind_best_mm(link: _Link) -> float:
    return link.candidate.cost_mm - link.giving.candidates[0].cost_mm


def _unrivalled(links: Sequence[_Link]) -> list[_Link]:
    counts = Counter(end for link in links for end in _ends(link))
    return [link for link in links if all(counts[end] == 1 for end in _ends(link))]


def _by_time(links: Sequence[_Link]) -> list[_Link]:
    """Repeats within minutes are paired in order if each has its log, and else only as on one clock."""
    sure = _unrivalled(links)
    links = [link for link in links if link not in sure]
    givings = sorted({link.giving for link in links}, key=lambda g: g.log.facts.started_at or datetime.min)
    images = sorted({link.images for link in links}, key=lambda i: i[-1].acquisition.taken_at or datetime.min)
    in_order = [link for link in links if givings.index(link.giving) == images.index(link.images)]
    on_one_clock = _unrivalled([link for link in links if _is_near(link, _ONE_CLOCK)])
    if len(in_order) == len(givings) == len(images) and all(link in in_order for link in on_one_clock):
        return sure + in_order
    return sure + on_one_clock


def _may_be_one(logged: LoggedBeam, images: Images) -> bool:
    headers = [image.acquisition for image in images]
    if logged.facts.simulated != headers[-1].simulated and logged.facts.is_sampled:
        return False
    image_mu, log_mu = trusted_mu(headers), logged.delivered_mu
    return image_mu is None or log_mu is None or abs(image_mu - log_mu) <= _OTHER_MU * len(images)


def _share_a_reading(logged: LoggedBeam, images: Images) -> bool:
    """Only the digits by which the MU miss their setting tell one delivery from another."""
    header, log = images[-1].acquisition, logged.parts[-1].log.outline
    image_mu, log_mu = trusted_mu([image.acquisition for image in images]), logged.delivered_mu
    if image_mu is None or log_mu is None or logged.facts.format != "trajectory log":
        return False
    same_mu = _SAME_MU + _SINGLE_PRECISION * log_mu
    if abs(image_mu - log_mu) > same_mu or abs(log_mu - (logged.facts.set_to or 0)) <= same_mu:
        return False
    if header.collimator_deg is None or log.actual.collimator_deg is None:
        return False
    return bool(abs(turn_deg(log.actual.collimator_deg, header.collimator_deg)[-1]) <= _SAME_COLLIMATOR_DEG)  # type: ignore[arg-type]


def _is_near(link: _Link, window: timedelta) -> bool:
    logged, taken_at = link.candidate.logged, link.images[-1].acquisition.taken_at
    facts, plan = logged.facts, link.candidate.plan
    if facts.named_for and plan.patient.id and not (facts.patient_id or is_named_for(facts.named_for, plan)):
        return False
    if not (taken_at and facts.started_at and logged.ended_at):
        return False
    return facts.started_at - window <= taken_at <= logged.ended_at + window


def _with_unused(
    match: PlanMatch,
    plans: Sequence[Plan],
    unused: Sequence[tuple[StoredLog, str]],
    damaged: Sequence[Problem],
) -> PlanMatch:
    """Matching the images has listed the damaged files already."""
    files = [
        (log.facts.name, _patient_id(log.facts.patient_id, log.facts.named_for, plans), reason)
        for log, reason in unused
    ]
    listed = unused_of(match.plan.patient.id, {plan.patient.id for plan in plans}, files)
    extra = [
        UnusedInput(log.facts.name, reason)
        for log, reason in unused
        if reason == NO_BEAM and may_be_of(log, match.plan, plans) and _may_be_of_session(log, match)
    ]
    extra += _damaged_of(match.plan, plans, damaged)
    return replace(match, unused=(*match.unused, *listed), extra_logs=tuple(dict.fromkeys(extra)))


def _patient_id(stated_id: str | None, named_for: str, plans: Sequence[Plan]) -> str:
    """A name may be wrong, so it counts only where it names the patient of one of the plans."""
    return stated_id or next((plan.patient.id for plan in plans if is_named_for(named_for, plan)), "")


def may_be_of(log: StoredLog, plan: Plan, plans: Sequence[Plan]) -> bool:
    """Whether nothing says that a log which matches no beam is of another patient or plan, or for setup."""
    facts = log.facts
    if facts.plan_uid != plan.uid and any(facts.plan_uid == other.uid for other in plans):
        return False
    is_setup = any(beam.skipped and beam.name == facts.beam_name for beam in plan.excluded)
    if is_setup and facts.meter == "mu" and log.outline.delivered <= IMAGING_MU:
        return False
    return same_patient(_patient_id(facts.patient_id, facts.named_for, plans), plan.patient.id)


def _may_be_of_session(log: StoredLog, match: PlanMatch) -> bool:
    """Whether it names the plan, or may be of one of its images. A linac's folder holds everyone's logs."""
    facts = log.facts
    if facts.plan_uid == match.plan.uid:
        return True
    is_of_patient = bool(facts.patient_id) or is_named_for(facts.named_for, match.plan)
    deliveries = (
        each for beam in match.beams for each in _deliveries(beam) if is_of_patient or not each.logs
    )
    window = _CLOCKS_DIFFER + timedelta(seconds=log.outline.duration_s)
    return any(
        not (facts.started_at and each.taken_at) or abs(each.taken_at - facts.started_at) <= window
        for each in deliveries
    )


def _damaged_of(plan: Plan, plans: Sequence[Plan], damaged: Sequence[Problem]) -> Iterator[UnusedInput]:
    for problem in damaged:
        if problem.plan_uid != plan.uid and any(problem.plan_uid == other.uid for other in plans):
            continue
        if same_patient(_patient_id(problem.patient_id, name_hints(problem.name)[0], plans), plan.patient.id):
            yield UnusedInput(problem.name, problem.reason)
