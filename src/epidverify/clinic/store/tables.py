"""The database's tables. A change here needs a migration. Times are seconds since 1970 unless typed."""

import re
import time
from datetime import date, datetime
from typing import Any, ClassVar

from sqlalchemy import JSON, ForeignKey, Index, MetaData, UniqueConstraint, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from epidverify.clinic.errors import revision_of

QUEUED, WAITING, WITHDRAWN, DONE, FAILED = "queued", "waiting", "withdrawn", "done", "failed"
APPROVED, REJECTED, PROPOSED, OUTDATED = "approved", "rejected", "proposed", "outdated"
# Kinds of file that a verdict cannot do without, and kinds that serve nothing. Any other adds a check.
ESSENTIAL_KINDS, UNUSED_KINDS = ("plan", "image", "unknown"), ("other", "ignored", "slabs")
DELIVERY_KINDS = ("image", "log", "record", "unknown")
BEFORE_TREATMENT, UNDER_TREATMENT, ENDED = "before_treatment", "under_treatment", "ended"
# What a person can say that a delivery was.
CHECK, FRACTION = "check", "fraction"
# A fraction's states beside the verdicts.
BASELINE, INCOMPLETE, REMOVED = "baseline", "incomplete", "removed"


class Table(DeclarativeBase):
    # SQLite can alter only constraints that have a name.
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar = {dict[str, Any]: JSON, list[str]: JSON, list[int]: JSON}

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)


class Case(Table):
    """A patient's plan, and its newest state.

    `status` is a verdict only while `result_id` covers every file received. Whatever changes the input
    raises `revision`, queues the case and clears `decision`, in the transaction that makes the change.
    `decided_by` without a `decision` is the first of two people who must approve.
    `rejected_by` stays for good. `is_older` marks a result from before there were checks.

    All of that is of the check before treatment. Deliveries since `treated_from`, by the linac's clock, are
    fractions. `in_question` lists the files of which a person must first say which they are.
    """

    __tablename__ = "cases"
    __table_args__ = (UniqueConstraint("plan_uid", "patient_key"), Index(None, "decision", "last_file_at"))

    plan_uid: Mapped[str]
    patient_key: Mapped[str] = mapped_column(index=True)
    patient_id: Mapped[str] = mapped_column(default="")
    patient_name: Mapped[str] = mapped_column(default="")
    label: Mapped[str] = mapped_column(default="")
    linac: Mapped[str] = mapped_column(default="", index=True)
    search_text: Mapped[str] = mapped_column(default="")
    statements: Mapped[dict[str, Any]] = mapped_column(default=dict)
    last_file_at: Mapped[float] = mapped_column(default=time.time, index=True)
    revision: Mapped[int] = mapped_column(default=0)
    queued_at: Mapped[float] = mapped_column(default=time.time)
    status: Mapped[str] = mapped_column(default=QUEUED, index=True)
    summary: Mapped[str] = mapped_column(default="")
    lowest_pass_rate_percent: Mapped[float | None]
    simulated: Mapped[bool] = mapped_column(default=False)
    result_id: Mapped[int | None]
    result_request: Mapped[str] = mapped_column(default="")
    decision: Mapped[str | None]
    ever_approved: Mapped[bool] = mapped_column(default=False)
    decided_by: Mapped[str] = mapped_column(default="")
    rejected_by: Mapped[str] = mapped_column(default="")
    is_older: Mapped[bool] = mapped_column(default=False)
    machine: Mapped[str] = mapped_column(default="")
    treated_from: Mapped[datetime | None]
    treated_until: Mapped[datetime | None]
    in_question: Mapped[list[int]] = mapped_column(default=list)

    @property
    def stage(self) -> str:
        return ENDED if self.treated_until else UNDER_TREATMENT if self.treated_from else BEFORE_TREATMENT

    def has_begun(self, moment: datetime) -> bool:
        return self.treated_from is not None and self.treated_from <= moment

    def is_running(self, moment: datetime) -> bool:
        return self.has_begun(moment) and moment <= (self.treated_until or moment)

    @property
    def state(self) -> str:
        """The one word to go by. A rejection or an older program's pass hides the verdict."""
        if self.decision == REJECTED:
            return REJECTED
        return OUTDATED if self.is_older and self.status == "pass" else self.status

    @property
    def title(self) -> str:
        return (
            f"plan {self.label or self.id} of {' '.join(self.patient_name.split('^')).strip() or 'no name'}"
        )


