"""The web application: its routes behind the gate, and errors as one message."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response

from epidverify import __version__
from epidverify.clinic import errors
from epidverify.clinic.logs import log
from epidverify.clinic.machines.labels import in_labels
from epidverify.clinic.store.database import DISK_ERRORS, Store, cause_of
from epidverify.clinic.web import (
    api_accounts,
    api_courses,
    api_files,
    api_machines,
    api_plans,
    api_transfers,
    pages,
)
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
_PROBLEMS = {
    "missing": "it must be given",
    "greater_than": "it must be above {gt:g}",
    "less_than": "it must be below {lt:g}",
    "int_parsing": "it must be a whole number",
    "timezone_naive": "give the time by the linac's clock, without a time zone",
    "float_parsing": "it must be a number, with a decimal point",
    "string_pattern_mismatch": "it may have letters, digits, spaces and . + - between them",
}
_TYPES = {".css": "text/css", ".js": "text/javascript"}
static = APIRouter(include_in_schema=False)


@dataclass(frozen=True)
class Inlets:
    """Where files can be sent, for an empty worklist to say."""

    dicom_title: str
    dicom_port: int
    watched: Path


def create_app(
    store: Store,
    names: Sequence[str] = LOOPBACK_NAMES,
    setup_code: str | None = None,
    inlets: Inlets | None = None,
) -> FastAPI:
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
    app.state.store, app.state.setup_code, app.state.inlets = store, setup_code, inlets
    for api in (api_accounts, api_plans, api_courses, api_files, api_machines, api_transfers):
        app.include_router(api.router, prefix="/api")
    app.include_router(pages.router)
    app.include_router(static)
    app.add_middleware(Gate, names=names)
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
    """Where one field is at fault, `field` and `problem` let a page say so with the field's label."""
    detail = {}
    if isinstance(error, EpidVerifyError):
        status, message = _STATUSES.get(type(error), 400), str(error)
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field, problem = (
            ".".join(part for part in first["loc"][1:] if isinstance(part, str)),
            _in_words(first),
        )
        status, message = 422, f"{field.replace('_', ' ')}: {problem}" if field else problem
        detail = {"field": field, "problem": problem}
    elif isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail).lower()
    else:
        log.error("a request could not be served", exc_info=error)
        status, message = 507, f"the data folder cannot be used: {cause_of(error)}"
    if request.scope["path"].startswith(("/api/", "/static/")):
        return refused(status, message, **detail)
    return render(request, "error.html", None, status, message=message)


def _in_words(problem: dict[str, Any]) -> str:
    if problem["type"] in _PROBLEMS:
        return _PROBLEMS[problem["type"]].format(**problem.get("ctx", {}))
    message = in_labels(problem["msg"])
    return message[:1].lower() + message[1:]
