"""Writing RT Doses. A plane is laid out as for head-first supine at gantry and couch 0."""

import uuid
import warnings
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds

from epidverify import __version__
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient, Plan
from epidverify.core.planes import Dose
from epidverify.core.volumes import DoseVolume

# A dose with this Manufacturer is never taken for a planning system's.
MAKER = "epidverify"
# Steps of 0.0015 % of the maximum are ample, and dciodvfy cannot check 32-bit pixels.
_TOP_LEVEL = 65535
_EMPTY = (
    "AccessionNumber",
    "OperatorsName",
    "PatientBirthDate",
    "PatientSex",
    "PositionReferenceIndicator",
    "ReferringPhysicianName",
    "SeriesNumber",
    "SliceThickness",
    "StudyDate",
    "StudyID",
    "StudyTime",
)


def write_dose(
    path: Path,
    dose: Dose,
    *,
    patient: Patient = Patient(),  # noqa: B008  (frozen)
    study_uid: str = "",
    plan_uid: str | None = None,
    beam_number: int | None = None,
    fraction_group: int = 1,
    comment: str = "",
) -> None:
    """Write one fraction of one beam. RT Dose has no mask and no sign: such pixels are written as 0."""
    with warnings.catch_warnings():
        # Identifiers are copied as the plan has them, valid or not.
        warnings.simplefilter("ignore")
        dataset = _identity(patient, study_uid, comment)
        _add_plane(dataset, dose)
        if plan_uid:
            dataset.ReferencedRTPlanSequence = [_reference(plan_uid, beam_number, fraction_group)]
        _save(dataset, path)


def write_dose_volume(
    path: Path, dose: DoseVolume, plan: Plan, frame_of_reference: str, comment: str, maker: str = MAKER
) -> None:
    """Write a plan's dose for the whole course. The voxels must be of even size in x and y."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset = _identity(plan.patient, plan.study_uid, comment)
        dataset.Manufacturer = maker
        dataset.FrameOfReferenceUID = frame_of_reference or dataset.FrameOfReferenceUID
        x_mm, y_mm, z_mm = dose.voxels.axes_mm
        _add_pixels(dataset, dose.gy, "PLAN")
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.ImagePositionPatient = _written(x_mm[0], y_mm[0], z_mm[0])
        dataset.PixelSpacing = _written(np.diff(y_mm).mean().round(8), np.diff(x_mm).mean().round(8))
        dataset.NumberOfFrames, dataset.FrameIncrementPointer = len(z_mm), Tag("GridFrameOffsetVector")
        dataset.GridFrameOffsetVector = _written(*(z_mm - z_mm[0]).round(6))
        dataset.ReferencedRTPlanSequence = [_reference(plan.uid, None, 1)]
        _save(dataset, path)


def _save(dataset: Dataset, path: Path) -> None:
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    try:
        dataset.save_as(unfinished, enforce_file_format=True)
        unfinished.replace(path)
    except OSError as error:
        with suppress(OSError):
            unfinished.unlink()
        raise InputError(f"{path}: cannot write there: {error.strerror}") from error


def _identity(patient: Patient, study_uid: str, comment: str) -> Dataset:
    dataset, now = Dataset(), datetime.now()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    for keyword in _EMPTY:
        setattr(dataset, keyword, None)
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.SOPClassUID, dataset.Modality = uid.RTDoseStorage, "RTDOSE"
    dataset.SOPInstanceUID = uid.generate_uid(None)
    dataset.SeriesInstanceUID = uid.generate_uid(None)
    dataset.FrameOfReferenceUID = uid.generate_uid(None)
    dataset.StudyInstanceUID = study_uid or uid.generate_uid(None)
    dataset.PatientID, dataset.PatientName = patient.id, patient.name
    dataset.Manufacturer, dataset.SoftwareVersions = MAKER, __version__
    dataset.ContentDate, dataset.ContentTime = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    dataset.InstanceNumber = 1
    dataset.DoseComment = " ".join(comment.replace("\\", "/").split()).encode()[:64].decode(errors="ignore")
    return dataset


def _written(*values: float) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _add_plane(dataset: Dataset, dose: Dose) -> None:
    grid = dose.grid
    gy = dose.gy if dose.masked is None else np.where(dose.masked, 0, dose.gy)
    _add_pixels(dataset, gy[::-1], "BEAM_SESSION")
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
    dataset.ImagePositionPatient = _written(grid.x0_mm, 0, grid.y_mm[-1])
    dataset.PixelSpacing = _written(grid.dy_mm, grid.dx_mm)


def _add_pixels(dataset: Dataset, gy: Floats, summation: str) -> None:
    gy = np.maximum(gy, 0).astype(float)
    dataset.DoseGridScaling = scaling = f"{max(gy.max(), 1e-9) / _TOP_LEVEL:.8e}"
    dataset.DoseUnits, dataset.DoseType, dataset.DoseSummationType = "GY", "PHYSICAL", summation
    dataset.Rows, dataset.Columns = gy.shape[-2:]
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation = 16, 16, 15, 0
    dataset.PixelData = np.rint(gy / float(scaling)).astype("<u2").tobytes()


def _reference(plan_uid: str, beam_number: int | None, fraction_group: int) -> Dataset:
    plan = Dataset()
    plan.ReferencedSOPClassUID, plan.ReferencedSOPInstanceUID = uid.RTPlanStorage, plan_uid
    if beam_number is not None:
        group, beam = Dataset(), Dataset()
        beam.ReferencedBeamNumber = beam_number
        group.ReferencedFractionGroupNumber, group.ReferencedBeamSequence = fraction_group, [beam]
        plan.ReferencedFractionGroupSequence = [group]
    return plan
