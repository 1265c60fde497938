"""Why the service refuses a request, beyond bad input."""

import hashlib

from epidverify.core.errors import EpidVerifyError


class NotFound(EpidVerifyError):
    """There is no such plan, version, file, machine or account."""


class Conflict(EpidVerifyError):
    """The request rests on a state that no longer holds."""


class NotLoggedIn(EpidVerifyError):
    """There is no session, or the name or password is wrong."""


class NotAllowed(EpidVerifyError):
    """The account, or the page that asks, may not do this."""


class TooManyAttempts(EpidVerifyError):
    """Logging in is paused."""


def revision_of(*state: object) -> str:
    """A short text that changes with the state that a form shows."""
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def check_seen(seen: str | None, revision: str, what: str) -> None:
    """Refuse a change by someone who was looking at an earlier state. None is a caller that does not say."""
    if seen not in (None, revision):
        raise Conflict(f"someone has changed {what} since you opened the page, so nothing was saved")
