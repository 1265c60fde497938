"""Writes a plan as a DICOM RT Plan."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import UID, ExplicitVRLittleEndian, RTPlanStorage, RTStructureSetStorage, generate_uid

from epidverify import __version__
from epidverify.core.arrays import Floats
from epidverify.core.plan import Beam, Patient, Plan, Planning


def derived_uid(*parts: object) -> str:
    """A UID that the same parts always give again."""
    return str(generate_uid(entropy_srcs=[repr(parts)]))


def decimals(values: Iterable[float], places: int = 3) -> list[str]:
    """Numbers as DICOM decimal strings, which hold 16 characters at most."""
    return [np.format_float_positional(round(float(value), places) + 0.0, trim="-") for value in values]


def angle_text(angle_deg: float) -> str:
    """An angle from 0 up to, but never rounded to, 360°."""
    return decimals([round(float(angle_deg), 3) % 360])[0]


def item(**attributes: object) -> Dataset:
    """A dataset from DICOM keywords."""
    dataset = Dataset()
    dataset.update(attributes)  # type: ignore[arg-type]
    return dataset


def new_instance(sop_class: UID, uid: str, modality: str, patient: Patient, study_uid: str) -> Dataset:
    """The patient, study, series and equipment modules, with what is unknown left empty."""
    dataset = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=uid,
        Modality=modality,
        PatientName=patient.name,
        PatientID=patient.id,
        PatientBirthDate="",
        PatientSex="",
        StudyInstanceUID=study_uid or derived_uid("study", uid),
        StudyDate="",
        StudyTime="",
        StudyID="",
        AccessionNumber="",
        ReferringPhysicianName="",
        SeriesInstanceUID=derived_uid("series", uid),
        SeriesNumber=1,
        InstanceNumber=1,
        OperatorsName="",
        Manufacturer="epidverify",
        SoftwareVersions=__version__,
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def _devices(beam: Beam) -> list[tuple[str, Floats, Floats | None]]:
    """Each device's DICOM type, its positions at every control point, and its leaf boundaries."""
    jaws = (("ASYMX", beam.jaws_x_mm), ("ASYMY", beam.jaws_y_mm))
    devices: list[tuple[str, Floats, Floats | None]] = [(t, mm, None) for t, mm in jaws if mm is not None]
    for number, layer in enumerate(beam.layers, 1):
        kind = f"MLC{layer.axis.upper()}{number if len(beam.layers) > 1 else ''}"
        devices.append((kind, np.hstack([layer.bank1_mm, layer.bank2_mm]), layer.boundaries_mm))
    return devices


def _direction(angles_deg: Floats, index: int, rising: str, falling: str) -> str:
    turn = angles_deg[min(index + 1, len(angles_deg) - 1)] - angles_deg[index]
    return "NONE" if turn == 0 else rising if turn > 0 else falling


def _position(kind: str, positions_mm: Floats) -> Dataset:
    position = item(RTBeamLimitingDeviceType=kind)
    # pydicom's object for each leaf's position would take most of the time of writing a plan.
    position.add(DataElement("LeafJawPositions", "DS", decimals(positions_mm), already_converted=True))
    return position


def _control_point(beam: Beam, index: int, dose_rate: float | None) -> Dataset:
    """After the first control point, DICOM states only what changes during the beam.

    A linac needs a couch angle and an isocentre, so those that the beam lacks are written as 0.
    """

    def stated(values: Floats) -> bool:
        return index == 0 or bool(np.ptp(values, axis=0).any())

    point = item(
        ControlPointIndex=index,
        CumulativeMetersetWeight=decimals([beam.cumulative_mu[index] / beam.meterset_mu], 10)[0],
    )
    positions = [_position(kind, mm[index]) for kind, mm, _ in _devices(beam) if stated(mm)]
    if positions:
        point.BeamLimitingDevicePositionSequence = positions
    if stated(beam.gantry_deg):
        point.GantryAngle = angle_text(beam.gantry_deg[index])
        point.GantryRotationDirection = _direction(beam.gantry_deg, index, "CW", "CC")
    if stated(beam.collimator_deg):
        point.BeamLimitingDeviceAngle = angle_text(beam.collimator_deg[index])
        point.BeamLimitingDeviceRotationDirection = _direction(beam.collimator_deg, index, "CC", "CW")
    if index == 0:
        point.NominalBeamEnergy = f"{beam.quality.energy_mv:g}"
        point.PatientSupportAngle = angle_text(beam.couch_deg or 0)
        point.TableTopEccentricAngle = "0"
        point.PatientSupportRotationDirection = point.TableTopEccentricRotationDirection = "NONE"
        point.TableTopVerticalPosition = point.TableTopLongitudinalPosition = None
        point.TableTopLateralPosition = None
        point.IsocenterPosition = decimals(beam.isocentre_mm or (0, 0, 0))
        if dose_rate is not None:
            point.DoseRateSet = f"{dose_rate:g}"
    return point


