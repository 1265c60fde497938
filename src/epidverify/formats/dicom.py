"""Opening DICOM files, and taking checked values from them."""

import hashlib
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.multival import MultiValue
from pydicom.pixels.decoders.base import get_decoder
from pydicom.tag import BaseTag, Tag

from epidverify.core.arrays import Floats
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.core.plan import Patient
from epidverify.core.source import SourceFile
from epidverify.formats import jpeg, limits
from epidverify.formats.files import HEAD_BYTES, InputFile
from epidverify.formats.kinds import ENHANCED_IMAGE_CLASSES as ENHANCED_IMAGE_CLASSES
from epidverify.formats.kinds import HALCYON_PLAN_CLASS as HALCYON_PLAN_CLASS
from epidverify.formats.kinds import KINDS, Kind

_KIND_OF_CLASS = {sop_class: kind for kind, each in KINDS.items() for sop_class in each.classes}
_KIND_OF_MODALITY = {each.modality: kind for kind, each in KINDS.items() if each.modality}
_TITLES: dict[str, str] = {kind: each.title for kind, each in KINDS.items()}
_JPEG = (uid.JPEGLossless, uid.JPEGLosslessSV1)
# The file meta's MediaStorageSOPClassUID, with its tag and length.
_CT_CLASS = b"\x02\x00\x02\x00UI\x1a\x00" + uid.CTImageStorage.encode() + b"\x00"
_RT_MARKS = (b".1.481.", *(modality.encode() for modality in _KIND_OF_MODALITY if modality[:2] == "RT"))
_MODALITY = 0x00080060
_INFLATED_HEAD_BYTES = 8 * HEAD_BYTES
_UNDEFINED_LENGTH = 0xFFFFFFFF
EXPORT_AGAIN = "export it again"


class Unusable(Exception):
    """The cause of a refusal, with its remedy. `reading` puts the file's name before it."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Silence pydicom, and turn whatever a bad file provokes into an InputError that names it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        except EpidVerifyError:
            raise
        except Unusable as error:
            raise InputError(f"{name}: {error}") from error
        except Exception as error:  # pydicom parses lazily, and raises a dozen unrelated types.
            raise InputError(f"{name}: the file is damaged or cut short: {EXPORT_AGAIN}") from error


def looks_like_dicom(head: bytes) -> bool:
    """Without a preamble, a file begins with an early element of group 2 or 8."""
    return head[128:132] == b"DICM" or (head[:2] in (b"\x02\x00", b"\x08\x00") and head[3:4] == b"\x00")


def kind_of(head: bytes) -> Kind | None:
    """What a DICOM file's first bytes say that it is. None is an object that is not read."""
    # Slices come by the thousand, and parsing each would take most of a search's time.
    if head.find(_CT_CLASS, 0, 512) >= 0 and not any(mark in head for mark in _RT_MARKS):
        return _KIND_OF_CLASS.get(uid.CTImageStorage)
    meta, _ = _file_meta(head)
    classes = [text(meta, "MediaStorageSOPClassUID")]
    if classes == [uid.MediaStorageDirectoryStorage]:
        return None
    modality = ""
    # A sequence can run on past the first bytes. The file meta alone then says what the file is.
    with suppress(Exception):
        dataset = parsed(head, _INFLATED_HEAD_BYTES, _MODALITY + 1)
        classes.insert(0, text(dataset, "SOPClassUID"))
        modality = text(dataset, "Modality")
    for sop_class in classes:
        if sop_class in _KIND_OF_CLASS:
            return _KIND_OF_CLASS[sop_class]
    # Other makers have private classes too.
    if modality in _KIND_OF_MODALITY:
        return _KIND_OF_MODALITY[modality]
    known = any(uid.UID(sop_class).type == "SOP Class" for sop_class in classes)
    return None if (known and len(head) > 512) or (modality and any(classes)) else "unknown"


def _file_meta(content: bytes) -> tuple[FileMetaDataset, int]:
    """The file meta, which is empty if there is none, and the position at which the data set starts."""
    stream = BytesIO(content)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    return FileMetaDataset(meta), stream.tell()


