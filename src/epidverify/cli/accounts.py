"""The `accounts` commands."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from epidverify.cli.common import clear_errors
from epidverify.cli.output import say
from epidverify.cli.serve import DEFAULT_DATA, Data

_BY = "the command line"
Name = Annotated[str, typer.Argument(help="The user name.")]

accounts = typer.Typer(no_args_is_help=True, help="Manage the service's accounts, whether or not it runs.")


class Role(StrEnum):
    VIEWER = "viewer"
    PHYSICIST = "physicist"
    ADMINISTRATOR = "administrator"


def _new_password() -> str:
    """Never an argument, which other users of the computer can see."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))


@accounts.command("add")
def add_account(name: Name, role: Annotated[Role, typer.Option()], data: Data = DEFAULT_DATA) -> None:
    """Add an account. The password is asked for, or read from standard input."""
    from epidverify.clinic.accounts.users import add_account
    from epidverify.clinic.store.database import Store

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
    from epidverify.clinic.accounts.users import change_account
    from epidverify.clinic.store.database import Store

    with clear_errors(), Store(data, create=False) as store:
        change_account(
            store, name, _BY, _new_password() if password else None, role.value if role else None, enabled
        )
    say(f"Changed {name}, and ended its sessions.")


@accounts.command("list")
def list_accounts(data: Data = DEFAULT_DATA) -> None:
    """List the accounts."""
    from epidverify.clinic.accounts.users import all_accounts
    from epidverify.clinic.store.database import Store

    with clear_errors(), Store(data, create=False) as store, store.reading() as session:
        for account in all_accounts(session):
            say(f"{account.name}: {account.role}" + ("" if account.enabled else ", disabled"))
