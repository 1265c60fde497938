"""The API for logging in, accounts and the log."""

import secrets
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from epidverify.clinic.accounts import sessions, users
from epidverify.clinic.accounts.sessions import User
from epidverify.clinic.accounts.users import Role
from epidverify.clinic.errors import NotAllowed
from epidverify.clinic.review import listings
from epidverify.clinic.web.gate import COOKIE, Administrator, Seen, TheStore, View, Who
from epidverify.clinic.web.schemas import AccountRow, Listed, LogRow
from epidverify.core.criteria import Record

router = APIRouter()


class Credentials(Record):
    name: str
    password: str


class FirstAccount(Credentials):
    code: str


class NewAccount(Credentials):
    role: Role


class AccountChange(Record):
    password: str | None = None
    role: Role | None = None
    enabled: bool | None = None


class PasswordChange(Record):
    password: str
    new_password: str


def _address(request: Request) -> str:
    return request.client.host if request.client else ""


@router.post("/setup")
def set_up(first: FirstAccount, request: Request, response: Response, store: TheStore) -> User:
    code = request.app.state.setup_code
    if not code or not secrets.compare_digest(first.code.strip().encode(), code.encode()):
        raise NotAllowed(
            "the set-up code is wrong: open the link that `epidverify serve` printed at this start"
        )
    users.add_account(store, first.name, first.password, "administrator", "first set-up", only_first=True)
    return log_in(first, request, response, store)


@router.post("/login")
def log_in(given: Credentials, request: Request, response: Response, store: TheStore) -> User:
    token, user = sessions.log_in(store, given.name, given.password, _address(request))
    response.set_cookie(COOKIE, token, httponly=True, samesite="strict", secure=request.url.scheme == "https")
    return user


@router.post("/logout", status_code=204)
def log_out(request: Request, response: Response, store: TheStore, user: Who) -> None:
    sessions.log_out(store, request.cookies[COOKIE], user.name)
    response.delete_cookie(COOKIE)


@router.post("/password", status_code=204)
def change_password(change: PasswordChange, request: Request, store: TheStore, user: Who) -> None:
    users.check_password(store, user.name, change.password, _address(request))
    users.change_account(store, user.name, user.name, password=change.new_password)


@router.get("/accounts")
def list_accounts(session: View, _: Administrator) -> list[AccountRow]:
    return [AccountRow.model_validate(row) for row in users.all_accounts(session)]


@router.post("/accounts", status_code=204)
def add_account(new: NewAccount, store: TheStore, user: Administrator) -> None:
    users.add_account(store, new.name, new.password, new.role, user.name)


@router.post("/accounts/{name}", status_code=204)
def change_account(
    name: str, change: AccountChange, store: TheStore, user: Administrator, seen: Seen = None
) -> None:
    users.change_account(store, name, user.name, change.password, change.role, change.enabled, seen)


@router.get("/log")
def read_log(wanted: Annotated[listings.LogFilter, Query()], session: View) -> Listed[LogRow]:
    return Listed[LogRow].model_validate(listings.log_entries(session, wanted))
