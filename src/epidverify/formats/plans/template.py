"""Writes new beams as an RT Plan for the linac of an existing plan.

The file is built afresh and takes only named facts about the linac, so nothing of the template's patient
can come along.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from pydicom.uid import generate_uid

from epidverify.core.errors import InputError
from epidverify.core.plan import Beam, Patient, Plan
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.dicom import HALCYON_PLAN_CLASS, integer, items, number, open_dataset, reading, text
from epidverify.formats.files import InputFile
from epidverify.formats.plans.control_points import JAWS
from epidverify.formats.plans.enhanced_devices import enhanced_pairs, restate_as_classic
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.write import decimals, plan_dataset

QA_PATIENT = Patient("EPIDQA", "EPID^Commissioning")
_LINAC_KEYWORDS = ("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber")


@dataclass(frozen=True, eq=False)
class Template:
    """One beam of a clinic's plan, with what its file says of the linac.

    A dose rate of 0 is Monaco's way to leave the choice to the linac. `devices` holds the DICOM type of
    each collimating device, in the file's order, with its distance from the source where that is stated.
    """

    beam: Beam
    dose_rate_mu_per_min: float | None
    devices: dict[str, float | None]
    linac: dict[str, str]
    halcyon_class: bool


def read_template(path: Path, quality: BeamQuality | None = None) -> Template:
    """A quality that the plan lacks is taken at the user's word, and gets no dose rate."""
    if path.is_dir():
        raise InputError(f"{path}: this is a folder: name one RT Plan file in it")
    beams = _candidates(read_plan(path), quality)
    with reading(str(path)):
        dataset, _ = open_dataset(InputFile(path), "plan")
        described = {integer(entry, "BeamNumber"): entry for entry in items(dataset, "BeamSequence")}
        rates = {b: number(described[b.number].ControlPointSequence[0], "DoseRateSet") for b in beams}
        beam = max(beams, key=lambda beam: rates[beam] or 0)
        entry, rate = described[beam.number], rates[beam]
        was_enhanced = enhanced_pairs(entry) > 0
        restate_as_classic(entry, items(entry, "ControlPointSequence"))
        devices = {
            text(device, "RTBeamLimitingDeviceType").upper(): number(
                device, "SourceToBeamLimitingDeviceDistance"
            )
            for device in items(entry, "BeamLimitingDeviceSequence")
        }
        if beam.jaws_x_mm is None and "X" in map(JAWS.get, devices):
            # The linac lacks them, but the planning system that listed them expects them back.
            beam = replace(beam, jaws_x_mm=np.tile([-200.0, 200.0], (len(beam.cumulative_mu), 1)))
        if rate is not None and (rate < 0 or (quality and not quality.admits(beam.quality))):
            rate = None
        return Template(
            beam=replace(beam, quality=quality or beam.quality),
            dose_rate_mu_per_min=rate,
            devices=devices,
            linac={keyword: value for keyword in _LINAC_KEYWORDS if (value := text(entry, keyword))},
            halcyon_class=text(dataset, "SOPClassUID") == HALCYON_PLAN_CLASS
            or (was_enhanced and len(beam.layers) > 1),
        )


def _candidates(plan: Plan, quality: BeamQuality | None) -> list[Beam]:
    name = plan.source.name
    if not plan.beams:
        raise InputError(
            f"{name}: no beam can serve as a template (beam {plan.excluded[0].number}: "
            f"{plan.excluded[0].reason}): use an IMRT or VMAT plan from this linac"
        )
    beams = [beam for beam in plan.beams if beam.layers] or list(plan.beams)
    machines = sorted({beam.machine_name for beam in beams})
    if len(machines) > 1:
        raise InputError(f"{name}: its beams are for {' and '.join(machines)}: use a plan for one linac")
    if quality:
        return [beam for beam in beams if quality.admits(beam.quality)] or beams
    if len(qualities := {beam.quality for beam in beams}) > 1:
        listed = " and ".join(sorted(map(str, qualities)))
        raise InputError(f"{name}: its beams are of {listed}: choose one with --quality, such as 6x or 6fff")
    return beams


def write_from_template(
    path: Path, template: Template, beams: Sequence[Beam], label: str, patient: Patient = QA_PATIENT
) -> Plan:
    """An unapproved plan for the QA patient, with new UIDs each time."""
    # The beams are made from the template's, whose place in its patient must not come along.
    beams = [replace(beam, isocentre_mm=(0, 0, 0), couch_deg=0, patient_position="HFS") for beam in beams]
    plan = Plan(SourceFile(path.name), generate_uid(None), label, patient, generate_uid(None), tuple(beams))
    dataset, now = plan_dataset(plan), datetime.now()
    if template.halcyon_class:
        dataset.SOPClassUID = HALCYON_PLAN_CLASS
    dataset.RTPlanDate = dataset.StudyDate = f"{now:%Y%m%d}"
    dataset.RTPlanTime = dataset.StudyTime = f"{now:%H%M%S}"
    dataset.StudyID = patient.id
    dataset.PlanIntent = "MACHINE_QA"
    dataset.FrameOfReferenceUID = generate_uid(None)
    dataset.PositionReferenceIndicator = ""
    for entry, beam in zip(dataset.BeamSequence, beams, strict=True):
        for keyword, value in template.linac.items():
            setattr(entry, keyword, value)
        entry.BeamType = "DYNAMIC" if _moves_with_beam_on(beam) else "STATIC"
        if template.dose_rate_mu_per_min is not None:
            entry.ControlPointSequence[0].DoseRateSet = f"{template.dose_rate_mu_per_min:g}"
        _name_devices(entry, beam, template)
    dataset.save_as(path, enforce_file_format=True)
    return plan


def _moves_with_beam_on(beam: Beam) -> bool:
    """DICOM types step and shoot as STATIC, and an Elekta linac picks its mode of delivery by that."""
    banks = [bank for layer in beam.layers for bank in (layer.bank1_mm, layer.bank2_mm)]
    tracks = (beam.gantry_deg, beam.collimator_deg, beam.jaws_x_mm, beam.jaws_y_mm, *banks)
    return any(np.diff(track, axis=0)[beam.step_mu > 0].any() for track in tracks if track is not None)


def _name_devices(entry: Dataset, beam: Beam, template: Template) -> None:
    """Give each device the template's type, unless that would call lopsided jaws symmetric."""
    layer_types = (kind for kind in template.devices if kind not in JAWS)
    jaw_types = {JAWS[kind]: kind for kind in template.devices if kind in JAWS}
    jaws_mm = {"X": beam.jaws_x_mm, "Y": beam.jaws_y_mm}
    renamed = {}
    for device in entry.BeamLimitingDeviceSequence:
        written = device.RTBeamLimitingDeviceType
        axis = JAWS.get(written, "")
        own, track = jaw_types[axis] if axis else next(layer_types), jaws_mm.get(axis)
        renamed[written] = written if track is not None and track.sum(axis=1).any() else own
        device.RTBeamLimitingDeviceType = renamed[written]
        if (distance_mm := template.devices[own]) is not None:
            device.SourceToBeamLimitingDeviceDistance = decimals([distance_mm])[0]
    for point in entry.ControlPointSequence:
        for position in items(point, "BeamLimitingDevicePositionSequence"):
            position.RTBeamLimitingDeviceType = renamed[position.RTBeamLimitingDeviceType]
