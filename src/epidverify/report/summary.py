"""A batch's results as one table, with a row for each plan."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from epidverify.core.criteria import Verdict
from epidverify.core.plan import Plan
from epidverify.report.folder import SUMMARY, PlanReport, ReportFolder, held, read_result, set_aside_summary
from epidverify.report.text import spreadsheet_cell
from epidverify.storage import staged_folder
from epidverify.verify.result import PlanResult

_WORST_FIRST = (Verdict.FAIL, Verdict.NOT_EVALUATED, Verdict.REVIEW, Verdict.PASS)


def write_summary(
    folder: ReportFolder, results: Mapping[Plan, PlanResult], unreadable: Sequence[PlanResult] = ()
) -> Path:
    """List the reports that stand for the batch's plans, which may be another run's."""
    with held(folder.path):
        listed = [
            *(_standing(folder.report_of(plan), result) for plan, result in results.items()),
            *unreadable,
        ]
        rows = [_row(result) for result in sorted(listed, key=lambda each: _WORST_FIRST.index(each.verdict))]
        set_aside_summary(folder.path)
        # The byte order mark tells Excel that it is UTF-8.
        with (
            staged_folder(folder.path) as stage,
            (stage / SUMMARY).open("w", encoding="utf-8-sig", newline="") as file,
        ):
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(rows[0])
            writer.writerows(map(spreadsheet_cell, row.values()) for row in rows)
    return folder.path / SUMMARY


def _standing(report: PlanReport, own: PlanResult) -> PlanResult:
    if not own.reports:
        return own
    stored = report.standing_file()
    if stored and (result := read_result(stored)):
        return result
    reason = f"see {stored.name}, of another run" if stored else "another run has set its report aside"
    return PlanResult.unverified("other_run", reason, own.plan, own.machine)


def _row(result: PlanResult) -> dict[str, object]:
    plan = result.plan
    rates = [beam.pass_rate_percent for beam in result.beams if beam.pass_rate_percent is not None]
    gammas = [beam.mean_gamma for beam in result.beams if beam.mean_gamma is not None]
    ratios = [beam.dose_ratio for beam in result.beams if beam.dose_ratio is not None]
    times = [image.taken_at for beam in result.beams for image in beam.images if image.taken_at]
    return {
        "verdict": result.verdict.value,
        "patient_id": plan and plan.patient_id,
        "patient_name": plan and plan.patient_name,
        "plan": plan and plan.label,
        "delivered_at": max(times).isoformat(" ", "seconds") if times else None,
        "beams": len(result.beams),
        "beams_passed": sum(beam.verdict == Verdict.PASS for beam in result.beams),
        # Rounded down, so that a rate under a limit never reads as the limit.
        "lowest_pass_rate_percent": math.floor(100 * min(rates)) / 100 if rates else None,
        "highest_mean_gamma": round(max(gammas), 3) if gammas else None,
        "furthest_dose_ratio": round(max(ratios, key=lambda ratio: abs(ratio - 1)), 4) if ratios else None,
        "reasons": " | ".join(result.reasons),
        "criteria": result.criteria and str(result.criteria.gamma),
        "compared_with": result.compared_with if result.beams else None,
        "simulated": result.simulated if result.beams else None,
        "machine": result.machine and result.machine.name,
        "verified_at": result.verified_at.isoformat(" "),
        "plan_uid": plan and plan.uid,
        "plan_file": plan and plan.file,
        "report": Path(result.reports[0]).name if result.reports else None,
    }
