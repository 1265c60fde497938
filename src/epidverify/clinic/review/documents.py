"""A stored version's PDF and maps."""

import base64
import threading
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy.orm import Session

from epidverify.clinic.errors import NotFound
from epidverify.clinic.review import listings
from epidverify.clinic.review.actions import stands
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.records import Request
from epidverify.clinic.store.tables import Case, Result
from epidverify.report.content import Fact
from epidverify.verify.result import PlanResult

# ReportLab's fonts keep state while a document is built.
_one_pdf_at_a_time = threading.Lock()


def local_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def pdf_report(session: Session, store: Store, case: Case, version: Result) -> bytes:
    """Made afresh each time, as it says how the version stands now."""
    from epidverify.report.pdf import pdf_of

    decisions = listings.decisions(session, version)
    facts = []
    for index, each in enumerate(decisions):
        name = f"Earlier {each.decision}" if index else each.decision.capitalize()
        facts.append(Fact(name, f"by {each.user}, {local_time(each.at)}"))
        # By itself, so that one that runs from right to left does not turn the date round.
        facts += [Fact("Comment", each.comment)] if each.comment else []
    standing = decisions[0].decision.upper() if decisions else "NOT YET APPROVED"
    if not stands(case, version):
        standing = "OUT OF DATE"
        facts.insert(0, Fact("Do not rely on it", "The plan has had other files or a new analysis since."))
    elif listings.warnings(session, store):
        # A warning's own words may name another patient's file.
        doubt = "The plan may lack its latest delivery: see the warning on the service's pages."
        facts.insert(0, Fact("Warning", doubt))
    facts += [Fact("By hand", remark) for remark in Request.model_validate_json(version.request).remarks]
    facts.append(Fact("Printed", local_time(datetime.now().timestamp())))
    pictures = store.folder.pictures(version.pictures)
    figures = {int(file.stem): file.read_bytes() for file in pictures.glob("*.png")}
    result = PlanResult.model_validate_json(version.document)
    with _one_pdf_at_a_time:
        return pdf_of(result, figures, f"Version {version.version}: {standing}", facts)


def maps_of(pictures: Path, beam: int) -> dict[str, Any]:
    """Every point that was scored: thinning them could hide a failing one."""
    file = next((file for file in pictures.glob("*.npz") if file.stem == str(beam)), None)
    if file is None:
        raise NotFound(f"beam {beam} has no maps")
    with np.load(file) as stored:
        planes = {name: stored[name] for name in ("predicted_gy", "measured_gy", "gamma")}
        grid = dict(zip(("x0_mm", "y0_mm", "dx_mm", "dy_mm"), stored["grid_mm"].tolist(), strict=True))
    rows, columns = planes["gamma"].shape
    encoded = {name: base64.b64encode(plane.tobytes()).decode() for name, plane in planes.items()}
    return {**grid, "nx": columns, "ny": rows, **encoded}
