"""The running record of which image went to which beam, and of the files that cast doubt on a beam."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan
from epidverify.match.result import Method, Suspect, Unmatched

PAIR_IT = (
    "find out what it shows, and give its beam with --pairings; leave it out only if it is no delivery of "
    "this plan"
)


@dataclass(frozen=True)
class Slot:
    """A beam in its plan."""

    plan: Plan
    beam: Beam

    def __str__(self) -> str:
        return f"beam {self.beam.number} of {self.plan.source.name}"


@dataclass(frozen=True)
class Claim:
    """An image given to a beam."""

    image: StoredImage
    method: Method
    margin: float | None = None
    note: str | None = None
    doubt: str | None = None


class Ledger:
    def __init__(self) -> None:
        self.claims: dict[Slot, list[Claim]] = defaultdict(list)
        self.suspects: dict[Slot, list[Suspect]] = defaultdict(list)
        self.unmatched: list[Unmatched] = []

    def suspect(self, slots: Iterable[Slot], suspect: Suspect) -> None:
        for slot in slots:
            self.suspects[slot].append(suspect)

    def reject(
        self,
        image: StoredImage,
        cause: str,
        next_step: str,
        may_be: Iterable[Slot] = (),
        blocks: bool = True,
        is_of_beam: bool = False,
    ) -> None:
        facts = image.acquisition
        self.unmatched.append(Unmatched(image, cause, next_step))
        self.suspect(may_be, Suspect(facts.source, cause, next_step, facts.taken_at, blocks, is_of_beam))


def name_of(image: StoredImage) -> str:
    return image.acquisition.source.name


def time_of(image: StoredImage) -> datetime:
    """For sorting: an image with no time comes first."""
    return image.acquisition.taken_at or datetime.min


def slots_of(plans: Iterable[Plan]) -> list[Slot]:
    return [Slot(plan, beam) for plan in plans for beam in plan.beams]


def same_quality(image: StoredImage, beam: Beam) -> bool:
    quality = image.acquisition.quality
    return quality is None or quality.admits(beam.quality)
