"""Judging a plan: its worst beam, and what the files around it add."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from epidverify.core.checks import PLAN, Check, Outcome, Question
from epidverify.core.complexity import plan_complexity
from epidverify.core.criteria import Verdict
from epidverify.core.image import Acquisition
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import Problem
from epidverify.formats.plan import IMAGING_MU
from epidverify.match import Matching, PlanMatch
from epidverify.match.ledger import same_patient
from epidverify.verify.beam import judge_beam
from epidverify.verify.delivery import Judge
from epidverify.verify.maps import BeamMaps
from epidverify.verify.pooling import pooled_checks, pooled_fits
from epidverify.verify.result import BeamResult, PlanFile, PlanResult, SkippedBeam, UnusedFile
from epidverify.verify.verdict import verdict_of

# Called as each beam is judged, so that no planes need be kept.
ShowBeam = Callable[[BeamResult, BeamMaps], None]
_EXTRA_IMAGES = Question("extra_images")


def judge_plan(
    match: PlanMatch,
    matching: Matching,
    problems: Sequence[Problem],
    judge: Judge,
    show: ShowBeam | None = None,
    progress: Progress = silent,
) -> PlanResult:
    plan = match.plan
    beams = [
        BeamResult.of([PLAN.not_checked("unsupported_beam", beam.reason)], number=beam.number, name=beam.name)
        for beam in plan.excluded
        if not beam.skipped
    ]
    for done, beam_match in enumerate(match.beams):
        progress("Verifying beams", done, len(match.beams))
        result, maps = judge_beam(beam_match, plan, judge)
        if show and maps:
            show(result, maps)
        beams.append(result)
    beams.sort(key=lambda beam: beam.number)
    pooled = tuple(pooled_fits(beams, judge.bench.machine))
    of_pool = pooled_checks(pooled, beams, judge.criteria.tolerances)
    machine_criteria = judge.bench.machine.criteria
    return PlanResult.of(
        [*_of_beams(beams), *of_pool, *_of_extra_images(match, matching, beams)],
        beams=tuple(beams),
        pooled=pooled,
        skipped_beams=tuple(
            SkippedBeam(number=beam.number, name=beam.name, reason=beam.reason)
            for beam in plan.excluded
            if beam.skipped
        ),
        unused_files=tuple(_unused_files(plan, matching, problems)),
        plan=plan_file(plan),
        criteria=judge.criteria,
        machine_criteria=None if judge.criteria == machine_criteria else machine_criteria,
        dose_is_nominal=any(beam.model.dose_is_nominal for beam in beams if beam.model),
        simulated=any(image.acquisition.simulated for beam in match.beams for image in beam.images),
    )


def bearing_on(
    match: PlanMatch, matching: Matching, problems: Sequence[Problem]
) -> tuple[Matching, tuple[Problem, ...]]:
    """As little as gives the same result from `judge_plan`. The match is the first of the plans."""
    plan, uids = match.plan, _uids(match)
    owners = {other.plan.patient.id.casefold(): other.plan for other in matching.plans}

    def owner_if_other(patient_id: str | None) -> Plan | None:
        return (
            None
            if same_patient(patient_id, plan)
            else owners.get((patient_id or "").casefold(), owners.get(""))
        )

    kept, others = [], []
    for unmatched in matching.unmatched:
        facts = unmatched.image.acquisition
        owner = owner_if_other(facts.patient.id)
        if owner is None or _may_be_unplanned(facts, plan, uids):
            kept.append(unmatched)
            others += [PlanMatch(owner, ())] if owner else []
    own_problems = tuple(problem for problem in problems if owner_if_other(problem.patient_id) is None)
    return Matching((match, *others), tuple(kept)), own_problems


def plan_file(plan: Plan) -> PlanFile:
    return PlanFile(
        file=plan.source.name,
        sha256=plan.source.sha256,
        uid=plan.uid,
        label=plan.label,
        patient_id=plan.patient.id,
        patient_name=plan.patient.name,
        modulation_complexity=plan_complexity(plan.beams),
    )


def _of_beams(beams: Sequence[BeamResult]) -> Iterator[Check]:
    """The checks that some beam did not pass. Beams that have the same one share it."""
    if not beams:
        text = "the plan has no treatment beam, so nothing was verified"
        yield PLAN.not_checked("no_treatment_beam", text, "export the plan that treats the patient")
        return
    yield PLAN.passed("read", "the plan was read", beams=tuple(beam.number for beam in beams))
    shared: dict[tuple[str, str, str], dict[int, Check]] = defaultdict(dict)
    for beam in beams:
        for check in beam.checks:
            if check.outcome != Outcome.PASSED:
                shared[check.name, check.outcome, check.reason][beam.number] = check
    for by_number in shared.values():
        check, numbers = next(iter(by_number.values())), tuple(by_number)
        text = f"{'beam' if len(numbers) == 1 else 'beams'} {', '.join(map(str, numbers))}: {check.text}"
        same = {
            k: v for k, v in check.values.items() if all(c.values.get(k) == v for c in by_number.values())
        }
        yield check.model_copy(update={"text": text, "values": same | {"beams": numbers}})


def _of_extra_images(match: PlanMatch, matching: Matching, beams: Sequence[BeamResult]) -> Iterator[Check]:
    """An image that may be of this plan, yet is of none of its beams, may show a beam that nobody planned."""
    against = (check for beam in beams for check in beam.checks if verdict_of(check) != Verdict.PASS)
    already_named, uids = {check.values.get("file") for check in against}, _uids(match)
    for unmatched in matching.unmatched:
        facts, name = unmatched.image.acquisition, unmatched.image.acquisition.source.name
        if _may_be_unplanned(facts, match.plan, uids) and name not in already_named:
            text = f"{name} may be of this plan, but was matched to no beam ({unmatched.reason})"
            yield _EXTRA_IMAGES.review(
                "image_of_no_beam", text, "pair it with its beam, or remove it", file=name
            )


def _uids(match: PlanMatch) -> set[str | None]:
    """An image paired by hand may reference another plan, and then so would its repeat."""
    return {match.plan.uid, *(image.acquisition.plan_uid for beam in match.beams for image in beam.images)}


def _may_be_unplanned(facts: Acquisition, plan: Plan, uids: set[str | None]) -> bool:
    for beam in plan.excluded:
        if beam.number == facts.beam_number and (not beam.skipped or (facts.meterset_mu or 0) <= IMAGING_MU):
            return False
    return facts.plan_uid in uids if facts.plan_uid else same_patient(facts.patient.id, plan)


def _unused_files(plan: Plan, matching: Matching, problems: Sequence[Problem]) -> Iterator[UnusedFile]:
    """Another patient's file is left to that patient's result, if there is one, and their ID is not shown."""
    files = [
        (u.image.acquisition.source.name, u.image.acquisition.patient.id, u.reason)
        for u in matching.unmatched
    ]
    files += [(problem.name, problem.patient_id or "", problem.reason) for problem in problems]
    for name, patient_id, reason in files:
        if same_patient(patient_id, plan):
            yield UnusedFile(file=name, reason=reason)
        elif not any(same_patient(patient_id, other.plan) for other in matching.plans):
            yield UnusedFile(file=name, reason="it is of another patient")
