"""What every request passes before its body is read. A route is closed unless it is listed here."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, Query, Request
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp

from epidverify.clinic.accounts.sessions import User, user_of
from epidverify.clinic.errors import NotAllowed
from epidverify.clinic.store.database import Store

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
COOKIE, CSRF_HEADER = "epidverify_session", "X-CSRF-Token"
PUBLIC = {"/login", "/setup", "/api/login", "/api/setup", "/static/style.css", "/static/forms.js"}
_FOR_VIEWERS_TOO = {"/api/logout", "/api/password"}
_UPLOADS = {"/api/files", "/api/machines", "/api/commissionings"}
_MOST_JSON_BYTES, _MOST_UPLOAD_BYTES = 2**16, 2**32
_HEADERS = {
    # Plotly sets styles, and draws a map through a data address.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Gate(BaseHTTPMiddleware):
    def __init__(self, app: ASGIApp, names: Sequence[str]) -> None:
        super().__init__(app)
        self._names = {name.lower() for name in names}

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = await self._refusal(request) or await call_next(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _refusal(self, request: Request) -> Response | None:
        host, path = request.headers.get("host", "").lower(), request.scope["path"]
        name, _, port = host.rpartition(":")
        if (name if port.isdecimal() else host) not in self._names:
            return refused(400, "this service is not known by that name: start it with --name")
        token = request.cookies.get(COOKIE)
        user = request.state.user = (
            await run_in_threadpool(user_of, _store(request), token) if token else None
        )
        if user is None and path not in PUBLIC:
            is_program = path.startswith(("/api/", "/static/"))
            # A person who follows a link to a PDF gets the login page too.
            if is_program and not (
                request.method == "GET" and "text/html" in request.headers.get("accept", "")
            ):
                return refused(401, "log in first")
            wanted = "/" if is_program else f"{path}?{request.url.query}".removesuffix("?")
            return RedirectResponse(f"/login?next={quote(wanted)}", 303)
        return None if request.method in ("GET", "HEAD") else _refusal_of_change(request, host, path, user)


def _refusal_of_change(request: Request, host: str, path: str, user: User | None) -> Response | None:
    """Another site's page can neither set the header nor know the token."""
    origin, sent = request.headers.get("origin"), request.headers.get(CSRF_HEADER)
    if origin not in (None, f"{request.scope['scheme']}://{host}") or sent is None:
        return refused(403, f"the request is from another site, or lacks the header {CSRF_HEADER}")
    if user and path not in PUBLIC:
        if not secrets.compare_digest(sent.encode(), user.csrf_token.encode()):
            return refused(403, "the page is from an earlier session: reload it")
        if path not in _FOR_VIEWERS_TOO and not user.may_act_as("physicist"):
            return refused(403, "a viewer cannot change anything")
    if "transfer-encoding" in request.headers:
        return refused(411, "the request must state its length")
    limit = _MOST_UPLOAD_BYTES if path in _UPLOADS else _MOST_JSON_BYTES
    if int(request.headers.get("content-length", 0)) > limit:
        return refused(413, f"the request is past the limit of {limit:,} bytes")
    return None


def refused(status: int, message: str, **detail: str) -> JSONResponse:
    return JSONResponse({"error": message, **detail}, status)


def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


def _reading(request: Request) -> Iterator[Session]:
    with _store(request).reading() as session:
        yield session


def _user(request: Request) -> User:
    user: User = request.state.user
    return user


def _administrator(request: Request) -> User:
    if not _user(request).may_act_as("administrator"):
        raise NotAllowed("only an administrator can do this")
    return _user(request)


TheStore = Annotated[Store, Depends(_store)]
View = Annotated[Session, Depends(_reading)]
Who = Annotated[User, Depends(_user)]
Administrator = Annotated[User, Depends(_administrator)]
Seen = Annotated[str | None, Query(description="The revision that the caller read. If it has changed, 409.")]
