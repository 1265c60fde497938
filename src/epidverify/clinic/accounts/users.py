"""Accounts, their roles and their passwords."""

import hashlib
import re
import secrets
import time
from functools import cache
from typing import Literal, get_args

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotFound, NotLoggedIn, TooManyAttempts, check_seen
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.tables import Account, Attempt, LogEntry, Login
from epidverify.core.errors import InputError

Role = Literal["viewer", "physicist", "administrator"]
ROLES: tuple[Role, ...] = get_args(Role)
SHORTEST_PASSWORD = 12
ATTEMPTS_BY_NAME, ATTEMPTS_BY_ADDRESS, ATTEMPT_WINDOW_S = 5, 50, 15 * 60
_hasher = PasswordHasher()


def has_accounts(session: Session) -> bool:
    return session.scalar(select(Account.id).limit(1)) is not None


def all_accounts(session: Session) -> list[Account]:
    return list(session.scalars(select(Account).order_by(Account.name)))


def add_account(
    store: Store, name: str, password: str, role: Role, by: str, only_first: bool = False
) -> None:
    name = _plain(name)
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise InputError("a user name has up to 64 letters, digits and . _ @ -, and no spaces")
    password_hash = _hashed(password)
    with store.writing() as session:
        if only_first and has_accounts(session):
            raise Conflict("the service is already set up: log in")
        if session.scalar(select(Account).filter_by(name=name)):
            raise Conflict(f"there is already an account {name}")
        session.add(Account(name=name, password_hash=password_hash, role=role))
        session.add(LogEntry(user=by, action="added an account", detail=f"{name}, {role}"))


def change_account(
    store: Store,
    name: str,
    by: str,
    password: str | None = None,
    role: Role | None = None,
    enabled: bool | None = None,
    seen: str | None = None,
) -> None:
    """Any change, even none, ends the account's sessions."""
    password_hash = None if password is None else _hashed(password)
    with store.writing() as session:
        account = session.scalar(select(Account).filter_by(name=_plain(name)))
        if account is None:
            raise NotFound(f"there is no account {name}")
        check_seen(seen, account.revision, f"the account {account.name}")
        was_in_charge, changes = account.role == "administrator" and account.enabled, [account.name]
        if password_hash:
            account.password_hash = password_hash
            session.execute(delete(Attempt).filter_by(name_sha256=sha256_of(account.name)))
            changes.append("new password")
        if role:
            account.role = role
            changes.append(role)
        if enabled is not None:
            account.enabled = enabled
            changes.append("enabled" if enabled else "disabled")
        if was_in_charge and not session.scalar(
            select(Account).filter_by(role="administrator", enabled=True)
        ):
            raise Conflict(f"{account.name} is the only administrator: make another first")
        session.execute(delete(Login).filter_by(account_id=account.id))
        session.add(
            LogEntry(user=by, action="changed an account", detail=", ".join([*changes, "logged out"]))
        )


def check_password(store: Store, name: str, password: str, address: str) -> Account:
    """The attempt is counted before it is tried, so that many at once cannot outrun the limit."""
    name_sha256 = sha256_of(_plain(name))
    with store.writing() as session:
        session.execute(delete(Attempt).where(Attempt.at < time.time() - ATTEMPT_WINDOW_S))
        attempts = select(func.count()).select_from(Attempt)
        if (
            session.scalars(attempts.filter_by(name_sha256=name_sha256)).one() >= ATTEMPTS_BY_NAME
            or session.scalars(attempts.filter_by(address=address)).one() >= ATTEMPTS_BY_ADDRESS
        ):
            raise TooManyAttempts(f"too many wrong passwords: try again in {ATTEMPT_WINDOW_S // 60} minutes")
        session.add(Attempt(name_sha256=name_sha256, address=address))
        account = session.scalar(select(Account).filter_by(name=_plain(name), enabled=True))
    try:
        _hasher.verify(account.password_hash if account else _decoy_hash(), password)
    except VerifyMismatchError:
        pass
    else:
        if account:
            with store.writing() as session:
                session.execute(delete(Attempt).filter_by(name_sha256=name_sha256))
            return account
    with store.writing() as session:
        whose = account.name if account else "no account"
        session.add(LogEntry(action="refused a password", detail=f"for {whose}, from {address}"))
    raise NotLoggedIn("the name or password is wrong")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _hashed(password: str) -> str:
    if len(password) < SHORTEST_PASSWORD:
        raise InputError(f"a password needs at least {SHORTEST_PASSWORD} characters")
    return _hasher.hash(password)


def sha256_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _decoy_hash() -> str:
    """An unknown name takes as long to refuse as a wrong password."""
    return _hasher.hash(secrets.token_urlsafe())
