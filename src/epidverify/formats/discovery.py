"""Searching files, folders and archives by content for plans, images and doses."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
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
from epidverify.formats.kinds import KINDS, FileKind, Inventory, Kind, Problem
from epidverify.formats.options import NO_OPTIONS, ReadOptions, entry_for
from epidverify.formats.plans.read import plan_from

__all__ = ["Inventory", "Problem", "ReadOptions", "discover", "plan_key", "problem_with"]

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


def found_plan(file: InputFile, options: ReadOptions) -> tuple[Plan, Hashable]:
    plan = plan_from(file, options)
    return plan, plan_key(plan)


def found_dose(file: InputFile, options: ReadOptions) -> tuple[StoredDose, Hashable]:
    dose = stored_dose_from(file)
    return dose, dose.facts.source.sha256


def found_file(file: InputFile, options: ReadOptions) -> tuple[InputFile, Hashable]:
    """For a kind of file that is read only by the command that needs it."""
    return file, file


@cache
def _function(name: str) -> Any:
    return resolve_name(f"epidverify.formats.{name}")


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
    for name, gather in {kind.field: kind.gather for kind in KINDS.values() if kind.gather}.items():
        if found[name]:
            objects, problems = _function(gather)(found[name])
            found[name] = tuple(objects)
            search.problems += problems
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
        self.found: dict[str, dict[Any, InputFile]] = {kind.field: {} for kind in KINDS.values()}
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
                kind = kind_of_other(head)
                self._add_other(file, head, kind)
                return
            with reading(file.name):
                kind = kind_of(head)
                if kind == "unknown":
                    raise Unusable(_NOT_DICOM)
            if kind:
                self._read(file, KINDS[kind])
            if kind in (None, "structures", "ct"):
                self.ignored.append(file.name)
        except InputError as error:
            self.problems.append(problem_with(file, kind or "unknown", error))

    def _add_other(self, file: InputFile, head: bytes, kind: Kind | None) -> None:
        if kind:
            self._read(file, KINDS[kind])
        elif problem := failed_export(file.unpacked_name(), head):
            self.problems.append(replace(problem, name=file.name))
            return
        # Text doses stay among the strays, since only some commands use them.
        if kind in (None, "text dose"):
            self.ignored.append(file.name)
            self.strays.append(file)

    def _read(self, file: InputFile, kind: FileKind) -> None:
        item, key = _function(kind.read)(file, self.options)
        if key in self._first_names:
            self.duplicates.append((file.name, self._first_names[key]))
        else:
            self._first_names[key] = file.name
            self.found[kind.field][item] = file


def kind_of_other(head: bytes) -> Kind | None:
    """What the first bytes of a file that is not DICOM say that it is."""
    return next((name for name, k in KINDS.items() if k.recognises and _function(k.recognises)(head)), None)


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
    for kind, each in KINDS.items():
        if each.named and re.search(each.named, name):
            reason = f"it is named as {each.title}, but is damaged or empty: copy it again, or remove it"
            return Problem(name, reason, kind, may_be_delivery=False)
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


def problem_with(file: InputFile, kind: Kind, error: InputError) -> Problem:
    """What is wrong with a file, and whose it is as far as that can still be read."""
    reason = str(error).removeprefix(f"{file.name}: ")
    problem = Problem(file.name, reason, kind, may_be_delivery=kind in ("image", "unknown"))
    if kind == "unknown":
        return problem
    try:
        content = file.read(limits.file_bytes(kind))
    except InputError:
        return problem
    problem = replace(problem, sha256=hashlib.sha256(content).hexdigest())
    if not looks_like_dicom(content) or (dataset := _salvaged(file.name, content, kind)) is None:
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
            dataset = parsed(content, limits.file_bytes(kind), end)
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
