"""A beam's diagnosis, in the result's terms."""

import math
from dataclasses import dataclass, field

from epidverify.core.criteria import Criteria, Tolerances
from epidverify.diagnose.account import Attribution, account_for, any_large
from epidverify.diagnose.causes import COLLIMATOR, GAP, OUTPUT, SHIFT_X, SHIFT_Y, Cause
from epidverify.diagnose.findings import findings_of
from epidverify.diagnose.fit_data import FitData
from epidverify.diagnose.records import Detectable, Estimate, Finding, place_text
from epidverify.diagnose.residual import gap_percent_per_mm
from epidverify.diagnose.search import explain
from epidverify.diagnose.selection import SIGMAS, Explanation
from epidverify.diagnose.sensitivity import LARGEST, smallest_failing
from epidverify.machine.spread import Spread

_UNITS = {
    "output": "percent",
    "collimator": "deg",
    "incomplete": "mu",
    "dropped_segment": "mu",
    "leaf_lag": "points",
}
# How far the gap of a typical MLC is from a given one's.
_UNCOMMISSIONED_GAP_MM = 0.5
# A smaller shift moves the dose of even a 5 mm field by under 0.5 %, and one known less well is not seen.
_LEAST_SHIFT_MM, _MOST_SHIFT_SIGMA_MM = 0.2, 1.0
# An unexplained difference is listed from this share of its tolerance.
_LISTED_SHARE = 0.5
# A panel's signal for each MU differs by more than this between two energies.
_ENERGY_PERCENT = 5.0


@dataclass(frozen=True)
class PriorKnowledge:
    """What the other checks know: the header's MU, and whether the energy and the leaves' model are sure.

    Unless the `model_holds`, a difference says nothing about the delivery, and no cause is named.
    """

    delivered_mu: float | None = None
    energy: bool = True
    leaves: bool = True
    model_holds: bool = True


@dataclass(frozen=True)
class Diagnosis:
    """`shift_mm` is the panel's shift, to be taken out. `found` is the fit with every cause, named or not.

    `named` has only the causes that stand.
    `gap_effect_percent` is what the gap in the limit on the dose would do to this beam's.
    """

    fit: dict[str, Estimate] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    explained_percent: float | None = None
    detectable: dict[str, Detectable] = field(default_factory=dict)
    shift_mm: tuple[float, float] | None = None
    gap_effect_percent: float = 0.0
    found: Explanation = field(default_factory=Explanation)
    named: Explanation = field(default_factory=Explanation)


def diagnose(
    data: FitData, spread: Spread, criteria: Criteria, known: PriorKnowledge, detectable: bool = True
) -> Diagnosis:
    """Fit the delivery, and keep what the fit can stand by."""
    beam, tolerances = data.beam, criteria.tolerances
    gap_effect_percent = criteria.dose.leaf_gap_mm * gap_percent_per_mm(data)
    if not known.model_holds:
        return Diagnosis(gap_effect_percent=gap_effect_percent)
    if not known.leaves:
        spread = spread.model_copy(update={"leaf_gap_mm": _UNCOMMISSIONED_GAP_MM})
    missing_mu = None if known.delivered_mu is None else beam.meterset_mu - known.delivered_mu
    found = explain(data, spread, tolerances, missing_mu)
    account = account_for(data, found, tolerances, missing_mu)
    named = findings_of(account.named, beam, tolerances)
    unexplained = _unexplained(account, found, tolerances)
    is_sound = not unexplained or bool(named) or not (unexplained.past_tolerance or account.is_contradicted)
    shift_mm = _panel_shift_mm(found, account, named, tolerances) if is_sound else None
    findings = [
        _qualified(finding, known, shift_mm is not None)
        for finding in named
        if not _is_in_header(finding, beam.meterset_mu, known.delivered_mu, tolerances)
    ]
    return Diagnosis(
        fit=_estimates(found) if is_sound else {},
        findings=[*findings, *filter(None, [unexplained])],
        explained_percent=account.explained_percent if findings else None,
        detectable=_detectable(data, found, criteria) if detectable and is_sound else {},
        shift_mm=shift_mm,
        gap_effect_percent=gap_effect_percent,
        found=found,
        named=account.named,
    )


