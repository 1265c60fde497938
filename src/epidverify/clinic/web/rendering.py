"""Pages from templates. Every value is escaped."""

from fastapi import Request
from jinja2 import Environment, PackageLoader, StrictUndefined
from sqlalchemy.orm import Session
from starlette.responses import HTMLResponse

from epidverify import __version__
from epidverify.clinic.exchange.courier import reports_held_up
from epidverify.clinic.machines.drafts import open_drafts
from epidverify.clinic.machines.labels import groups_of
from epidverify.clinic.review import courses, listings
from epidverify.clinic.review.decisions import REASONS
from epidverify.clinic.review.notices import local_time, notices
from epidverify.clinic.store.case_files import UNPLACED
from epidverify.clinic.store.database import count
from epidverify.clinic.store.tables import Case, File
from epidverify.core.checks import PLAN
from epidverify.report import content, course, fit_facts, logs, patient, provenance
from epidverify.report.page import DISCLAIMER, isolated
from epidverify.report.text import printable
from epidverify.verify.checks.dose import rate_text

_KIND_NAMES = {"ct": "CT", "record": "treatment record", "text dose": "dose", "other": "not used"}
_environment = Environment(
    loader=PackageLoader("epidverify.clinic.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_environment.globals.update(
    content=content,
    course_words=course,
    fit_facts=fit_facts,
    logs=logs,
    patient=patient,
    provenance=provenance,
    software=__version__,
    disclaimer=DISCLAIMER,
    groups_of=groups_of,
    reasons=REASONS,
    review_reasons=courses.REVIEW_REASONS,
    stage_text=courses.stage_text,
)
_environment.filters.update(
    time=local_time,
    minute=lambda moment: f"{moment:%Y-%m-%d %H:%M}" if moment else "",
    isolated=isolated,
    rate=lambda percent: "–" if percent is None else rate_text(percent),
    person=lambda name: " ".join(name.replace("^", " ").split()),
    kind=lambda kind: _KIND_NAMES.get(kind, kind),
    of_plan_alone=lambda checks: [c for c in checks if c.name == PLAN.name or "beams" not in c.values],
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
    user, store = request.state.user, request.app.state.store
    counts, standing = {}, []
    if session:
        counts = {
            "/": count(session, Case, listings.OPEN),
            "/courses": courses.count_to_look_at(session),
            "/files": count(session, File, UNPLACED),
            "/machines": len(open_drafts(session)),
            "/transfers": reports_held_up(session),
        }
        standing = notices(session, store)
    page = _environment.get_template(template).render(
        url=request.url,
        user=user,
        may_edit=bool(user and user.may_act_as("physicist")),
        may_set=bool(user and user.may_act_as("administrator")),
        has_transfers=bool(store.can_fetch or store.destinations or counts.get("/transfers")),
        counts=counts,
        notices=standing,
        **values,
    )
    return HTMLResponse(page, status)
