"""The kinds of file that are read: how each is recognised, what reads it and where a search puts it.

A new kind of file is added here alone: its name in `Kind`, a row of `KINDS` and a field of `Inventory`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Literal

from pydicom import uid

if TYPE_CHECKING:
    from epidverify.core.image import StoredImage
    from epidverify.core.log import StoredLog
    from epidverify.core.plan import Plan
    from epidverify.formats.doses.read import StoredDose
    from epidverify.formats.files import InputFile

Kind = Literal["plan", "image", "dose", "text dose", "structures", "ct", "log", "record", "unknown"]

# Varian's class for plans with two layers of leaves, which the classic devices cannot describe.
HALCYON_PLAN_CLASS = "1.2.246.352.70.1.70"
ENHANCED_IMAGE_CLASSES = (uid.EnhancedRTImageStorage, uid.EnhancedContinuousRTImageStorage)


@dataclass(frozen=True)
class FileKind:
    """How one kind of file gets into the `field` of an Inventory. `title` is what messages call it.

    Functions are named as `module:function` within `formats`, and are imported when first needed.
    `read(file, options)` gives the object, and a key that two copies of it share. A DICOM object is known by
    its `classes` or its `modality`, and any other file by `recognises(first_bytes)`. Where files and objects
    are not one to one, `gather(objects)` turns what was read into the field's objects and a list of Problems.
    A file whose name in small letters has the pattern `named` is a damaged one if it is not recognised.
    """

    title: str
    field: str
    read: str
    modality: str = ""
    classes: tuple[str, ...] = ()
    recognises: str = ""
    gather: str = ""
    named: str = ""


KINDS: dict[Kind, FileKind] = {
    "plan": FileKind(
        "an RT Plan",
        "plans",
        "discovery:found_plan",
        "RTPLAN",
        (uid.RTPlanStorage, uid.RTIonPlanStorage, HALCYON_PLAN_CLASS),
    ),
    "image": FileKind(
        "an RT Image",
        "images",
        "images.read:stored_image_from",
        "RTIMAGE",
        (uid.RTImageStorage, *ENHANCED_IMAGE_CLASSES),
    ),
    "dose": FileKind("an RT Dose", "doses", "discovery:found_dose", "RTDOSE", (uid.RTDoseStorage,)),
    "structures": FileKind(
        "an RT Structure Set",
        "structure_sets",
        "discovery:found_file",
        "RTSTRUCT",
        (uid.RTStructureSetStorage,),
    ),
    "ct": FileKind("a CT slice", "ct_slices", "discovery:found_file", classes=(uid.CTImageStorage,)),
    "text dose": FileKind(
        "a dose in a text file",
        "text_doses",
        "discovery:found_file",
        recognises="text_doses.kinds:text_kind_of",
    ),
    "log": FileKind(
        "a linac's log",
        "logs",
        "logs.read:found_log",
        recognises="logs.marks:log_format_of",
        gather="logs.read:gathered",
        named=r"\.(dlg|trf)$|_\d{14}\.bin$",
    ),
    "record": FileKind(
        "an RT Beams Treatment Record",
        "logs",
        "logs.read:found_log",
        classes=(uid.RTBeamsTreatmentRecordStorage,),
        gather="logs.read:gathered",
    ),
}


@dataclass(frozen=True, eq=False)
class Inventory:
    """`ignored` names other DICOM objects and stray files; `strays` opens those that are not DICOM.

    `text_doses` are the strays that hold an array's readings or a plane. `duplicates` pairs each copy that
    was dropped with the file that was kept. `plan_files` opens a plan again.

    `structure_sets` and `ct_slices` are read only for a plan that needs them, and are among `ignored` too.
    """

    plans: tuple[Plan, ...] = ()
    images: tuple[StoredImage, ...] = ()
    doses: tuple[StoredDose, ...] = ()
    problems: tuple[Problem, ...] = ()
    ignored: tuple[str, ...] = ()
    strays: tuple[InputFile, ...] = ()
    duplicates: tuple[tuple[str, str], ...] = ()
    text_doses: tuple[InputFile, ...] = ()
    structure_sets: tuple[InputFile, ...] = ()
    ct_slices: tuple[InputFile, ...] = ()
    logs: tuple[StoredLog, ...] = ()
    plan_files: Mapping[Plan, InputFile] = field(default_factory=dict)


@dataclass(frozen=True)
class Problem:
    """A file that cannot be used, with what could still be read of its identity.

    `reason` does not repeat the name. `plan_uid` is a plan's own UID, or the one that an image references.
    `may_be_delivery` is false where the file is known to be no record of a beam, as a predicted image is.
    """

    name: str
    reason: str
    kind: Kind
    patient_id: str | None = None
    plan_uid: str | None = None
    beam_number: int | None = None
    taken_at: datetime | None = None
    may_be_delivery: bool = True
    sha256: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"
