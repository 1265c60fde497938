"""One giving of a beam as its logs recorded it, and the beams that a log may be of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np

from epidverify.compare.logs import Placement, against_plan, as_delivered, layer_order, turn_deg
from epidverify.core.log import BeamLog, LogFacts, StoredLog
from epidverify.core.plan import Beam, Plan
from epidverify.formats.logs.marks import in_a_name
from epidverify.match.belonging import patient_key, same_patient

# As the mean distance of the exposed leaves and the jaws. Real logs lie within 0.15 mm of their own beam.
_SAME_MM = 0.5
# A beam that was edited resembles the original this well, if it stands at the same angles.
_RESEMBLES_MM, _RESEMBLES_SHARE_OF_GAP, _SAME_ANGLES_DEG = 5.0, 0.25, 5.0
# What else tells beams apart is weighed as mm: 10° or 10 % of the MU as 1 mm, and never more.
_MM_PER_DEG, _MM_PER_MU_SHARE = 0.1, 10.0
# A name only decides between beams that are equal.
_OTHER_PATIENT_MM, _OTHER_BEAM_NAME_MM = 0.05, 0.02
# A log is taken as a later stretch of its beam only if that fits this much better than the whole.
_STRETCH_MM = 0.1
# How far from where one log stopped the next may resume, in MU and as a share of the beam.
_RESUMES_MU, _RESUMES_SHARE = 0.5, 0.005


@dataclass(frozen=True, eq=False)
class LogPart:
    log: StoredLog
    placement: Placement = Placement()  # noqa: RUF009  (frozen)


@dataclass(frozen=True, eq=False)
class LoggedBeam:
    """The logs of one giving of a beam, oldest first: several where it was interrupted and resumed.

    `beam` is None for a log whose plan is not there. `notes` say what was odd about the match.
    """

    beam: Beam | None
    parts: tuple[LogPart, ...]
    notes: tuple[str, ...] = ()

    @property
    def facts(self) -> LogFacts:
        """Of the last log."""
        return self.parts[-1].log.facts

    @property
    def delivered_mu(self) -> float | None:
        """None for a Dynalog, which has no MU."""
        return sum(part.log.outline.delivered for part in self.parts) if self.facts.meter == "mu" else None

    @property
    def stretch_mu(self) -> tuple[float, float] | None:
        """The plan's MU at which it began and ended."""
        if self.beam is None:
            return None
        first, last = (
            p.placement.stretch_mu(p.log.outline, self.beam) for p in (self.parts[0], self.parts[-1])
        )
        return first[0], last[1]

    @property
    def ended_at(self) -> datetime | None:
        started_at = self.facts.started_at
        return started_at and started_at + timedelta(seconds=self.parts[-1].log.outline.duration_s)

    def as_delivered(self) -> Beam | None:
        """The beam with the MU, angles, jaws and leaves that the linac recorded. May raise InputError.

        None without a plan, without dose, or for a treatment record, which does not follow the motion.
        """
        if self.beam is None or not self.facts.is_sampled:
            return None
        return as_delivered(self.beam, [(part.log.load(), part.placement) for part in self.parts])


@dataclass(frozen=True, eq=False)
class Candidate:
    """A beam that some logs may be of. A lower `cost_mm` is a better match."""

    plan: Plan
    logged: LoggedBeam
    cost_mm: float
    is_same: bool


@dataclass(eq=False)
class Giving:
    """Logs that belong together, with the beams that they may be of, best first."""

    log: StoredLog
    candidates: list[Candidate] = field(default_factory=list)


def is_treatment(log: StoredLog) -> bool:
    """A setup or imaging field has a log too, without MU."""
    return log.facts.set_to != 0 and (log.facts.set_to is not None or log.outline.delivered > 0)


def is_named_for(named_for: str, plan: Plan) -> bool:
    """Whether a file's name begins with this plan's patient's ID, as the linac writes it."""
    return bool(plan.patient.id) and patient_key(f"{named_for}_").startswith(
        patient_key(f"{in_a_name(plan.patient.id)}_")
    )