class File(Table):
    """A received file. `plan_uid` is a plan's own, or the one that the file references; "" is unknown.

    Of an ignored file only the name and the cause are kept, and `sha256` is no hash of its content. `facts`
    holds what pages show of its header. A CT slice is `part_of` the first that came of its series.
    """

    __tablename__ = "files"
    __table_args__ = (
        Index(None, "patient_key", "plan_uid"),
        Index(None, "placed_case_id", "aside", "kind"),
        # Only of slices, or SQLite would go through it for every file that is none.
        Index(None, "part_of", sqlite_where=text("part_of IS NOT NULL")),
    )

    sha256: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    source: Mapped[str]
    received_at: Mapped[float] = mapped_column(default=time.time)
    kind: Mapped[str]
    problem: Mapped[str] = mapped_column(default="")
    uid: Mapped[str] = mapped_column(default="")
    plan_uid: Mapped[str] = mapped_column(default="", index=True)
    patient_key: Mapped[str] = mapped_column(default="")
    patient_id: Mapped[str] = mapped_column(default="")
    patient_name: Mapped[str] = mapped_column(default="")
    label: Mapped[str] = mapped_column(default="")
    linacs: Mapped[list[str]] = mapped_column(default=list)
    beams: Mapped[list[int]] = mapped_column(default=list)
    taken_at: Mapped[datetime | None]
    facts: Mapped[dict[str, Any]] = mapped_column(default=dict)
    frame_uid: Mapped[str] = mapped_column(default="")
    part_of: Mapped[int | None]
    # What the latest analysis made of it.
    placed_case_id: Mapped[int | None] = mapped_column(ForeignKey("cases.id"))
    unplaced_reason: Mapped[str] = mapped_column(default="")
    # What a physicist said of it.
    aside: Mapped[str] = mapped_column(default="")
    paired_case_id: Mapped[int | None] = mapped_column(ForeignKey("cases.id"), index=True)
    paired_beam: Mapped[int | None]
    paired_by: Mapped[str] = mapped_column(default="")
    scale_factor: Mapped[float | None]
    open_field_of: Mapped[str] = mapped_column(default="")
    said_to_be: Mapped[str] = mapped_column(default="")
    # What follows from that and from the plans' stages. No check before treatment sees such a file.
    is_fraction: Mapped[bool] = mapped_column(default=False)

    @property
    def moment(self) -> datetime:
        """When it was taken or, if it does not say, received."""
        return self.taken_at or datetime.fromtimestamp(self.received_at)

    @property
    def title(self) -> str:
        return f"file {self.id} ({self.name})"

    @property
    def revision(self) -> str:
        said = self.aside, self.paired_case_id, self.paired_beam, self.scale_factor, self.open_field_of
        return revision_of(*said, self.said_to_be)

    @property
    def is_plan(self) -> bool:
        return self.kind == "plan" and not self.problem

    @property
    def is_nameless(self) -> bool:
        """Whether it could be a delivery of any plan."""
        names = (self.patient_key, self.plan_uid, self.paired_case_id, self.open_field_of)
        return self.kind in ESSENTIAL_KINDS and not any(names)


class Result(Table):
    """One version of a case's analysis. Like Decision and LogEntry, it can be added but never changed."""

    __tablename__ = "results"
    __table_args__ = (UniqueConstraint("case_id", "version"),)

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"))
    version: Mapped[int]
    at: Mapped[float] = mapped_column(default=time.time)
    verdict: Mapped[str]
    pictures: Mapped[str]
    request: Mapped[str]
    document: Mapped[str]

    @property
    def hashes(self) -> set[str]:
        """Among them are those of the images and logs that it judged."""
        return set(re.findall(r'sha256":"([0-9a-f]{64})"', self.document))


class Decision(Table):
    """A version's latest decision is the one that stands. `reason` is a code from the list of reasons."""

    __tablename__ = "decisions"

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), index=True)
    at: Mapped[float] = mapped_column(default=time.time)
    user: Mapped[str]
    decision: Mapped[str]
    comment: Mapped[str]
    reason: Mapped[str] = mapped_column(default="")