def parsed(content: bytes, limit_bytes: int, before_tag: int = 2**32, whole: bool = False) -> Dataset:
    """A file's elements up to a tag. Deflated ones are read up to `limit_bytes`; `whole` refuses more."""

    def is_reached(tag: BaseTag, vr: str | None, length: int) -> bool:
        return int(tag) >= before_tag

    meta, start = _file_meta(content)
    if text(meta, "TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return read_partial(BytesIO(content), is_reached, force=True)
    # pydicom would inflate it with no bound on memory.
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    inflated = inflater.decompress(content[start:], limit_bytes + 1)
    if whole and len(inflated) > limit_bytes:
        raise Unusable(f"it inflates past the limit of {limit_bytes / limits.MIB:.0f} MiB for such a file")
    if whole and not inflater.eof:
        raise Unusable(f"the file is cut short: {EXPORT_AGAIN}")
    dataset = read_dataset(BytesIO(inflated), False, True, stop_when=is_reached)
    dataset.file_meta = meta
    return dataset


def open_dataset(file: InputFile, kind: Kind) -> tuple[Dataset, SourceFile]:
    """Parse a whole file of the expected kind. Call it, and use the dataset, inside `reading`."""
    content = file.read(limits.file_bytes(kind))
    head = content[:HEAD_BYTES]
    if not looks_like_dicom(head):
        raise Unusable(f"this is not a DICOM file: {_TITLES[kind]} is needed")
    if (found := kind_of(head)) != kind:
        raise Unusable(f"this is {_TITLES.get(found or '', 'another kind of file')}, not {_TITLES[kind]}")
    dataset = parsed(content, limits.file_bytes(kind), whole=True)
    if short := cut_short(dataset):
        raise Unusable(f"the file is cut short or damaged at {short[0]}: {EXPORT_AGAIN}")
    return dataset, SourceFile(file.name, hashlib.sha256(content).hexdigest())


def cut_short(dataset: Dataset) -> list[BaseTag]:
    """The elements that hold fewer bytes than they claim. pydicom accepts them without a word."""
    return [
        raw.tag
        for raw in dataset.values()
        if isinstance(raw, RawDataElement) and len(raw.value or b"") < raw.length != _UNDEFINED_LENGTH
    ]


def named(keyword: str) -> str:
    return f"{keyword} {Tag(keyword)}"


@cache
def _entry(keyword: str) -> tuple[BaseTag, str]:
    """A keyword's tag and VR. Looking them up takes longer than reading the value."""
    return Tag(keyword), dictionary_VR(keyword)


def text(dataset: Dataset, keyword: str) -> str:
    """The value as written, or "" where there is none."""
    tag, vr = _entry(keyword)
    element = dataset.get_item(tag, keep_deferred=True)
    if element is None:
        return ""
    # Each control point has several code strings, which need no character set and no object of pydicom's.
    is_code = isinstance(element, RawDataElement) and vr == (element.VR or vr) == "CS"
    if is_code and b"\\" not in (written := element.value or b""):
        return written.decode("latin-1").strip(" \0")
    value = dataset.get(keyword)
    if isinstance(value, MultiValue | list):
        return "\\".join(str(part).strip() for part in value)
    return "" if value is None else str(value).strip(" \0")


def items(dataset: Dataset, keyword: str) -> list[Dataset]:
    return list(dataset.get(keyword) or ())


def numbers(dataset: Dataset, keyword: str, count: int | None = None) -> Floats | None:
    """The finite numbers of a tag, or None where it is absent or empty."""
    tag, vr = _entry(keyword)
    element = dataset.get_item(tag, keep_deferred=True)
    if element is None:
        return None
    # Splitting the bytes is ten times as fast as pydicom's object for each leaf position.
    if isinstance(element, RawDataElement) and vr in ("DS", "IS"):
        written = (element.value or b"").decode("latin-1").strip(" \0")
    else:
        written = text(dataset, keyword)
    if not written.strip("\\ "):
        return None
    try:
        values = np.array(written.split("\\"), dtype=float)
    except ValueError:
        values = np.array([np.nan])
    if not np.isfinite(values).all() or "_" in written:
        raise Unusable(f"{named(keyword)} holds {written[:40]!r}, which is not a number: {EXPORT_AGAIN}")
    if count is not None and len(values) != count:
        raise Unusable(f"{named(keyword)} holds {len(values)} values instead of {count}: {EXPORT_AGAIN}")
    return values


def number(dataset: Dataset, keyword: str) -> float | None:
    values = numbers(dataset, keyword, 1)
    return None if values is None else float(values[0])


def integer(dataset: Dataset, keyword: str) -> int | None:
    value = number(dataset, keyword)
    if value is not None and not value.is_integer():
        raise Unusable(f"{named(keyword)} is {value:g}, which is not a whole number: {EXPORT_AGAIN}")
    return None if value is None else int(value)


def missing(keyword: str, unknown: str) -> Unusable:
    return Unusable(f"{named(keyword)} is missing, so {unknown} is unknown: {EXPORT_AGAIN} with that tag")


def required(dataset: Dataset, keyword: str, unknown: str, count: int = 1) -> Floats:
    values = numbers(dataset, keyword, count)
    if values is None:
        raise missing(keyword, unknown)
    return values


def within(dataset: Dataset, keyword: str, unknown: str, low: float, high: float, count: int = 1) -> Floats:
    values = required(dataset, keyword, unknown, count)
    for value in values:
        if not low <= value <= high:
            raise Unusable(f"{named(keyword)} is {value:g}, outside the limits of {low:g} to {high:g}")
    return values


def patient_of(dataset: Dataset) -> Patient:
    return Patient(text(dataset, "PatientID"), text(dataset, "PatientName"))


def referenced_plan_uid(dataset: Dataset) -> str | None:
    plans = items(dataset, "ReferencedRTPlanSequence")
    return (text(plans[0], "ReferencedSOPInstanceUID") or None) if plans else None


def is_fff(dataset: Dataset) -> bool | None:
    """Whether a beam or an image states that it is unflattened."""
    for mode in items(dataset, "PrimaryFluenceModeSequence"):
        kind, name = text(mode, "FluenceMode").upper(), text(mode, "FluenceModeID").upper()
        if kind == "STANDARD":
            return False
        if "FFF" in name:
            return True
        if kind or name:
            raise Unusable(f"the fluence mode {name or kind} is not supported, only standard and FFF")
    return None


def check_pixels(dataset: Dataset, side_limit: int, frames: int = 1) -> tuple[int, int]:
    """Rows and columns, once it is known that the pixels are all there and can be decoded."""
    rows, columns = (int(within(dataset, key, "the size", 2, side_limit)[0]) for key in ("Rows", "Columns"))
    bits = int(within(dataset, "BitsAllocated", "the pixels' format", 8, 32)[0])
    within(dataset, "BitsStored", "the pixels' format", 8, bits)
    within(dataset, "PixelRepresentation", "the pixels' format", 0, 1)
    within(dataset, "SamplesPerPixel", "the pixels' format", 1, 1)
    if not text(dataset, "PhotometricInterpretation").startswith("MONOCHROME"):
        raise Unusable(f"{named('PhotometricInterpretation')} is not MONOCHROME1 or 2: {EXPORT_AGAIN}")
    if not dataset.get("PixelData"):
        raise Unusable(f"the file holds no pixels, and may be cut short: {EXPORT_AGAIN}")
    meta = dataset.file_meta
    if not text(meta, "TransferSyntaxUID"):
        if dataset["PixelData"].is_undefined_length:
            raise missing("TransferSyntaxUID", "the compression")
        little_endian = dataset.original_encoding[1]
        meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
    syntax = meta.TransferSyntaxUID
    if syntax in uid.UncompressedTransferSyntaxes:
        if len(dataset.PixelData) - rows * columns * frames * bits // 8 not in (0, 1):
            raise Unusable(f"the pixels do not fill {frames} × {rows} × {columns} exactly: {EXPORT_AGAIN}")
    elif syntax not in (*_JPEG, uid.RLELossless):
        raise Unusable(f"the pixels are stored as {syntax.name}, which is not read: export it uncompressed")
    elif not get_decoder(syntax).is_available:
        raise Unusable(
            "lossless JPEG needs a decoder: pip install 'epidverify[jpeg]', or export it uncompressed"
        )
    if text(dataset, "LossyImageCompression") == "01":
        raise Unusable("the pixels have been through lossy compression: export the original, uncompressed")
    return rows, columns


def stored_pixels(dataset: Dataset) -> NDArray[Any]:
    return jpeg.decode(dataset) if dataset.file_meta.TransferSyntaxUID in _JPEG else dataset.pixel_array
