"""The `backup` and `restore` commands."""

from pathlib import Path
from typing import Annotated

import typer

from epidverify.cli.common import clear_errors
from epidverify.cli.output import say
from epidverify.cli.serve import DEFAULT_DATA, Data
from epidverify.core.errors import InputError


def backup(
    archive: Annotated[Path, typer.Argument(help="The zip file to write.")], data: Data = DEFAULT_DATA
) -> None:
    """Copy the service's database, files, results and machines into one archive. It may be running."""
    from epidverify.clinic.store.backup import back_up

    with clear_errors():
        contents = back_up(data, archive)
        say(f"Wrote {archive}, with {contents.files} received files. It holds patient data, unencrypted.")
        _check_none_lost(contents.lost)


def restore(
    archive: Annotated[Path, typer.Argument(help="What `backup` wrote.")], data: Data = DEFAULT_DATA
) -> None:
    """Make a new data folder from a backup."""
    from epidverify.clinic.store import backup

    with clear_errors():
        contents = backup.restore(archive, data)
        say(f"Restored {data}, with {contents.files} received files. Send again what came after the backup.")
        _check_none_lost(contents.lost)


def _check_none_lost(numbers: tuple[int, ...]) -> None:
    if numbers:
        listed = ", ".join(map(str, numbers))
        raise InputError(f"these files had been lost or changed on disk, so send them again: {listed}")
