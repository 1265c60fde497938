"""Writing a CT series and its structures, as a planning system would export them."""

from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset

from epidverify.core.plan import Plan
from epidverify.core.structures import Structure
from epidverify.core.volumes import CtVolume
from epidverify.formats.plans.write import decimals, derived_uid, item, new_instance

_INTERCEPT_HU = -1024


def _series_uid(plan: Plan) -> str:
    return derived_uid("CT", plan.planning.frame_of_reference)


def write_ct(folder: Path, ct: CtVolume, plan: Plan) -> None:
    """One file for each slice, of the plan's patient and frame of reference. Pixels are of even size."""
    x_mm, y_mm, z_mm = ct.voxels.axes_mm
    for index, (z, hu) in enumerate(zip(z_mm, ct.hu, strict=True), 1):
        own_uid = derived_uid(_series_uid(plan), float(z))
        dataset = new_instance(uid.CTImageStorage, own_uid, "CT", plan.patient, plan.study_uid)
        dataset.update(
            item(
                SeriesInstanceUID=_series_uid(plan),
                InstanceNumber=index,
                ImageType=["DERIVED", "SECONDARY", "AXIAL"],
                FrameOfReferenceUID=plan.planning.frame_of_reference,
                PositionReferenceIndicator="",
                PatientPosition=plan.beams[0].patient_position or "",
                KVP="",
                AcquisitionNumber="",
                SliceThickness=decimals([np.gradient(z_mm)[index - 1]])[0],
                ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
                ImagePositionPatient=decimals([x_mm[0], y_mm[0], z]),
                PixelSpacing=decimals([y_mm[1] - y_mm[0], x_mm[1] - x_mm[0]], 6),
                Rows=len(y_mm),
                Columns=len(x_mm),
                SamplesPerPixel=1,
                PhotometricInterpretation="MONOCHROME2",
                BitsAllocated=16,
                BitsStored=16,
                HighBit=15,
                PixelRepresentation=0,
                RescaleSlope=1,
                RescaleIntercept=_INTERCEPT_HU,
                PixelData=(hu.astype(int) - _INTERCEPT_HU).clip(0).astype("<u2").tobytes(),
            )
        )
        dataset.save_as(folder / f"CT.{index:03d}.dcm", enforce_file_format=True)


def write_structures(path: Path, structures: tuple[Structure, ...], plan: Plan) -> None:
    """The set that the plan references."""
    frame = plan.planning.frame_of_reference
    own_uid = plan.planning.structure_set_uid
    dataset = new_instance(uid.RTStructureSetStorage, own_uid, "RTSTRUCT", plan.patient, plan.study_uid)
    # Explicit VR limits a contour to 64 kB.
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dataset.StructureSetLabel, dataset.StructureSetDate, dataset.StructureSetTime = plan.label[:16], "", ""
    dataset.ReferencedFrameOfReferenceSequence = [item(FrameOfReferenceUID=frame)]
    dataset.StructureSetROISequence = [
        item(
            ROINumber=s.number, ROIName=s.name, ReferencedFrameOfReferenceUID=frame, ROIGenerationAlgorithm=""
        )
        for s in structures
    ]
    dataset.ROIContourSequence = [
        item(ReferencedROINumber=structure.number, ContourSequence=_contours(structure))
        for structure in structures
    ]
    dataset.RTROIObservationsSequence = [_observation(structure) for structure in structures]
    dataset.save_as(path, enforce_file_format=True)


def _contours(structure: Structure) -> list[Dataset]:
    return [
        item(
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=len(mm),
            ContourData=np.column_stack([mm, np.full(len(mm), slab.z_mm)]).round(3).ravel().tolist(),
        )
        for slab in structure.slabs
        for mm in slab.contours_mm
    ]


def _observation(structure: Structure) -> Dataset:
    observation = item(
        ObservationNumber=structure.number,
        ReferencedROINumber=structure.number,
        RTROIInterpretedType=structure.kind,
        ROIInterpreter="",
    )
    if structure.density is not None:
        observation.ROIPhysicalPropertiesSequence = [
            item(ROIPhysicalProperty="REL_ELEC_DENSITY", ROIPhysicalPropertyValue=f"{structure.density:g}")
        ]
    return observation