def fit_key(cause: Cause) -> str:
    """As in output_percent, jaw_x1_mm and shift_y_mm."""
    where = {"jaw": f"_{cause.axis}{cause.side + 1}", "shift": f"_{cause.axis}"}.get(cause.kind, "")
    return f"{cause.kind}{where}_{_UNITS.get(cause.kind, 'mm')}"


def _estimates(found: Explanation) -> dict[str, Estimate]:
    return {
        fit_key(cause): Estimate(value=reading.value, sigma=reading.sigma)
        for cause, reading in found.readings.items()
        if not cause.is_of_one_pair and cause.kind != "jaw_tracking" and math.isfinite(reading.sigma)
    }


def _unexplained(account: Attribution, found: Explanation, tolerances: Tolerances) -> Finding | None:
    """A cause that may not be named still counts if it is past its tolerance: something is wrong there."""
    left = account.residual
    share = max(
        left.mean_percent / tolerances.unexplained_percent,
        abs(left.peak_percent) / tolerances.unexplained_peak_percent,
    )
    share /= account.difficulty
    is_past = share > 1 or any_large(account.withheld, found, tolerances)
    is_listed = not account.is_ordinary and (share > _LISTED_SHARE or bool(account.withheld))
    if not (is_past or is_listed or account.is_contradicted):
        return None
    size = f"{abs(left.peak_percent):.1f} % of the maximum too {'high' if left.peak_percent > 0 else 'low'}"
    return Finding(
        kind="unexplained",
        value=left.peak_percent,
        sigma=None,
        unit="%",
        text=f"no known cause explains that the dose is {size} {place_text(*left.place_mm)}, and differs by "
        f"{left.mean_percent:.1f} % on average",
        past_tolerance=is_past,
        place_mm=left.place_mm,
    )


def _panel_shift_mm(
    found: Explanation, account: Attribution, named: list[Finding], tolerances: Tolerances
) -> tuple[float, float] | None:
    """The shift that jaws and leaves share, unless it is past its tolerance or may be the leaves' own."""
    if any(finding.kind == "shift" and finding.past_tolerance for finding in named):
        return None

    def along(cause: Cause) -> float:
        reading, is_refused = (
            found.readings[cause],
            cause in found.freed and cause not in account.named.freed,
        )
        return 0.0 if is_refused or reading.sigma > _MOST_SHIFT_SIGMA_MM else reading.value

    x_mm, y_mm = along(SHIFT_X), along(SHIFT_Y)
    return (x_mm, y_mm) if _LEAST_SHIFT_MM <= max(abs(x_mm), abs(y_mm)) <= tolerances.shift_mm else None


def _is_in_header(
    finding: Finding, planned_mu: float, delivered_mu: float | None, tolerances: Tolerances
) -> bool:
    """More or fewer MU look like a wrong output, but the header's check has the right word for them."""
    if finding.kind != "output" or delivered_mu is None:
        return False
    percent = 100 * (delivered_mu / planned_mu - 1)
    is_objected = (
        abs(percent) >= tolerances.meterset_percent
        and abs(delivered_mu - planned_mu) >= tolerances.meterset_mu
    )
    return is_objected and abs(finding.value - percent) < SIGMAS * (finding.sigma or 0)


def _qualified(finding: Finding, known: PriorKnowledge, is_aligned: bool) -> Finding:
    if finding.kind == "shift" and is_aligned:
        return finding.model_copy(update={"text": f"{finding.text}. That was taken out"})
    if finding.kind == "output" and not known.energy and abs(finding.value) > _ENERGY_PERCENT:
        return finding.model_copy(
            update={"text": f"{finding.text}, or the energy, which was not checked, is wrong"}
        )
    return finding


def _detectable(data: FitData, found: Explanation, criteria: Criteria) -> dict[str, Detectable]:
    leaves = sorted((c for c in found.readings if c.kind == "leaf"), key=lambda c: found.readings[c].sigma)
    typical = leaves[len(leaves) // 2] if leaves else None
    by_gamma = smallest_failing(data, criteria, typical)
    detectable = {}
    for cause in (OUTPUT, GAP, typical, COLLIMATOR):
        if cause is not None and cause in by_gamma:
            by_fit = found.threshold(cause) * found.readings[cause].sigma
            largest = LARGEST[cause.kind]
            detectable[fit_key(cause)] = Detectable(
                gamma=by_gamma[cause], fit=by_fit if by_fit <= largest else None, searched_up_to=largest
            )
    return detectable
