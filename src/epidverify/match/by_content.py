"""Matching by what an image shows, where its header does not name the beam."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from statistics import median

from epidverify.core.errors import EpidVerifyError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam
from epidverify.match.by_header import unknown_number_note
from epidverify.match.content import ContentSimilarity
from epidverify.match.deliveries import MOST_PARTS, WHOLE_SIMILARITY, Parts, make_up
from epidverify.match.equal_apertures import Level, Ties, in_order, split_by_level
from epidverify.match.ledger import PAIR_IT, Claim, Ledger, Slot, name_of, same_quality, slots_of, time_of
from epidverify.match.result import Suspect
from epidverify.match.stops import stretches

Similarity = Callable[[Beam, StoredImage], float]
Scores = dict[Slot, float]

_RESEMBLES = 0.5
_CLOSE = 0.8


def _least_margin(best: float) -> float:
    """The worse the best fit, the larger the lead that means anything."""
    return max(0.02, 0.15 * (1 - best))


@dataclass(frozen=True)
class ContentMatcher:
    ledger: Ledger
    similarity: Similarity
    content: ContentSimilarity | None
    equal_in_order: bool
    session: timedelta

    def match(self, candidates: Mapping[StoredImage, Sequence[Slot]]) -> None:
        scores: dict[StoredImage, Scores] = {}
        for image in sorted(candidates, key=time_of):
            try:
                scores[image] = self._scores(image, candidates[image])
            except EpidVerifyError as error:
                cause = str(error).removeprefix(f"{name_of(image)}: ")
                self.ledger.reject(image, cause, "", candidates[image])
        ties: Ties = defaultdict(list)
        for parts, of_parts in self._with_parts_added(scores):
            if tied := self._choose(parts, of_parts):
                ties[tied].append(parts)
        if (
            self.equal_in_order
            and ties
            and self.content
            and (levels := self._clear_levels(self.content.level))
        ):
            ties = split_by_level(ties, self.content.level, median(levels))
        for tied, deliveries in ties.items():
            self._settle(tied, deliveries)
        self._doubt_look_alikes(scores)

    def recheck_shared_numbers(self) -> None:
        """If two images claim one beam and another has none, content may move one, but not to a pass."""
        for slot, claims in list(self.ledger.claims.items()):
            for claim in list(claims):
                bare = [other for other in slots_of([slot.plan]) if not self.ledger.claims.get(other)]
                bare = [other for other in bare if same_quality(claim.image, other.beam)]
                if len(claims) < 2 or claim.method != "header" or not bare:
                    continue
                try:
                    scores = self._scores(claim.image, [slot, *bare])
                except EpidVerifyError:
                    continue
                best = max(scores, key=scores.__getitem__)
                margin = _margin(scores, best)
                if best != slot and scores[best] >= _CLOSE and scores.get(slot, 1) < _CLOSE and margin >= 0.1:
                    cause = f"it references beam {slot.beam.number}, but looks like beam {best.beam.number}"
                    doubt = f"{name_of(claim.image)}: {cause}"
                    claims.remove(claim)
                    self.ledger.claims[best].append(
                        replace(claim, method="content", margin=margin, doubt=doubt)
                    )
                    self.ledger.suspect([slot], _soft_suspect(claim.image, cause))

    def _clear_levels(self, level: Level) -> list[float]:
        """The levels of the images whose shape alone named their beam."""
        return [
            level(slot.beam, [claim.image])
            for slot, claims in self.ledger.claims.items()
            for claim in claims
            if claim.margin and self.similarity(slot.beam, claim.image) >= WHOLE_SIMILARITY
        ]

    def _scores(self, image: StoredImage, slots: Sequence[Slot]) -> Scores:
        """A beam that cannot be predicted drops out. If all do, the cause is raised."""
        scores, failure = {}, ""
        for slot in slots:
            try:
                scores[slot] = self.similarity(slot.beam, image)
            except EpidVerifyError as error:
                failure = str(error)
        if not scores:
            raise EpidVerifyError(failure)
        return scores

    def _with_parts_added(self, scores: dict[StoredImage, Scores]) -> list[tuple[Parts, Scores]]:
        """Half a beam may look like no beam, so neighbours in time are tried together first."""
        left, found = list(scores), []
        while left:
            parts, of_parts = tuple(left[-1:]), scores[left[-1]]
            for count in range(2, min(len(left), MOST_PARTS) + 1):
                run = tuple(left[-count:])
                if self.content is None or all(
                    max(scores[part].values()) >= WHOLE_SIMILARITY for part in run
                ):
                    break
                shared = [slot for slot in of_parts if all(slot in scores[part] for part in run)]
                summed = {slot: self.content.together(slot.beam, run) for slot in shared}
                best = max(summed, key=summed.__getitem__, default=None)
                if best and make_up(best.beam, run, self.content, self.session):
                    parts, of_parts = run, summed
                    break
            found.append((parts, of_parts))
            del left[-len(parts) :]
        return found[::-1]

    def _choose(self, parts: Parts, scores: Scores) -> tuple[Slot, ...]:
        """Give the images to the beam that leads, or return the beams that tie."""
        best = max(scores, key=scores.__getitem__)
        if not scores[best] >= _RESEMBLES:
            if len(stopped := [slot for slot in scores if self._is_stop(slot, parts)]) == 1:
                self._claim(stopped[0], parts, 0.0, "it looks like a part of this beam")
                return ()
            reason = f"it looks like no planned beam (at best {scores[best]:.2f}, {best})"
            for part in parts:
                self.ledger.reject(part, reason, PAIR_IT, scores, blocks=False)
            return ()
        tied = tuple(slot for slot in scores if scores[best] - scores[slot] < _least_margin(scores[best]))
        at_angle = [slot for slot in tied if _ends_at_angle(slot.beam, parts[-1])]
        if len(tied) == 1:
            self._claim(best, parts, _margin(scores, best))
        elif len(at_angle) == 1:
            self._claim(at_angle[0], parts, 0.0, "its gantry angle chose among beams that look alike")
        else:
            return tied
        return ()

    def _is_stop(self, slot: Slot, parts: Parts) -> bool:
        """Whether the images show the beam's first stretch, or one that follows an earlier stop."""
        images = sorted((claim.image for claim in self.ledger.claims.get(slot, ())), key=time_of)
        before = [(image,) for image in images if time_of(image) < time_of(parts[0])]
        *_, own = stretches(slot.beam, [*before, parts], self.content)
        return own is not None

    def _settle(self, tied: tuple[Slot, ...], deliveries: list[Parts]) -> None:
        if self.equal_in_order and (shared := list(in_order(tied, deliveries))):
            for slot, parts in shared:
                self._claim(
                    slot, parts, 0.0, "among equal apertures, its level and order in time chose the beam"
                )
            return
        one_plan = len({slot.plan for slot in tied}) == 1
        remedy = PAIR_IT if one_plan else "give only the plan that was delivered"
        reason = f"it looks equally like {' and '.join(map(str, tied))}"
        for parts in deliveries:
            for part in parts:
                self.ledger.reject(part, reason, remedy, tied)

    def _claim(self, slot: Slot, parts: Parts, margin: float, how: str | None = None) -> None:
        for part in parts:
            note = f"{name_of(part)}: {how}" if how else unknown_number_note(part, slot)
            self.ledger.claims[slot].append(Claim(part, "content", margin, note))

    def _doubt_look_alikes(self, scores: dict[StoredImage, Scores]) -> None:
        """What seems a repeat of one beam may be a faulty repeat of another that is much like it."""
        for slot, claims in self.ledger.claims.items():
            for claim in claims if len(claims) > 1 else ():
                close = [other for other, score in scores.get(claim.image, {}).items() if score >= _CLOSE]
                cause = f"it was taken for a repeat of {slot}, but is also much like this beam"
                self.ledger.suspect(set(close) - {slot}, _soft_suspect(claim.image, cause))


def _soft_suspect(image: StoredImage, cause: str) -> Suspect:
    return Suspect(image.acquisition.source, cause, PAIR_IT, image.acquisition.taken_at, blocks=False)


def _margin(scores: Scores, best: Slot) -> float:
    return scores[best] - max((score for slot, score in scores.items() if slot != best), default=0.0)


def _ends_at_angle(beam: Beam, image: StoredImage) -> bool:
    angle_deg = image.acquisition.gantry_deg
    return angle_deg is not None and abs((angle_deg - beam.gantry_deg[-1] + 180) % 360 - 180) <= 1
