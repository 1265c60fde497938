"""Filling a new data folder with the demo's machine and deliveries."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from epidverify.clinic.analysis.analyst import Analyst
from epidverify.clinic.intake.files import Origin, take_path
from epidverify.clinic.store.database import Store, disk_errors_as
from epidverify.core.errors import InputError
from epidverify.formats.files import list_files


def check_is_new(data: Path) -> None:
    """Nothing can be taken out of a clinic's records, so samples never go into them."""
    with disk_errors_as(f"{data}: cannot be used"):
        if data.exists() and any(data.iterdir()):
            raise InputError(f"{data}: it is not empty: name a new folder for the sample cases")


def fill(data: Path, machine: Path, folders: Sequence[Path]) -> None:
    check_is_new(data)
    with Store(data) as store, disk_errors_as(f"{data}: cannot be written"):
        shutil.copytree(machine, store.folder.machines / "demo")
        for path in list_files(folders):
            list(take_path(store, path, path.name, Origin("the demo")))
        Analyst(store).drain()
