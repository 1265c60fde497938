"""What matching returns."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from epidverify.core.image import StoredImage
from epidverify.core.plan import Beam, Plan

Method = Literal["header", "content", "user"]


@dataclass(frozen=True, eq=False)
class BeamImages:
    """The images of one delivery of a beam, oldest first.

    `positions` has one entry for each place of the panel, and that entry has several images where the
    beam was interrupted. `match.join.dose_of` makes one dose of them.
    """

    positions: tuple[tuple[StoredImage, ...], ...]

    @property
    def images(self) -> tuple[StoredImage, ...]:
        return tuple(image for parts in self.positions for image in parts)

    @property
    def taken_at(self) -> datetime | None:
        return self.images[-1].acquisition.taken_at


@dataclass(frozen=True, eq=False)
class BeamMatch:
    """Either `latest` is the delivery to judge, or `reason` says why the beam cannot be evaluated.

    `doubts` must keep the beam from passing; `notes` are only to be shown. `repeats` holds every delivery,
    oldest first and one panel position each, even where there is a reason. `margin` is the lead in
    similarity over the next best beam, for a match by content.
    """

    beam: Beam
    latest: BeamImages | None = None
    reason: str | None = None
    earlier: tuple[BeamImages, ...] = ()
    repeats: tuple[BeamImages, ...] = ()
    method: Method | None = None
    margin: float | None = None
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()

    @property
    def images(self) -> tuple[StoredImage, ...]:
        return self.latest.images if self.latest else ()


@dataclass(frozen=True, eq=False)
class PlanMatch:
    """`beams` follows `plan.beams`."""

    plan: Plan
    beams: tuple[BeamMatch, ...]


@dataclass(frozen=True, eq=False)
class Unmatched:
    image: StoredImage
    reason: str


@dataclass(frozen=True, eq=False)
class Matching:
    plans: tuple[PlanMatch, ...]
    unmatched: tuple[Unmatched, ...]
