"""The web application: its routes behind the gate, and errors as one message."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response

from epidverify import __version__
from epidverify.clinic import errors
from epidverify.clinic.logs import log
from epidverify.clinic.store.database import DISK_ERRORS, Store, cause_of
from epidverify.clinic.web import api_accounts, api_files, api_machines, api_plans, pages
from epidverify.clinic.web.gate import LOOPBACK_NAMES, Gate, refused
from epidverify.clinic.web.rendering import compile_templates, render
from epidverify.core.errors import EpidVerifyError

_STATUSES: dict[type, int] = {
    errors.NotLoggedIn: 401,
    errors.NotAllowed: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooManyAttempts: 429,
}
_TYPES = {".css": "text/css", ".js": "text/javascript"}
static = APIRouter(include_in_schema=False)


def create_app(store: Store, names: Sequence[str] = LOOPBACK_NAMES, setup_code: str | None = None) -> FastAPI:
    """Whoever gives `setup_code` may make the first account."""
    app = FastAPI(
        title="epidverify",
        version=__version__,
        openapi_url="/api/openapi.json",
        # FastAPI's own pages load from a CDN, and its tracing would export searches for a name.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.store, app.state.setup_code = store, setup_code
    for api in (api_accounts, api_plans, api_files, api_machines):
        app.include_router(api.router, prefix="/api")
    app.include_router(pages.router)
    app.include_router(static)
    app.add_middleware(Gate, store=store, names=names)
    for kind in (EpidVerifyError, RequestValidationError, HTTPException, *DISK_ERRORS):
        app.add_exception_handler(kind, _as_message)
    compile_templates()
    return app


@static.get("/static/{name}")
def static_file(name: str) -> FileResponse:
    files = {file.name: file for file in Path(__file__).with_name("static").iterdir()}
    if plotly := find_spec("plotly"):
        files["plotly.js"] = Path(plotly.origin or "").with_name("package_data") / "plotly.min.js"
    if name not in files:
        raise errors.NotFound("there is no such file")
    # The type is stated, as Windows' registry can call a script plain text.
    kind = _TYPES[files[name].suffix]
    return FileResponse(files[name], media_type=kind, headers={"Cache-Control": "private, max-age=3600"})


def _as_message(request: Request, error: Exception) -> Response:
    if isinstance(error, EpidVerifyError):
        status, message = _STATUSES.get(type(error), 400), str(error)
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        status, message = 422, f"{str(problem['loc'][-1]).replace('_', ' ')}: {problem['msg']}"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail).lower()
    else:
        log.error("a request could not be served", exc_info=error)
        status, message = 507, f"the data folder cannot be used: {cause_of(error)}"
    if request.scope["path"].startswith(("/api/", "/static/")):
        return refused(status, message)
    return render(request, "error.html", None, status, message=message)