def givings_of(logs: Sequence[StoredLog], plans: Sequence[Plan], session: timedelta) -> list[Giving]:
    """The logs of treatment beams, with the parts of each interrupted beam joined."""
    givings: list[Giving] = []
    # Without times, a log that stopped must still come before the one that resumed it.
    for log in sorted(
        filter(is_treatment, logs),
        key=lambda log: (
            log.facts.started_at or datetime.min,
            not log.facts.stopped,
            log.outline.meter[0] - (log.facts.set_to or 0),
        ),
    ):
        for earlier in (each for each in reversed(givings) if _may_resume(each.log, log, session)):
            if resumed := [found for each in earlier.candidates if (found := _resumed(each, log))]:
                earlier.log, earlier.candidates = log, resumed
                break
        else:
            givings.append(Giving(log, _candidates(log, plans)))
    return givings


def _candidates(log: StoredLog, plans: Sequence[Plan]) -> list[Candidate]:
    facts = log.facts
    own = [plan for plan in plans if same_patient(facts.patient_id, plan.patient.id)]
    own = [plan for plan in own if plan.uid == facts.plan_uid] or own
    slots = [
        (plan, beam) for plan in own for beam in plan.beams if layer_order(log.outline, beam) is not None
    ]
    # Among many plans, those with the log's MU are tried first.
    likely = [(plan, beam) for plan, beam in slots if _mu_cost_mm(facts, beam) < _MM_PER_MU_SHARE / 100]
    found = [each for slot in likely if (each := _candidate(log, *slot))]
    if not any(each.is_same for each in found):
        found = [each for slot in slots if (each := _candidate(log, *slot))]
    return sorted(found, key=lambda each: each.cost_mm)


def _candidate(log: StoredLog, plan: Plan, beam: Beam) -> Candidate | None:
    facts, outline = log.facts, log.outline
    tried = [(*_distance(outline, beam, placement), placement) for placement in _placements(outline, beam)]
    if not tried:
        return None
    # The first is the whole beam.
    apart_mm, apart_deg, placement = min(tried, key=lambda t: t[0] + _STRETCH_MM * (t is not tried[0]))
    named_for_patient = bool(facts.patient_id and plan.patient.id) or is_named_for(facts.named_for, plan)
    if facts.plan_uid == plan.uid and facts.beam_number is not None:
        is_named = facts.beam_number == beam.number
    else:
        is_named = bool(beam.name) and facts.beam_name == beam.name
        is_named &= facts.plan_uid == plan.uid or (named_for_patient and facts.plan_uid is None)
    has_aperture = outline.expected.leaves_mm is not None or not beam.layers
    is_same = apart_mm <= _SAME_MM and (has_aperture or is_named)
    resembles = has_aperture and apart_deg <= _SAME_ANGLES_DEG and apart_mm <= _resembling_mm(outline)
    if not (is_same or resembles or is_named):
        return None
    cost_mm = apart_mm + min(_MM_PER_DEG * apart_deg, 1) + _mu_cost_mm(facts, beam)
    cost_mm += _OTHER_PATIENT_MM * (not named_for_patient) + _OTHER_BEAM_NAME_MM * (not is_named)
    logged = LoggedBeam(beam, (LogPart(log, placement),), tuple(_notes(facts, plan)))
    return Candidate(plan, logged, cost_mm, is_same)


def _notes(facts: LogFacts, plan: Plan) -> Iterator[str]:
    # A Dynalog's UID need not be the one that the planning system exports.
    if facts.plan_uid not in (None, plan.uid) and facts.format != "Dynalog":
        yield f"{facts.name} names another plan's UID, and was matched by its leaves and jaws"
    if (
        facts.named_for
        and not facts.patient_id
        and plan.patient.id
        and not is_named_for(facts.named_for, plan)
    ):
        yield "a log's name does not begin with this patient's ID, and it was matched by its leaves and jaws"


def _placements(log: BeamLog, beam: Beam) -> Iterator[Placement]:
    """As the whole beam and, for a log that was set to fewer MU, as the beam's start or its remainder."""
    set_to = log.facts.set_to
    if log.facts.meter == "gantry":
        if beam.is_arc and log.actual.gantry_deg is not None:
            sense = np.sign(beam.gantry_deg[-1] - beam.gantry_deg[0])
            # An arc that begins a little early has not gone nearly all the way round.
            yield Placement(float((sense * (log.actual.gantry_deg[0] - beam.gantry_deg[0]) + 1) % 360 - 1))
            yield Placement()
        return
    yield Placement(0.0, beam.meterset_mu / set_to if set_to else 1.0)
    if log.facts.meter == "mu" and set_to and set_to < beam.meterset_mu - _RESUMES_MU:
        yield Placement(beam.meterset_mu - set_to)
        yield Placement()


