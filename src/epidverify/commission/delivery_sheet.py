"""The sheet of instructions that goes to the linac with the commissioning plan."""

import math
import textwrap
from collections.abc import Sequence

from epidverify.commission.delivery_limits import PlacedPanel, recognise_mlc
from epidverify.commission.delivery_plan import SECONDS_BETWEEN_BEAMS, linac_minutes
from epidverify.core.plan import Plan

_WIDTH = 88
_ACQUISITION = {
    "iViewGT": (
        "Take one image that spans the whole of each beam, the stepped ones too. Export the images with "
        "their pixel scale factor: an export that drops it cannot be used. The largest square reaches just "
        "past the pixels, so centre the panel with care."
    ),
    "Halcyon": (
        "Schedule one portal dose (integrated) image for each beam. If the linac demands an imaging field, "
        "add it in the planning system."
    ),
}
_VARIAN_ACQUISITION = "Schedule one integrated (portal dosimetry) image for each beam."


def instruction_sheet(plan: Plan, panel: PlacedPanel, dose_rate_mu_per_min: float | None) -> str:
    steps = (
        import_step(plan),
        "Check the linac's output, and renew the panel's dark and flood fields if they are due. "
        "Recalibrating the panel later means commissioning again.",
        "Take everything out of the beam, the couch included, and see that the gantry can turn freely.",
        f"Centre the panel {panel.sid_mm:g} mm from the source. Farther away or off centre, the largest "
        "fields would irradiate its electronics.",
        *delivery_steps(plan, panel),
    )
    table = [
        f"Done  {'Beam':<18}{'MU':>5}{'Gantry':>8}{'Collimator':>12}",
        *(
            f"[  ]  {b.name:<18}{b.meterset_mu:>5g}{b.gantry_deg[0]:>8g}{b.collimator_deg[0]:>12g}"
            for b in plan.beams
        ),
    ]
    minutes = linac_minutes(plan.beams, dose_rate_mu_per_min)
    return sheet("EPID commissioning plan", plan, panel, dose_rate_mu_per_min, minutes, steps, table)


def import_step(plan: Plan) -> str:
    return (
        f"Import {plan.source.name} for the QA patient, never for a real one. Give it a tolerance table and "
        "couch positions if your system asks, and approve it for QA. If you have to change a beam, export "
        "the changed plan and use that in the last step."
    )


def delivery_steps(plan: Plan, panel: PlacedPanel) -> tuple[str, ...]:
    is_fff = plan.beams[0].quality.fff
    return (
        _ACQUISITION.get(panel.size.name, _VARIAN_ACQUISITION)
        + (" Make sure that the panel does not saturate at this dose rate." if is_fff else ""),
        f"Deliver the beams in the order below, about {SECONDS_BETWEEN_BEAMS:g} s apart. Images that do "
        "not name their beam are matched by their shape, and those of one shape by their order in time. "
        "If a beam is interrupted, delete its image and deliver it again before the next.",
        "Export the images as DICOM into one folder, put the plan beside them, and run: "
        "epidverify commission FOLDER --out MACHINE",
    )


def sheet(
    title: str,
    plan: Plan,
    panel: PlacedPanel,
    dose_rate_mu_per_min: float | None,
    minutes: float,
    steps: Sequence[str],
    table: Sequence[str],
) -> str:
    first = plan.beams[0]
    rate = (
        f"{dose_rate_mu_per_min:g} MU/min" if dose_rate_mu_per_min else "not set: use your treatments' rate"
    )
    unstated = " (the template does not say whether it is flattened)" if first.quality.fff is None else ""
    facts = {
        "Linac": f"{first.machine_name} ({recognise_mlc(first).name})",
        "Beam quality": f"{first.quality}{unstated}",
        "Dose rate": rate,
        "Panel": f"{panel.size.name}, centred, {panel.sid_mm:g} mm from the source",
        "QA patient": f"{plan.patient.name.replace('^', ', ')} (ID {plan.patient.id})",
        "Plan": f"{plan.label}, {plan.uid}",
        "Time": f"about {math.ceil(minutes)} minutes",
    }
    lines = [
        title,
        "",
        "No linac has yet loaded a plan written by this command. A physicist must review",
        "every beam before it is delivered. Not for treating a patient.",
        "",
        *(f"{name:<14}{value}" for name, value in facts.items()),
        "",
        *(
            textwrap.fill(
                step, _WIDTH, initial_indent=f"{n}. ", subsequent_indent="   ", break_on_hyphens=False
            )
            for n, step in enumerate(steps, 1)
        ),
        "",
        *table,
    ]
    return "\n".join(lines) + "\n"
