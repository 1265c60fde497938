"""What a verification found, and all that it rests on. docs/result.md describes the fields."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field

from epidverify import __version__
from epidverify.core.checks import PLAN, Check
from epidverify.core.complexity import plan_complexity
from epidverify.core.criteria import Criteria, GammaCriteria, LogLimits, Record, Verdict
from epidverify.core.log import Origin
from epidverify.core.plan import Plan
from epidverify.diagnose.records import Detectable, Estimate, Finding
from epidverify.verify.patient.records import PatientDose
from epidverify.verify.verdict import decide


class PooledFit(Record):
    quality: str
    beams: tuple[int, ...]
    fit: dict[str, Estimate]


class ImageFile(Record):
    file: str
    sha256: str
    taken_at: datetime | None


class JudgedImage(ImageFile):
    """The image's dose was moved by minus `panel_offset_mm`."""

    machine_name: str
    simulated: bool
    distance_mm: float
    panel_offset_mm: tuple[float, float]
    repaired_pixels: int
    masked_pixels: int


class UnjudgedImage(ImageFile):
    """It may be a beam's latest delivery, and surely is of that beam if `is_of_beam`.

    `sha256` is empty for a file that could not be read as an image at all.
    """

    is_of_beam: bool


class Drift(Record):
    """The reference image read `percent` above its prediction, and the dose was multiplied by `factor`."""

    reference: ImageFile
    percent: float
    factor: float


class ModelUsed(Record):
    quality: str
    sha256: str
    commissioned_at: datetime
    rests_on: str
    dose_is_nominal: bool
    simulated: bool


class LearnedModelUsed(Record):
    """The learned converter, and what the analytic one made of the same beam."""

    name: str
    sha256: str
    trained_at: datetime
    accepted: bool
    analytic_pass_rate_percent: float
    analytic_mean_gamma: float
    disagreement_rms_percent: float
    disagreement_peak_percent: float


class ReferenceUsed(Record):
    """The planning system's dose of one beam, which was divided by `fractions`.

    `setup_from_user` is true where the SSD or the depth rests on the user's word. `likeness` is 1 where the
    dose equals the prediction, and `margin` is its lead over the next beam where content paired it.
    """

    file: str
    sha256: str
    kind: str
    plan_uid: str | None
    paired_by: Literal["table", "references", "content"]
    likeness: float
    margin: float | None
    ssd_mm: float
    depth_mm: float
    setup_from_user: bool
    fractions: int
    simulated: bool


class Judged(Record):
    """Checks, and the verdict that follows from them. A result from before there were checks has none."""

    verdict: Verdict
    reasons: tuple[str, ...]
    checks: tuple[Check, ...] = ()


class Angles(Record):
    """The plan's first and last angle, and the last in the image's header."""

    planned_start_deg: float
    planned_end_deg: float
    delivered_deg: float | None = None


class PlanFile(Record):
    file: str
    sha256: str
    uid: str
    label: str
    patient_id: str
    patient_name: str
    modulation_complexity: float | None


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


class LogFinding(Record):
    """A part that the linac expected elsewhere than the plan has it, or that was not where it was expected.

    `value` has the sign of the difference, with leaves and jaws along +x or +y. `from_percent` and
    `to_percent` say between which shares of the log's dose it was seen. `side` is a bank or a jaw.
    `origin` is None where the log has only one position of the part, and that differs from the plan.
    """

    part: Literal["leaf", "leaf_gap", "jaw", "gantry", "collimator", "couch", "mu"]
    origin: Origin | None
    value: float
    unit: str
    text: str
    past_tolerance: bool
    from_percent: float
    to_percent: float
    side: str | None = None
    leaf_pair: int | None = None
    layer: int | None = None
    lagged: bool = False


class HashedFile(Record):
    file: str
    sha256: str


class LogResult(Judged):
    """One giving of one beam, judged by its logs alone. `plan` and `number` are None without its plan.

    `leaf_rms_mm` and `leaf_p95_mm` are the worst leaf's. `delivered_mu` is None for a Dynalog.
    `as_planned` names the parts that the log shows to have been as planned. `images` are of the same giving.
    """

    format_version: Literal[1] = 1
    dose_measured: Literal[False] = False
    files: tuple[HashedFile, ...] = ()
    log_format: str = ""
    plan: PlanFile | None = None
    number: int | None = None
    name: str = ""
    started_at: datetime | None = None
    planned_mu: float | None = None
    delivered_mu: float | None = None
    leaf_rms_mm: float | None = None
    leaf_p95_mm: float | None = None
    leaf_max_mm: float | None = None
    gantry_max_deg: float | None = None
    holds: int | None = None
    findings: tuple[LogFinding, ...] = ()
    as_planned: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    limits: LogLimits | None = None
    simulated: bool = False
    software_version: str = __version__


