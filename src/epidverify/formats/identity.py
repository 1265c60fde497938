"""Whose a DICOM object is, and what it belongs with, read from its header alone."""

from dataclasses import dataclass

from epidverify.core.plan import Patient
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    cut_short,
    items,
    open_dataset,
    parsed,
    patient_of,
    reading,
    referenced_plan_uid,
    text,
)
from epidverify.formats.files import InputFile

_PIXEL_DATA = 0x7FE00000
_MOST_INFLATED_BYTES = 2**28


@dataclass(frozen=True)
class Identity:
    """Each text is empty where the file does not state it. `plan_uid` is the plan that it references."""

    patient: Patient
    uid: str
    series_uid: str
    frame_uid: str
    plan_uid: str
    label: str


def check_slice_is_whole(file: InputFile) -> None:
    """Raises InputError for a CT slice that was cut short, though its header may be sound."""
    with reading(file.name):
        if "PixelData" not in open_dataset(file, "ct")[0]:
            raise Unusable(f"the slice has no pixels: {EXPORT_AGAIN}")


def identity_of(name: str, content: bytes) -> Identity:
    """For any class of object. Raises InputError."""
    with reading(name):
        dataset = parsed(content, _MOST_INFLATED_BYTES, _PIXEL_DATA)
        # Half a UID would pass for another object's.
        for tag in cut_short(dataset):
            del dataset[tag]
        frames = {
            text(each, "FrameOfReferenceUID") for each in items(dataset, "ReferencedFrameOfReferenceSequence")
        }
        frames = (frames | {text(dataset, "FrameOfReferenceUID")}) - {""}
        return Identity(
            patient_of(dataset),
            text(dataset, "SOPInstanceUID"),
            text(dataset, "SeriesInstanceUID"),
            frames.pop() if len(frames) == 1 else "",
            referenced_plan_uid(dataset) or "",
            text(dataset, "StructureSetLabel") or text(dataset, "SeriesDescription"),
        )
