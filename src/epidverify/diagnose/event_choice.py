"""Whether an event, and not a setting, is what went wrong.

A stop can look much like a narrow gap, and a stuck leaf like one that is slightly off. Such a finding may
be within its tolerance, so it stands only if no event is the better account.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from epidverify.diagnose.causes import INCOMPLETE, OUTPUT, Cause
from epidverify.diagnose.events import Event, starting_place_mm
from epidverify.diagnose.scene import Scene
from epidverify.diagnose.selection import SIGMAS, Evidence, Explanation, noise_variance
from epidverify.diagnose.trial import Trial

# Events are tried at many moments and places, and any one sends the beam to review.
EVENT_GAIN = 4.5**2
# A linear fit falls short of a large change of a setting, so at first an event must beat it by this factor.
_CLEAR_LEAD = 1.5
_LARGE_LOSS_PERCENT = 10.0


def clear_event(scene: Scene, candidates: Sequence[Event], evidence: Evidence) -> Event | None:
    """An event that explains far more than any single setting does."""
    if (best := _best(candidates)) is None:
        return None
    rival, strength = max(evidence.strengths([]).items(), key=lambda item: item[1])
    if best.stuck_mm and rival.kind == "jaw":
        # A jaw that hides the outermost leaf does what that leaf would do by staying shut.
        return None
    clearer = _clearer(scene, best, evidence)
    return (
        best if best.gain * clearer > max(EVENT_GAIN, _CLEAR_LEAD * strength * clearer + SIGMAS**2) else None
    )


def behind_findings(
    scene: Scene, candidates: Sequence[Event], found: Explanation, trial: Trial, evidence: Evidence
) -> Event | None:
    """An event that the measurement still calls for once the settings found have done their best."""
    if not found.released:
        return None
    missing = [each for each in candidates if not each.stuck_mm and each.gain > 0]
    # After a large loss of output, effects about the plan no longer apply: the doses themselves decide.
    lost = _best(missing) if trial.values.get(OUTPUT, 0) < -_LARGE_LOSS_PERCENT else None
    if lost and Trial.of(scene, {lost.cause: lost.value}).misfit < trial.misfit / 2:
        return lost
    missing = [replace(e, gain=evidence.gain(e.effect, found.released, evidence.noise)) for e in missing]
    best = _best([*missing, *_stuck_instead(scene, candidates, found, trial, evidence)])
    return best if best and best.gain * _clearer(scene, best, evidence) > SIGMAS**2 else None


def _stuck_instead(
    scene: Scene, candidates: Sequence[Event], found: Explanation, trial: Trial, evidence: Evidence
) -> Iterator[Event]:
    """The likeliest stuck leaf so far, and the first leaf that was found, held where it started."""
    places_mm: set[tuple[Cause, float]] = set()
    if stuck := _best([each for each in candidates if each.stuck_mm and each.gain > 0]):
        places_mm.add((stuck.cause, stuck.value))
    leaf = next((cause for cause in found.released if cause.kind == "leaf"), None)
    if leaf and (start_mm := starting_place_mm(scene.beam, leaf)) is not None:
        places_mm.add((leaf, start_mm))
    for leaf, place_mm in places_mm:
        others = {c: v for c, v in trial.values.items() if not (c.is_of_one_pair and c.index == leaf.index)}
        effect = trial.difference - Trial.of(scene, others, {leaf: place_mm}).difference
        yield Event(leaf, place_mm, evidence.gain(effect, found.released, evidence.one_leaf_noise), effect)


def _best(events: Sequence[Event]) -> Event | None:
    # A dropped last segment is also a stop, and the segment is the plainer account.
    return max(events, key=lambda each: each.gain * (0.98 if each.cause == INCOMPLETE else 1), default=None)


def _clearer(scene: Scene, event: Event, evidence: Evidence) -> float:
    """A large event passes for noise until it is taken out."""
    return max(1, evidence.noise / noise_variance(scene, evidence.regression.unexplained(event.effect)))
