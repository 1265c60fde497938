"""What matching returns."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from epidverify.core.checks import Check
from epidverify.core.image import StoredImage
from epidverify.core.log import StoredLog
from epidverify.core.plan import Beam, Plan
from epidverify.core.source import SourceFile
from epidverify.match.logged import LoggedBeam

Method = Literal["header", "content", "user"]
# The readings of the meterset at which a part of a beam began and ended.
Stretch = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Delivery:
    """One giving of one beam: its images, oldest first, and its logs.

    `positions` has one entry for each place of the panel, and that entry has several images where the
    beam was interrupted. `match.join.dose_of` makes one dose of them. `stretch_mu` is the part of the beam
    that an earlier delivery without MU seems to show. It is still to be judged as that part.
    `without_edge` leaves out the dose near the panel's edge. `logs` are known to be of these very images.
    """

    positions: tuple[tuple[StoredImage, ...], ...]
    stretch_mu: Stretch | None = None
    without_edge: bool = False
    logs: tuple[LoggedBeam, ...] = ()

    def as_logged(self) -> Beam | None:
        """The beam as its log recorded it: the true angles, MU, jaws and leaves. May raise InputError.

        None without a log that follows the motion, or where several givings were joined.
        """
        return self.logs[0].as_delivered() if self.logs and len(self.positions) == 1 else None

    @property
    def images(self) -> tuple[StoredImage, ...]:
        return tuple(image for parts in self.positions for image in parts)

    @property
    def taken_at(self) -> datetime | None:
        return self.images[-1].acquisition.taken_at


@dataclass(frozen=True)
class Suspect:
    """A file not given to a beam that it may record. If it is the later, it `blocks` or is a doubt.

    `is_of_beam` if its header or the user names this very beam. Without `next_step`, `cause` ends in one.
    """

    source: SourceFile
    cause: str
    next_step: str
    taken_at: datetime | None
    blocks: bool
    is_of_beam: bool = False

    @property
    def name(self) -> str:
        return self.source.name


@dataclass(frozen=True, eq=False)
class BeamMatch:
    """A beam's deliveries, and the checks that matching made of them.

    Without a `latest` delivery, one of `checks` says why. `notes` are only to be shown. `repeats` holds every
    delivery, oldest first and one panel position each, even without a `latest`. `margin` is the lead in
    similarity over the next best beam, for a match by content. `later_files` may be later deliveries.
    `other_logs` are of this beam, but are not known to be of any of its images.
    """

    beam: Beam
    latest: Delivery | None = None
    checks: tuple[Check, ...] = ()
    earlier: tuple[Delivery, ...] = ()
    repeats: tuple[Delivery, ...] = ()
    method: Method | None = None
    margin: float | None = None
    notes: tuple[str, ...] = ()
    later_files: tuple[Suspect, ...] = ()
    other_logs: tuple[LoggedBeam, ...] = ()

    @property
    def reason(self) -> str | None:
        """Why there is no delivery to judge."""
        return None if self.latest else self.checks[0].reason

    @property
    def doubts(self) -> tuple[str, ...]:
        """What keeps the beam from passing, however good its image."""
        return tuple(check.reason for check in self.checks if check.is_objection)

    @property
    def images(self) -> tuple[StoredImage, ...]:
        return self.latest.images if self.latest else ()


@dataclass(frozen=True)
class UnusedInput:
    """A file that served no beam."""

    name: str
    reason: str


@dataclass(frozen=True, eq=False)
class PlanMatch:
    """All that a plan's result needs of the files. `beams` follows `plan.beams`.

    `extra_images` may be of this plan, yet are of none of its beams. So may `extra_logs`.
    """

    plan: Plan
    beams: tuple[BeamMatch, ...]
    unused: tuple[UnusedInput, ...] = ()
    extra_images: tuple[UnusedInput, ...] = ()
    extra_logs: tuple[UnusedInput, ...] = ()


@dataclass(frozen=True, eq=False)
class Unmatched:
    image: StoredImage
    cause: str
    next_step: str = ""

    @property
    def reason(self) -> str:
        return f"{self.cause}: {self.next_step}" if self.next_step else self.cause


@dataclass(frozen=True, eq=False)
class Matching:
    plans: tuple[PlanMatch, ...]
    unmatched: tuple[Unmatched, ...]
    unmatched_logs: tuple[tuple[StoredLog, str], ...] = ()

    def beams_by_image(self) -> dict[StoredImage, tuple[Plan, Beam]]:
        """Every matched image's beam, whether or not it is of the latest delivery."""
        return {
            image: (each.plan, match.beam)
            for each in self.plans
            for match in each.beams
            for delivery in match.repeats
            for image in delivery.images
        }
