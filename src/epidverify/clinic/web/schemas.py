"""What the API answers with. docs/service-api.md describes the fields."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import AliasPath, BaseModel, ConfigDict, Field

from epidverify.clinic.review.notices import Notice

T = TypeVar("T")


class FromRow(BaseModel):
    model_config = ConfigDict(from_attributes=True, validate_by_name=True)


class Listed(FromRow, Generic[T]):
    rows: list[T]
    total: int


class PlanRow(FromRow):
    id: int
    plan_uid: str
    label: str
    patient_id: str
    patient_name: str
    linac: str
    last_file_at: datetime
    state: str
    status: str
    summary: str
    decision: str | None
    decided_by: str
    rejected_by: str
    is_older: bool
    lowest_pass_rate_percent: float | None
    simulated: bool
    stage: str
    treated_from: datetime | None
    treated_until: datetime | None
    in_question: list[int]


class PlanList(Listed[PlanRow]):
    warnings: list[str]
    notices: list[Notice]


class FileRow(FromRow):
    id: int
    name: str
    sha256: str
    kind: str
    source: str
    received_at: datetime
    patient_id: str
    plan_uid: str
    problem: str
    plan: int | None = Field(validation_alias="placed_case_id")
    unplaced_reason: str
    aside: str
    paired_beam: int | None
    scale_factor: float | None
    open_field_of: str
    is_fraction: bool
    said_to_be: str
    revision: str


class DecisionRow(FromRow):
    at: datetime
    user: str
    decision: str
    comment: str
    reason: str


class VersionRow(FromRow):
    version: int
    at: datetime
    verdict: str
    stands: bool
    decisions: list[DecisionRow]


class PlanDetail(PlanRow):
    versions: list[VersionRow]
    files: list[FileRow]
    warnings: list[str]
    notices: list[Notice]
    revisions: dict[str, str]


class FractionRow(FromRow):
    id: int
    number: int | None
    started_at: datetime | None
    version: int
    status: str
    summary: str
    needs_a_look: bool
    held_version: int | None
    reviewed_by: str
    files: list[int]
    revision: str


class ReviewRow(FromRow):
    at: datetime
    user: str
    version: int
    reason: str
    comment: str


class FractionDetail(FractionRow):
    reviews: list[ReviewRow]


class CourseState(FromRow):
    plan: PlanRow
    status: str
    summary: str
    drift: str


class CourseRow(CourseState):
    judged: int
    latest_at: datetime | None
    to_look_at: list[FractionRow]


class CourseList(Listed[CourseRow]):
    in_question: list[PlanRow]
    warnings: list[str]


class CourseDetail(CourseState):
    baseline: int | None
    fractions: list[FractionDetail]
    files: list[FileRow]
    warnings: list[str]
    revisions: dict[str, str]


class JobRow(FromRow):
    id: int
    kind: str
    at: datetime
    user: str
    options: dict[str, Any]
    status: str
    outcome: dict[str, Any]


class LogRow(FromRow):
    id: int
    at: datetime
    user: str
    action: str
    plan: int | None = Field(validation_alias="case_id")
    detail: str
    patient_id: str | None = Field(None, validation_alias=AliasPath("case", "patient_id"))
    patient_name: str | None = Field(None, validation_alias=AliasPath("case", "patient_name"))
    plan_label: str | None = Field(None, validation_alias=AliasPath("case", "label"))
    file_id: int | None
    file_name: str | None = Field(None, validation_alias=AliasPath("file", "name"))


class AccountRow(FromRow):
    name: str
    role: str
    enabled: bool
    revision: str


class OpenFieldRow(FromRow):
    file_id: int
    taken_at: datetime | None = Field(validation_alias=AliasPath("file", "taken_at"))
    status: str
    quality: str
    percent: float | None
    problem: str


class TransferRow(FromRow):
    id: int
    kind: str
    at: datetime
    user: str
    plan: int | None = Field(None, validation_alias=AliasPath("result", "case_id"))
    patient_id: str
    status: str
    tries: int
    note: str
