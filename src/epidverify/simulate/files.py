"""A virtual linac's work as files. Each kind has its own folder, so the truth is never taken for input."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from epidverify.core.plan import Plan
from epidverify.formats.images.write import write_image, write_true_dose
from epidverify.formats.text_doses.mcc_writer import write_array, write_profiles
from epidverify.simulate import beam_data
from epidverify.simulate.linac import SimulatedDelivery, VirtualLinac
from epidverify.simulate.parts import SAD_MM

if TYPE_CHECKING:
    from epidverify.simulate.treatment import SimulatedFraction

DELIVERY, TRUTH, ARRAY, BEAM_DATA = "delivery", "truth", "array", "beam-data"
LOGS, PATIENT = "logs", "patient"
TRUTH_FORMAT = 1


def _file(folder: Path, name: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def write_delivery(folder: Path, linac: VirtualLinac, plan: Plan, delivery: SimulatedDelivery) -> Path:
    """Write one beam's image, true dose and errors, and its array measurement if the linac has an array.

    Returns the image's path.
    """
    beam, header = delivery.beam, delivery.image.acquisition
    name, image = f"{beam.number:03d}", _file(folder / DELIVERY, f"RI.{beam.number:03d}.dcm")
    write_image(image, delivery.image)
    dose = beam_data.on_millimetre_grid(delivery.dose)
    write_true_dose(_file(folder / TRUTH, f"RD.{name}.dcm"), dose, plan, beam, header)
    _write_json(_file(folder / TRUTH, f"errors.{name}.json"), _truth(linac, plan, delivery))
    if linac.has_array:
        depth_mm = beam_data.DEPTH_MM
        measured = beam_data.measure_with_array(linac, delivery.dose, int(header.uid[-9:]))
        write_array(_file(folder / ARRAY, f"{name}.mcc"), measured, SAD_MM - depth_mm, depth_mm)
    return image


def write_fraction(folder: Path, linac: VirtualLinac, plan: Plan, fraction: SimulatedFraction) -> None:
    """Write one fraction's images, and for each beam what was true of the linac and of the patient."""
    day = f"fraction-{fraction.number:02d}"
    patient = {
        "fraction": fraction.number,
        "changes": [change.model_dump(exclude_none=True) for change in fraction.changes],
        "setup_mm": fraction.setup_mm,
    }
    for delivery in fraction.deliveries:
        name = f"{delivery.beam.number:03d}"
        write_image(_file(folder / DELIVERY / day, f"RI.{name}.dcm"), delivery.image)
        truth = _truth(linac, plan, delivery) | patient | {"isocentre_gy": delivery.isocentre_gy}
        _write_json(_file(folder / TRUTH / day, f"errors.{name}.json"), truth)


def _truth(linac: VirtualLinac, plan: Plan, delivery: SimulatedDelivery) -> dict[str, object]:
    return {
        "format": TRUTH_FORMAT,
        "linac": {"model": linac.model, "seed": linac.seed},
        "plan_uid": plan.uid,
        "beam": delivery.beam.number,
        "image_uid": delivery.image.acquisition.uid,
        "planned_mu": delivery.beam.meterset_mu,
        "delivered_mu": delivery.delivered_mu,
        "errors": [fault.model_dump(exclude_none=True) for fault in delivery.faults],
        "variation": {"output_percent": delivery.output_percent, "leaf_gap_mm": delivery.leaf_gap_mm},
        "axis_on_panel_mm": delivery.axis_mm,
    }


def _write_json(path: Path, content: dict[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def write_log(folder: Path, linac: VirtualLinac, plan: Plan, delivery: SimulatedDelivery) -> None:
    from epidverify.simulate.logs import log_files

    for name, content in log_files(linac, plan, delivery).items():
        _file(folder / LOGS, name).write_bytes(content)


def write_beam_data(folder: Path, linac: VirtualLinac) -> None:
    """Tank scans for each quality, a table of output factors with the reference doses, and one of leaves."""
    rows = ["quality,field_x_mm,field_y_mm,depth_mm,ssd_mm,output_factor,dose_gy,mu"]
    set_up = f"{beam_data.DEPTH_MM},{SAD_MM - beam_data.DEPTH_MM:g}"
    measured = {quality: beam_data.measure_beam_data(linac, quality) for quality in linac.qualities}
    _file(folder / BEAM_DATA, "leaves.csv").write_text(
        beam_data.leaves_table(measured.values()), encoding="utf-8"
    )
    for quality, data in measured.items():
        write_profiles(_file(folder / BEAM_DATA, f"profiles-{quality}.mcc"), data.profiles)
        for field_mm, factor in data.output_factors.items():
            is_reference = field_mm == beam_data.REFERENCE_MM
            reference = f"{data.reference_gy:.4f},{beam_data.REFERENCE_MU:g}" if is_reference else ","
            rows.append(f"{quality},{field_mm:g},{field_mm:g},{set_up},{factor:.4f},{reference}")
    _file(folder / BEAM_DATA, "output-factors.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
