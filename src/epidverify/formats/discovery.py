"""Searching files, folders and archives by content for plans, images and doses."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.errors import InputError
from epidverify.core.image import StoredImage
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats import limits
from epidverify.formats.archives import SUFFIXES, packing_of
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Kind,
    Unusable,
    cut_short,
    integer,
    kind_of,
    looks_like_dicom,
    parsed,
    reading,
    referenced_plan_uid,
    text,
)
from epidverify.formats.doses.read import StoredDose, stored_dose_from
from epidverify.formats.files import InputFile, Opener, list_files
from epidverify.formats.images.acquisition import other_than_delivery, taken_at
from epidverify.formats.images.read import stored_image_from
from epidverify.formats.options import NO_OPTIONS, ReadOptions, entry_for
from epidverify.formats.plans.read import plan_from
from epidverify.formats.text_doses.kinds import text_kind_of

__all__ = ["Inventory", "Problem", "ReadOptions", "discover", "plan_key"]

T = TypeVar("T")
_NOT_DICOM = f"it is damaged, cut short or not DICOM: {EXPORT_AGAIN}, or remove it"
# macOS keeps a file's attributes in `._NAME` beside it, on other systems' disks and in archives.
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# What a browser or a file transfer adds to a name until the file is whole.
_UNFINISHED = re.compile(r"(\.(part|partial|filepart|crdownload|download|tmp))+$")
_DICOM_ENDINGS = (".dcm", ".dicom", ".dic", ".ima", ".rtimage", ".rtplan")
_OTHER_ENDING = re.compile(r"\.[a-z]{1,5}$")
# Exports are also named by their kind or their UID, with no ending.
_DICOM_NAME = re.compile(r"^(ri|rp|rtimage|rtplan)[._-]|\d+(\.\d+){3}$")
_ALWAYS_EMPTY = ("lockfile", "icon\r")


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


@dataclass(frozen=True, eq=False)
class Inventory:
    """`ignored` names other DICOM objects and stray files; `strays` opens those that are not DICOM.

    `text_doses` are the strays that hold an array's readings or a plane. `duplicates` pairs each copy that
    was dropped with the file that was kept. `plan_files` opens a plan again.
    """

    plans: tuple[Plan, ...] = ()
    images: tuple[StoredImage, ...] = ()
    doses: tuple[StoredDose, ...] = ()
    problems: tuple[Problem, ...] = ()
    ignored: tuple[str, ...] = ()
    strays: tuple[InputFile, ...] = ()
    duplicates: tuple[tuple[str, str], ...] = ()
    text_doses: tuple[InputFile, ...] = ()
    plan_files: Mapping[Plan, InputFile] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reader:
    """How one kind of file gets into the `field` of an Inventory.

    `read` gives the object, and a key that two copies of it share. `recognises` is for files that are not
    DICOM, and is given their first bytes.
    """

    field: str
    read: Callable[[InputFile, ReadOptions], tuple[object, Hashable]]
    recognises: Callable[[bytes], object] | None = None


def _read_plan(file: InputFile, options: ReadOptions) -> tuple[Plan, Hashable]:
    plan = plan_from(file, options)
    return plan, plan_key(plan)


def _read_dose(file: InputFile, options: ReadOptions) -> tuple[StoredDose, Hashable]:
    dose = stored_dose_from(file)
    return dose, dose.facts.source.sha256


# A new kind of file is a row here, with its field of Inventory. A DICOM one takes its name in DICOM_KINDS.
_READERS = {
    "plan": _Reader("plans", _read_plan),
    "image": _Reader("images", stored_image_from),
    "dose": _Reader("doses", _read_dose),
    "text dose": _Reader("text_doses", lambda file, _: (file, file), text_kind_of),
}


def discover(
    paths: Sequence[Path], options: ReadOptions = NO_OPTIONS, progress: Progress = silent
) -> Inventory:
    """A bad file becomes a Problem. Only a missing path, a closed folder or a limit is an InputError."""
    files, opener, search = list_files(paths), Opener(), _Search(options)
    for done, path in enumerate(files):
        progress("Reading files", done, len(files))
        for file, head in opener.heads(path):
            search.add(file, head)
    progress("Reading files", len(files), len(files))
    found: dict[str, Any] = {name: tuple(objects) for name, objects in search.found.items()}
    inventory = Inventory(
        **found,
        problems=tuple(search.problems),
        ignored=tuple(search.ignored),
        strays=tuple(search.strays),
        duplicates=tuple(search.duplicates),
        plan_files=search.found["plans"],
    )
    _check_scale_table(inventory.images, options)
    return inventory


class _Search:
    """`found` holds, for each field of the Inventory, its objects with their files."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.found: dict[str, dict[Any, InputFile]] = {reader.field: {} for reader in _READERS.values()}
        self.problems: list[Problem] = []
        self.ignored: list[str] = []
        self.strays: list[InputFile] = []
        self.duplicates: list[tuple[str, str]] = []
        self._first_names: dict[Hashable, str] = {}

    def add(self, file: InputFile, head: bytes | InputError) -> None:
        kind: Kind | None = "unknown"
        try:
            if isinstance(head, InputError):
                raise head
            if not looks_like_dicom(head):
                self._add_stray(file, head)
                return
            with reading(file.name):
                kind = kind_of(head)
                if kind == "unknown":
                    raise Unusable(_NOT_DICOM)
            if kind:
                self._read(file, _READERS[kind])
            else:
                self.ignored.append(file.name)
        except InputError as error:
            self.problems.append(_problem(file, kind or "unknown", error))

    def _add_stray(self, file: InputFile, head: bytes) -> None:
        if reader := next((r for r in _READERS.values() if r.recognises and r.recognises(head)), None):
            self._read(file, reader)
        elif problem := failed_export(file.unpacked_name(), head):
            self.problems.append(replace(problem, name=file.name))
            return
        self.ignored.append(file.name)
        self.strays.append(file)

    def _read(self, file: InputFile, reader: _Reader) -> None:
        item, key = reader.read(file, self.options)
        if key in self._first_names:
            self.duplicates.append((file.name, self._first_names[key]))
        else:
            self._first_names[key] = file.name
            self.found[reader.field][item] = file


