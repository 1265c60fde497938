"""The `logs` command: judging deliveries by the linac's logs alone, for fractions without an image."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from epidverify.core.checks import PLAN, Check, CheckKind
from epidverify.core.criteria import Criteria
from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, ExcludedBeam, Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import Inventory, Problem, discover
from epidverify.match.belonging import same_patient
from epidverify.match.logged import Candidate, Giving, LoggedBeam, LogPart, givings_of
from epidverify.match.logs import LOG_KINDS, equal_candidates, may_be_of, of_images
from epidverify.verify.checks.log import LOG, judge_logs
from epidverify.verify.result import HashedFile, LogResult, plan_file
from epidverify.verify.verdict import decide

NO_DOSE = CheckKind("dose").not_checked(
    "not_measured", "no dose was measured, and a log cannot show a wrong output or a wrong calibration"
)


@dataclass(frozen=True, eq=False)
class JudgedLog:
    """A result, and the logs that it is of. A beam that was left out, or an unreadable file, has none."""

    result: LogResult
    logged: LoggedBeam | None = None


def check_logs(
    paths: Sequence[Path],
    out: Path | None = None,
    criteria: Criteria | None = None,
    progress: Progress = silent,
) -> list[LogResult]:
    """One result for each giving of a beam under the paths, in order of time.

    Those for the beams that a fraction lacks, and for unusable files, follow. They are `not_evaluated`.
    With `out`, the report is written there. Raises InputError if there is no log of a treatment beam.
    """
    if out:
        from epidverify.report.logs import remove_report, write_report

        remove_report(out)
    judged = judge_inventory(discover(paths, progress=progress), criteria or Criteria(), progress)
    if not judged:
        raise InputError(f"{', '.join(map(str, paths))}: there is no log of a treatment beam")
    if out:
        write_report(out, [(each.result, each.logged) for each in judged])
    return [each.result for each in judged]


def judge_inventory(inventory: Inventory, criteria: Criteria, progress: Progress = silent) -> list[JudgedLog]:
    """As `check_logs`, for files that were found already. Images only tell equal plans apart."""
    session = timedelta(hours=criteria.session_hours)
    givings = givings_of(inventory.logs, inventory.plans, session)
    by_image, imaged_at = of_images(givings, inventory)
    chosen = _chosen(givings, by_image)
    # The time in a file's name may be wrong.
    times = {c: imaged_at.get(c) or c.logged.facts.started_at for c in filter(None, chosen.values())}
    fractions = list(_fractions(times, session))
    repeats = dict(pair for fraction in fractions for pair in _repeats(fraction))
    with_logs = {candidate.plan for candidate in times}
    without_logs = [plan for plan in inventory.plans if plan not in with_logs]
    judged = []
    for done, (giving, candidate) in enumerate(chosen.items()):
        progress("Checking logs", done, len(chosen))
        logged = candidate.logged if candidate else LoggedBeam(None, (LogPart(giving.log),))
        result = judge_logs(logged, criteria)
        more = [] if candidate else list(_of_no_beam(giving, inventory.plans, without_logs))
        if candidate:
            notes = [] if giving in by_image else list(_other_beams(giving, candidate, without_logs))
            notes += filter(None, [repeats.get(candidate)])
            result = result.model_copy(
                update={"plan": plan_file(candidate.plan), "notes": (*result.notes, *notes)}
            )
        judged.append(JudgedLog(_with_checks(result, [*more, NO_DOSE]), logged))
    judged.sort(key=lambda each: (each.result.started_at is None, each.result.started_at or 0))
    judged += [JudgedLog(result) for fraction in fractions for result in _missing_beams(fraction)]
    # A file that cannot be read may be the log of a fault, or the plan that a log contradicts.
    unusable = [problem for problem in inventory.problems if problem.kind in (*LOG_KINDS, "plan", "unknown")]
    return judged + [JudgedLog(_unusable(problem)) for problem in unusable]


def _chosen(
    givings: Sequence[Giving], by_image: Mapping[Giving, Candidate]
) -> dict[Giving, Candidate | None]:
    """Each giving's beam. Of equal beams, those of the plan that most logs fit take their logs in turn."""
    chosen: dict[Giving, Candidate | None] = {}
    counts = Counter(candidate.logged.beam for candidate in by_image.values())
    fits = Counter(plan for giving in givings for plan in {each.plan for each in equal_candidates(giving)})
    for giving in givings:
        plan = max((each.plan for each in equal_candidates(giving)), key=fits.__getitem__, default=None)
        equal = [each for each in equal_candidates(giving) if each.plan is plan]
        chosen[giving] = by_image.get(giving) or min(equal, key=lambda c: counts[c.logged.beam], default=None)
        if (candidate := chosen[giving]) and giving not in by_image:
            counts[candidate.logged.beam] += 1
    return chosen


