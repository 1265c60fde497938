"""Logging in and out, and who a session's token stands for."""

import secrets
import time
from dataclasses import dataclass

from sqlalchemy import delete, select

from epidverify.clinic.accounts.users import ROLES, Role, check_password, sha256_of
from epidverify.clinic.errors import NotLoggedIn
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.tables import Account, LogEntry, Login

SESSION_S = 12 * 3600


@dataclass(frozen=True)
class User:
    name: str
    role: str
    csrf_token: str

    def may_act_as(self, role: Role) -> bool:
        return self.role in ROLES[ROLES.index(role) :]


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
                token_sha256=sha256_of(token),
                csrf_token=csrf_token,
                account_id=account.id,
                expires_at=time.time() + SESSION_S,
            )
        )
        session.add(LogEntry(user=account.name, action="logged in", detail=f"from {address}"))
    return token, User(account.name, account.role, csrf_token)


def log_out(store: Store, token: str, by: str) -> None:
    with store.writing() as session:
        session.execute(delete(Login).filter_by(token_sha256=sha256_of(token)))
        session.add(LogEntry(user=by, action="logged out"))


def user_of(store: Store, token: str) -> User | None:
    with store.reading() as session:
        row = session.execute(
            select(Account.name, Account.role, Login.csrf_token)
            .join(Login)
            .where(Login.token_sha256 == sha256_of(token), Login.expires_at > time.time(), Account.enabled)
        ).first()
    return User(*row) if row else None