def failed_export(name: str, head: bytes) -> Problem | None:
    """What is wrong with a file that is not DICOM, if it was meant to be an export.

    An export that failed can leave a file with nothing but its name to know it by. An empty archive and a
    text are whole, so they hide no delivery.
    """
    if head.startswith(_APPLE_DOUBLE):
        return None
    if packing_of(head):
        return Problem(name, "the archive holds no files: make it again", "unknown", may_be_delivery=False)
    name = _UNFINISHED.sub("", name.lower())
    if name.endswith(SUFFIXES):
        reason = "the archive is damaged, or of a kind that is not read: unpack it yourself, or remove it"
        return Problem(name, reason, "unknown")
    if not _meant_as_dicom(name, head):
        return None
    if head and not _CONTROL_BYTE.search(head):
        return Problem(name, f"it holds text, not DICOM: {EXPORT_AGAIN}", "unknown", may_be_delivery=False)
    return Problem(name, _NOT_DICOM, "unknown")


def _meant_as_dicom(name: str, head: bytes) -> bool:
    """A file that is empty or all zeros counts unless its name says that it is something else."""
    if name.endswith(_DICOM_ENDINGS):
        return True
    if _OTHER_ENDING.search(name) or name.startswith(".") or name in _ALWAYS_EMPTY:
        return False
    return bool(_DICOM_NAME.search(name)) or not head.strip(b"\0")


def plan_key(plan: Plan) -> Hashable:
    """The same for two exports of one plan, whose files differ in their dates."""
    digest = hashlib.sha256()

    def add(value: object) -> None:
        if isinstance(value, tuple):
            for part in value:
                add(part)
        else:
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())

    for beam in plan.beams:
        add(astuple(beam))
    return plan.uid, plan.patient, plan.excluded, digest.digest()


def _problem(file: InputFile, kind: Kind, error: InputError) -> Problem:
    reason = str(error).removeprefix(f"{file.name}: ")
    problem = Problem(file.name, reason, kind, may_be_delivery=kind in ("image", "unknown"))
    if kind == "unknown":
        return problem
    try:
        content = file.read(limits.FILE_BYTES[kind])
    except InputError:
        return problem
    problem = replace(problem, sha256=hashlib.sha256(content).hexdigest())
    if (dataset := _salvaged(file.name, content, kind)) is None:
        return problem

    def attempt(read: Callable[[Dataset], T]) -> T | None:
        with suppress(InputError), reading(file.name):
            return read(dataset)
        return None

    plan_uid = attempt((lambda d: text(d, "SOPInstanceUID")) if kind == "plan" else referenced_plan_uid)
    return replace(
        problem,
        patient_id=attempt(lambda d: text(d, "PatientID")) or None,
        plan_uid=plan_uid or None,
        beam_number=attempt(lambda d: integer(d, "ReferencedBeamNumber")),
        taken_at=attempt(taken_at),
        may_be_delivery=kind == "image" and not attempt(other_than_delivery),
    )


def _salvaged(name: str, content: bytes, kind: Kind) -> Dataset | None:
    """The elements that can still be read whole: half a UID would pass for another plan's."""
    # Up to the pixels or, failing that, up to the end of the patient's group.
    for end in (0x7FE00000, 0x00110000):
        with suppress(InputError), reading(name):
            dataset = parsed(content, limits.FILE_BYTES[kind], end)
            for tag in cut_short(dataset):
                del dataset[tag]
            return dataset
    return None


def _check_scale_table(images: Sequence[StoredImage], options: ReadOptions) -> None:
    named = defaultdict(list)
    for image in images:
        if entry := entry_for(image.acquisition.source.name, options.scale_factors):
            named[entry].append(image.acquisition.source.name)
    for entry, names in named.items():
        if len(names) > 1:
            raise InputError(
                f"the scale factor for {entry} fits both {names[0]} and {names[1]}: add its folder"
            )