def _distance(outline: BeamLog, beam: Beam, placement: Placement) -> tuple[float, float]:
    """How far the log's aperture, in mm, and its angles lie from the beam's, on average."""
    rows = outline.beam_on if outline.beam_on.any() else slice(1)
    found = against_plan(outline.at(rows), beam, placement, with_slack=False)
    apart, apart_mm = found.plain, 0.0
    if apart.leaves_mm is not None and found.exposed is not None:
        apart_mm += float(np.abs(apart.leaves_mm).sum()) / max(2 * int(found.exposed.sum()), 1)
    apart_mm += sum(
        float(np.abs(mm).mean()) / 2 for mm in (apart.jaws_x_mm, apart.jaws_y_mm) if mm is not None
    )
    angles = (apart.gantry_deg, apart.collimator_deg)
    return apart_mm, sum(float(np.abs(deg).mean()) for deg in angles if deg is not None)


def _resembling_mm(outline: BeamLog) -> float:
    """Any two small fields are within a few mm of each other."""
    if (leaves_mm := outline.expected.leaves_mm) is None:
        return _RESEMBLES_MM
    widest_mm = float(np.diff(leaves_mm, axis=1).max(axis=(1, 2)).mean())
    return min(_RESEMBLES_MM, _RESEMBLES_SHARE_OF_GAP * widest_mm)


def _mu_cost_mm(facts: LogFacts, beam: Beam) -> float:
    if facts.meter != "mu" or not facts.set_to:
        return 0.0
    return min(_MM_PER_MU_SHARE * abs(facts.set_to / beam.meterset_mu - 1), 1.0)


def _may_resume(earlier: StoredLog, later: StoredLog, session: timedelta) -> bool:
    first, second = earlier.facts, later.facts
    if not (first.stopped or first.meter == "gantry" or _follows_in_file(first, second)):
        return False
    if any(getattr(first, name) != getattr(second, name) for name in ("format", "meter", "machine_name")):
        return False
    patients = (facts.named_for.partition("_")[0] for facts in (first, second))
    if not same_patient(first.patient_id, second.patient_id) or not same_patient(*patients):
        return False
    return not (first.started_at and second.started_at) or second.started_at - first.started_at <= session


def _follows_in_file(first: LogFacts, second: LogFacts) -> bool:
    """An Elekta linac may count each segment's MU from 0, which looks like the start of another beam."""
    return first.format == "TRF" and first.sources == second.sources and second.index == first.index + 1


def _resumed(earlier: Candidate, log: StoredLog) -> Candidate | None:
    """The candidate with this log as its next part, if it goes on from where the last one stopped."""
    logged, outline = earlier.logged, log.outline
    beam, stretch_mu = logged.beam, logged.stretch_mu
    if beam is None or stretch_mu is None or layer_order(outline, beam) is None:
        return None
    margin_mu, last = max(_RESUMES_MU, _RESUMES_SHARE * beam.meterset_mu), logged.parts[-1]
    if stretch_mu[1] >= beam.meterset_mu - margin_mu:
        return None
    placements = list(_placements(outline, beam))
    if _follows_in_file(logged.facts, log.facts) or (log.facts.set_to is None and log.facts.meter == "mu"):
        placements.append(Placement(stretch_mu[1]))
    for placement in placements:
        if abs(placement.stretch_mu(outline, beam)[0] - stretch_mu[1]) > margin_mu:
            continue
        apart_mm, _ = _distance(outline, beam, placement)
        if apart_mm <= _resembling_mm(outline) and (
            not log.facts.is_sampled or _stands_as(last.log.outline, outline)
        ):
            parts = (*logged.parts, LogPart(log, placement))
            return Candidate(
                earlier.plan, LoggedBeam(beam, parts, logged.notes), earlier.cost_mm, earlier.is_same
            )
    return None


def _stands_as(earlier: BeamLog, later: BeamLog) -> bool:
    """Whether the later log's beam comes on at the angles at which the earlier one ended."""
    first = int(later.beam_on.argmax())
    for name, track in earlier.expected.tracks().items():
        if name in ("gantry_deg", "collimator_deg") and (other := getattr(later.expected, name)) is not None:
            turns_deg = np.abs(turn_deg(other[[0, first]], track[-1]))
            if turns_deg.min() > _SAME_ANGLES_DEG:
                return False
    return True
