"""Each plan's fractions: the sessions in which it, or something in its place, was given."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache, partial

from epidverify.core.checks import Check, CheckKind
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.core.progress import Progress
from epidverify.formats.discovery import Inventory
from epidverify.formats.options import entry_for
from epidverify.match import BeamMatch, Matching, PlanMatch, Unmatched, match_images
from epidverify.match.belonging import patient_key, same_patient
from epidverify.match.fractions import TransitSimilarity, TreatmentSession, sessions_of
from epidverify.match.ledger import name_of
from epidverify.match.logs import with_logs
from epidverify.match.matching import NO_IMAGE, may_be_extra
from epidverify.patient.portal_dose import portal_dose
from epidverify.verify.configuration import Configuration
from epidverify.verify.match import likely_quality
from epidverify.verify.measure import quality_of
from epidverify.verify.transit.beam import logs_of
from epidverify.verify.transit.measure import BareField
from epidverify.verify.transit.result import FractionResult

_MATCH = CheckKind("match")
_EXTRA_IMAGES, _SESSION, _DUE = CheckKind("extra_images"), CheckKind("session"), CheckKind("plan_due")
_WHAT_WAS_GIVEN = "find out at once what was given; if it was another plan that was due, give that plan too"


@dataclass(frozen=True, eq=False)
class Fraction:
    """`match` has the beams that were due. `checks` are of the session as a whole."""

    match: PlanMatch
    images: tuple[StoredImage, ...]
    times: tuple[datetime, ...]
    checks: tuple[Check, ...]

    @property
    def started_at(self) -> datetime | None:
        return self.times[0] if self.times else None


def fractions_of(
    inventory: Inventory, pairings: Mapping[str, int], config: Configuration, progress: Progress
) -> tuple[dict[Plan, list[Fraction]], list[TreatmentSession]]:
    """Each plan's fractions in order of time, and the sessions of patients whose plan is not there."""
    plans, courses, without_plan = inventory.plans, defaultdict(list), []
    machine, hours = config.machine, config.criteria.session_hours

    @cache
    def predicted(beam: Beam) -> Dose:
        return BareField(beam, quality_of(beam, (), config), machine).dose

    def measured(image: StoredImage) -> Dose:
        return portal_dose(image.load(), machine, likely_quality(image, plans, config), None)

    sessions = sessions_of(inventory, hours)
    for done, session in enumerate(sessions):
        progress("Sorting the files into fractions", done, len(sessions))
        names = [*map(name_of, session.images), *(problem.name for problem in session.problems)]
        paired = {entry: pairings[entry] for name in names if (entry := entry_for(name, pairings))}
        similarity = TransitSimilarity(predicted, measured)
        match = partial(
            match_images, plans, session.images, session.problems, pairings=paired, session_hours=hours
        )
        matching = match(similarity=similarity)
        if similarity.share_out(*_left_over(matching)):
            matching = _with_guess_noted(match(similarity=similarity), matching)
        matching = with_logs(matching, session.logs, session.problems, hours)
        found = list(_fractions_in(session, matching))
        for fraction in found:
            courses[fraction.match.plan].append(fraction)
        is_lost = any(problem.may_be_delivery for problem in session.problems)
        if not found and (is_lost or not all(_is_setup(each, plans) for each in matching.unmatched)):
            without_plan.append(session)
    return {plan: courses[plan] for plan in plans}, without_plan


def _left_over(matching: Matching) -> tuple[list[Beam], list[StoredImage]]:
    """The beams of one plan that have no image but suspect some, and the images that they suspect."""
    wanting = [(m.plan, b) for m in matching.plans for b in m.beams if not b.repeats and b.later_files]
    suspects = {suspect.source for _, beam in wanting for suspect in beam.later_files}
    images = [each.image for each in matching.unmatched if each.image.acquisition.source in suspects]
    is_one_plan = len({plan for plan, _ in wanting}) == 1
    return [each.beam for _, each in wanting if is_one_plan], images


def _with_guess_noted(matching: Matching, before: Matching) -> Matching:
    text = "the image was given to this beam among others that look alike, so a mix-up of them would not show"
    check, guessed = _MATCH.not_checked("beams_alike", text), _left_over(before)[0]

    def noted(match: BeamMatch) -> BeamMatch:
        return (
            replace(match, checks=(*match.checks, check)) if match.beam in guessed and match.latest else match
        )

    return replace(
        matching, plans=tuple(replace(m, beams=tuple(map(noted, m.beams))) for m in matching.plans)
    )


