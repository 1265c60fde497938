"""Pages from templates. Every value is escaped."""

from fastapi import Request
from jinja2 import Environment, PackageLoader, StrictUndefined
from sqlalchemy.orm import Session
from starlette.responses import HTMLResponse

from epidverify import __version__
from epidverify.clinic.review import listings
from epidverify.clinic.review.documents import local_time
from epidverify.clinic.store.case_files import UNPLACED
from epidverify.clinic.store.database import count
from epidverify.clinic.store.tables import Case, File
from epidverify.report import content, fit_facts, provenance
from epidverify.report.page import DISCLAIMER, isolated
from epidverify.report.text import printable
from epidverify.verify.checks.dose import rate_text

_environment = Environment(
    loader=PackageLoader("epidverify.clinic.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_environment.globals.update(
    content=content, fit_facts=fit_facts, provenance=provenance, software=__version__, disclaimer=DISCLAIMER
)
_environment.filters.update(
    time=local_time,
    isolated=isolated,
    rate=lambda percent: "–" if percent is None else rate_text(percent),
    person=lambda name: " ".join(name.replace("^", " ").split()),
    sentence=lambda text: text[:1].upper() + text[1:],
)


def compile_templates() -> None:
    """At the start, so that the first visitor does not wait for it."""
    for name in _environment.list_templates():
        _environment.get_template(name)


def render(
    request: Request, template: str, session: Session | None, status: int = 200, **values: object
) -> HTMLResponse:
    """Without a session, the page has no counts or warnings."""
    user = request.state.user
    counts, troubles = {"/": 0, "/files": 0}, []
    if session:
        counts = {
            "/": count(session, Case, listings.OPEN),
            "/files": count(session, File, UNPLACED),
        }
        troubles = listings.warnings(session, request.app.state.store)
    page = _environment.get_template(template).render(
        url=request.url,
        user=user,
        may_edit=bool(user and user.may_act_as("physicist")),
        counts=counts,
        troubles=troubles,
        **values,
    )
    return HTMLResponse(page, status)
