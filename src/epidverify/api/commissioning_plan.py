"""The `commissioning-plan` command as a function."""

from dataclasses import dataclass
from pathlib import Path

from epidverify.commission.delivery_limits import placed_panel
from epidverify.commission.delivery_plan import commissioning_beams, linac_minutes
from epidverify.commission.delivery_sheet import instruction_sheet
from epidverify.commission.slabs.plan import SLAB_PATIENT, check_room, slab_beams, slab_minutes, slab_sheet
from epidverify.core.errors import InputError
from epidverify.core.plan import Plan
from epidverify.core.quality import BeamQuality
from epidverify.formats.plans.template import QA_PATIENT, read_template, write_from_template
from epidverify.storage import staged_folder


@dataclass(frozen=True)
class CommissioningPlan:
    plan: Plan
    plan_path: Path
    sheet_path: Path
    minutes: float


def write_commissioning_plan(
    template: Path,
    out: Path,
    panel: str,
    sid_mm: float | None = None,
    quality: BeamQuality | None = None,
    slabs: bool = False,
) -> CommissioningPlan:
    """Write an RT Plan for the template's linac, and its sheet of instructions, into the folder `out`.

    With `slabs`, the plan commissions transit images, and `sid_mm` is the panel's distance during treatments.
    """
    placed = placed_panel(panel, sid_mm)
    if slabs:
        check_room(placed)
    linac = read_template(template, quality)
    rate = linac.dose_rate_mu_per_min
    try:
        beams = (slab_beams if slabs else commissioning_beams)(linac.beam, placed, rate)
    except InputError as error:
        raise InputError(f"{template}: {error}") from error
    quality_name = str(linac.beam.quality).replace(" ", "")
    stem = f"{'slabs' if slabs else 'commissioning'}-{quality_name}"
    plan_path, sheet_path = (out / f"{stem}{suffix}" for suffix in (".dcm", ".txt"))
    # Images refer to their plan by its UID, which a second run would not give again.
    if existing := next((path for path in (plan_path, sheet_path) if path.exists()), None):
        raise InputError(
            f"{existing} exists, and may have been delivered: choose another folder, or delete it"
        )
    label, patient = ("EPID slabs", SLAB_PATIENT) if slabs else ("EPID QA", QA_PATIENT)
    with staged_folder(out) as stage:
        plan = write_from_template(stage / plan_path.name, linac, beams, f"{label} {quality_name}", patient)
        sheet = (slab_sheet if slabs else instruction_sheet)(plan, placed, rate)
        (stage / sheet_path.name).write_text(sheet, encoding="utf-8")
    return CommissioningPlan(
        plan, plan_path, sheet_path, (slab_minutes if slabs else linac_minutes)(beams, rate)
    )
