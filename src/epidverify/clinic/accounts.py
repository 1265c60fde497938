"""Accounts, passwords and sessions."""

import hashlib
import re
import secrets
import time
from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict, NotFound, NotLoggedIn, TooManyAttempts
from epidverify.clinic.store import Store
from epidverify.clinic.tables import Account, Attempt, LogEntry, Login
from epidverify.core.errors import InputError

Role = Literal["viewer", "physicist", "administrator"]
ROLES: tuple[Role, ...] = get_args(Role)
SESSION_S = 12 * 3600
SHORTEST_PASSWORD = 12
ATTEMPTS_BY_NAME, ATTEMPTS_BY_ADDRESS, ATTEMPT_WINDOW_S = 5, 50, 15 * 60
_hasher = PasswordHasher()


@dataclass(frozen=True)
class User:
    name: str
    role: str
    csrf_token: str

    def may_act_as(self, role: Role) -> bool:
        return self.role in ROLES[ROLES.index(role) :]


def has_accounts(session: Session) -> bool:
    return session.scalar(select(Account.id).limit(1)) is not None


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
) -> None:
    """Any change, even none, ends the account's sessions."""
    password_hash = None if password is None else _hashed(password)
    with store.writing() as session:
        account = session.scalar(select(Account).filter_by(name=_plain(name)))
        if account is None:
            raise NotFound(f"there is no account {name}")
        was_in_charge, changes = account.role == "administrator" and account.enabled, [account.name]
        if password_hash:
            account.password_hash = password_hash
            session.execute(delete(Attempt).filter_by(name_sha256=_sha256(account.name)))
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
    name_sha256 = _sha256(_plain(name))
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


def log_in(store: Store, name: str, password: str, address: str) -> tuple[str, User]:
    """The session's token, of which only a hash is stored, and its user."""
    account = check_password(store, name, password, address)
    token, csrf_token = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
    with store.writing() as session:
        if session.get_one(Account, account.id).password_hash != account.password_hash:
            raise NotLoggedIn("the password has just been changed")
        session.execute(delete(Login).where(Login.expires_at < time.time()))
        session.add(
            Login(
                token_sha256=_sha256(token),
                csrf_token=csrf_token,
                account_id=account.id,
                expires_at=time.time() + SESSION_S,
            )
        )
        session.add(LogEntry(user=account.name, action="logged in", detail=f"from {address}"))
    return token, User(account.name, account.role, csrf_token)


def log_out(store: Store, token: str, by: str) -> None:
    with store.writing() as session:
        session.execute(delete(Login).filter_by(token_sha256=_sha256(token)))
        session.add(LogEntry(user=by, action="logged out"))


def user_of(store: Store, token: str) -> User | None:
    with store.reading() as session:
        row = session.execute(
            select(Account.name, Account.role, Login.csrf_token)
            .join(Login)
            .where(Login.token_sha256 == _sha256(token), Login.expires_at > time.time(), Account.enabled)
        ).first()
    return User(*row) if row else None


def _plain(name: str) -> str:
    return name.strip().casefold()


def _hashed(password: str) -> str:
    if len(password) < SHORTEST_PASSWORD:
        raise InputError(f"a password needs at least {SHORTEST_PASSWORD} characters")
    return _hasher.hash(password)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _decoy_hash() -> str:
    """An unknown name takes as long to refuse as a wrong password."""
    return _hasher.hash(secrets.token_urlsafe())
