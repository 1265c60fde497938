"""The `logs` command: judging deliveries by the linac's logs alone, for fractions without an image."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from epidverify.core.checks import PLAN, Check, CheckKind
from epidverify.core.criteria import Criteria
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats.discovery import Inventory, Problem, discover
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
    """A result, and the logs that it is of. A file that could not be read has none."""

    result: LogResult
    logged: LoggedBeam | None = None


def check_logs(
    paths: Sequence[Path],
    out: Path | None = None,
    criteria: Criteria | None = None,
    progress: Progress = silent,
) -> list[LogResult]:
    """One result for each giving of a beam under the paths, in order of time, and for each unusable file.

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
    givings = givings_of(inventory.logs, inventory.plans, timedelta(hours=criteria.session_hours))
    by_image = of_images(givings, inventory)
    chosen = _chosen(givings, by_image)
    judged = []
    for done, (giving, candidate) in enumerate(chosen.items()):
        progress("Checking logs", done, len(chosen))
        logged = candidate.logged if candidate else LoggedBeam(None, (LogPart(giving.log),))
        result = judge_logs(logged, criteria)
        if candidate:
            more = list(_missing_beams(candidate, list(filter(None, chosen.values()))))
            notes = () if giving in by_image else tuple(_equal_beams(giving, candidate))
            result = result.model_copy(
                update={"plan": plan_file(candidate.plan), "notes": (*result.notes, *notes)}
            )
        else:
            more = list(_of_no_beam(giving, inventory.plans))
        judged.append(JudgedLog(_with_checks(result, [*more, NO_DOSE]), logged))
    judged.sort(key=lambda each: (each.result.started_at is None, each.result.started_at or 0))
    # A file that cannot be read may be the log of a fault, or the plan that a log contradicts.
    unusable = [problem for problem in inventory.problems if problem.kind in (*LOG_KINDS, "plan", "unknown")]
    return judged + [JudgedLog(_unusable(problem)) for problem in unusable]


def _chosen(
    givings: Sequence[Giving], by_image: Mapping[Giving, Candidate]
) -> dict[Giving, Candidate | None]:
    """Each giving's beam. Equal beams of one plan take their logs in turn."""
    chosen: dict[Giving, Candidate | None] = {}
    counts = Counter(candidate.logged.beam for candidate in by_image.values())
    for giving in givings:
        equal = [each for each in equal_candidates(giving) if each.plan is giving.candidates[0].plan]
        chosen[giving] = by_image.get(giving) or min(equal, key=lambda c: counts[c.logged.beam], default=None)
        if (candidate := chosen[giving]) and giving not in by_image:
            counts[candidate.logged.beam] += 1
    return chosen


def _with_checks(result: LogResult, more: Sequence[Check]) -> LogResult:
    verdict, reasons = decide(checks := (*result.checks, *more))
    return result.model_copy(update={"verdict": verdict, "reasons": reasons, "checks": checks})


def _unusable(problem: Problem) -> LogResult:
    code = "unreadable_plan" if problem.kind == "plan" else "unreadable_log"
    verdict, reasons = decide(checks := (PLAN.not_checked(code, str(problem)), NO_DOSE))
    files = (HashedFile(file=problem.name, sha256=problem.sha256),)
    return LogResult(verdict=verdict, reasons=reasons, checks=checks, files=files)


def _of_no_beam(giving: Giving, plans: Sequence[Plan]) -> Iterator[Check]:
    if own := [plan for plan in plans if may_be_of(giving.log, plan, plans)]:
        which = own[0].source.name if len(own) == 1 else "the plans"
        text = f"the log's leaves and jaws are those of no beam of {which}"
        yield LOG.review("log_of_no_beam", text, "find out which plan was delivered, and give that one")


def _equal_beams(giving: Giving, chosen: Candidate) -> Iterator[str]:
    for other in (other for other in equal_candidates(giving) if other is not chosen and other.logged.beam):
        yield f"the log fits beam {other.logged.beam.number} of {other.plan.source.name} as well"  # type: ignore[union-attr]


def _missing_beams(candidate: Candidate, every: Sequence[Candidate]) -> Iterator[Check]:
    """The other beams of its fraction, if they have no log of that day."""
    day = (started_at := candidate.logged.facts.started_at) and started_at.date()
    logged = {
        other.logged.beam
        for other in every
        if not (day and (other_at := other.logged.facts.started_at)) or other_at.date() == day
    }
    group = candidate.logged.beam.fraction_group if candidate.logged.beam else None
    missing = tuple(b.number for b in candidate.plan.beams if b.fraction_group == group and b not in logged)
    if missing:
        which = f"{'beam' if len(missing) == 1 else 'beams'} {', '.join(map(str, missing))}"
        yield LOG.not_checked("no_log", f"there is no log of {which} of this fraction", beams=missing)
