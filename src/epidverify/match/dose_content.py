"""Which beam a dose file looks like, and whether it is near enough to the beam that it is said to be of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from epidverify.core.errors import EpidVerifyError
from epidverify.core.plan import Beam
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings
from epidverify.match.dose_likeness import ExpectedReadings, Likeness

# A leaf gap that is 1 mm off changes the level of a sliding window more than its shape.
_RESEMBLES, _SAME_SHAPE, CLOSE = 0.8, 0.85, 0.9
# Further off than this, a dose is not its beam's, whoever says so.
_LEAST_SHAPE, _MOST_LEVEL = 0.6, 1.5
# The runner-up must differ from the prediction by this many times as much, and by this much more.
_LEAD_TIMES, _LEAD = 1.5, 0.02
_BY_TABLE = "name its beam in a table"


@dataclass(frozen=True, eq=False)
class Recipient:
    """A beam that wants a dose. `predict` gives its prediction in the gantry frame, well beyond the field.

    `plan_names` and `images` are what a table may call it by.
    """

    title: str
    plan_uid: str
    plan_names: tuple[str, ...]
    patient_id: str
    beam: Beam
    images: tuple[str, ...]
    predict: Callable[[], Dose]

    @property
    def key(self) -> tuple[str, int, str, float]:
        """The same for the repeats of one beam."""
        return self.plan_uid, self.beam.number, self.beam.name, self.beam.meterset_mu

    @cached_property
    def expected(self) -> ExpectedReadings | None:
        """None for a beam that the machine cannot predict."""
        try:
            return ExpectedReadings(self.predict())
        except EpidVerifyError:
            return None

    def likeness(self, probe: Readings) -> Likeness:
        return self.expected.likeness(probe) if self.expected else Likeness()


class NotPairedError(Exception):
    def __init__(self, reason: str, meant_for: Sequence[Recipient] = ()) -> None:
        self.reason, self.meant_for = reason, tuple(meant_for)


def leads(best: float, runner_up: float) -> bool:
    return 1 - runner_up >= _LEAD_TIMES * (1 - best) + _LEAD


def by_content(probe: Readings, recipients: Sequence[Recipient]) -> tuple[list[Recipient], float]:
    beams = {each.key: each for each in recipients}.values()
    found = {each: each.likeness(probe) for each in beams}
    best, *others = sorted(found, key=lambda each: -found[each].score)
    score, runner_up = found[best].score, found[others[0]].score if others else 0.0
    if score < _RESEMBLES or found[best].shape < _SAME_SHAPE:
        raise _unlike(probe, found)
    if not leads(score, runner_up):
        scores = f"{best.title} ({score:.3f}) and {others[0].title} ({runner_up:.3f})"
        tied = {each.key for each in found if not leads(score, found[each].score)}
        raise NotPairedError(
            f"it looks like both {scores}: {_BY_TABLE}", [r for r in recipients if r.key in tied]
        )
    return [each for each in recipients if each.key == best.key], score - runner_up


def _unlike(probe: Readings, found: Mapping[Recipient, Likeness]) -> NotPairedError:
    shaped = max(found, key=lambda each: found[each].shape)
    if found[shaped].shape >= _SAME_SHAPE:
        return _other_level(found[shaped], shaped)
    for each in found:
        if each.expected and (mirror := each.expected.better_mirrored(probe)) and mirror[1] >= _RESEMBLES:
            return _mirrored(mirror[0], each)
    best = max(likeness.score for likeness in found.values())
    return NotPairedError(
        f"it looks like no beam's dose (likeness {best:.2f} at best): check that "
        "it is of one beam, centred on the isocentre, at gantry and couch 0° with the planned collimator"
    )


def _other_level(likeness: Likeness, recipient: Recipient) -> NotPairedError:
    return NotPairedError(
        f"it has the shape of {recipient.title}, but {likeness.level:.3g} times its dose: "
        "it must be for one fraction, with the planned MU, and in the unit that it states",
        [recipient],
    )


def _mirrored(how: str, recipient: Recipient) -> NotPairedError:
    return NotPairedError(f"it fits {recipient.title} only when {how}: check its orientation", [recipient])


def checked_score(probe: Readings, recipient: Recipient) -> float:
    if recipient.expected is None:
        raise NotPairedError(
            f"the machine cannot predict {recipient.title}, to check that it is of it", [recipient]
        )
    likeness = recipient.likeness(probe)
    if (mirror := recipient.expected.better_mirrored(probe)) and mirror[1] >= _LEAST_SHAPE:
        raise _mirrored(mirror[0], recipient)
    if likeness.shape < _LEAST_SHAPE:
        raise NotPairedError(
            f"it does not look like the dose of {recipient.title} (likeness {likeness.shape:.2f}): check "
            "its beam, its angles and its isocentre",
            [recipient],
        )
    if not 1 / _MOST_LEVEL <= likeness.level <= _MOST_LEVEL:
        raise _other_level(likeness, recipient)
    return likeness.score
