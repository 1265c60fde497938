"""The check `log`: what the linac expected against the plan, and what it did against that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from epidverify.compare.logs import Differences, against_expected, against_plan, leaf_edges_mm, turn_deg
from epidverify.core.checks import Check, CheckKind, Outcome
from epidverify.core.criteria import Criteria, LogLimits
from epidverify.core.errors import InputError
from epidverify.core.log import BeamLog
from epidverify.core.plan import Beam
from epidverify.match.logged import LoggedBeam, LogPart
from epidverify.verify.log_findings import BeamOnSamples, LeafStatistics
from epidverify.verify.result import HashedFile, LogFinding, LogResult
from epidverify.verify.verdict import decide

LOG = CheckKind("log")
STOPPED = "stopped"
_WHICH_VERSION = "find out which version of the plan the linac holds"
_LOAD_THIS_PLAN = f"{_WHICH_VERSION}, and transfer this one again"
# A log may be of a patient's fraction, so no step says to deliver the beam again.
_CALL_SERVICE = "have the linac's {} checked"
_FIND_WHY = "find out why on the linac, and how much of the beam was given in all"
_PARTS = {
    "gantry_deg": "gantry",
    "collimator_deg": "collimator",
    "couch_deg": "couch",
    "jaws_x_mm": "jaws",
    "jaws_y_mm": "jaws",
    "leaves_mm": "leaves",
}
_PART_OF_FINDING = {"leaf": "leaves", "leaf_gap": "leaves", "jaw": "jaws"}
# Linacs round a beam's MU to a tenth, and end it up to as much late.
_LEAST_TOLERANCE_MU = 0.2
# A real Dynalog's last sample lies 0.3° before the end of its arc.
_ARC_END_DEG = 0.5
# While the beam is off for a move that the plan asks for, some part goes further than this.
_PLANNED_MOVE = 2.0
# Half the narrowest leaf.
_SAME_EDGES_MM = 1.25
_MOST_FINDINGS, _MOST_IN_A_CHECK = 12, 3


@dataclass
class _Evidence:
    """What the parts of one giving show together. `compared` and `followed` name the linac's parts."""

    findings: list[LogFinding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    compared: set[str] = field(default_factory=set)
    followed: set[str] = field(default_factory=set)
    leaves: list[LeafStatistics] = field(default_factory=list)
    gantry_deg: list[float] = field(default_factory=list)
    holds: int = 0
    held_mu: float = 0.0


def judge_logs(
    logged: LoggedBeam, criteria: Criteria, is_qa: bool = False, planned_mu: float | None = None
) -> LogResult:
    """Judge one giving of a beam by its logs alone.

    In a QA delivery, `is_qa`, the couch may be left unturned. `planned_mu` takes the place of the beam's MU,
    for a delivery that is judged as the stretch which it gave.
    """
    beam, facts, limits, evidence = logged.beam, logged.facts, criteria.log, _Evidence()
    try:
        for part in logged.parts:
            _gather(evidence, part, beam, criteria, is_qa)
    except InputError as error:
        evidence = _Evidence(checks=[LOG.review("unreadable_log", str(error), "run the command again")])
    findings = sorted(evidence.findings, key=lambda each: (not each.past_tolerance, -abs(each.value)))
    meterset = _meterset(logged, limits, planned_mu)
    checks = [
        *evidence.checks,
        *_of_findings(findings),
        meterset,
        *_of_set_up(logged),
        *_of_holds(evidence, logged, limits),
    ]
    checks += _of_the_rest(evidence, logged, findings)
    verdict, reasons = decide(checks)
    worst = (max((getattr(each, name) for each in evidence.leaves), default=None) for name in _STATISTICS)
    return LogResult(
        verdict=verdict,
        reasons=reasons,
        checks=tuple(checks),
        files=tuple(
            HashedFile(file=source.name, sha256=source.sha256)
            for source in dict.fromkeys(s for part in logged.parts for s in part.log.facts.sources)
        ),
        log_format=f"{facts.format} {facts.version}".strip(),
        number=beam.number if beam else None,
        name=beam.name if beam else facts.beam_name,
        started_at=logged.parts[0].log.facts.started_at,
        planned_mu=beam.meterset_mu if beam else None,
        delivered_mu=logged.delivered_mu,
        **dict(zip((f"leaf_{name}" for name in _STATISTICS), worst, strict=True)),  # type: ignore[arg-type]
        gantry_max_deg=max(evidence.gantry_deg, default=None),
        holds=evidence.holds if facts.is_sampled else None,
        findings=tuple(findings[:_MOST_FINDINGS]),
        as_planned=_as_planned(evidence, logged, checks),
        notes=(*logged.notes, *_notes(logged, len(findings) - _MOST_FINDINGS)),
        limits=limits,
        simulated=facts.simulated,
    )


_STATISTICS = ("rms_mm", "p95_mm", "max_mm")


def _gather(evidence: _Evidence, part: LogPart, beam: Beam | None, criteria: Criteria, is_qa: bool) -> None:
    whole = part.log.load()
    if not whole.beam_on.any():
        if whole.delivered > 0.01 * (whole.facts.set_to or 0):
            text = f"{whole.facts.name} has dose, but no sample with the beam on"
            evidence.checks.append(LOG.review("no_beam_on", text, "check the beam another way"))
        return
    samples = BeamOnSamples.of(whole, criteria.log)
    if beam:
        found = against_plan(samples.log, beam, part.placement)
        found = _without_overrides(found, samples.log, criteria, is_qa, evidence.checks)
        evidence.compared |= {_PARTS[name] for name in found.plain.tracks()}
        evidence.findings += _with_gap(list(samples.against_plan(found)), samples.gap(found, "plan"))
    found = against_expected(samples.log, beam)
    evidence.followed |= {_PARTS[name] for name in found.plain.tracks() if name in _PARTS}
    findings, leaves = samples.against_expected(found)
    evidence.findings += _with_gap(findings, samples.gap(found, "motion"))
    if not is_qa:
        evidence.findings += samples.couch_place()
    evidence.findings += samples.meter_against_expected(
        max(_tolerance_mu(whole.meter[-1], criteria.log), 0.5)
    )
    evidence.leaves += filter(None, [leaves])
    if found.plain.gantry_deg is not None:
        evidence.gantry_deg.append(float(np.abs(found.plain.gantry_deg).max()))
    evidence.holds += _holds(whole)
    if whole.facts.meter == "mu":
        is_held = whole.held & whole.beam_on
        evidence.held_mu += float(np.diff(whole.meter)[is_held[1:] & is_held[:-1]].sum())


def _with_gap(findings: list[LogFinding], gap: Iterator[LogFinding]) -> list[LogFinding]:
    """Where a leaf is past its own limit, the gap would only say the same again."""
    return findings if any(f.part == "leaf" and f.past_tolerance for f in findings) else [*findings, *gap]


def _without_overrides(
    found: Differences, log: BeamLog, criteria: Criteria, is_qa: bool, checks: list[Check]
) -> Differences:
    """A QA beam may be given at the clinic's one gantry angle, and without turning the couch."""
    for name, part, angle_deg, limit_deg in (
        ("gantry_deg", "gantry", criteria.collapsed_gantry_deg, criteria.log.gantry_deg),
        ("couch_deg", "couch", 0.0, criteria.log.couch_deg),
    ):
        apart_deg, stood_deg = getattr(found.sure, name), getattr(log.expected, name)
        if not is_qa or angle_deg is None or apart_deg is None or np.abs(apart_deg).max() < limit_deg:
            continue
        if np.abs(turn_deg(stood_deg, np.array(angle_deg))).max() < limit_deg:
            text = f"the log has the {part} at {angle_deg:g}°, as it may be for QA, and not as planned"
            checks.append(LOG.not_checked(f"{part}_overridden", text, delivered_deg=angle_deg))
            found = replace(
                found, plain=replace(found.plain, **{name: None}), sure=replace(found.sure, **{name: None})
            )
    return found


def _holds(log: BeamLog) -> int:
    """How often the beam was held and came on again, other than for a move that the plan asks for."""
    on = np.flatnonzero(log.beam_on)
    gaps = np.flatnonzero(np.diff(on) > 1)
    before, after, held = on[gaps], on[gaps + 1], np.cumsum(log.held)
    is_hold = held[after] > held[before]
    for track in log.expected.tracks().values():
        is_hold &= np.abs(track[after] - track[before]).max(axis=tuple(range(1, track.ndim))) < _PLANNED_MOVE
    return int(is_hold.sum())


def _of_findings(findings: Sequence[LogFinding]) -> Iterator[Check]:
    """One check for each part and origin, which names the worst."""
    groups = defaultdict(list)
    for finding in (finding for finding in findings if finding.past_tolerance):
        groups[finding.origin, finding.part].append(finding)
    for (origin, part), group in groups.items():
        part_name = _PART_OF_FINDING.get(part, part)
        step = _CALL_SERVICE.format(part_name.replace("mu", "dose rate"))
        if origin != "motion":
            step = _LOAD_THIS_PLAN if origin else f"{_WHICH_VERSION}; if it is this one, {step}"
        values = group[0].model_dump(include={"value", "unit", "side", "leaf_pair"}, exclude_none=True)
        code = f"{part}_not_as_{'expected' if origin == 'motion' else 'planned'}"
        yield LOG.review(
            code, in_words(group), step, origin=origin, part=part_name, count=len(group), **values
        )


def in_words(findings: Sequence[LogFinding]) -> str:
    """A few findings, or the worst of many."""
    if len(findings) <= _MOST_IN_A_CHECK:
        return "; ".join(finding.text for finding in findings)
    others = "leaves" if all(finding.part == "leaf" for finding in findings) else "parts"
    return f"{findings[0].text}, and other {others} differ too"


def _tolerance_mu(meterset_mu: float, limits: LogLimits) -> float:
    return max(float(meterset_mu) * limits.meterset_percent / 100, _LEAST_TOLERANCE_MU)


def _meterset(logged: LoggedBeam, limits: LogLimits, planned_mu: float | None) -> Check:
    beam, facts, delivered_mu = logged.beam, logged.facts, logged.delivered_mu
    if delivered_mu is None:
        return _share_given(logged, limits, planned_mu)
    meant_mu = planned_mu or (beam.meterset_mu if beam else facts.set_to)
    if not meant_mu:
        text = f"the beam stopped at {delivered_mu:.2f} MU"
        if facts.stopped:
            return LOG.review(STOPPED, text, _FIND_WHY, origin="motion", part="mu", delivered_mu=delivered_mu)
        return LOG.not_checked("mu_not_stated", "the log does not say how many MU were meant")
    values = {"planned_mu": float(meant_mu), "delivered_mu": delivered_mu}
    if abs(delivered_mu - meant_mu) < _tolerance_mu(meant_mu, limits):
        return LOG.passed("mu_as_planned", f"the log has {delivered_mu:.2f} of {meant_mu:.5g} MU", **values)
    if facts.stopped and delivered_mu < meant_mu:
        text = f"the beam stopped at {delivered_mu:.2f} of {meant_mu:.5g} MU"
        return LOG.review(STOPPED, text, _FIND_WHY, origin="motion", part="mu", **values)
    whose = "the plan" if beam else "the linac was set to"
    text = f"the log has {delivered_mu:.2f} MU, and {whose} {meant_mu:.5g}"
    last = logged.parts[-1].log.outline
    if not facts.set_to:
        return LOG.review("mu_not_as_planned", text, _FIND_WHY, origin=None, part="mu", **values)
    if abs(last.meter[-1] - facts.set_to) >= _tolerance_mu(meant_mu, limits):
        return LOG.review("mu_not_as_expected", text, _FIND_WHY, origin="motion", part="mu", **values)
    if delivered_mu < meant_mu:
        # The remainder of an interrupted beam looks like this too, so no origin is named unless it cannot be.
        began_mu = logged.stretch_mu[0] if logged.stretch_mu else last.meter[0]
        step = (
            "if the beam was interrupted, give its other log too; if not, check the MU that the linac holds"
        )
        if began_mu > 0 or not (beam and beam.is_modulated):
            return LOG.review("mu_missing", text, step, part="mu", **values)
    return LOG.review("mu_not_as_planned", text, _LOAD_THIS_PLAN, origin="plan", part="mu", **values)


def _share_given(logged: LoggedBeam, limits: LogLimits, planned_mu: float | None) -> Check:
    """A Dynalog shows whether the beam ran to its end, but not how many MU that took."""
    beam, tolerance = logged.beam, limits.meterset_percent / 100
    share = sum(part.log.outline.delivered for part in logged.parts) if logged.facts.meter == "share" else 1.0
    if beam and logged.facts.meter == "gantry":
        share = (
            sum(part.log.outline.delivered for part in logged.parts) / np.abs(np.diff(beam.gantry_deg)).sum()
        )
        tolerance = max(tolerance, _ARC_END_DEG / float(np.ptp(beam.gantry_deg)))
    meant = planned_mu / beam.meterset_mu if planned_mu and beam else 1.0
    if share <= meant - tolerance:
        text, step = f"the log holds only {100 * share:.0f} % of the beam", _FIND_WHY
        return LOG.review(
            STOPPED, text, step, origin="motion", part="mu", delivered_percent=100 * float(share)
        )
    if share >= 1 + tolerance:
        text = f"the log holds {100 * share:.0f} % of the planned beam"
        return LOG.review("mu_not_as_planned", text, _LOAD_THIS_PLAN, origin="plan", part="mu")
    return LOG.not_checked("mu_not_recorded", "a Dynalog does not record the MU")


def _of_set_up(logged: LoggedBeam) -> Iterator[Check]:
    if not (beam := logged.beam):
        return
    facts = [part.log.facts for part in logged.parts]
    if any(each.wedged for each in facts):
        text = "the log has a wedge in the beam, and the plan has none"
        yield LOG.review("wedge_not_as_planned", text, _LOAD_THIS_PLAN, origin="plan", part="wedge")
    if _has_other_leaves(logged.parts[-1].log.outline, beam):
        text = "the log is of an MLC with other leaf widths than the plan's"
        step = "find out on which linac the beam was given"
        yield LOG.review("mlc_not_as_planned", text, step, origin="plan", part="mlc")
    stated = [each.quality for each in facts if each.quality]
    if other := next((quality for quality in stated if not quality.admits(beam.quality)), None):
        text = f"the log has {other}, and the plan {beam.quality}"
        yield LOG.review("energy_not_as_planned", text, _LOAD_THIS_PLAN, origin="plan", part="energy")


def _has_other_leaves(log: BeamLog, beam: Beam) -> bool:
    """A Millennium and an HD120 both have 60 pairs. Only a trajectory log names its MLC."""
    logged_mm, planned_mm = log.leaf_edges_mm, leaf_edges_mm(log, beam)
    if log.facts.format != "trajectory log" or logged_mm is None or planned_mm is None:
        return False
    # Planning systems differ in how wide they make the outermost leaves.
    return bool(np.median(np.abs(logged_mm - planned_mm)) > _SAME_EDGES_MM)


def _of_holds(evidence: _Evidence, logged: LoggedBeam, limits: LogLimits) -> Iterator[Check]:
    if evidence.held_mu >= _tolerance_mu(logged.delivered_mu or 0, limits):
        text = f"{evidence.held_mu:.1f} MU were given while the beam was meant to be held"
        step = _CALL_SERVICE.format("beam hold")
        yield LOG.review("dose_in_hold", text, step, origin="motion", part="mu", held_mu=evidence.held_mu)
    if limits.most_holds is not None and evidence.holds > limits.most_holds:
        text = f"the beam was held {evidence.holds} times"
        yield LOG.review(
            "many_holds", text, _CALL_SERVICE.format("MLC"), origin="motion", holds=evidence.holds
        )


def _of_the_rest(evidence: _Evidence, logged: LoggedBeam, findings: Sequence[LogFinding]) -> Iterator[Check]:
    """What passed, and what the log cannot show."""
    beam, facts = logged.beam, logged.facts
    origins = {finding.origin for finding in findings if finding.past_tolerance}
    compared, followed = sorted(evidence.compared), sorted(evidence.followed)
    if compared and origins <= {"motion"}:
        text = f"the linac expected the {_listed(compared)} as planned"
        yield LOG.passed("as_planned", text, parts=tuple(compared))
    if followed and "motion" not in origins:
        text = f"the {_listed(followed)} were where the linac expected them"
        yield LOG.passed("as_expected", text, parts=tuple(followed))
    if beam is None:
        yield LOG.not_checked(
            "no_plan", "the log was not compared with a plan, since none of its own is there"
        )
        return
    wanted = {"gantry", "collimator", "couch", "jaws", *["leaves"] * bool(beam.layers)}
    overridden = {check.code.removesuffix("_overridden") for check in evidence.checks}
    missing = sorted(wanted - evidence.compared - overridden) + ["energy"] * (facts.quality is None)
    if missing:
        text = f"the log or the plan does not state the {_listed(missing)}"
        yield LOG.not_checked("not_recorded", text, parts=tuple(missing))
    if not facts.is_sampled:
        yield LOG.not_checked("motion_not_recorded", "a treatment record does not show how the parts moved")
    elif beam.is_arc and "gantry" not in evidence.followed:
        yield LOG.not_checked("motion_not_recorded", "a Dynalog does not show the gantry against the MU")


def _as_planned(evidence: _Evidence, logged: LoggedBeam, checks: Sequence[Check]) -> tuple[str, ...]:
    parts = evidence.compared | {"mu" for check in checks if check.code == "mu_as_planned" and logged.beam}
    if "gantry" in parts & evidence.followed:
        parts.add("gantry_motion")
    if logged.beam and all((q := part.log.facts.quality) and q.fff is not None for part in logged.parts):
        parts.add("energy")
    wrong = {check.values.get("part") for check in checks if check.outcome != Outcome.PASSED}
    if wrong & {"gantry", "mu"}:
        wrong.add("gantry_motion")
    if "mlc" in wrong:
        wrong.add("leaves")
    return tuple(sorted(part for part in parts if part not in wrong))


def _notes(logged: LoggedBeam, unlisted: int) -> Iterator[str]:
    facts = logged.facts
    if len({part.log.facts.sources for part in logged.parts}) > 1:
        yield f"the beam was interrupted, and {len(logged.parts)} logs were joined"
    if facts.untried:
        yield f"this kind of {facts.format} is read from its description, and was never tried on a real file"
    if unlisted > 0:
        yield f"{unlisted} smaller findings in the log are not listed"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