def _with_checks(result: LogResult, more: Sequence[Check]) -> LogResult:
    verdict, reasons = decide(checks := (*result.checks, *more))
    return result.model_copy(update={"verdict": verdict, "reasons": reasons, "checks": checks})


def _unjudged(why: Check, **fields: Any) -> LogResult:
    verdict, reasons = decide(checks := (why, NO_DOSE))
    return LogResult(verdict=verdict, reasons=reasons, checks=checks, **fields)


def _unusable(problem: Problem) -> LogResult:
    code = "unreadable_plan" if problem.kind == "plan" else "unreadable_log"
    files = (HashedFile(file=problem.name, sha256=problem.sha256),)
    return _unjudged(PLAN.not_checked(code, str(problem)), files=files)


def _of_no_beam(giving: Giving, plans: Sequence[Plan], without_logs: Sequence[Plan]) -> Iterator[Check]:
    """Another patient's log where a plan's own are missing may mean that the wrong plan was delivered."""
    step = "find out which plan was delivered, and give that one"
    patient_id = giving.log.facts.patient_id
    if own := [plan for plan in plans if may_be_of(giving.log, plan, plans)]:
        which = own[0].source.name if len(own) == 1 else "the plans"
        text = f"the log's leaves and jaws are those of no beam of {which}"
        if any(not beam.skipped for plan in own for beam in plan.excluded):
            text += " that can be verified"
        yield LOG.review("log_of_no_beam", text, step)
    elif others := [plan for plan in without_logs if not same_patient(patient_id, plan.patient.id)]:
        text = f"the log is of patient {patient_id}, and no log is of {others[0].source.name}"
        yield LOG.review("log_of_no_beam", f"{text}, which is for patient {others[0].patient.id}", step)


def _other_beams(giving: Giving, chosen: Candidate, without_logs: Sequence[Plan]) -> Iterator[str]:
    equal = equal_candidates(giving)
    for other in (other for other in giving.candidates if other is not chosen):
        which = f"beam {other.logged.beam and other.logged.beam.number} of {other.plan.source.name}"
        if other in equal:
            yield f"the log fits {which} as well"
        elif other.plan in without_logs and same_patient(other.plan.patient.id, chosen.plan.patient.id):
            yield f"the log is also close to {which}, which has no log: check which plan is the current one"


def _fractions(times: Mapping[Candidate, datetime | None], session: timedelta) -> Iterator[list[Candidate]]:
    """The givings of each fraction. After a long pause, only other beams of the same day continue one."""
    groups = defaultdict(list)
    for each in sorted(times, key=lambda each: times[each] or datetime.max):
        groups[each.plan, each.logged.beam and each.logged.beam.fraction_group].append(each)
    for first, *later in groups.values():
        fractions = [[first]]
        for each in later:
            lacking = [f for f in fractions if all(other.logged.beam is not each.logged.beam for other in f)]
            time, before = times[each], times[fractions[-1][-1]]
            if not (time and before):
                (lacking or fractions)[-1].append(each)
            elif time - before <= session or (time.date() == before.date() and fractions[-1] in lacking):
                fractions[-1].append(each)
            else:
                fractions.append([each])
        yield from fractions


def _repeats(fraction: Sequence[Candidate]) -> Iterator[tuple[Candidate, str]]:
    """Only a note, since logs do not tell a repeat for QA, or an equal beam of another plan, from a fault."""
    counts = Counter((each.logged.beam, each.logged.facts.format) for each in fraction)
    for each in fraction:
        if (count := counts[each.logged.beam, each.logged.facts.format]) > 1 and each.logged.facts.started_at:
            yield each, f"this beam was given {count} times in one session, and each is judged alone"


def _missing_beams(fraction: Sequence[Candidate]) -> Iterator[LogResult]:
    """A beam that was left out must not look like a fraction that passed."""
    plan, first = fraction[0].plan, fraction[0].logged
    logged, group = {each.logged.beam for each in fraction}, first.beam and first.beam.fraction_group
    when = f" on {first.facts.started_at:%Y-%m-%d}" if first.facts.started_at else ""
    missing: list[tuple[Beam | ExcludedBeam, Check]] = []
    for beam in (beam for beam in plan.beams if beam.fraction_group == group and beam not in logged):
        text = f"there is no log of beam {beam.number} in the fraction{when}"
        missing.append((beam, PLAN.not_checked("no_log", text, "add it, or find out if the beam was given")))
    missing += [(b, PLAN.not_checked("unsupported_beam", b.reason)) for b in plan.excluded if not b.skipped]
    for each, check in missing:
        yield _unjudged(check, plan=plan_file(plan), number=each.number, name=each.name)