def beam_dataset(beam: Beam, dose_rate_mu_per_min: float | None = None) -> Dataset:
    """One item of a BeamSequence. Its MU belong in the fraction group: see `referenced_beam`."""
    moving = [beam.gantry_deg, beam.collimator_deg, *(mm for _, mm, _ in _devices(beam))]
    devices = []
    for kind, positions_mm, boundaries_mm in _devices(beam):
        devices.append(item(RTBeamLimitingDeviceType=kind, NumberOfLeafJawPairs=positions_mm.shape[1] // 2))
        if boundaries_mm is not None:
            devices[-1].LeafPositionBoundaries = decimals(boundaries_mm)
    points = range(len(beam.cumulative_mu))
    dataset = item(
        BeamNumber=beam.number,
        BeamName=beam.name,
        BeamType="DYNAMIC" if any(np.ptp(values, axis=0).any() for values in moving) else "STATIC",
        RadiationType="PHOTON",
        TreatmentDeliveryType="TREATMENT",
        TreatmentMachineName=beam.machine_name,
        PrimaryDosimeterUnit="MU",
        SourceAxisDistance=f"{beam.sad_mm:g}",
        BeamLimitingDeviceSequence=devices,
        NumberOfWedges=0,
        NumberOfCompensators=0,
        NumberOfBoli=0,
        NumberOfBlocks=0,
        FinalCumulativeMetersetWeight="1",
        NumberOfControlPoints=len(points),
        ControlPointSequence=[_control_point(beam, index, dose_rate_mu_per_min) for index in points],
    )
    if beam.layers and beam.layers[0].maker:
        dataset.Manufacturer = beam.layers[0].maker
    if beam.quality.fff is not None:
        mode = {"FluenceMode": "NON_STANDARD", "FluenceModeID": "FFF"} if beam.quality.fff else {}
        dataset.PrimaryFluenceModeSequence = [item(**{"FluenceMode": "STANDARD"} | mode)]
    return dataset


def referenced_beam(beam: Beam) -> Dataset:
    """One item of a fraction group's ReferencedBeamSequence."""
    return item(ReferencedBeamNumber=beam.number, BeamMeterset=decimals([beam.meterset_mu], 6)[0])


def plan_dataset(plan: Plan) -> Dataset:
    """An unapproved plan. Excluded beams are left out: only their names are known."""
    dataset = new_instance(RTPlanStorage, plan.uid, "RTPLAN", plan.patient, plan.study_uid)
    dataset.RTPlanLabel = plan.label[:16]
    dataset.RTPlanName = plan.label[:64]
    dataset.RTPlanDate = dataset.RTPlanTime = ""
    dataset.RTPlanGeometry = "TREATMENT_DEVICE"
    dataset.ApprovalStatus = "UNAPPROVED"
    dataset.BeamSequence = [beam_dataset(beam) for beam in plan.beams]
    _add_patient_setups(dataset, plan.beams)
    groups = sorted({beam.fraction_group for beam in plan.beams})
    dataset.FractionGroupSequence = [
        item(
            FractionGroupNumber=group,
            NumberOfFractionsPlanned=next(b.fractions or 1 for b in plan.beams if b.fraction_group == group),
            NumberOfBeams=sum(beam.fraction_group == group for beam in plan.beams),
            NumberOfBrachyApplicationSetups=0,
            ReferencedBeamSequence=[referenced_beam(b) for b in plan.beams if b.fraction_group == group],
        )
        for group in groups
    ]
    _add_planning(dataset, plan.planning)
    return dataset


def _add_planning(dataset: Dataset, planning: Planning) -> None:
    """What ties the plan to a patient's CT and structures, and the prescriptions."""
    if planning.frame_of_reference:
        dataset.FrameOfReferenceUID, dataset.PositionReferenceIndicator = planning.frame_of_reference, ""
    if planning.structure_set_uid:
        dataset.RTPlanGeometry = "PATIENT"
        dataset.ReferencedStructureSetSequence = [
            item(
                ReferencedSOPClassUID=RTStructureSetStorage,
                ReferencedSOPInstanceUID=planning.structure_set_uid,
            )
        ]
    if planning.prescriptions:
        dataset.DoseReferenceSequence = [
            item(
                DoseReferenceNumber=number,
                DoseReferenceStructureType="SITE",
                DoseReferenceDescription=name[:64],
                DoseReferenceType="TARGET",
                TargetPrescriptionDose=decimals([gy])[0],
            )
            for number, (name, gy) in enumerate(planning.prescriptions, 1)
        ]


def _add_patient_setups(dataset: Dataset, beams: Sequence[Beam]) -> None:
    """One setup for each position. A beam with none gets an empty one, so as not to take another's."""
    positions = list(dict.fromkeys(beam.patient_position for beam in beams))
    if not any(positions):
        return
    dataset.PatientSetupSequence = [
        item(PatientSetupNumber=number, PatientPosition=position)
        for number, position in enumerate(positions, 1)
    ]
    for entry, beam in zip(dataset.BeamSequence, beams, strict=True):
        entry.ReferencedPatientSetupNumber = positions.index(beam.patient_position) + 1


def write_plan(path: Path, plan: Plan) -> None:
    """The same plan always gives the same bytes."""
    plan_dataset(plan).save_as(path, enforce_file_format=True)
