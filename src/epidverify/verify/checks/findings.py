"""The findings of the fit as checks, each with what to do about it."""

from collections.abc import Sequence

from epidverify.core.checks import Check, CheckKind
from epidverify.diagnose.records import Finding

FIT = CheckKind("fit")
_MLC = "have the MLC checked, and deliver the beam again"
_AGAIN = "look in the linac's record, and deliver the whole beam again"
NEXT_STEPS: dict[str, str] = {
    "output": "measure the linac's output with a chamber",
    "leaf_gap": "check the MLC's calibration with a sweeping gap",
    "bank": "check the MLC's calibration with a picket fence",
    "leaf": "check that leaf with a picket fence",
    "stuck_leaf": _MLC,
    "leaf_lag": _MLC,
    "jaw": "check that jaw's calibration",
    "jaw_tracking": "check that jaw tracking is on in the plan that the linac loads",
    "collimator": "check the collimator's angle",
    "shift": "check the panel's position, and deliver the beam again",
    "dropped_segment": _AGAIN,
    "segment_mu": _AGAIN,
    "incomplete": _AGAIN,
    "unexplained": "look at that place on the difference map, and deliver the beam again",
}


def finding_checks(findings: Sequence[Finding]) -> list[Check]:
    checks = [
        FIT.review(
            finding.kind,
            finding.text,
            NEXT_STEPS[finding.kind],
            **finding.model_dump(include={"value", "sigma", "unit", "leaf_pair", "bank"}, exclude_none=True),
        )
        for finding in findings
        if finding.past_tolerance
    ]
    return checks or [FIT.passed("within_tolerance", "the fit finds nothing past its tolerance")]