class Course(Table):
    """A plan's fractions as a whole. It has the `id` of its case, and is queued as a case is.

    `summary` says why it is waiting. `baseline_id` is the fraction that a person chose.
    """

    __tablename__ = "courses"

    id: Mapped[int] = mapped_column(ForeignKey("cases.id"), primary_key=True, sort_order=-1)
    revision: Mapped[int] = mapped_column(default=0)
    queued_at: Mapped[float] = mapped_column(default=time.time)
    last_file_at: Mapped[float] = mapped_column(default=time.time)
    status: Mapped[str] = mapped_column(default=QUEUED, index=True)
    summary: Mapped[str] = mapped_column(default="")
    drift: Mapped[str] = mapped_column(default="")
    baseline_id: Mapped[int | None]
    times_asked: Mapped[int] = mapped_column(default=0)

    case: Mapped[Case] = relationship(lazy="selectin", viewonly=True)


class Fraction(Table):
    """A session's files, and their newest state. `request` is the hash of all that this rests on.

    `objections` is the hash of what speaks against the latest version, or "". `held_version` is the first
    one that was held and that no review has followed. Without a `version`, the files are of another plan.
    """

    __tablename__ = "fractions"

    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    files: Mapped[list[int]] = mapped_column(default=list)
    request: Mapped[str] = mapped_column(default="")
    version: Mapped[int] = mapped_column(default=0)
    number: Mapped[int | None]
    started_at: Mapped[datetime | None]
    status: Mapped[str] = mapped_column(default=REMOVED)
    summary: Mapped[str] = mapped_column(default="")
    objections: Mapped[str] = mapped_column(default="")
    held_version: Mapped[int | None]
    needs_a_look: Mapped[bool] = mapped_column(default=False, index=True)
    reviewed_by: Mapped[str] = mapped_column(default="")

    @property
    def title(self) -> str:
        name = f"fraction {self.number}" if self.number and self.status != REMOVED else "the session"
        return f"{name} of {self.started_at:%Y-%m-%d %H:%M}" if self.started_at else f"{name}, without a time"

    @property
    def revision(self) -> str:
        return revision_of(self.version, self.status, self.needs_a_look, self.reviewed_by)


class FractionVersion(Table):
    """One analysis of a fraction. Like a Review, it can be added but never changed."""

    __tablename__ = "fraction_versions"
    __table_args__ = (UniqueConstraint("fraction_id", "version"),)

    fraction_id: Mapped[int] = mapped_column(ForeignKey("fractions.id"))
    version: Mapped[int]
    at: Mapped[float] = mapped_column(default=time.time)
    status: Mapped[str]
    summary: Mapped[str]
    pictures: Mapped[str]
    document: Mapped[str]


class Review(Table):
    """A person has looked at a fraction. It holds for every version that has the same `objections`."""

    __tablename__ = "reviews"

    fraction_id: Mapped[int] = mapped_column(ForeignKey("fractions.id"), index=True)
    version: Mapped[int]
    objections: Mapped[str]
    at: Mapped[float] = mapped_column(default=time.time)
    user: Mapped[str]
    reason: Mapped[str]
    comment: Mapped[str]


class LogEntry(Table):
    """Who did what. `user` is "" for the service itself."""

    __tablename__ = "log"

    at: Mapped[float] = mapped_column(default=time.time)
    user: Mapped[str] = mapped_column(default="", index=True)
    action: Mapped[str] = mapped_column(index=True)
    case_id: Mapped[int | None] = mapped_column(ForeignKey("cases.id"), index=True)
    detail: Mapped[str] = mapped_column(default="")
    file_id: Mapped[int | None] = mapped_column(index=True)
    machine: Mapped[str] = mapped_column(default="", index=True)

    case: Mapped[Case | None] = relationship(lazy="selectin", viewonly=True)
    file: Mapped[File | None] = relationship(
        primaryjoin="foreign(LogEntry.file_id) == File.id", lazy="selectin", viewonly=True
    )


class Effect(Table):
    """A plan that an entry of the log sent back to the queue."""

    __tablename__ = "effects"

    entry_id: Mapped[int] = mapped_column(ForeignKey("log.id"))
    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)


class Job(Table):
    """A trial of other criteria, or a commissioning. It stays queued until its outcome is recorded."""

    __tablename__ = "jobs"

    kind: Mapped[str]
    at: Mapped[float] = mapped_column(default=time.time)
    user: Mapped[str]
    result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id"), index=True)
    folder: Mapped[str]
    options: Mapped[dict[str, Any]]
    status: Mapped[str] = mapped_column(default=QUEUED, index=True)
    outcome: Mapped[dict[str, Any]] = mapped_column(default=dict)


