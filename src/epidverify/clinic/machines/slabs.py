"""Images of slabs that come by the ways of a patient's files. They wait for a commissioning, in no case."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import NotFound
from epidverify.clinic.machines.installed import InstalledMachine
from epidverify.clinic.store.case_files import UNPLACED
from epidverify.clinic.store.database import count
from epidverify.clinic.store.folder import DataFolder, flush_all
from epidverify.clinic.store.tables import Case, File
from epidverify.commission.slabs.plan import SLAB_PATIENT, names_slabs
from epidverify.core.criteria import Criteria
from epidverify.match.belonging import patient_key
from epidverify.match.fractions import in_sessions

SLABS = "slabs"
_KEPT = "it is of the slab plan: commission it under Machines"
_MOST_FILES = 300


@dataclass(frozen=True)
class SlabDelivery:
    """One session's images on one linac, and the plan that they are of, once it has come."""

    images: Sequence[File]
    plan: File | None


def keep_apart_if_of_slabs(session: Session, file: File) -> None:
    """The slab plan is known by its patient or, under another, by the names of all its beams."""
    # A patient's plan stays one, under whatever name an image of it comes.
    if file.kind not in ("plan", "image") or count(session, Case, Case.plan_uid == file.plan_uid):
        return
    names = [beam["name"] for beam in file.facts.get("beams", ())]
    same_plan = select(File).where(File.plan_uid == file.plan_uid, File.id != file.id)
    if (
        file.patient_key == patient_key(SLAB_PATIENT.id)
        or (file.is_plan and names and all(map(names_slabs, names)))
        or (file.plan_uid and session.scalar(same_plan.filter_by(kind=SLABS).limit(1)))
    ):
        came_first = session.scalars(same_plan.where(UNPLACED, File.kind == "image")) if file.plan_uid else ()
        for each in (file, *came_first):
            each.facts, each.problem = each.facts | {"was": each.kind}, each.problem or _KEPT
            each.kind = SLABS


def slab_deliveries(session: Session) -> list[SlabDelivery]:
    """The latest first."""
    query = select(File).filter_by(placed_case_id=None, aside="", kind=SLABS).order_by(File.id.desc())
    files, groups = session.scalars(query.limit(_MOST_FILES)).all(), defaultdict(list)
    plans = [file for file in files if file.facts["was"] == "plan" and file.problem == _KEPT]
    for file in (file for file in files if file.facts["was"] == "image"):
        groups[file.plan_uid, file.patient_key, *file.linacs].append(file)
    deliveries = [
        SlabDelivery(images, _plan_of(images[0], plans))
        for group in groups.values()
        for images in in_sessions(group, lambda file: file.moment, Criteria().session_hours)
    ]
    return sorted(deliveries, key=lambda delivery: delivery.images[0].moment, reverse=True)


def fitted_images(machines: Sequence[InstalledMachine]) -> set[str]:
    """The hashes of the images that a slab fit in use rests on."""
    models = [model for each in machines if each.machine for model in each.machine.qualities.values()]
    fits = [fit for model in models for fit in model.slab_fits or () if model.holds(fit)]
    return {sha256 for fit in fits for sha256 in fit.input_sha256}


def _plan_of(image: File, plans: Sequence[File]) -> File | None:
    """An image that references no plan takes the latest for its linac, or else the latest."""
    fitting = [plan for plan in plans if image.plan_uid in ("", plan.plan_uid)]
    return max(fitting, key=lambda plan: plan.linacs == image.linacs, default=None)


def copy_delivery(session: Session, folder: DataFolder, image_id: int, target: Path) -> int:
    """Put the delivery that has this image into the folder `target`, and return the count of its files."""
    for delivery in slab_deliveries(session):
        if image_id in [image.id for image in delivery.images]:
            files = [*delivery.images, *filter(None, [delivery.plan])]
            for file in files:
                shutil.copyfile(folder.file(file.sha256), target / f"file-{file.id}.dcm")
            flush_all(target)
            return len(files)
    raise NotFound(f"file {image_id} is no image of slabs")
