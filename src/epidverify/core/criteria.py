"""What a delivery is judged by, and the verdicts. The defaults follow AAPM TG-218.

The service's form builds itself from `Criteria`. Each field's `title` is its label, with the unit. A group
of fields also has a `description`.
"""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Record(BaseModel):
    """Base of everything stored as TOML or JSON: frozen, finite, and with no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class GammaCriteria(Record):
    """What counts as agreement in the gamma comparison.

    Attributes
    ----------
    dose_percent
        The dose criterion, in % of the reference's maximum.
    distance_mm
        The distance to agreement.
    threshold_percent
        Points under this % of the reference's maximum are not scored.
    local
        Take the dose criterion in % of each point's own dose.
    """

    dose_percent: float = Field(default=3.0, gt=0, le=100, title="Dose (%)")
    distance_mm: float = Field(default=2.0, gt=0, le=20, title="Distance (mm)")
    threshold_percent: float = Field(default=10.0, ge=0, lt=100, title="Threshold (%)")
    local: bool = Field(default=False, title="Local normalisation")

    def __str__(self) -> str:
        scope = "local" if self.local else "global"
        return f"{self.dose_percent:g} %/{self.distance_mm:g} mm, {scope}, above {self.threshold_percent:g} %"


class Tolerances(Record):
    """How far a fitted value, or one in an image's header, may be from the plan before a review is needed.

    The header's MU must pass both `meterset_percent` and `meterset_mu`, and a segment's MU both
    `segment_percent` and `segment_mu`. A difference that no known cause explains may reach
    `unexplained_percent` as the mean over the field, and `unexplained_peak_percent` in one place.
    """

    output_percent: float = Field(default=2.0, gt=0, title="Output (%)")
    leaf_gap_mm: float = Field(default=0.5, gt=0, title="Leaf gap (mm)")
    leaf_mm: float = Field(default=1.0, gt=0, title="One leaf (mm)")
    jaw_mm: float = Field(default=2.0, gt=0, title="Jaw (mm)")
    collimator_deg: float = Field(default=1.0, gt=0, title="Collimator angle (°)")
    gantry_deg: float = Field(default=2.0, gt=0, title="Gantry angle (°)")
    shift_mm: float = Field(default=2.0, gt=0, title="Shift of the field (mm)")
    meterset_percent: float = Field(default=1.0, gt=0, title="Beam's meterset (%)")
    meterset_mu: float = Field(default=1.0, gt=0, title="Beam's meterset (MU)")
    segment_percent: float = Field(default=30.0, gt=0, title="One segment's meterset (%)")
    segment_mu: float = Field(default=2.0, gt=0, title="One segment's meterset (MU)")
    unexplained_percent: float = Field(default=1.5, gt=0, title="Unexplained, mean (%)")
    unexplained_peak_percent: float = Field(default=6.0, gt=0, title="Unexplained, in one place (%)")


class DoseLimit(Record):
    """How far the dose itself may be from the plan's, whatever gamma and the fit say.

    No MLC repeats its gap to better than `leaf_gap_mm`. What that does to a beam's dose widens `percent`,
    up to `most_percent`.
    """

    percent: float = Field(default=3.0, gt=0, le=100, title="Limit (%)")
    leaf_gap_mm: float = Field(default=0.05, ge=0, le=1, title="MLC gap repeats within (mm)")
    most_percent: float = Field(default=5.0, gt=0, le=100, title="Widest limit (%)")

    def widened_by(self, gap_effect_percent: float) -> float:
        """The two errors are independent, so they add in quadrature."""
        return min(math.hypot(self.percent, gap_effect_percent), self.most_percent)


class PatchLimits(Record):
    """The smallest places that count, whatever the pass rate: of bad gamma, and of dose that nobody planned.

    Dose is unplanned if it exceeds the planned leakage by `unplanned_percent` of the maximum.
    """

    gamma: float = Field(default=1.5, ge=1, title="High gamma is above")
    area_mm2: float = Field(default=150.0, gt=0, title="Area of high gamma (mm²)")
    severe_gamma: float = Field(default=3.0, ge=1, title="Severe gamma is above")
    severe_area_mm2: float = Field(default=25.0, gt=0, title="Area of severe gamma (mm²)")
    unplanned_percent: float = Field(default=4.0, gt=0, title="Unplanned dose (% of maximum)")
    unplanned_area_mm2: float = Field(default=5.0, gt=0, title="Area of unplanned dose (mm²)")


class CorrectionLimits(Record):
    """The most that is taken out as the panel's drift, and as an even background.

    The background is in % of what the same MU give in an open field. A real aS1200 drifted by up to 0.1 %.
    """

    drift_percent: float = Field(default=3.0, gt=0, le=10, title="Panel drift (%)")
    background_percent: float = Field(default=0.2, ge=0, le=1, title="Background (%)")


class ModelLimits(Record):
    """When the prediction itself is in doubt, for its energy or for its commissioning.

    One quality fits clearly better if it leaves under `energy_share_percent` of the other's misfit and under
    `energy_misfit_percent` in all; a real TrueBeam's faultless arcs leave up to 2.5 %. A commissioning failed
    if over `poor_images_percent` of its images fitted poorly; those of closed leaves often do, 2 to 4 of 27.
    A panel that failed its linearity check is not trusted under `nonlinear_mu`.
    """

    energy_share_percent: float = Field(
        default=70.0, gt=0, le=100, title="Other energy's share of the misfit (%)"
    )
    energy_misfit_percent: float = Field(default=4.0, gt=0, title="Other energy's misfit (%)")
    poor_images_percent: float = Field(default=33.4, ge=0, le=100, title="Poorly fitted images (%)")
    nonlinear_mu: float = Field(default=20.0, ge=0, title="Non-linear panel, least MU")


class PatientLimits(Record):
    """When the dose in the patient needs a review.

    Against the planning system: a pass rate under `pass_percent`, or a target's mean dose that differs by
    `target_mean_percent`. For a delivery: a target's mean or D95 that moves by `delivery_percent`, or another
    structure's mean or maximum that rises by `organ_percent` of the highest mean dose of a target. The plan's
    own point doses may differ by `point_dose_percent`, and by twice that if their depths ignore density.
    """

    dose_percent: float = Field(default=3.0, gt=0, le=100, title="Gamma's dose (%)")
    distance_mm: float = Field(default=2.0, gt=0, le=20, title="Gamma's distance (mm)")
    threshold_percent: float = Field(default=10.0, ge=0, lt=100, title="Gamma's threshold (%)")
    pass_percent: float = Field(default=90.0, gt=0, le=100, title="Review under (% of points)")
    target_mean_percent: float = Field(default=5.0, gt=0, le=100, title="Target's mean from the TPS's (%)")
    delivery_percent: float = Field(default=3.0, gt=0, le=100, title="Target's mean or D95, as delivered (%)")
    organ_percent: float = Field(default=5.0, gt=0, le=100, title="Rise in an organ (% of the target's dose)")
    point_dose_percent: float = Field(default=10.0, gt=0, le=100, title="Beam's dose at its point (%)")

    @property
    def gamma(self) -> GammaCriteria:
        return GammaCriteria(
            dose_percent=self.dose_percent,
            distance_mm=self.distance_mm,
            threshold_percent=self.threshold_percent,
        )


class LogLimits(Record):
    """How far a linac's log may be from the plan, and its parts from where the linac expected them.

    `leaf_mm` is for an exposed leaf against the plan, and for one at rest. The limits for leaves in motion
    are those of AAPM TG-142, taken for each leaf. Without `most_holds`, holds of the beam are only counted.
    """

    leaf_mm: float = Field(default=1.0, gt=0, title="Leaf, against the plan or at rest (mm)")
    leaf_rms_mm: float = Field(default=1.0, gt=0, title="Leaf in motion, RMS (mm)")
    leaf_p95_mm: float = Field(default=3.5, gt=0, title="Leaf in motion, 95th percentile (mm)")
    jaw_mm: float = Field(default=2.0, gt=0, title="Jaw (mm)")
    gantry_deg: float = Field(default=1.0, gt=0, title="Gantry (°)")
    collimator_deg: float = Field(default=1.0, gt=0, title="Collimator (°)")
    couch_deg: float = Field(default=3.0, gt=0, title="Couch's angle (°)")
    couch_mm: float = Field(default=2.0, gt=0, title="Couch's drift during a beam (mm)")
    meterset_percent: float = Field(default=1.0, gt=0, title="MU (%)")
    most_holds: int | None = Field(default=None, ge=0, title="Most holds of the beam")


class TransitLimits(Record):
    """When a fraction's images through the patient need a look.

    `signal_percent` is how far the dose behind the patient may be from the baseline's or the predicted one.
    A steady change of `drift_percent` over the course gives a warning, and no review.
    """

    dose_percent: float = Field(default=5.0, gt=0, le=100, title="Gamma's dose (%)")
    distance_mm: float = Field(default=3.0, gt=0, le=20, title="Gamma's distance (mm)")
    threshold_percent: float = Field(default=10.0, ge=0, lt=100, title="Gamma's threshold (%)")
    local: bool = Field(default=False, title="Local normalisation")
    pass_percent: float = Field(default=90.0, gt=0, le=100, title="Pass from (% of points)")
    fail_below_percent: float = Field(default=70.0, gt=0, le=100, title="Fail under (% of points)")
    signal_percent: float = Field(default=5.0, gt=0, le=100, title="Dose behind the patient (%)")
    coverage_percent: float = Field(default=90.0, gt=0, le=100, title="Least panel coverage (%)")
    drift_percent: float = Field(default=3.0, gt=0, le=100, title="Warn of a steady drift of (%)")

    @property
    def gamma(self) -> GammaCriteria:
        return GammaCriteria.model_validate(self.model_dump(include=set(GammaCriteria.model_fields)))

    @model_validator(mode="after")
    def _limits_are_ordered(self) -> Self:
        if self.fail_below_percent > self.pass_percent:
            raise ValueError("transit.fail_below_percent is above transit.pass_percent")
        return self


class Criteria(Record):
    """`collapsed_gantry_deg` is the one angle at which a clinic delivers its QA beams, if it does so.

    `reference_percent` is how far a planning system's dose may be from the prediction, as RMS.
    `image_older_days` is how much older than its plan an image may be that does not reference it.
    `session_hours` is how far apart two images may be that are added or joined into one delivery.
    """

    gamma: GammaCriteria = Field(
        default=GammaCriteria(),
        title="Gamma",
        description="What counts as agreement between the measured and the expected dose.",
    )
    pass_percent: float = Field(default=95.0, gt=0, le=100, title="Pass from (% of points)")
    fail_below_percent: float = Field(default=90.0, gt=0, le=100, title="Fail under (% of points)")
    coverage_percent: float = Field(default=99.0, gt=0, le=100, title="Least panel coverage (%)")
    reference_percent: float = Field(default=10.0, gt=0, le=100, title="TPS dose from prediction (% RMS)")
    image_older_days: int = Field(default=0, ge=0, title="Image older than its plan (days)")
    session_hours: float = Field(default=2.0, gt=0, le=24, title="Images of one session, within (hours)")
    collapsed_gantry_deg: float | None = Field(default=None, ge=0, le=360, title="Collapsed gantry angle (°)")
    tolerances: Tolerances = Field(
        default=Tolerances(),
        title="Tolerances",
        description="How far a fitted value, or one in an image's header, may be from the plan "
        "without a review. Where there is a limit in % and one in MU, a difference must exceed both.",
    )
    dose: DoseLimit = Field(
        default=DoseLimit(),
        title="Dose",
        description="How far the measured dose may be from the plan's, whatever gamma says. "
        "No MLC repeats its gap exactly, so the limit is wider for narrow gaps.",
    )
    patches: PatchLimits = Field(
        default=PatchLimits(),
        title="Patches",
        description="The smallest areas of high gamma, or of dose where none was planned, "
        "that count whatever the pass rate.",
    )
    corrections: CorrectionLimits = Field(
        default=CorrectionLimits(),
        title="Largest corrections",
        description="The most that is taken out as the panel's drift, and as an even background. "
        "The background is in % of what the same MU give in an open field.",
    )
    model: ModelLimits = Field(
        default=ModelLimits(),
        title="Doubt about the model",
        description="Another energy fits clearly better if its misfit is under both limits. "
        "A commissioning has failed if too many of its images fitted poorly. "
        "A panel that failed its linearity check is not trusted for small MU.",
    )
    log: LogLimits = Field(
        default=LogLimits(),
        title="The linac's log",
        description="How far a log may be from the plan, and each part from where the linac expected it.",
    )
    patient: PatientLimits = Field(
        default=PatientLimits(),
        title="Dose in the patient",
        description="How far the planning system's dose may be from the recalculated one, "
        "and how far a delivery may move a target's dose.",
    )
    transit: TransitLimits = Field(
        default=TransitLimits(),
        title="Fractions",
        description="How far the images through the patient may be from the baseline or the prediction. "
        "These take the place of the gamma, pass, coverage and dose limits above.",
    )

    @model_validator(mode="after")
    def _limits_are_ordered(self) -> Self:
        if self.fail_below_percent > self.pass_percent:
            raise ValueError("fail_below_percent is above pass_percent")
        return self

    def in_transit(self) -> "Criteria":
        """What a fraction is judged by. No beam is collapsed to one angle on a patient."""
        own = self.transit
        changes = own.model_dump(include={"pass_percent", "fail_below_percent", "coverage_percent"})
        dose = DoseLimit(percent=own.signal_percent, leaf_gap_mm=0, most_percent=own.signal_percent)
        return self.model_copy(
            update=changes | {"gamma": own.gamma, "dose": dose, "collapsed_gantry_deg": None}
        )


class Verdict(StrEnum):
    """In order from best to worst."""

    PASS = "pass"
    REVIEW = "review"
    NOT_EVALUATED = "not_evaluated"
    FAIL = "fail"

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """Nothing judged is never a pass."""
        return max(verdicts, key=lambda verdict: verdict.severity, default=cls.NOT_EVALUATED)

    @property
    def severity(self) -> int:
        """0 for a pass, and higher for each worse verdict."""
        return list(Verdict).index(self)

    @property
    def exit_code(self) -> int:
        return {Verdict.PASS: 0, Verdict.NOT_EVALUATED: 3}.get(self, 1)
