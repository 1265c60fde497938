"""Filling a new data folder with the demo's machine and deliveries."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import select

from epidverify.clinic.analysis.analyst import Analyst
from epidverify.clinic.intake.files import Origin, take_path
from epidverify.clinic.review.treatment import NewStage, set_stage
from epidverify.clinic.store.database import Store, disk_errors_as
from epidverify.clinic.store.tables import File
from epidverify.core.errors import InputError
from epidverify.formats.files import list_files


def check_is_new(data: Path) -> None:
    """Nothing can be taken out of a clinic's records, so samples never go into them."""
    with disk_errors_as(f"{data}: cannot be used"):
        if data.exists() and any(data.iterdir()):
            raise InputError(f"{data}: it is not empty: name a new folder for the sample cases")


def fill(data: Path, machine: Path, folders: Sequence[Path], courses: Sequence[Path] = ()) -> None:
    """The images in `folders` are checks before treatment, and those in `courses` are fractions."""
    check_is_new(data)
    with Store(data) as store, disk_errors_as(f"{data}: cannot be written"):
        shutil.copytree(machine, store.folder.machines / "demo")
        _take(store, folders)
        for course in courses:
            received = _take(store, [course])
            with store.reading() as session:
                files = session.scalars(select(File).where(File.id.in_(received))).all()
            start = min(file.moment for file in files)
            for plan in (file.placed_case_id for file in files if file.is_plan and file.placed_case_id):
                set_stage(store, plan, NewStage(stage="under_treatment", treated_from=start), "")
        Analyst(store).drain()


def _take(store: Store, folders: Sequence[Path]) -> list[int | None]:
    origin = Origin("the demo")
    return [
        each.file_id for path in list_files(folders) for each in take_path(store, path, path.name, origin)
    ]