class Series(Table):
    """Beams that can be trended together. Their limits come from the first since `baseline_from`."""

    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("machine", "quality", "criteria", "simulated"),)

    machine: Mapped[str]
    quality: Mapped[str]
    criteria: Mapped[str]
    simulated: Mapped[bool]
    baseline_from: Mapped[date | None]


class TrendPoint(Table):
    """One delivery of one beam, and the first `version` of its plan that gave these values."""

    __tablename__ = "trend_points"
    __table_args__ = (Index(None, "series_id", "delivered_at", "case_id"),)

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"))
    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    beam: Mapped[int]
    image_sha256: Mapped[str]
    delivered_at: Mapped[datetime]
    verdict: Mapped[str]
    pass_rate_percent: Mapped[float | None]
    mean_gamma: Mapped[float | None]
    dose_ratio: Mapped[float | None]
    output_percent: Mapped[float | None]
    leaf_gap_mm: Mapped[float | None]
    version: Mapped[int] = mapped_column(default=1)


class OpenField(Table):
    """A routine open field, and how far it read from the prediction of the model with `model_sha256`."""

    __tablename__ = "open_fields"

    file_id: Mapped[int] = mapped_column(ForeignKey("files.id"), unique=True)
    status: Mapped[str] = mapped_column(default=QUEUED, index=True)
    quality: Mapped[str] = mapped_column(default="")
    model_sha256: Mapped[str] = mapped_column(default="")
    percent: Mapped[float | None]
    problem: Mapped[str] = mapped_column(default="")

    file: Mapped[File] = relationship(lazy="selectin", viewonly=True)


class MachineRow(Table):
    """What the service keeps of a machine beside its folder, whose name is `key`."""

    __tablename__ = "machines"

    key: Mapped[str] = mapped_column(unique=True)
    title: Mapped[str] = mapped_column(default="")
    retired: Mapped[bool] = mapped_column(default=False)
    practice: Mapped[dict[str, Any]] = mapped_column(default=dict)


class TechniqueRow(Table):
    """A named set of criteria, with its rule."""

    __tablename__ = "techniques"

    name: Mapped[str] = mapped_column(unique=True)
    settings: Mapped[dict[str, Any]]


class Transfer(Table):
    """A fetch from the record-and-verify system, or a report for it. It stays queued until it is done.

    `uid` is the report's SOP instance, which stays the same in each try. `stood` is whether its version was
    the plan's verdict when it was sent.
    """

    __tablename__ = "transfers"

    kind: Mapped[str]
    at: Mapped[float] = mapped_column(default=time.time)
    user: Mapped[str]
    result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id"), index=True)
    patient_id: Mapped[str] = mapped_column(default="")
    with_ct: Mapped[bool] = mapped_column(default=False)
    uid: Mapped[str] = mapped_column(default="")
    status: Mapped[str] = mapped_column(default=QUEUED, index=True)
    tries: Mapped[int] = mapped_column(default=0)
    next_try_at: Mapped[float] = mapped_column(default=0.0)
    note: Mapped[str] = mapped_column(default="")
    stood: Mapped[bool] = mapped_column(default=False)

    result: Mapped[Result | None] = relationship(viewonly=True)


class Alias(Table):
    """Another name under which a machine's linac appears in files."""

    __tablename__ = "aliases"

    name: Mapped[str] = mapped_column(unique=True)
    machine: Mapped[str]


class Seen(Table):
    """A file of the watched folder that has been taken in, by the hash of its path."""

    __tablename__ = "seen"

    path_sha256: Mapped[str] = mapped_column(unique=True)
    stamp: Mapped[str]
    file_id: Mapped[int | None] = mapped_column(ForeignKey("files.id"))


class Account(Table):
    __tablename__ = "accounts"

    name: Mapped[str] = mapped_column(unique=True)
    password_hash: Mapped[str]
    role: Mapped[str]
    enabled: Mapped[bool] = mapped_column(default=True)

    @property
    def revision(self) -> str:
        return revision_of(self.role, self.enabled)


class Login(Table):
    __tablename__ = "logins"

    token_sha256: Mapped[str] = mapped_column(unique=True)
    csrf_token: Mapped[str]
    account_id: Mapped[int] = mapped_column(ForeignKey("accounts.id"))
    expires_at: Mapped[float]


class Attempt(Table):
    """A try at a password that has not succeeded. The name is hashed, as people type passwords there."""

    __tablename__ = "attempts"

    at: Mapped[float] = mapped_column(default=time.time)
    name_sha256: Mapped[str]
    address: Mapped[str]
