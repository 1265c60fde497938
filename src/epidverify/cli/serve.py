"""The `serve`, `accounts`, `backup` and `restore` commands."""

import signal
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_data_path

from epidverify.cli.common import clear_errors
from epidverify.cli.output import say
from epidverify.core.errors import InputError

_PAGES, _DICOM = "Pages for other computers", "DICOM from other computers"
_BY = "the command line"
DEFAULT_DATA = user_data_path("epidverify", appauthor=False) / "clinic"
Data = Annotated[Path, typer.Option("--data", help="The service's data folder.")]
Name = Annotated[str, typer.Argument(help="The user name.")]

accounts = typer.Typer(no_args_is_help=True, help="Manage the service's accounts, whether or not it runs.")


class Role(StrEnum):
    VIEWER = "viewer"
    PHYSICIST = "physicist"
    ADMINISTRATOR = "administrator"


def serve(
    data: Data = DEFAULT_DATA,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The pages' port.")] = 8080,
    dicom_port: Annotated[int, typer.Option(min=0, max=65535, help="The DICOM receiver's port.")] = 11112,
    watch: Annotated[
        Path | None, typer.Option(help="The folder to watch (default: inbox, in --data).")
    ] = None,
    settle: Annotated[
        float, typer.Option(min=0, max=600, help="Seconds without a new file before a plan is analysed.")
    ] = 3.0,
    host: Annotated[
        str, typer.Option(help="The address to listen on.", rich_help_panel=_PAGES)
    ] = "127.0.0.1",
    name: Annotated[
        list[str] | None,
        typer.Option(help="This computer's name in browsers' addresses.", rich_help_panel=_PAGES),
    ] = None,
    tls_certificate: Annotated[Path | None, typer.Option(help="A PEM file.", rich_help_panel=_PAGES)] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key.", rich_help_panel=_PAGES)] = None,
    dicom_host: Annotated[
        str, typer.Option(help="The address to listen on.", rich_help_panel=_DICOM)
    ] = "127.0.0.1",
    allow_sender: Annotated[
        list[str] | None,
        typer.Option(help="ADDRESS or TITLE@ADDRESS. Repeat for more.", rich_help_panel=_DICOM),
    ] = None,
    dicom_unencrypted: Annotated[
        bool, typer.Option("--dicom-unencrypted", help="For senders that lack TLS.", rich_help_panel=_DICOM)
    ] = False,
) -> None:
    """Run the clinic service: receive plans and images, then review, approve and trend them in a browser."""
    from epidverify.clinic.logs import keep_logs_private
    from epidverify.clinic.receiver import TITLE
    from epidverify.clinic.service import Settings, running

    settings = Settings(
        data=data,
        host=host,
        port=port,
        names=name or (),
        certificate=tls_certificate,
        key=tls_key,
        dicom_host=dicom_host,
        dicom_port=dicom_port,
        dicom_unencrypted=dicom_unencrypted,
        senders=allow_sender or (),
        watch=watch,
        quiet_s=settle,
    )
    keep_logs_private()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), clear_errors(), running(settings) as service:
        keep_logs_private(service.store.folder.root / "service.log")
        say(f"Data folder:    {service.store.folder.root}")
        say(f"Watched folder: {service.watched}")
        say(f"DICOM:          {TITLE} on {dicom_host} port {service.dicom_port}")
        if service.setup_url:
            say(f"First account:  {service.setup_url}", "bold")
        say(f"Pages:          {service.url}")
        say("Press Ctrl+C to stop.")
        service.serve_pages()


def backup(
    archive: Annotated[Path, typer.Argument(help="The zip file to write.")], data: Data = DEFAULT_DATA
) -> None:
    """Copy the service's database, files, results and machines into one archive. It may be running."""
    from epidverify.clinic.backup import back_up

    with clear_errors():
        contents = back_up(data, archive)
        say(f"Wrote {archive}, with {contents.files} received files. It holds patient data, unencrypted.")
        _check_none_lost(contents.lost)


def restore(
    archive: Annotated[Path, typer.Argument(help="What `backup` wrote.")], data: Data = DEFAULT_DATA
) -> None:
    """Make a new data folder from a backup."""
    from epidverify.clinic import backup

    with clear_errors():
        contents = backup.restore(archive, data)
        say(f"Restored {data}, with {contents.files} received files. Send again what came after the backup.")
        _check_none_lost(contents.lost)


def _check_none_lost(numbers: tuple[int, ...]) -> None:
    if numbers:
        listed = ", ".join(map(str, numbers))
        raise InputError(f"these files had been lost or changed on disk, so send them again: {listed}")


def _new_password() -> str:
    """Never an argument, which other users of the computer can see."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))


@accounts.command("add")
def add_account(name: Name, role: Annotated[Role, typer.Option()], data: Data = DEFAULT_DATA) -> None:
    """Add an account. The password is asked for, or read from standard input."""
    from epidverify.clinic.accounts import add_account
    from epidverify.clinic.store import Store

    with clear_errors(), Store(data) as store:
        add_account(store, name, _new_password(), role.value, _BY)
    say(f"Added {name} to {data}.")


@accounts.command("change")
def change_account(
    name: Name,
    password: Annotated[bool, typer.Option("--password", help="Ask for a new password.")] = False,
    role: Annotated[Role | None, typer.Option()] = None,
    enabled: Annotated[bool | None, typer.Option("--enable/--disable")] = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Change an account, and end its sessions."""
    from epidverify.clinic.accounts import change_account
    from epidverify.clinic.store import Store

    with clear_errors(), Store(data, create=False) as store:
        change_account(
            store, name, _BY, _new_password() if password else None, role.value if role else None, enabled
        )
    say(f"Changed {name}, and ended its sessions.")


@accounts.command("list")
def list_accounts(data: Data = DEFAULT_DATA) -> None:
    """List the accounts."""
    from epidverify.clinic.queries import accounts
    from epidverify.clinic.store import Store

    with clear_errors(), Store(data, create=False) as store, store.reading() as session:
        for account in accounts(session):
            say(f"{account.name}: {account.role}" + ("" if account.enabled else ", disabled"))
