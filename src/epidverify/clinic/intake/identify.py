"""What a received file is, and whose, as a row that is not yet stored."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from epidverify.clinic.store.remedies import for_pages
from epidverify.clinic.store.tables import ESSENTIAL_KINDS, File
from epidverify.core.errors import InputError
from epidverify.core.image import Acquisition
from epidverify.core.plan import Patient, Plan
from epidverify.formats.dicom import kind_of, looks_like_dicom, reading
from epidverify.formats.discovery import Inventory, discover, failed_export, kind_of_other
from epidverify.formats.files import HEAD_BYTES, InputFile
from epidverify.formats.identity import check_slice_is_whole, identity_of
from epidverify.formats.text_doses.read import read_text_dose
from epidverify.match.belonging import patient_key


def kind_by(name: str, head: bytes) -> str | None:
    """From the first bytes, so that a file of no use is never read. None is such a file."""
    if not looks_like_dicom(head):
        failed = failed_export(name, head)
        return kind_of_other(head) or (failed.kind if failed else None)
    with suppress(InputError), reading(name):
        return kind_of(head)
    return "unknown"


def why_ignored(name: str, head: bytes) -> str:
    if looks_like_dicom(head):
        return "it is a DICOM object of a kind that a verification does not use"
    if name.lower().endswith(".csv"):
        return "a table is read only for commissioning: give an image's scale factor or beam on its own page"
    return "it is not a plan, an image, a log, a dose, a structure set or a CT slice"


def identified(path: Path, content: bytes, name: str) -> File:
    """`path` holds the content, under a name with an ending like that of the file's own `name`."""
    kind = kind_by(name or path.name, content[:HEAD_BYTES])
    if kind is None or kind in ESSENTIAL_KINDS:
        file = _plan_or_image(discover([path]))
        if file.is_plan:
            file.frame_uid = identity_of(path.name, content).frame_uid
        return file
    try:
        return _further(kind, path, content)
    except InputError as error:
        return File(kind=kind, problem=_cause(error, path))


def _cause(error: InputError, path: Path) -> str:
    return for_pages(str(error).removeprefix(f"{path}: "))


def _further(kind: str, path: Path, content: bytes) -> File:
    """Little more than its header is read here. The analysis says what else is wrong with it."""
    if kind == "log":
        return File(kind=kind)  # The worker finds whose it is.
    if kind == "text dose":
        return File(kind=kind, **_patient(Patient(read_text_dose(path).patient_id)))
    found, problem = identity_of(str(path), content), ""
    if kind == "ct":
        try:
            check_slice_is_whole(InputFile(path))
        except InputError as error:
            problem = _cause(error, path)
    starts = [log.facts.started_at for log in discover([path]).logs] if kind == "record" else []
    return File(
        kind=kind,
        problem=problem,
        taken_at=min(filter(None, starts), default=None),
        uid=found.uid,
        plan_uid=found.plan_uid,
        frame_uid=found.frame_uid,
        label=found.label,
        facts={"series_uid": found.series_uid},
        **_patient(found.patient),
    )


def _plan_or_image(inventory: Inventory) -> File:
    for plan in inventory.plans:
        return File(
            kind="plan",
            uid=plan.uid,
            plan_uid=plan.uid,
            label=plan.label,
            linacs=sorted({beam.machine_name for beam in plan.beams} - {""}),
            beams=[beam.number for beam in plan.beams],
            facts=_plan_facts(plan),
            **_patient(plan.patient),
        )
    for image in inventory.images:
        facts = image.acquisition
        return File(
            kind="image",
            uid=facts.uid,
            plan_uid=facts.plan_uid or "",
            label=facts.label,
            linacs=[facts.machine_name] if facts.machine_name else [],
            beams=[] if facts.beam_number is None else [facts.beam_number],
            taken_at=facts.taken_at,
            facts=_image_facts(facts),
            **_patient(facts.patient),
        )
    for problem in inventory.problems:
        return File(
            kind=problem.kind if problem.may_be_delivery or problem.kind == "plan" else "other",
            problem=for_pages(problem.reason),
            plan_uid=problem.plan_uid or "",
            taken_at=problem.taken_at,
            **_patient(Patient(problem.patient_id or "")),
        )
    return File(kind="other", problem="it is of a kind that a verification does not use")


def _patient(patient: Patient) -> dict[str, str]:
    return {"patient_id": patient.id, "patient_key": patient_key(patient.id), "patient_name": patient.name}


def _plan_facts(plan: Plan) -> dict[str, Any]:
    beams = [
        {
            "number": beam.number,
            "name": beam.name,
            "mu": beam.meterset_mu,
            "gantry_deg": [float(beam.gantry_deg[0] % 360), float(beam.gantry_deg[-1] % 360)],
            "collimator_deg": float(beam.collimator_deg[-1] % 360),
        }
        for beam in plan.beams
    ]
    return {"beams": beams}


def _image_facts(header: Acquisition) -> dict[str, Any]:
    gantry_deg = [] if header.gantry_deg is None else [header.gantry_deg]
    angles = {"gantry_deg": gantry_deg, "collimator_deg": header.collimator_deg}
    return {"mu": header.meterset_mu, "distance_mm": header.sid_mm, **angles}


def facts_of(file: File, path: Path) -> dict[str, Any]:
    """A plan's beams, or an image's MU and angles. A file that an earlier release stored is read again."""
    if file.facts or file.problem or file.kind not in ("plan", "image") or not path.is_file():
        return file.facts
    return _plan_or_image(discover([path])).facts or {}
