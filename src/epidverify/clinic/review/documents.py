"""A stored version's PDF and maps, a commissioning's PDF, and the pictures for matching by hand."""

import base64
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy.orm import Session

from epidverify.clinic.errors import NotFound
from epidverify.clinic.review.decisions import REASONS, decisions_on, earlier_rejections, stands
from epidverify.clinic.review.notices import local_time, notices
from epidverify.clinic.review.reservations import earlier_objection
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.records import Request
from epidverify.clinic.store.tables import APPROVED, PROPOSED, REJECTED, Case, Decision, File, Result
from epidverify.core.criteria import Verdict
from epidverify.core.grid import Grid
from epidverify.formats.options import ReadOptions
from epidverify.report.content import Fact
from epidverify.verify.result import PlanResult

# ReportLab's fonts keep state while a document is built.
one_pdf_at_a_time = threading.Lock()
# Compiled code that uses threads must not be entered by two of the server's at once.
_one_sketch_at_a_time = threading.Lock()
# A sketch takes the smallest of these half-widths that shows its field, so that like fields look alike.
_SKETCH_HALVES_MM, _SKETCH_PIXELS = (50, 100, 200), 160


def state_of(session: Session, case: Case, version: Result) -> tuple[str, bool]:
    """How the version stands now, in capitals, and whether that takes the place of its verdict."""
    last = next((each.decision for each in decisions_on(session, version)), None)
    if not stands(case, version):
        return "OUT OF DATE", True
    if last == REJECTED:
        return "REJECTED", True
    if last == APPROVED:
        return "APPROVED" + " IN SPITE OF ITS VERDICT" * (version.verdict != Verdict.PASS), False
    if case.is_older and version.verdict == Verdict.PASS:
        return "OUTDATED: ANALYSE AGAIN", True
    return "NOT YET APPROVED" + ": A SECOND PERSON MUST AGREE" * (last == PROPOSED), False


def _facts_of(name: str, decision: Decision) -> list[Fact]:
    # A comment stands by itself, so that one that runs from right to left does not turn the date round.
    texts = {"Reason": REASONS.get(decision.reason, ""), "Comment": decision.comment}
    who = Fact(name, f"by {decision.user}, {local_time(decision.at)}")
    return [who, *(Fact(label, text) for label, text in texts.items() if text)]


def pdf_report(session: Session, store: Store, case: Case, version: Result) -> bytes:
    """Made afresh each time, as it says how the version stands now."""
    from epidverify.report.pdf import pdf_of

    state, overrules = state_of(session, case, version)
    facts = []
    if not stands(case, version):
        facts.append(Fact("Do not rely on it", "The plan has had other files or a new analysis since."))
    elif notices(session, store):
        # A notice's own words may name another patient's file.
        facts.append(
            Fact("Warning", "The plan may lack its latest delivery: see the notice on the service's pages.")
        )
    for index, each in enumerate(decisions_on(session, version)):
        name = "First approval" if each.decision == PROPOSED else f"{'earlier ' * bool(index)}{each.decision}"
        facts += _facts_of(name.capitalize(), each)
    for number, each in earlier_rejections(session, version):
        facts += _facts_of(f"Version {number} rejected", each)
    if objection := earlier_objection(session, version):
        facts.append(Fact("Earlier", objection))
    facts += [Fact("By hand", remark) for remark in Request.model_validate_json(version.request).remarks]
    facts.append(Fact("Printed", local_time(time.time())))
    figures = {name: file.read_bytes() for name, file in figures_of(store, version).items()}
    result, standing = PlanResult.model_validate_json(version.document), f"Version {version.version}: {state}"
    of_beams, of_logs = (
        {beam.number: figures[name] for beam in result.beams if (name := f"{prefix}{beam.number}") in figures}
        for prefix in ("", "log-")
    )
    with one_pdf_at_a_time:
        return pdf_of(result, of_beams, standing, facts, state * overrules, of_logs, figures.get("patient"))


def figures_of(store: Store, version: Result) -> dict[str, Path]:
    """By name: a beam's number, `log-` with that number, or `patient`."""
    return {file.stem: file for file in store.folder.pictures(version.pictures).glob("*.png")}


def commissioning_report(page: Path, standing: str = "") -> bytes:
    from epidverify.report.commissioning_pdf import commissioning_pdf

    with one_pdf_at_a_time:
        return commissioning_pdf(page.read_text("utf-8"), standing)


def sketch_of(store: Store, file: File, beam_number: int | None) -> bytes:
    """A small PNG of an image's signal, or of the fluence of a plan's beam. It needs no machine."""
    from PIL import Image, ImageDraw

    from epidverify.core.resample import interpolate
    from epidverify.formats.discovery import discover
    from epidverify.predict.dose import field_grid
    from epidverify.predict.fluence import primary_fluence
    from epidverify.predict.generic import generic_model
    from epidverify.report.page import png_of

    if file.kind not in ("plan", "image"):
        raise NotFound(f"{file.title} has no picture")
    # Any scale will do for an image that states none.
    options = ReadOptions(scale_factor=1.0)
    with _one_sketch_at_a_time:
        inventory = discover([store.folder.file(file.sha256)], options)
        beams = [beam for plan in inventory.plans for beam in plan.beams if beam.number == beam_number]
        if beams:
            grid = field_grid(beams[0], 1.0)
            values = primary_fluence(beams[0], generic_model(beams[0].quality, beams[0].layers), grid).mu
        elif inventory.images:
            signal = inventory.images[0].load().signal
            grid, values = signal.grid, np.nan_to_num(signal.values)
        else:
            raise NotFound(f"{file.title} has no such picture")
        # A hot pixel must not set the scale.
        top = max(float(np.percentile(values, 99.99)), 1e-30)
        rows, columns = np.nonzero(values > top / 4)
        # A few stray pixels must not set the size either.
        places = np.maximum(np.abs(grid.y_mm[rows]), np.abs(grid.x_mm[columns]))
        reach_mm = np.percentile(places, 99.5) if len(places) else 0
        half_mm = next((mm for mm in _SKETCH_HALVES_MM if reach_mm <= 0.9 * mm), _SKETCH_HALVES_MM[-1])
        shown = interpolate(values, grid, Grid.centred(half_mm, 2 * half_mm / _SKETCH_PIXELS))
    picture = Image.fromarray(
        (255 * np.clip(np.nan_to_num(shown[::-1]) / top, 0, 1)).astype(np.uint8)
    ).convert("RGB")
    ImageDraw.Draw(picture).text((4, 2), f"{2 * half_mm} mm wide", fill="#7db4f0")
    return png_of(picture)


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
