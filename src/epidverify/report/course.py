"""What the report of a course says, worded once for the terminal, the HTML and the PDF."""

from collections.abc import Iterator, Sequence

from epidverify.core.criteria import Criteria, Verdict
from epidverify.diagnose.changes import IsocentreDose
from epidverify.report import content, logs, provenance
from epidverify.report.content import Column, Fact, Listing
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.transit.result import FractionBeam, FractionResult

Course = Sequence[FractionResult]

COLUMNS = (
    Column("Fraction"),
    Column("Time", numeric=False),
    Column("Against", numeric=False),
    Column("Pass %"),
    Column("Dose behind %"),
    Column("At isocentre %"),
)
BEAM_COLUMNS = (
    Column("Beam", numeric=False),
    Column("Pass %"),
    Column("Mean gamma"),
    Column("Coverage %"),
    Column("Dose behind %"),
    Column("At isocentre %"),
)
TIMELINE_CAPTION = (
    "Each small point is a beam, and each large one a fraction's mean. The band is the limit. A fraction "
    "without a figure is marked on the axis."
)
FIGURE_CAPTION = (
    "Portal dose behind the patient, scaled to the isocentre and seen from the source, with the gantry at "
    "the top. Dotted lines mark the profiles."
)
_NOT_BEFORE_TREATMENT = Fact(
    "No check before treatment",
    "These images neither replace nor pass that check. Never repeat a beam on a patient to obtain an image.",
)
_BASELINE_MEANS = Fact(
    "Against a baseline",
    "A pass means that a fraction was like the baseline. It does not mean that either was as planned.",
)


def title(course: Course) -> str:
    return content.title(course[0]) if course[0].plan else "Files without a plan that could be read"


def subtitle(course: Course) -> str:
    machine, days = course[0].machine, [f"{each.started_at:%Y-%m-%d}" for each in course if each.started_at]
    parts = [
        "Transit dosimetry" + (f" on {machine.name}" if machine else ""),
        " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        f"judged {max(each.verified_at for each in course):%Y-%m-%d %H:%M}",
    ]
    return " · ".join(filter(None, parts))


def standing(course: Course) -> tuple[Verdict, str]:
    """What heads the report: the worst of the fractions that need a look, which a baseline does not."""
    held = [each for each in course if each.needs_a_look]
    passed = sum(each.verdict == Verdict.PASS for each in course)
    baselines = len(course) - len(held) - passed
    if not course[0].fraction:
        return course[0].verdict, "There is no fraction to judge."
    parts = [f"{passed} passed"] * bool(passed)
    parts += [f"{len(held)} need{'s' * (len(held) == 1)} a look"] * bool(held)
    parts += [f"{baselines} served as the baseline and cannot be judged"] * bool(baselines)
    counted = f"{len(course)} fraction{'s' * (len(course) > 1)}: {', '.join(parts)}."
    return Verdict.worst(
        each.verdict for each in held or course if held or each.verdict == Verdict.PASS
    ), counted


def verdict_name(result: FractionResult) -> str:
    is_only_baseline = result.verdict == Verdict.NOT_EVALUATED and not result.needs_a_look
    return "BASELINE" if is_only_baseline else content.verdict_name(result.verdict)


def labels(course: Course) -> list[Fact]:
    """What a reader must know before trusting the timeline."""
    beams = [beam for each in course for beam in each.beams]
    found = [Fact("Steady drift", f"By fraction {e.fraction}, {e.drift.text}.") for e in course if e.drift][
        -1:
    ]
    found += [Fact("Simulated images", "This says nothing about a real treatment.")] * any(
        each.simulated for each in course
    )
    if any(check.code == "unattenuated" for beam in beams for check in beam.checks):
        text = "The baseline is as strong as the bare panel's image. If it lacks the patient, choose another."
        found.append(Fact("No attenuation", text))
    found += [_BASELINE_MEANS] * any(
        b.compared_with == "baseline" or (b.is_baseline and not b.points) for b in beams
    )
    last = course[-1]
    if last.planned_fractions and (last.fraction or 0) > last.planned_fractions:
        text = f"The files hold {last.fraction} sessions, and the plan has {last.planned_fractions}."
        found.append(Fact("More fractions than planned", text))
    if last.machine_criteria and last.criteria and last.machine_criteria.gamma != last.criteria.gamma:
        text = f"Judged at {last.criteria.gamma}, where the machine has {last.machine_criteria.gamma}."
        found.append(Fact("Changed criteria", text))
    return [*found, _NOT_BEFORE_TREATMENT]


