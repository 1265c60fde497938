"""The beams that are imaged through slabs, and their sheet. A beam's name says what lies in it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from epidverify.commission.delivery_limits import PlacedPanel
from epidverify.commission.delivery_plan import closed_banks, field_maker, linac_minutes
from epidverify.commission.delivery_sheet import delivery_steps, import_step, sheet
from epidverify.core.errors import InputError
from epidverify.core.grid import Box
from epidverify.core.plan import Beam, Patient, Plan

# A patient of its own, so that these images are known even without their plan.
SLAB_PATIENT = Patient("EPIDSLABS", "EPID^Slabs")
SLAB_SIDE_MM, COUCH_BELOW_MM = 300.0, 150.0
LIMIT_MINUTES = 20.0
LARGE_MM, MIDDLE_MM, SMALL_MM, CLOSED = 220, 120, 40, 0
# The fields by mm of slabs, where None is without the couch. Faint fields come first and large ones before
# small, so that no ghost lies in a field that minds.
FIELDS = {
    None: (CLOSED, LARGE_MM, MIDDLE_MM, SMALL_MM),
    0: (MIDDLE_MM,),
    40: (LARGE_MM, SMALL_MM),
    110: (LARGE_MM, MIDDLE_MM, SMALL_MM),
    190: (CLOSED, LARGE_MM, MIDDLE_MM, SMALL_MM),
    280: (LARGE_MM, MIDDLE_MM, SMALL_MM),
}
# Each stack adds 1 MU, so that no two beams are alike and their images are never taken for repeats.
_OPEN_MU, _CLOSED_MU = 90, 200
# The closed leaves' field is flat, so that its shape is like that of no square.
_CLOSED_HALF_MM = 30.0
_MINUTES_TO_STACK = 1.0
_NEAREST_PANEL_MM = 1350.0
_NAME = re.compile(r"(?<![A-Z0-9])(AIR|S(\d{3}))[ _-](F\d{2,3}|MLC)(?![A-Z0-9])", re.IGNORECASE)


def names_slabs(name: str) -> bool:
    return _NAME.search(name) is not None


def slabs_mm(beam: Beam) -> int | None:
    """The thickness that the beam's name states: 0 for the couch alone, and None for nothing at all."""
    found = _NAME.search(beam.name)
    if found is None:
        raise InputError(
            f"beam {beam.number} of the slab plan is named '{beam.name}', which states no slabs: "
            "give it back its name from the sheet"
        )
    return int(found[2]) if found[2] else None


def is_closed(beam: Beam) -> bool:
    found = _NAME.search(beam.name)
    return found is not None and found[3].upper() == "MLC"


def stack_text(thickness_mm: int | None) -> str:
    return {None: "nothing in the beam", 0: "the couch alone"}.get(
        thickness_mm, f"{thickness_mm} mm of slabs"
    )


def check_room(panel: PlacedPanel) -> None:
    if panel.sid_mm < _NEAREST_PANEL_MM:
        raise InputError(
            f"a panel at {panel.sid_mm:g} mm leaves no room for a patient: give the distance at which it "
            f"stands during treatments, which is at least {_NEAREST_PANEL_MM:g} mm"
        )


def slab_beams(
    template: Beam, panel: PlacedPanel, dose_rate_mu_per_min: float | None = None
) -> tuple[Beam, ...]:
    """The beams in order of delivery, all at gantry 0."""
    maker, beams = field_maker(template, panel), []
    half_x_mm, half_y_mm = (10 * (mm // 10) for mm in panel.half_field_mm(template.sad_mm))
    for step, (thickness_mm, sides_mm) in enumerate(FIELDS.items()):
        stack = "AIR" if thickness_mm is None else f"S{thickness_mm:03d}"
        for side_mm in sides_mm:
            if side_mm == CLOSED:
                beam = next(closed_banks(maker, half_x_mm, _CLOSED_HALF_MM))
                scale = (_CLOSED_MU + step) / beam.meterset_mu
                beams.append(replace(beam, name=f"{stack} MLC", cumulative_mu=scale * beam.cumulative_mu))
            else:
                x_mm, y_mm = min(side_mm / 2, half_x_mm), min(side_mm / 2, half_y_mm)
                box = Box(-x_mm, x_mm, -y_mm, y_mm)
                beams.append(maker.open_rectangle(f"{stack} F{2 * x_mm:03.0f}", box, _OPEN_MU + step))
    if (minutes := slab_minutes(beams, dose_rate_mu_per_min)) > LIMIT_MINUTES:
        raise InputError(
            f"at the template's dose rate the plan would take {minutes:.0f} minutes, past the limit of "
            f"{LIMIT_MINUTES:g}: use a template with the dose rate of your IMRT or VMAT treatments"
        )
    return tuple(replace(b, number=n, name=f"{n:02d} {b.name}") for n, b in enumerate(beams, 1))


def slab_minutes(beams: Sequence[Beam], dose_rate_mu_per_min: float | None = None) -> float:
    """An estimate, with the time to enter the room for each stack."""
    return linac_minutes(beams, dose_rate_mu_per_min) + _MINUTES_TO_STACK * (len(FIELDS) - 1)


def slab_sheet(plan: Plan, panel: PlacedPanel, dose_rate_mu_per_min: float | None) -> str:
    thickest_mm = max(mm or 0 for mm in FIELDS)
    steps = (
        f"You need {thickest_mm} mm of solid water, in slabs of {SLAB_SIDE_MM:g} × {SLAB_SIDE_MM:g} mm. "
        "Commission the bare panel for this quality first, and do not recalibrate the panel in between.",
        f"{import_step(plan)} Keep the beams' names, which state the slabs.",
        f"Set gantry and collimator to 0. Centre the panel {panel.sid_mm:g} mm from the source, where it "
        "stands during treatments.",
        "For the AIR beams, take everything out of the beam, the couch included.",
        f"Then bring the part of the couch that patients lie on into the beam, with its top "
        f"{COUCH_BELOW_MM:g} mm below the isocentre (SSD {plan.beams[0].sad_mm + COUCH_BELOW_MM:g} mm). Move "
        "any rails out of the field. The couch stays there to the end. Stack the slabs on it, centred, and "
        "check each stack's SSD.",
        *delivery_steps(plan, panel),
    )
    table = [f"Done  {'Beam':<18}{'MU':>5}"]
    for thickness_mm, beams in groupby(plan.beams, slabs_mm):
        ssd = (
            ""
            if thickness_mm is None
            else f", SSD {plan.beams[0].sad_mm + COUCH_BELOW_MM - thickness_mm:g} mm"
        )
        table += ["", f"With {stack_text(thickness_mm)}{ssd}:"]
        table += [f"[  ]  {beam.name:<18}{beam.meterset_mu:>5g}" for beam in beams]
    minutes = slab_minutes(plan.beams, dose_rate_mu_per_min)
    return sheet(
        "EPID commissioning plan with slabs", plan, panel, dose_rate_mu_per_min, minutes, steps, table
    )
