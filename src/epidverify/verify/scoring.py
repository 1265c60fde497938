"""Scoring a beam's measured dose against its prediction, or against the planning system's dose."""

from dataclasses import dataclass, replace

import numpy as np

from epidverify.compare.gamma_points import covered_by, sampled_gy, threshold_gy
from epidverify.compare.statistics import Comparison, compare
from epidverify.compare.unplanned import find_unplanned
from epidverify.core.arrays import Mask
from epidverify.core.checks import Check, CheckKind
from epidverify.core.criteria import Criteria, GammaCriteria
from epidverify.core.errors import ComparisonError
from epidverify.core.planes import Dose
from epidverify.match.doses import PairedDose
from epidverify.verify.checks.dose import comparison_checks
from epidverify.verify.maps import BeamMaps
from epidverify.verify.result import ReferenceUsed

_REFERENCE = CheckKind("reference")


@dataclass(frozen=True, eq=False)
class GammaReference:
    """The dose that a beam is scored against, on the prediction's points.

    Where a reference has no value, `unknown` is true and `dose` holds the prediction. That only tells which
    points should have been scored: they count against coverage.
    """

    dose: Dose
    predicted: Dose
    reference: PairedDose | None = None
    unknown: Mask | None = None

    @classmethod
    def of(cls, predicted: Dose, reference: PairedDose | None) -> "GammaReference":
        if reference is None:
            return cls(predicted, predicted)
        dose, grid = reference.dose.readings.dose, predicted.grid
        gy, in_field = sampled_gy(dose, grid), predicted.gy > threshold_gy(predicted, GammaCriteria())
        # Planning systems write 0 outside the phantom.
        unknown = ~covered_by(dose, grid) | (in_field & (gy <= 0))
        if unknown[in_field].all():
            raise ComparisonError(f"{reference.file.source.name}: it misses the field: export a larger plane")
        return cls(Dose(grid, np.where(unknown, predicted.gy, gy)), predicted, reference, unknown)

    def scorable(self, measured: Dose) -> Dose:
        """The measured dose, masked where the reference is unknown."""
        if self.unknown is None:
            return measured
        unknown = self.unknown[self.dose.grid.place_of(measured.grid)]
        return replace(measured, masked=unknown if measured.masked is None else unknown | measured.masked)

    def compare(self, measured: Dose, analytic: Dose, criteria: Criteria) -> Comparison:
        """Dose that the plan lacks counts beyond the reference's edge too, and where the reference has it."""
        comparison = compare(self.dose, self.scorable(measured), criteria.gamma, criteria.patches)
        if self.reference is None or comparison.unplanned:
            return comparison
        found = (
            find_unplanned(self.predicted, dose, criteria.gamma, criteria.patches).patches
            for dose in (measured, analytic)
        )
        return replace(comparison, unplanned=next(filter(None, found), ()))

    def maps(self, comparison: Comparison) -> BeamMaps:
        shown = self.dose if self.unknown is None else replace(self.dose, gy=self.dose.gy * ~self.unknown)
        return BeamMaps.of(shown, comparison)

    def checks(
        self, measured: Dose, simulated: bool, criteria: Criteria, gap_effect_percent: float
    ) -> list[Check]:
        """A delivery and a reference can be wrong in the same way, as when both are of an earlier plan."""
        if (reference := self.reference) is None:
            return []
        name, percent, checks = reference.file.source.name, 100 * (1 - reference.likeness), []
        text = f"{name} differs from the prediction by {percent:.0f} % (RMS)"
        if percent > criteria.reference_percent:
            step = "check that it is this beam's, and the machine's model"
            checks.append(_REFERENCE.review("unlike_prediction", text, step, difference_percent=percent))
        if reference.file.simulated and not simulated:
            step = "give the planning system's dose"
            checks.append(
                _REFERENCE.review("simulated", f"{name} is a simulated dose, and the image is real", step)
            )
        if reference.file.plan_uid is None:
            own = compare(self.predicted, measured, criteria.gamma, criteria.patches)
            checks += [
                _REFERENCE.review(
                    check.code,
                    f"{name} does not name its plan, and against the prediction {check.text}",
                    "check that it is the dose of the plan as it is now",
                    **check.values,
                )
                for check in comparison_checks(own, criteria, gap_effect_percent)
                if check.is_objection
            ]
        return checks or [_REFERENCE.passed("like_prediction", text, difference_percent=percent)]

    @property
    def used(self) -> ReferenceUsed | None:
        if (reference := self.reference) is None:
            return None
        file, setup = reference.file, reference.dose.setup
        return ReferenceUsed(
            file=file.source.name,
            sha256=file.source.sha256,
            kind=file.kind,
            plan_uid=file.plan_uid,
            paired_by=reference.method,
            likeness=reference.likeness,
            margin=reference.margin,
            ssd_mm=round(setup.ssd_mm, 1),
            depth_mm=round(setup.depth_mm, 1),
            setup_from_user=setup.from_user,
            fractions=reference.dose.fractions,
            simulated=file.simulated,
        )