def criteria_text(course: Course) -> str:
    if not isinstance(criteria := course[-1].criteria, Criteria):
        return ""
    return (
        f"Gamma {criteria.gamma}. Each beam needs {criteria.pass_percent:g} % to pass, and its dose behind "
        f"the patient must be within {criteria.dose.percent:g} %. The table has each fraction's worst beam. "
        "The change at the isocentre is an estimate."
    )


def time_text(result: FractionResult) -> str:
    return f"{result.started_at:%Y-%m-%d %H:%M}" if result.started_at else "unknown"


def fraction_title(result: FractionResult) -> str:
    return f"Fraction {result.fraction} · {time_text(result)}" if result.fraction else "No fraction"


def cells(result: FractionResult) -> tuple[str, ...]:
    """One cell for each of COLUMNS."""
    rates = [beam.pass_rate_percent for beam in result.beams if beam.pass_rate_percent is not None]
    ratios = [beam.dose_ratio for beam in result.beams if beam.dose_ratio is not None]
    return (
        str(result.fraction or "–"),
        time_text(result),
        result.compared_with or "–",
        rate_text(min(rates)) if rates else "–",
        _change(max(ratios, key=lambda ratio: abs(ratio - 1), default=None)),
        isocentre_text(result.isocentre_dose),
    )


def beam_cells(beam: FractionBeam) -> tuple[str, ...]:
    name, *_, rate, mean, coverage, _ = content.beam_cells(beam)
    return name, rate, mean, coverage, _change(beam.dose_ratio), isocentre_text(beam.isocentre_dose)


def _change(ratio: float | None) -> str:
    return "–" if ratio is None else f"{100 * (ratio - 1):+z.1f}"


def isocentre_text(dose: IsocentreDose | None) -> str:
    if dose is None:
        return "–"
    return " to ".join(dict.fromkeys(f"{each:+z.1f}" for each in (dose.low_percent, dose.high_percent)))


def changes(result: FractionResult) -> tuple[str, ...]:
    """Beams that show the same share a line."""
    numbers: dict[str, list[str]] = {}
    for beam in result.beams:
        for finding in beam.findings:
            numbers.setdefault(finding.text, []).append(str(beam.number))
    return tuple(f"beam{'s' * (len(own) > 1)} {', '.join(own)}: {text}" for text, own in numbers.items())


def shared_lists(course: Course) -> list[Listing]:
    """What holds for every fraction that was compared is said once."""
    unchecked = [content.not_checked(each) for each in course if each.compared_with] or [()]
    common = tuple(line for line in unchecked[0] if all(line in lines for lines in unchecked))
    skipped = (f"{b.number} {b.name}: {b.reason}" for b in course[-1].skipped_beams)
    listings = Listing("Not checked in any fraction", common), Listing("Skipped beams", tuple(skipped))
    return [listing for listing in listings if listing.lines]


def fraction_lists(result: FractionResult, said: Sequence[Listing] = ()) -> list[Listing]:
    """Without the lines that were `said` for the whole course."""
    notes = [f"beam {beam.number}: {note}" for beam in result.beams for note in beam.notes]
    notes += [f"beam {b.number}: {note}" for b in result.beams for log in b.logs for note in log.notes]
    known = {line for listing in said for line in listing.lines}
    listings = (
        Listing("What changed", changes(result)),
        Listing("Not checked", tuple(line for line in content.not_checked(result) if line not in known)),
        Listing("Notes", tuple(notes)),
        Listing("Files not used", tuple(f"{file.file}: {file.reason}" for file in result.unused_files)),
    )
    return [listing for listing in listings if listing.lines]


def course_facts(course: Course) -> list[Fact]:
    facts = provenance.of_plan(course[-1])
    used = {beam.prediction.key: beam for each in course for beam in each.beams if beam.prediction}
    for beam in used.values():
        assert beam.prediction
        made = beam.prediction
        facts += [Fact("Patient", f"{each.file}, SHA-256 {each.sha256}") for each in made.files]
        facts += [Fact("Patient", note) for note in made.notes]
        text = f"{made.standing.replace('_', ' ')}; couch: {made.couch}; key {made.key[:16]}"
        facts.append(Fact(f"Prediction of beam {beam.number}", text))
    return list(dict.fromkeys(facts))


def fraction_facts(result: FractionResult) -> Iterator[Fact]:
    for beam in result.beams:
        name = f"Beam {beam.number}"
        for image in beam.images:
            yield Fact(name, f"{image.file}, panel at {image.distance_mm:.0f} mm, SHA-256 {image.sha256}")
        if beam.baseline:
            yield Fact(name, f"against fraction {beam.baseline.fraction}")
        yield from (Fact(name, f"{log.files[0].file}: {logs.summary(log)}") for log in beam.logs)
