"""Which of several reports of one plan stands in a folder: that of the latest delivery."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, NaiveDatetime

from epidverify.core.criteria import Verdict


class _Image(BaseModel):
    file: str
    sha256: str
    taken_at: NaiveDatetime | None
    is_of_beam: bool = True


class _Beam(BaseModel):
    number: int
    verdict: Verdict
    images: tuple[_Image, ...] = ()
    earlier_images: tuple[_Image, ...] = ()
    unjudged_images: tuple[_Image, ...] = ()

    @property
    def latest_images(self) -> tuple[_Image, ...]:
        return *self.images, *self.unjudged_images


class _Plan(BaseModel):
    file: str
    sha256: str
    uid: str


class Outline(BaseModel):
    """The few fields of a result that place its report. They are the same in every format version."""

    verdict: Verdict
    plan: _Plan
    beams: tuple[_Beam, ...] = ()

    @property
    def images(self) -> list[_Image]:
        return [image for beam in self.beams for image in (*beam.latest_images, *beam.earlier_images)]

    @property
    def delivered_at(self) -> datetime:
        return _latest(self.images) or datetime.min

    def images_later_than(self, other: "Outline") -> list[_Image]:
        """Those that the other never saw, and that were taken after its delivery of the same beam."""
        seen = {image.sha256 for image in other.images}
        times = {beam.number: _latest(beam.latest_images) for beam in other.beams}
        return [
            image
            for beam in self.beams
            if (time := times.get(beam.number))
            for image in beam.latest_images
            if image.taken_at and image.taken_at > time and image.sha256 not in seen
        ]


@dataclass(frozen=True)
class Report:
    """A report's JSON file, which is dated at the start of its run."""

    file: Path
    began_ns: int
    outline: Outline

    @classmethod
    def read(cls, file: Path) -> "Report | None":
        """None for what does not read as a result, which is the user's own file."""
        try:
            return cls(file, file.stat().st_mtime_ns, Outline.model_validate_json(file.read_bytes()))
        except (OSError, ValueError):
            return None


def standing(own: Report, others: Iterable[Report]) -> Report:
    """The report that is to stand once `own` has been written."""
    ahead = [other for other in others if _stands_over(other, own)]
    first = max(ahead, key=lambda each: (each.outline.delivered_at, each.began_ns), default=own)
    return standing(first, [other for other in ahead if other is not first]) if ahead else own


def _stands_over(one: Report, other: Report) -> bool:
    """The later delivery stands. Where the images do not tell which that is, the later run does."""
    ahead, behind = _later_images(one, other), _later_images(other, one)
    if ahead and behind:
        # Each has the latest delivery of some beam.
        if one.outline.verdict != other.outline.verdict:
            return one.outline.verdict == Verdict.worst([one.outline.verdict, other.outline.verdict])
        return one.outline.delivered_at > other.outline.delivered_at
    if ahead:
        return not _pass_is_in_doubt(one, other)
    if behind:
        return _pass_is_in_doubt(other, one)
    return one.began_ns > other.began_ns


def _later_images(report: Report, other: Report) -> list[_Image]:
    """Without the files that only may have been deliveries, and that a later run has settled.

    That run has the image of the same moment, or read the same plan file after the doubtful one was removed.
    """
    images = report.outline.images_later_than(other.outline)
    if other.began_ns < report.began_ns:
        return images
    times = {image.taken_at for image in other.outline.images}
    same_place = report.outline.plan.file == other.outline.plan.file
    return [
        image
        for image in images
        if image.is_of_beam or not (image.taken_at in times or (same_place and _is_gone(image)))
    ]


def _is_gone(image: _Image) -> bool:
    return not os.path.exists(image.file)  # noqa: PTH110  (never raises)


def _pass_is_in_doubt(report: Report, other: Report) -> bool:
    """Whether a later run knows better than a pass, though the deliveries that it judged are older.

    It may have met a damaged image of a still later delivery, or a changed plan, or the pass's images
    may have been withdrawn.
    """
    passed, later = report.outline, other.outline
    if passed.verdict != Verdict.PASS or later.verdict == Verdict.PASS or other.began_ns < report.began_ns:
        return False
    read_again = {image.file for image in later.images}
    return (
        Verdict.NOT_EVALUATED in (later.verdict, *(beam.verdict for beam in later.beams))
        or later.plan.sha256 != passed.plan.sha256
        or any(image.file in read_again or _is_gone(image) for image in passed.images_later_than(later))
    )


def _latest(images: Iterable[_Image]) -> datetime | None:
    return max((image.taken_at for image in images if image.taken_at), default=None)
