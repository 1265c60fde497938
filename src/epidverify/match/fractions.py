"""Sorting a course's files into treatment sessions, and recognising a beam behind a patient."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import PurePath
from typing import TypeVar

import numpy as np
from scipy.optimize import linear_sum_assignment

from epidverify.compare.transmission import transmission_of
from epidverify.core.errors import EpidVerifyError
from epidverify.core.image import StoredImage
from epidverify.core.log import StoredLog
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.formats.discovery import Inventory, Problem
from epidverify.match.belonging import patient_key
from epidverify.match.content import SPACING_MM, ContentSimilarity, Thumbnail, score
from epidverify.match.logs import LOG_KINDS

T = TypeVar("T")
# An image is shared out only to a beam that it is this like. The order of time is worth this much likeness.
_ALIKE, _IN_ORDER = 0.8, 0.002
File = StoredImage | Problem | StoredLog


@dataclass(eq=False)
class TreatmentSession:
    """One patient's files of one visit. Files without a time make a session for each folder.

    `problems` are the unusable files that may record a beam. A session of logs alone has no `patient`.
    """

    patient: str
    images: list[StoredImage] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    logs: list[StoredLog] = field(default_factory=list)

    @property
    def times(self) -> list[datetime]:
        """In order. The logs' count only where there is no image, as a linac's folder holds everyone's."""
        files: list[File] = [*self.images, *(each for each in self.problems if each.may_be_delivery)]
        own = [time for file in files if (time := _time_of(file))]
        return sorted(own or [time for log in self.logs if (time := _time_of(log))])

    def add(self, file: File) -> None:
        if isinstance(file, StoredImage):
            self.images.append(file)
        elif isinstance(file, Problem):
            self.problems.append(file)
        else:
            self.logs.append(file)


def in_sessions(files: Sequence[T], time_of: Callable[[T], datetime], session_hours: float) -> list[list[T]]:
    """In order of time. A pause of more than `session_hours` begins a new session, whatever the date."""
    sessions: list[list[T]] = []
    for file in sorted(files, key=time_of):
        if not sessions or time_of(file) - time_of(sessions[-1][-1]) > timedelta(hours=session_hours):
            sessions.append([])
        sessions[-1].append(file)
    return sessions


def sessions_of(inventory: Inventory, session_hours: float) -> list[TreatmentSession]:
    """In order of time, and those without one last. A log joins each patient's nearest session."""
    of_beams: list[File] = [*inventory.images, *(each for each in inventory.problems if each.may_be_delivery)]
    logs: list[File] = [*inventory.logs, *(each for each in inventory.problems if each.kind in LOG_KINDS)]
    by_patient = defaultdict(list)
    for file in of_beams:
        by_patient[_patient_of(file, inventory.plans)].append(file)
    sessions = {
        patient: list(_grouped(patient, files, session_hours)) for patient, files in by_patient.items()
    }
    alone = []
    for log in logs:
        near = [nearest for own in sessions.values() if (nearest := _nearest(log, own, session_hours))]
        for session in near:
            session.add(log)
        # Another patient's session must not swallow the only trace of this one's fraction.
        patient = _patient_of(log, inventory.plans)
        if not near or (patient and all(session.patient not in ("", patient) for session in near)):
            alone.append(log)
    found = [*(each for own in sessions.values() for each in own), *_grouped("", alone, session_hours)]
    return sorted(found, key=lambda session: (not session.times, session.times[:1]))


def _grouped(patient: str, files: Sequence[File], session_hours: float) -> Iterator[TreatmentSession]:
    dated, by_folder = [file for file in files if _time_of(file)], defaultdict(list)
    for file in (file for file in files if not _time_of(file)):
        by_folder[PurePath(_name_of(file)).parent].append(file)
    groups = in_sessions(dated, lambda file: _time_of(file) or datetime.min, session_hours)
    for group in (*groups, *(by_folder[folder] for folder in sorted(by_folder))):
        session = TreatmentSession(patient)
        for file in group:
            session.add(file)
        yield session


def _nearest(
    log: File, sessions: Sequence[TreatmentSession], session_hours: float
) -> TreatmentSession | None:
    """A log without a time goes with the one session whose images lie in its folder."""
    if (time := _time_of(log)) is None:
        folder = PurePath(_name_of(log)).parent
        beside = [s for s in sessions if any(PurePath(_name_of(i)).parent == folder for i in s.images)]
        return beside[0] if len(beside) == 1 else None
    apart = {session: min(abs(time - own) for own in session.times) for session in sessions if session.times}
    nearest = min(apart, key=apart.__getitem__, default=None)
    return nearest if nearest and apart[nearest] <= timedelta(hours=session_hours) else None


def _patient_of(file: File, plans: Sequence[Plan]) -> str:
    """A file that names no patient is of the plan that it references, or else of the only patient."""
    if isinstance(file, StoredImage):
        stated, plan_uid = file.acquisition.patient.id or None, file.acquisition.plan_uid
    else:
        facts = file if isinstance(file, Problem) else file.facts
        stated, plan_uid = facts.patient_id, facts.plan_uid
    if stated:
        return patient_key(stated)
    referenced = [plan for plan in plans if plan.uid == plan_uid]
    patients = {patient_key(plan.patient.id) for plan in referenced or plans}
    return patients.pop() if len(patients) == 1 else ""


def _time_of(file: File) -> datetime | None:
    if isinstance(file, StoredImage):
        return file.acquisition.taken_at
    return file.taken_at if isinstance(file, Problem) else file.facts.started_at


def _name_of(file: File) -> str:
    if isinstance(file, StoredImage):
        return file.acquisition.source.name
    return file.name if isinstance(file, Problem) else file.facts.name


class TransitSimilarity(ContentSimilarity):
    """The `similarity` for images through a patient, in which the level and its slow changes say nothing."""

    def __init__(self, predict: Callable[[Beam], Dose], measure: Callable[[StoredImage], Dose]) -> None:
        super().__init__(predict, measure, absolute=False)
        self._shared_out: dict[StoredImage, Beam] = {}

    def share_out(self, beams: Sequence[Beam], images: Sequence[StoredImage]) -> bool:
        """Give each beam one of as many images, if each then looks like its beam. Returns whether they do.

        Behind a patient, two arcs around one target can look too alike for one image alone to choose. The
        best sum of likenesses decides, and between equal sums the order of time.
        """
        if len(beams) != len(images) or not images:
            return False
        images = sorted(images, key=lambda image: _time_of(image) or datetime.min)
        try:
            scores = np.array([[self(beam, image) for beam in beams] for image in images])
        except EpidVerifyError:
            return False
        rows, columns = linear_sum_assignment(scores + _IN_ORDER * np.eye(len(beams)), maximize=True)
        if scores[rows, columns].min() < _ALIKE:
            return False
        self._shared_out |= {images[row]: beams[column] for row, column in zip(rows, columns, strict=True)}
        return True

    def together(self, beam: Beam, images: Sequence[StoredImage]) -> float:
        if any(self._shared_out.get(image, beam) is not beam for image in images):
            return 0.0
        return transit_likeness(*self._pair(beam, images))

    def shape(self, beam: Beam, images: Sequence[StoredImage]) -> float:
        return self.together(beam, images)


def transit_likeness(bare: Thumbnail, measured: Thumbnail) -> float:
    """1 if the image is the bare panel's behind some body, and 0 if the two are unrelated."""
    body = transmission_of(bare.values, measured.values, measured.known, SPACING_MM)
    return score(replace(bare, values=bare.values * body.share + body.scatter_gy), measured, absolute=False)
