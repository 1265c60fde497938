"""What speaks against a version although its own checks do not.

Setting an image aside, or choosing another machine or comparison, can turn a fail into a pass. Such a pass
is approved as a fail would be, and the fail stays in sight.
"""

import json
from collections.abc import Iterator

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from epidverify.clinic.machines.constancy import OVERDUE
from epidverify.clinic.machines.installed import InstalledMachine
from epidverify.clinic.store.case_files import files_of
from epidverify.clinic.store.tables import DELIVERY_KINDS, Case, File, Result
from epidverify.core.checks import Check
from epidverify.core.criteria import Verdict


def reservations(session: Session, case: Case, machine: InstalledMachine | None) -> list[str]:
    """Against the version that stands, as sentences."""
    result = session.get_one(Result, case.result_id)
    found = [earlier_objection(session, result), _left_out(session, case), _replaced(result, machine)]
    return list(filter(None, [*found, _taken_back(session, result)]))


def earlier_objection(session: Session, result: Result) -> str:
    """The worst that the plan's earlier versions found, or "". A missing file is no finding."""
    worst = max(_objections(session, result), default=None)
    return f"Version {worst[1]} did not pass ({worst[2]})" if worst else ""


def _objections(session: Session, result: Result) -> Iterator[tuple[int, int, str]]:
    """Each version's severity, number and first objection."""
    parts = (func.json_extract(Result.document, path) for path in ("$.checks", "$.reasons[0]"))
    query = select(Result.version, Result.verdict, *parts).where(
        Result.case_id == result.case_id,
        Result.version < result.version,
        Result.verdict != Verdict.PASS.value,
    )
    for version, verdict, stored, reason in session.execute(query):
        checks = [Check.model_validate(check) for check in json.loads(stored or "[]")]
        against = [check for check in checks if check.is_objection and check.code != OVERDUE]
        if against:
            text = next((check for check in against if check.reason == reason), against[0]).text
            yield Verdict(verdict).severity, version, text
        elif not checks and verdict != Verdict.NOT_EVALUATED:  # It is from before there were checks.
            yield Verdict(verdict).severity, version, reason


def _taken_back(session: Session, result: Result) -> str:
    """A version stands again once the files of the later ones are said to be fractions."""
    later = select(Result.version).where(Result.case_id == result.case_id, Result.version > result.version)
    version = session.scalar(later.where(Result.verdict != Verdict.PASS.value).limit(1))
    return f"Version {version} did not pass, with files that were then said to be fractions" * bool(version)


def _left_out(session: Session, case: Case) -> str:
    """Deliveries that someone took from the plan, perhaps before any version could judge them."""
    open_fields = select(File).filter_by(plan_uid=case.plan_uid, kind="image").where(File.open_field_of != "")
    taken = [
        file
        for file in files_of(session, case)
        if file.kind in DELIVERY_KINDS
        and (file.aside or (file.plan_uid == case.plan_uid and file.paired_case_id not in (None, case.id)))
    ]
    if not (files := [*taken, *session.scalars(open_fields)]):
        return ""
    more = f", with {len(files) - 1} more" * (len(files) > 1)
    return f"A delivery of this plan may go unjudged: {files[0].title} was left out by hand{more}"


def _replaced(result: Result, machine: InstalledMachine | None) -> str:
    """A model may have been taken out of use because it was wrong."""
    if machine is None or machine.machine is None:
        return ""
    if machine.retired:
        return f"It was judged with the machine {machine.title}, which has been retired"
    used = {beam["model"]["sha256"] for beam in json.loads(result.document)["beams"] if beam.get("model")}
    if used <= {model.sha256 for model in machine.machine.qualities.values()}:
        return ""
    return "It was judged with a model that is no longer in use: choose “Analyse again” for the present one"
