"""A report as a DICOM Encapsulated PDF (PS3.3 A.45.1), in the study of the plan that it is about."""

from datetime import datetime

from pydicom.dataset import Dataset
from pydicom.uid import EncapsulatedPDFStorage

from epidverify.formats.dicom import open_dataset, patient_of, reading, text
from epidverify.formats.files import InputFile
from epidverify.formats.plans.write import item, new_instance

# An archive files an object by these, and may take one that lacks them for another patient's.
_COPIED = (
    "IssuerOfPatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_LONGEST_DESCRIPTION = 64


def encapsulated_pdf(pdf: bytes, plan_file: InputFile, uid: str, title: str, made_at: datetime) -> Dataset:
    """Raises InputError if the plan cannot be read."""
    with reading(plan_file.name):
        plan, _ = open_dataset(plan_file, "plan")
        dataset = new_instance(
            EncapsulatedPDFStorage, uid, "DOC", patient_of(plan), text(plan, "StudyInstanceUID")
        )
        dataset.update(item(**{keyword: text(plan, keyword) for keyword in _COPIED}))
        source = item(
            ReferencedSOPClassUID=text(plan, "SOPClassUID"),
            ReferencedSOPInstanceUID=text(plan, "SOPInstanceUID"),
        )
    del dataset.OperatorsName
    dataset.update(
        item(
            SeriesDescription=title[:_LONGEST_DESCRIPTION],
            ConversionType="WSD",
            ContentDate=f"{made_at:%Y%m%d}",
            ContentTime=f"{made_at:%H%M%S}",
            AcquisitionDateTime="",
            BurnedInAnnotation="YES",
            SourceInstanceSequence=[source],
            DocumentTitle=title,
            ConceptNameCodeSequence=[],
            MIMETypeOfEncapsulatedDocument="application/pdf",
            EncapsulatedDocument=pdf + b"\0" * (len(pdf) % 2),
            EncapsulatedDocumentLength=len(pdf),
        )
    )
    return dataset
