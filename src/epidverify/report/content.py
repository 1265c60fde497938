"""What a report says, worded once for the terminal, the HTML and the PDF."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from epidverify.core.checks import Outcome
from epidverify.core.criteria import Criteria, Verdict
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.checks.gantry import angle_text
from epidverify.verify.checks.repeats import EARLIER
from epidverify.verify.result import Angles, BeamResult, PlanResult
from epidverify.verify.verdict import verdict_of

FIGURE_CAPTION = (
    "Seen from the source, with the gantry at the top. Both doses are in water, 50 mm deep, in the plane "
    "through the isocentre. Dotted lines mark the profiles."
)
BEFORE_CHECKS = (
    "It was judged before epidverify checked the gantry angle, the limit on the dose, patches of bad gamma "
    "and earlier deliveries. Analyse the plan again before you rely on it."
)
# The first page lists this many of a log's findings, and the beam's own page has the rest.
_MOST_OF_A_LOG = 3


@dataclass(frozen=True)
class Fact:
    name: str
    text: str


@dataclass(frozen=True)
class Listing:
    name: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = True


BEAM_COLUMNS = (
    Column("Beam", numeric=False),
    Column("Energy", numeric=False),
    Column("Gantry", numeric=False),
    Column("Collimator", numeric=False),
    Column("MU"),
    Column("Pass %"),
    Column("Mean gamma"),
    Column("Coverage %"),
    Column("Dose ratio"),
)


def verdict_name(verdict: Verdict) -> str:
    return verdict.value.replace("_", " ").upper()


def title(result: PlanResult) -> str:
    if (plan := result.plan) is None:
        return "A plan that could not be read"
    name = " ".join(plan.patient_name.replace("^", " ").split())
    patient = f"{name} ({plan.patient_id})" if name and plan.patient_id else name or plan.patient_id
    return f"Plan {plan.label or plan.uid}" + (f" for {patient}" if patient else "")


def subtitle(result: PlanResult) -> str:
    if result.compared_with == "planning_system":
        model = f"the model of {result.machine.name}" if result.machine else "a generic model"
        return f"Dose recalculated with {model} · {result.verified_at:%Y-%m-%d %H:%M}"
    days = sorted({f"{i.taken_at:%Y-%m-%d}" for beam in result.beams for i in beam.images if i.taken_at})
    parts = [
        f"Portal dose verification on {result.machine.name}" if result.machine else "",
        f"delivered {', '.join(days)}" if days else "",
        f"verified {result.verified_at:%Y-%m-%d %H:%M}",
    ]
    return " · ".join(filter(None, parts))


def tally(result: PlanResult) -> str:
    if result.compared_with == "planning_system":
        return "This is about the planning system's dose, and not about a delivery."
    counts = Counter(beam.verdict for beam in result.beams)
    parts = [f"{counts[verdict]} {verdict_name(verdict).lower()}" for verdict in Verdict if counts[verdict]]
    total = len(result.beams)
    return f"{total} treatment beam{'' if total == 1 else 's'}" + (f": {', '.join(parts)}." if parts else ".")


def criteria_text(result: PlanResult) -> str:
    if (criteria := result.criteria) is None:
        return ""
    if result.compared_with == "planning_system" and isinstance(criteria, Criteria):
        return (
            f"Gamma {criteria.patient.gamma}, from 5 mm inside the skin. A review is needed under "
            f"{criteria.patient.pass_percent:g} %, or if a target's mean dose differs by "
            f"{criteria.patient.target_mean_percent:g} %."
        )
    basis = "reference" if result.compared_with == "reference" else "predicted"
    angles = " Angles are planned / delivered." if result.checks else ""
    return (
        f"Gamma {criteria.gamma}. A beam needs {criteria.pass_percent:g} % to pass, and fails under "
        f"{criteria.fail_below_percent:g} %. The dose ratio is measured over {basis}.{angles}"
    )


def labels(result: PlanResult) -> list[Fact]:
    """What a reader must know before trusting the numbers."""
    found = [] if result.checks else [Fact("Older result", BEFORE_CHECKS)]
    if result.simulated:
        found.append(Fact("Simulated images", "This result says nothing about a real delivery."))
    if result.compared_with == "reference":
        found += _reference_labels(result)
    collapsed_deg = result.criteria.collapsed_gantry_deg if isinstance(result.criteria, Criteria) else None
    if collapsed_deg is not None:
        text = f"Beams may be delivered at {collapsed_deg:g}° in place of their planned angles."
        found.append(Fact("Collapsed gantry", text))
    if result.criteria_set:
        found.append(Fact("Criteria by technique", f"Judged by the set “{result.criteria_set}”."))
    elif (
        result.machine_criteria and result.criteria and result.machine_criteria.gamma != result.criteria.gamma
    ):
        used, own = result.criteria.gamma, result.machine_criteria.gamma
        found.append(Fact("Changed criteria", f"Judged at {used}, where the machine has {own}."))
    for drift in dict.fromkeys(beam.drift for beam in result.beams if beam.drift):
        text = (
            f"Measured dose was multiplied by {drift.factor:.4f}, as {drift.reference.file} read "
            f"{drift.percent:+.2f} %. A change in the linac's output is removed with it."
        )
        found.append(Fact("Drift corrected", text))
    names = {b.planned_machine_name for b in result.beams} | {
        i.machine_name for b in result.beams for i in b.images
    }
    if result.machine and (others := sorted(names - {"", result.machine.name})):
        text = f"The files name {', '.join(others)}, and the machine used is {result.machine.name}."
        found.append(Fact("Machine names differ", text))
    if result.dose_is_nominal and result.compared_with == "prediction":
        text = "No measured reference dose was commissioned. Ratios and gamma do not depend on it."
        found.append(Fact("Nominal Gy", text))
    return found


def _reference_labels(result: PlanResult) -> Iterator[Fact]:
    text = "Gamma and the dose ratio are against the reference doses. The fit is against the prediction."
    yield Fact("Planning system's dose", text)
    used = [beam.reference for beam in result.beams if beam.reference]
    for ssd_mm, depth_mm in dict.fromkeys((r.ssd_mm, r.depth_mm) for r in used if r.setup_from_user):
        text = f"An SSD of {ssd_mm:g} mm and a depth of {depth_mm:g} mm, where the reference states none."
        yield Fact("Stated by the user", text)


def beam_cells(beam: BeamResult) -> tuple[str, ...]:
    """One cell for each of BEAM_COLUMNS."""
    return (
        f"{beam.number} {beam.name}".strip(),
        (beam.model.quality if beam.model else beam.planned_quality) or "–",
        _angles(beam.gantry),
        _angles(beam.collimator),
        "–" if beam.planned_mu is None else f"{beam.planned_mu:.1f}",
        "–" if beam.pass_rate_percent is None else rate_text(beam.pass_rate_percent),
        "–" if beam.mean_gamma is None else f"{beam.mean_gamma:.2f}",
        "–" if beam.coverage_percent is None else rate_text(beam.coverage_percent),
        "–" if beam.dose_ratio is None else f"{beam.dose_ratio:.3f}",
    )


def _angles(angles: Angles | None) -> str:
    if angles is None:
        return "–"
    planned = " to ".join(dict.fromkeys(map(angle_text, (angles.planned_start_deg, angles.planned_end_deg))))
    return f"{planned} / {'–' if angles.delivered_deg is None else angle_text(angles.delivered_deg)}"


def not_checked(result: PlanResult | BeamResult) -> tuple[str, ...]:
    """What the verdict does not cover. A check without which there is no verdict is among the reasons."""
    unchecked = (check for check in result.checks if check.outcome == Outcome.NOT_CHECKED)
    return tuple(check.reason for check in unchecked if verdict_of(check) == Verdict.PASS)


def plan_lists(result: PlanResult) -> list[Listing]:
    findings = [
        f"beam {b.number}: {f.text}" for b in result.beams for f in b.findings if not f.past_tolerance
    ]
    findings += [
        f"beam {beam.number}: in the log, {finding.text}"
        for beam in result.beams
        for finding in (beam.logs[0].findings[:_MOST_OF_A_LOG] if beam.logs else ())
        if not finding.past_tolerance
    ]
    earlier = [f"beam {beam.number}: {line}" for beam in result.beams for line in _earlier(beam)]
    notes = [f"beam {beam.number}: {note}" for beam in result.beams for note in beam.notes]
    notes += dict.fromkeys(
        f"beam {b.number}: {note}" for b in result.beams for log in b.logs for note in log.notes
    )
    return _filled(
        Listing("Not checked", not_checked(result)),
        Listing("Earlier deliveries", tuple(earlier)),
        Listing("Findings within tolerance", tuple(findings)),
        Listing("Notes", tuple(notes)),
        Listing("Skipped beams", tuple(f"{b.number} {b.name}: {b.reason}" for b in result.skipped_beams)),
        Listing("Files not used", tuple(f"{file.file}: {file.reason}" for file in result.unused_files)),
    )


def beam_title(beam: BeamResult) -> str:
    return f"Beam {beam.number}" + (f": {beam.name}" if beam.name else "")


def beam_summary(beam: BeamResult) -> str:
    """For a beam that was evaluated."""
    *_, rate, mean, coverage, ratio = beam_cells(beam)
    return (
        f"{rate} % of {beam.points:,} points pass. Mean γ {mean}, maximum {beam.max_gamma:.2f}, "
        f"{beam.above_1_5_percent:.1f} % above 1.5. Coverage {coverage} %. Dose ratio {ratio}."
    )


def beam_lists(beam: BeamResult) -> list[Listing]:
    """Findings are numbered as their marks on the difference map are."""
    findings = tuple(f"({index}) {finding.text}" for index, finding in enumerate(beam.findings, 1))
    return _filled(
        Listing("Findings", findings),
        Listing("Earlier deliveries", _earlier(beam)),
        Listing("Notes", beam.notes),
    )


def _earlier(beam: BeamResult) -> tuple[str, ...]:
    if not beam.earlier_deliveries:
        # A result from before there were checks lists the images alone.
        return tuple(f"{image.file} was not judged" for image in beam.earlier_images)
    checks = (check for check in beam.checks if check.name == EARLIER.name)
    return tuple(
        "; ".join([check.text, *(finding.text for finding in result.findings if check.is_objection)])
        for check, result in zip(checks, beam.earlier_deliveries, strict=True)
    )


def _filled(*listings: Listing) -> list[Listing]:
    return [listing for listing in listings if listing.lines]
