"""What a report says of a log, and the report of the `logs` command."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from epidverify.core.checks import Outcome
from epidverify.core.criteria import Verdict
from epidverify.core.errors import InputError
from epidverify.match.logged import LoggedBeam
from epidverify.report.content import Fact, Listing, verdict_name
from epidverify.storage import staged_folder
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.result import BeamResult, HashedFile, LogResult
from epidverify.verify.verdict import verdict_of

REPORT, PDF, RESULTS = "logs.html", "logs.pdf", "logs.json"
NO_DOSE = "No dose was measured. A log cannot show a wrong output or a wrong calibration."
FIGURE_CAPTION = (
    "From the linac's log. An error is the distance from the plan or, without one, from where the linac "
    "expected the part. Grey marks a beam that is off, and a pair that is closed or behind the jaws."
)


def title(result: LogResult) -> str:
    if not (result.log_format or result.plan):
        return "A file that could not be read"
    beam = " ".join(filter(None, [f"Beam {result.number}" if result.plan else "A beam", result.name]))
    if not (plan := result.plan):
        return f"{beam}, without its plan"
    return f"{beam} of plan {plan.label or plan.uid}" + (f" for {plan.patient_id}" if plan.patient_id else "")


def summary(result: LogResult) -> str:
    parts = [
        f"{'simulated ' * result.simulated}{result.log_format}",
        f"{result.started_at:%Y-%m-%d %H:%M:%S}" if result.started_at else "",
    ]
    if result.delivered_mu is not None:
        planned = "" if result.planned_mu is None else f" of {result.planned_mu:.2f}"
        parts.append(f"{result.delivered_mu:.2f}{planned} MU")
    if result.leaf_rms_mm is not None:
        parts.append(f"worst leaf {result.leaf_rms_mm:.2f} mm RMS, at most {result.leaf_max_mm:.2f} mm")
    if result.gantry_max_deg is not None:
        parts.append(f"gantry within {result.gantry_max_deg:.2f}°")
    if result.holds is not None:
        parts.append(f"{result.holds} hold{'' if result.holds == 1 else 's'}")
    return "; ".join(filter(None, parts)) or "no log"


def lists(result: LogResult) -> list[Listing]:
    unchecked = (
        c for c in result.checks if c.outcome == Outcome.NOT_CHECKED and verdict_of(c) == Verdict.PASS
    )
    listings = (
        Listing("Within tolerance", tuple(f.text for f in result.findings if not f.past_tolerance)),
        Listing("Not checked", tuple(check.reason for check in unchecked if check.code != "not_measured")),
        Listing("Notes", result.notes),
    )
    return [listing for listing in listings if listing.lines]


def provenance(result: LogResult) -> list[Fact]:
    files = [("Log", each) for each in result.files]
    files += [("Plan", HashedFile(file=plan.file, sha256=plan.sha256))] if (plan := result.plan) else []
    return [fact for kind, f in files for fact in (Fact(kind, f.file), Fact(f"{kind} SHA-256", f.sha256))]


def of_beam(beam: BeamResult) -> list[Fact]:
    """The logs in a verification's report."""
    facts = []
    for log in beam.logs:
        whose = "Of the image" if log.images else "Not known to be of the image"
        facts += [Fact(whose, f"{verdict_name(log.verdict)}: {summary(log)}"), *provenance(log)]
        facts += [Fact("Finding", finding.text) for finding in log.findings]
    if beam.logged_pass_rate_percent is not None:
        text = f"{rate_text(beam.logged_pass_rate_percent)} % of the image's points pass against its dose"
        facts.append(Fact("Predicted from the log", text))
    return facts


def log_picture(result: LogResult, logged: LoggedBeam | None) -> bytes | None:
    """The log's figure as PNG, if it has one."""
    from epidverify.report.log_figure import log_figure
    from epidverify.report.page import png_of

    # A log that can no longer be read says so among its checks.
    with suppress(InputError):
        if logged and result.limits and (figure := log_figure(logged, result.limits)):
            return png_of(figure)
    return None


def remove_report(out: Path) -> None:
    """So that a run which stops leaves no earlier report to be taken for its own."""
    try:
        for name in (REPORT, PDF, RESULTS):
            (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot write there: {error.strerror}") from error


def write_report(out: Path, judged: Sequence[tuple[LogResult, LoggedBeam | None]]) -> None:
    from epidverify.report import logs
    from epidverify.report.page import render
    from epidverify.report.pdf import pdf_of_logs

    pictured = [(result, log_picture(result, logged)) for result, logged in judged]
    page = render(
        "logs.html",
        logs=logs,
        verdict_name=verdict_name,
        worst=Verdict.worst(result.verdict for result, _ in judged),
        results=pictured,
    )
    with staged_folder(out) as stage:
        (stage / REPORT).write_text(page, encoding="utf-8")
        (stage / PDF).write_bytes(pdf_of_logs(pictured))
        results = [result.model_dump(mode="json") for result, _ in judged]
        (stage / RESULTS).write_text(json.dumps(results, indent=1), encoding="utf-8")
