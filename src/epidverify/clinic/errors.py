"""Why the service refuses a request, beyond bad input."""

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