def _fractions_in(session: TreatmentSession, matching: Matching) -> Iterator[Fraction]:
    """An image of no beam counts against the plans that were given then or, if none was, against them all."""
    plans = [match.plan for match in matching.plans]
    has_images = bool(session.images) or any(problem.may_be_delivery for problem in session.problems)
    own = [m for m in matching.plans if not has_images or same_patient(session.patient, m.plan.patient.id)]
    own += [m for m in matching.plans if m not in own and _names(session, m.plan)]
    strays = [each for each in matching.unmatched if not _is_setup(each, plans)]
    given = [m for m in own if any(b.repeats or logs_of(b) for b in m.beams) or _names(session, m.plan)]
    if not given:
        given = own if strays else [m for m in own if any(map(_has_trace, m.beams)) or m.extra_logs]
    for match in given:
        images = [image for beam in match.beams for each in beam.repeats for image in each.images]
        images += [each.image for each in strays]
        logs = [log for beam in match.beams for log in logs_of(beam)]
        times = sorted(time for image in images if (time := image.acquisition.taken_at))
        times = times or sorted(time for log in logs if (time := log.facts.started_at)) or session.times
        checks = [*_of_strays(strays, match), *_of_unusable_strays(session, plans)]
        checks += [_of_time(times), *_of_other_plans(match.plan, plans)]
        yield Fraction(_with_beams_due(match), tuple(images), tuple(times), tuple(checks))


def _names(session: TreatmentSession, plan: Plan) -> bool:
    """Whether an image references the plan, though it may be of no use."""
    images = (i.acquisition for i in session.images if not _is_of_setup_beam(i, plan))
    return any(each.plan_uid == plan.uid for each in images) or any(
        problem.plan_uid == plan.uid and problem.may_be_delivery for problem in session.problems
    )


def _has_trace(match: BeamMatch) -> bool:
    return (
        bool(logs_of(match)) or any(check.code != NO_IMAGE for check in match.checks) or bool(match.repeats)
    )


def _is_of_setup_beam(image: StoredImage, plan: Plan) -> bool:
    return image.acquisition.plan_uid == plan.uid and not may_be_extra(image.acquisition, plan, {plan.uid})


def _is_setup(each: Unmatched, plans: Sequence[Plan]) -> bool:
    return any(_is_of_setup_beam(each.image, plan) and _is_skipped(each.image, plan) for plan in plans)


def _is_skipped(image: StoredImage, plan: Plan) -> bool:
    return any(beam.skipped and beam.number == image.acquisition.beam_number for beam in plan.excluded)


def _with_beams_due(match: PlanMatch) -> PlanMatch:
    """A plan of several fraction groups gives the beams of one group on one day."""
    groups = {beam.beam.fraction_group for beam in match.beams if beam.repeats or logs_of(beam)}
    # A file that cannot be used may be all that is left of another group's beam.
    groups |= {b.beam.fraction_group for b in match.beams if any(file.blocks for file in b.later_files)}
    return replace(
        match, beams=tuple(b for b in match.beams if not groups or b.beam.fraction_group in groups)
    )


def _of_strays(strays: Sequence[Unmatched], match: PlanMatch) -> Iterator[Check]:
    step = _WHAT_WAS_GIVEN
    for each in strays:
        name, uid = name_of(each.image), each.image.acquisition.plan_uid
        if not same_patient(each.image.acquisition.patient.id, match.plan.patient.id):
            text = f"{name} is of another patient, in a session that references this plan"
            yield _EXTRA_IMAGES.review("image_of_other_patient", text, step, file=name)
        elif uid not in (None, match.plan.uid):
            text = f"{name} is of this patient, but references another plan ({uid})"
            yield _EXTRA_IMAGES.review("image_of_other_plan", text, step, file=name, plan_uid=uid)
        else:
            text = f"{name} was taken in this session, but matched to no beam ({each.cause})"
            yield _EXTRA_IMAGES.review("image_of_no_beam", text, step, file=name)


def _of_unusable_strays(session: TreatmentSession, plans: Sequence[Plan]) -> Iterator[Check]:
    """An unusable file of a plan that is there counts against that plan's beams instead."""
    for each in session.problems:
        if each.may_be_delivery and (uid := each.plan_uid) and all(uid != plan.uid for plan in plans):
            text = f"{each.name} cannot be used, and references another plan ({uid})"
            yield _EXTRA_IMAGES.review(
                "image_of_other_plan", text, _WHAT_WAS_GIVEN, file=each.name, plan_uid=uid
            )


def beside_judged(fraction: Fraction, earlier: Sequence[FractionResult], session_hours: float) -> Fraction:
    """Held, if it is more of a session that was judged before. Alone, a beam's repeat would pass."""
    pause = timedelta(hours=session_hours)
    for result in earlier:
        first, last = result.started_at, result.ended_at
        if first and last and any(first - pause <= time <= last + pause for time in fraction.times):
            check = _SESSION.review(
                "session_judged",
                f"these files are of the same session as fraction {result.fraction}, which was judged before",
                "judge that fraction again with all its files, since a beam may have been given twice",
                fraction=result.fraction or 0,
            )
            return replace(fraction, checks=(*fraction.checks, check))
    return fraction


def _of_time(times: Sequence[datetime]) -> Check:
    if times:
        return _SESSION.passed("dated", "the files state when they were made")
    text = "these files state no time, so it is not known which fraction they are of"
    return _SESSION.review("no_time", text, "export them again with ContentDate and ContentTime")


def _of_other_plans(plan: Plan, plans: Sequence[Plan]) -> Iterator[Check]:
    if sum(patient_key(other.patient.id) == patient_key(plan.patient.id) for other in plans) > 1:
        text = "the patient has several plans among the files, and no file says which one was due"
        yield _DUE.not_checked("several_plans", text)
