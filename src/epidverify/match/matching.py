"""Pairing images with beams. docs/dicom.md gives the rules."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from types import MappingProxyType

from epidverify.core.checks import IMAGE, Check, CheckKind
from epidverify.core.criteria import Criteria
from epidverify.core.errors import InputError
from epidverify.core.image import Acquisition, StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.source import SourceFile
from epidverify.formats.discovery import Problem
from epidverify.formats.options import entry_for
from epidverify.formats.plans.read import IMAGING_MU
from epidverify.match.belonging import may_belong, same_patient
from epidverify.match.by_content import ContentMatcher, Similarity
from epidverify.match.by_header import match_by_header
from epidverify.match.content import ContentSimilarity
from epidverify.match.deliveries import Parts, into_deliveries, order_is_unknown, with_positions_joined
from epidverify.match.ledger import PAIR_IT, Ledger, Slot, name_of, slots_of
from epidverify.match.result import BeamMatch, Delivery, Matching, PlanMatch, Suspect, UnusedInput
from epidverify.match.stops import stretches

NO_IMAGE = "no_image"
EXPLAIN_EARLIER = "find out what was different then, since a repeat does not show that it cannot happen again"
_DEFAULTS = Criteria()
_MATCH, _EARLIER_FILES = CheckKind("match"), CheckKind("earlier_files")


def match_images(
    plans: Sequence[Plan],
    images: Sequence[StoredImage],
    problems: Sequence[Problem] = (),
    *,
    similarity: Similarity | None = None,
    pairings: Mapping[str, int] = MappingProxyType({}),
    equal_in_order: bool = False,
    session_hours: float = _DEFAULTS.session_hours,
) -> Matching:
    """Find each beam's deliveries.

    `similarity` runs from 0 to 1, and is called only where headers leave a choice. A `ContentSimilarity`
    can also tell when images without MU add up to one delivery. `pairings` gives beam numbers by file name.
    `equal_in_order`, for commissioning, settles ties by level and by the order of time.
    """
    paired = _paired_numbers([*map(name_of, images), *(problem.name for problem in problems)], pairings)
    content = similarity if isinstance(similarity, ContentSimilarity) else None
    ledger, session = Ledger(), timedelta(hours=session_hours)
    undecided = _by_headers(plans, images, paired, ledger)
    if similarity is None:
        for image, candidates in undecided.items():
            ledger.reject(image, "its header names no beam", "give its beam with --pairings", candidates)
    else:
        matcher = ContentMatcher(ledger, similarity, content, equal_in_order, session)
        matcher.match(undecided)
        matcher.recheck_shared_numbers()
    for problem in problems:
        _suspect_problem(problem, plans, paired.get(problem.name), ledger)
    return Matching(
        tuple(_plan_match(plan, plans, problems, ledger, content, session) for plan in plans),
        tuple(ledger.unmatched),
    )


def left_to_content(
    plans: Sequence[Plan],
    images: Sequence[StoredImage],
    problems: Sequence[Problem],
    pairings: Mapping[str, int],
) -> tuple[list[Beam], list[StoredImage]]:
    """The beams and images that `match_images` will compare by content, since headers do not settle them."""
    paired = _paired_numbers([*map(name_of, images), *(problem.name for problem in problems)], pairings)
    undecided = _by_headers(plans, images, paired, Ledger())
    return list(dict.fromkeys(slot.beam for slots in undecided.values() for slot in slots)), list(undecided)


def _by_headers(
    plans: Sequence[Plan], images: Sequence[StoredImage], paired: Mapping[str, int], ledger: Ledger
) -> dict[StoredImage, list[Slot]]:
    """Records the images whose header names their beam, and returns the others with their candidates."""
    candidates = {
        image: match_by_header(image, plans, paired.get(name_of(image)), ledger) for image in images
    }
    return {image: slots for image, slots in candidates.items() if slots}


def _paired_numbers(names: list[str], pairings: Mapping[str, int]) -> dict[str, int]:
    files = defaultdict(list)
    for name in names:
        files[entry_for(name, pairings)].append(name)
    for entry in pairings:
        if not files[entry]:
            raise InputError(f"the pairing for {entry} names no image among the files: correct the name")
        if len(files[entry]) > 1:
            both = " and ".join(files[entry][:2])
            raise InputError(f"the pairing for {entry} fits both {both}: add the folder to its name")
    return {files[entry][0]: number for entry, number in pairings.items()}


def _suspect_problem(problem: Problem, plans: Sequence[Plan], paired: int | None, ledger: Ledger) -> None:
    """An unusable file counts against every beam that what is left of its header does not rule out."""
    own = [plan for plan in plans if same_patient(problem.patient_id, plan.patient.id)]
    if not problem.may_be_delivery:
        return
    referenced = [plan for plan in own if problem.plan_uid in (None, plan.uid)]
    number = problem.beam_number if paired is None else paired
    for plan in referenced or (own if paired is not None else []):
        slots = slots_of([plan])
        if number in {beam.number for beam in plan.beams} | {beam.number for beam in plan.excluded}:
            slots = [slot for slot in slots if slot.beam.number == number]
        is_of_beam = len(slots) == 1 and (problem.plan_uid == plan.uid or paired is not None)
        source = SourceFile(problem.name, problem.sha256)
        suspect = Suspect(source, problem.reason, "", problem.taken_at, blocks=True, is_of_beam=is_of_beam)
        ledger.suspect(slots, suspect)


def _plan_match(
    plan: Plan,
    plans: Sequence[Plan],
    problems: Sequence[Problem],
    ledger: Ledger,
    content: ContentSimilarity | None,
    session: timedelta,
) -> PlanMatch:
    beams = _beam_matches(plan, plans, ledger, content, session)
    # An image paired by hand may reference another plan, and then so would its repeat.
    uids = {plan.uid, *(image.acquisition.plan_uid for beam in beams for image in beam.images)}
    extra = [each for each in ledger.unmatched if may_be_extra(each.image.acquisition, plan, uids)]
    files = [(name_of(u.image), u.image.acquisition.patient.id, u.reason) for u in ledger.unmatched]
    files += [(problem.name, problem.patient_id or "", problem.reason) for problem in problems]
    return PlanMatch(
        plan,
        beams,
        unused=tuple(unused_of(plan.patient.id, {each.patient.id for each in plans}, files)),
        extra_images=tuple(UnusedInput(name_of(each.image), each.cause) for each in extra),
    )


def unused_of(
    patient_id: str, patient_ids: Collection[str], files: Iterable[tuple[str, str, str]]
) -> Iterator[UnusedInput]:
    """Of files given as name, patient's ID and reason, those that this patient's result lists.

    Another patient's file is left to that patient's result, if there is one, and their ID is not shown.
    """
    for name, own_id, reason in files:
        if same_patient(own_id, patient_id):
            yield UnusedInput(name, reason)
        elif not any(same_patient(own_id, other) for other in patient_ids):
            yield UnusedInput(name, "it is of another patient")


def may_be_extra(header: Acquisition, plan: Plan, uids: set[str | None]) -> bool:
    for beam in plan.excluded:
        if beam.number == header.beam_number and (
            not beam.skipped or (header.meterset_mu or 0) <= IMAGING_MU
        ):
            return False
    return may_belong(header.patient.id, header.given_to_plan_uid or header.plan_uid, plan.patient.id, uids)


def _beam_matches(
    plan: Plan, plans: Sequence[Plan], ledger: Ledger, content: ContentSimilarity | None, session: timedelta
) -> tuple[BeamMatch, ...]:
    for other in plans:
        if other is not plan and other.uid == plan.uid and same_patient(other.patient.id, plan.patient.id):
            same_uid = IMAGE.not_checked(
                "plans_share_uid",
                f"{plan.source.name} and {other.source.name} differ but have the same UID, so the images "
                "could be of either",
                "give only the plan that was delivered",
            )
            return tuple(BeamMatch(beam, checks=(same_uid,)) for beam in plan.beams)
    return tuple(_beam_match(slot, ledger, content, session) for slot in slots_of([plan]))


def _beam_match(
    slot: Slot, ledger: Ledger, content: ContentSimilarity | None, session: timedelta
) -> BeamMatch:
    beam, claims, suspects = slot.beam, ledger.claims[slot], ledger.suspects[slot]
    if not claims:
        return _without_image(beam, sorted(suspects, key=lambda suspect: not suspect.blocks))
    singles = into_deliveries(beam, [claim.image for claim in claims], content, session)
    repeats = tuple(Delivery((parts,)) for parts in singles)
    *earlier, latest = with_positions_joined(beam, singles, session)
    judged = [claim for claim in claims if claim.image in latest.images]
    # With several panel positions, a suspect may be a repeat of the oldest.
    since = latest.positions[0][-1].acquisition.taken_at
    later = [s for s in suspects if since is None or s.taken_at is None or s.taken_at >= since]
    blocks = [
        IMAGE.not_checked("later_file_unusable", _may_be_later(suspect), suspect.next_step, file=suspect.name)
        for suspect in later
        if suspect.blocks
    ]
    blocks += [
        IMAGE.not_checked(
            "order_unknown",
            f"{name_of(parts[-1])} and {name_of(chosen[-1])} both show this beam, and their ContentDate and "
            "ContentTime do not say which is the later",
            "export both again with their times, or verify each in a folder of its own",
        )
        for parts in (parts for delivery in earlier for parts in delivery.positions)
        for chosen in latest.positions
        if order_is_unknown(chosen, parts)
    ]
    if blocks:
        return BeamMatch(beam, checks=tuple(blocks), repeats=repeats, later_files=tuple(later))
    checks = [
        *(
            _MATCH.review("wrong_beam_number", c.doubt, PAIR_IT, file=name_of(c.image))
            for c in judged
            if c.doubt
        ),
        *(_MATCH.review("later_file_unplaced", _may_be_later(s), s.next_step, file=s.name) for s in later),
        *(_unusable_earlier(suspect) for suspect in suspects if suspect.blocks),
    ]
    margins = [claim.margin for claim in judged if claim.margin is not None]
    return BeamMatch(
        beam,
        latest,
        checks=tuple(checks),
        earlier=_with_stretches(beam, earlier, content),
        repeats=repeats,
        method="content" if margins else judged[-1].method,
        margin=min(margins, default=None),
        notes=(*(claim.note for claim in judged if claim.note), *_assembly_notes(latest.positions)),
        later_files=tuple(later),
    )


def _with_stretches(
    beam: Beam, earlier: Sequence[Delivery], content: ContentSimilarity | None
) -> tuple[Delivery, ...]:
    if all(image.acquisition.meterset_mu for delivery in earlier for image in delivery.images):
        return tuple(earlier)
    found = stretches(beam, [delivery.positions[-1] for delivery in earlier], content)
    return tuple(replace(each, stretch_mu=stretch) for each, stretch in zip(earlier, found, strict=True))


def _unusable_earlier(suspect: Suspect) -> Check:
    text = (
        f"{suspect.name} may be an earlier delivery of this beam, and could not be judged ({suspect.cause})"
    )
    return _EARLIER_FILES.review("earlier_file_unusable", text, EXPLAIN_EARLIER, file=suspect.name)


def _without_image(beam: Beam, suspects: Sequence[Suspect]) -> BeamMatch:
    if not suspects:
        missing = IMAGE.not_checked(
            NO_IMAGE, "no image of this beam was found", "export its integrated image"
        )
        return BeamMatch(beam, checks=(missing,))
    first, *others = (f"{suspect.name}: {suspect.cause}" for suspect in suspects)
    unusable = IMAGE.not_checked(
        "no_usable_image", f"no usable image: {first}", suspects[0].next_step, file=suspects[0].name
    )
    return BeamMatch(beam, checks=(unusable,), notes=tuple(others), later_files=tuple(suspects))


def _may_be_later(suspect: Suspect) -> str:
    return f"{suspect.name} may be the latest delivery of this beam: {suspect.cause}"


def _assembly_notes(joined: Sequence[Parts]) -> list[str]:
    notes = [
        f"the beam was interrupted: {' and '.join(map(name_of, parts))} were added"
        for parts in joined
        if len(parts) > 1
    ]
    return notes + ([f"images at {len(joined)} panel positions were joined"] if len(joined) > 1 else [])
