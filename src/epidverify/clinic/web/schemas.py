"""What the API answers with. docs/service-api.md describes the fields."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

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
    status: str
    summary: str
    decision: str | None
    lowest_pass_rate_percent: float | None
    simulated: bool


class PlanList(Listed[PlanRow]):
    warnings: list[str]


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


class DecisionRow(FromRow):
    at: datetime
    user: str
    decision: str
    comment: str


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


class AccountRow(FromRow):
    name: str
    role: str
    enabled: bool
