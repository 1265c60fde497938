"""The panel's constancy: routine open fields against commissioning, and a plan's check of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from epidverify.clinic.machines.installed import InstalledMachine
from epidverify.clinic.store.folder import DataFolder, retitled
from epidverify.clinic.store.records import Input, StatedReading
from epidverify.clinic.store.remedies import for_pages
from epidverify.clinic.store.tables import DONE, FAILED, QUEUED, WAITING, Case, File, OpenField
from epidverify.core.checks import Check, CheckKind
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.match.belonging import patient_key

CONSTANCY, OVERDUE = CheckKind("constancy"), "panel_overdue"
# An open field up to this long after a delivery still speaks for it, as for the correction of drift.
SAME_DAY = timedelta(hours=24)
_MEASURE = "measure the linac's output and, if the panel has changed, commission again"


def machine_for_routine(file: File, machines: Iterable[InstalledMachine]) -> str:
    """The key of the machine whose routine open field, or its plan, this is by its patient ID; or ""."""
    keys = [
        machine.key
        for machine in machines
        if not machine.retired
        and file.patient_key == patient_key(machine.practice.open_field_patient_id) != ""
        and all(map(machine.is_called, file.linacs))
    ]
    return keys[0] if len(keys) == 1 and file.kind in ("plan", "image") else ""


def take_as_open_field(session: Session, file: File, key: str) -> None:
    """Queue it to be measured. A plan queues the fields again that could not be measured without it."""
    file.open_field_of, file.placed_case_id = key, None
    session.flush()
    rows = session.scalars(select(OpenField).filter_by(file_id=file.id)).all()
    if file.kind == "image":
        session.add_all(rows := rows or [OpenField(file_id=file.id)])
    else:
        rows = session.scalars(_fields_of(key).where(OpenField.status == FAILED)).all()
    for row in rows:
        row.status, row.percent, row.problem = QUEUED, None, ""


def plans_affected(key: str, taken_at: datetime | None) -> Select[int]:
    """A new reading reaches the plans that are still to be decided. A decided version stays as it was."""
    # A field may be sent days after it was taken. Two days allow for the linac's clock.
    since = min(taken_at or datetime.now(), datetime.now()) - 2 * SAME_DAY
    recent = Case.last_file_at > (since - datetime.fromtimestamp(0)).total_seconds()
    undecided = (Case.machine == key) & Case.decision.is_(None) & recent
    return select(Case.id).where(undecided | (Case.status == WAITING))


def _fields_of(key: str) -> Select[OpenField]:
    return select(OpenField).join(File).where(File.open_field_of == key, File.aside == "")


def open_fields(session: Session, key: str, most: int) -> list[OpenField]:
    """The latest ones, oldest first."""
    return list(session.scalars(_fields_of(key).order_by(File.taken_at.desc(), File.id.desc()).limit(most)))[
        ::-1
    ]


def plans_of_open_fields(session: Session, key: str) -> list[Input]:
    query = select(File).filter_by(open_field_of=key, kind="plan", aside="", problem="").order_by(File.id)
    return list(map(Input.of, session.scalars(query)))


def fields_for_drift(session: Session, key: str, times: Sequence[datetime]) -> list[Input]:
    """The measured open fields of these deliveries' days, with their plans."""
    if not times:
        return []
    near = File.taken_at.between(min(times) - SAME_DAY, max(times) + SAME_DAY)
    rows = session.scalars(_fields_of(key).where(near, OpenField.status == DONE).order_by(File.id))
    images = [Input.of(row.file) for row in rows]
    return images and [*images, *plans_of_open_fields(session, key)]


def constancy_check(session: Session, installed: InstalledMachine, delivered_at: datetime) -> Check | None:
    """By each quality's latest open field up to the delivery. None where the department takes none."""
    practice, models = installed.practice, installed.machine.qualities if installed.machine else {}
    query = _fields_of(installed.key).where(
        OpenField.status != QUEUED, File.taken_at <= delivered_at + SAME_DAY
    )
    query = query.order_by(File.taken_at.desc(), File.sha256).limit(1)
    # What was measured against an earlier model says nothing of the present one.
    hashes = {model.sha256 for model in models.values()}
    latest = [
        row
        for sha256 in sorted(hashes)
        if (row := session.scalar(query.filter(OpenField.model_sha256 == sha256)))
    ]
    readings = [(row.file.taken_at, row.percent, row) for row in latest if row.file.taken_at]
    for taken_at, percent, row in readings:
        which = f"the open field of {taken_at:%Y-%m-%d}"
        if percent is None:
            text = f"{which} could not be measured ({row.problem})"
            step = "deliver another, or set it aside on the machine's page"
            return CONSTANCY.review("open_field_unusable", text, step, file=row.file.title)
        if abs(percent) > practice.constancy_percent:
            text = f"{which}, at {row.quality}, read {percent:+.1f} % from commissioning"
            limit = practice.constancy_percent
            return CONSTANCY.review("panel_drifted", text, _MEASURE, percent=percent, limit_percent=limit)
    commissioned = [model.commissioned_at.astimezone().replace(tzinfo=None) for model in models.values()]
    days = min(
        (abs(delivered_at - when).days for when in [*(r[0] for r in readings), *commissioned]), default=0
    )
    if practice.open_field_days and days > practice.open_field_days:
        text = f"the panel's check is overdue, as no open field lies within {practice.open_field_days} days"
        step = "deliver the routine open field"
        return CONSTANCY.review(OVERDUE, text, step, days=days, limit_days=practice.open_field_days)
    if not readings:
        text = f"the panel was commissioned within {practice.open_field_days} days"
        return CONSTANCY.passed("newly_commissioned", text, days=days) if practice.open_field_days else None
    taken_at, percent, _ = max(readings, key=lambda reading: reading[0])
    text = f"the open field of {taken_at:%Y-%m-%d} read {percent:+.1f} % from commissioning"
    return CONSTANCY.passed("constant", text, percent=percent, days=days)


def measure_open_field(
    folder: DataFolder, key: str, image: Input, plans: Sequence[Input]
) -> tuple[str, str, float | None, str]:
    """In the worker: the quality, its model's hash, its difference in %, and any problem."""
    from epidverify.formats.discovery import discover
    from epidverify.machine.folder import load_machine
    from epidverify.verify.configuration import Configuration
    from epidverify.verify.drift import DriftReferences
    from epidverify.verify.match import likely_quality

    machine = load_machine(folder.machines / key).machine
    titles = {str(folder.file(given.sha256)): given.title for given in (image, *plans)}
    read = StatedReading().options({next(iter(titles)): image.scale_factor} if image.scale_factor else {})
    # However far it has drifted, that is what is to be measured.
    unlimited = machine.criteria.corrections.model_copy(update={"drift_percent": float("inf")})
    criteria = machine.criteria.model_copy(update={"corrections": unlimited})
    config = Configuration(machine.model_copy(update={"criteria": criteria}), read)
    quality = next(iter(machine.qualities))
    try:
        inventory = discover([folder.file(given.sha256) for given in (image, *plans)], read)
        if not inventory.images:
            raise InputError(inventory.problems[0].reason)
        (stored,) = inventory.images
        if not stored.acquisition.taken_at:
            raise InputError("it does not say when it was taken")
        quality = str(found := likely_quality(stored, inventory.plans, config))
        percent = DriftReferences(replace(inventory, problems=()), config).drift_for(stored, found).percent
    except EpidVerifyError as error:
        return quality, machine.qualities[quality].sha256, None, for_pages(retitled(str(error), titles))
    return quality, machine.qualities[quality].sha256, round(percent, 3), ""