class BeamResult(Judged):
    """The latest delivery of a beam. The statistics are None for one that was not evaluated.

    `logged_pass_rate_percent` is the image's against the dose that its log predicts. `origins` says what the
    faults were put down to, which takes a log.
    """

    number: int
    name: str
    converter: str | None = None
    pass_rate_percent: float | None = None
    mean_gamma: float | None = None
    max_gamma: float | None = None
    above_1_5_percent: float | None = None
    points: int | None = None
    coverage_percent: float | None = None
    dose_ratio: float | None = None
    fit: dict[str, Estimate] = Field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    explained_percent: float | None = None
    detectable: dict[str, Detectable] = Field(default_factory=dict)
    notes: tuple[str, ...] = ()
    planned_mu: float | None = None
    planned_quality: str | None = None
    gantry: Angles | None = None
    collimator: Angles | None = None
    background_taken_out_gy: float = 0.0
    shift_taken_out_mm: tuple[float, float] | None = None
    planned_machine_name: str = ""
    modulation_complexity: float | None = None
    predicted_max_gy: float | None = None
    header_checked: tuple[str, ...] = ()
    model: ModelUsed | None = None
    learned_model: LearnedModelUsed | None = None
    match_method: Literal["header", "content", "user"] | None = None
    match_margin: float | None = None
    images: tuple[JudgedImage, ...] = ()
    earlier_images: tuple[ImageFile, ...] = ()
    unjudged_images: tuple[UnjudgedImage, ...] = ()
    earlier_deliveries: tuple["BeamResult", ...] = ()
    drift: Drift | None = None
    reference: ReferenceUsed | None = None
    logs: tuple[LogResult, ...] = ()
    logged_pass_rate_percent: float | None = None
    origins: tuple[Origin, ...] = ()


class SkippedBeam(Record):
    number: int
    name: str
    reason: str


class UnusedFile(Record):
    file: str
    reason: str


class MachineUsed(Record):
    name: str
    folder: str
    sha256: str


class CriteriaBeforeChecks(Record):
    """The few limits that a result without checks was judged by.

    Read as `Criteria`, they would gain the defaults of limits that were never applied.
    """

    gamma: GammaCriteria
    pass_percent: float
    fail_below_percent: float
    coverage_percent: float
    tolerances: dict[str, float]


AppliedCriteria = Annotated[CriteriaBeforeChecks | Criteria, Field(union_mode="left_to_right")]


class PlanResult(Judged):
    """`plan` is None where the input held no readable plan.

    `machine_criteria` is present only where the user's criteria took its place. `criteria_set` names them,
    if the service chose them by the plan's technique.
    """

    format_version: Literal[1] = 1
    beams: tuple[BeamResult, ...] = ()
    pooled: tuple[PooledFit, ...] = ()
    patient: PatientDose | None = None
    skipped_beams: tuple[SkippedBeam, ...] = ()
    unused_files: tuple[UnusedFile, ...] = ()
    plan: PlanFile | None = None
    machine: MachineUsed | None = None
    criteria: AppliedCriteria | None = None
    machine_criteria: AppliedCriteria | None = None
    criteria_set: str = ""
    compared_with: Literal["prediction", "reference", "planning_system"] = "prediction"
    stated_by_user: tuple[str, ...] = ()
    dose_is_nominal: bool = False
    simulated: bool = False
    software_version: str = __version__
    verified_at: datetime = Field(default_factory=lambda: datetime.now().astimezone().replace(microsecond=0))
    reports: tuple[str, ...] = ()

    @classmethod
    def unverified(
        cls, code: str, reason: str, plan: PlanFile | None = None, machine: MachineUsed | None = None
    ) -> Self:
        """For a plan that could not be read or judged at all."""
        checks = (PLAN.not_checked(code, reason),)
        verdict, reasons = decide(checks)
        return cls(verdict=verdict, reasons=reasons, checks=checks, plan=plan, machine=machine)
