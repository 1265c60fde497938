"""Reading a CT series. Slices come by the thousand, so only those of the wanted frame are read whole."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.plan import Patient
from epidverify.core.source import SourceFile
from epidverify.core.structures import SAME_PLANE_MM, StructureSet, skips
from epidverify.core.volumes import CtVolume, Voxels
from epidverify.formats import limits
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    check_pixels,
    open_dataset,
    parsed,
    patient_of,
    reading,
    required,
    stored_pixels,
    text,
    within,
)
from epidverify.formats.files import InputFile
from epidverify.formats.pixel_layout import axis_of

# FrameOfReferenceUID in little-endian bytes, with or without its VR.
_FRAME = re.compile(rb"\x20\x00\x52\x00(?:UI(.)\x00|(.)\x00\x00\x00)", re.DOTALL)
_PIXEL_DATA = 0x7FE00010
_AIR_HU = -1024


@dataclass(frozen=True)
class CtSlice:
    """What a slice's header says of where it belongs."""

    file: InputFile
    uid: str
    series_uid: str
    frame_of_reference: str
    patient: Patient
    is_localizer: bool
    pixels: int


@dataclass(frozen=True, eq=False)
class CtSeries:
    """`source` names the first slice, and its hash covers all of them."""

    source: SourceFile
    volume: CtVolume
    patient: Patient


def ct_slice_header(file: InputFile) -> CtSlice:
    with reading(file.name):
        dataset = parsed(file.read(limit := limits.file_bytes("ct")), limit, _PIXEL_DATA)
        return CtSlice(
            file,
            text(dataset, "SOPInstanceUID"),
            text(dataset, "SeriesInstanceUID"),
            text(dataset, "FrameOfReferenceUID"),
            patient_of(dataset),
            "LOCALIZER" in text(dataset, "ImageType").upper(),
            int(dataset.get("Rows") or 0) * int(dataset.get("Columns") or 0),
        )


def slices_by_frame(files: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """By frame of reference, which is empty for slices that state none or cannot be read."""
    frames = defaultdict(list)
    for file in files:
        try:
            head = file.head()
            found = list(_FRAME.finditer(head))
            # A second one would be in a sequence, and may come first.
            if len(found) == 1 and (end := found[0].end() + ord(found[0][1] or found[0][2])) <= len(head):
                frame = head[found[0].end() : end].decode("latin-1").strip(" \0")
            else:
                frame = (
                    ""
                    if b"\xe0\x7f\x10\x00" in head and not found
                    else ct_slice_header(file).frame_of_reference
                )
        except InputError:
            frame = ""
        frames[frame].append(file)
    return dict(frames)


def read_ct(files: Sequence[InputFile], drawn: StructureSet | None = None) -> CtSeries:
    """The one series among slices of one frame of reference, or the one that the structures were drawn on."""
    slices = _one_series([ct_slice_header(file) for file in files], drawn)
    name = f"the CT of {slices[0].file.name}"
    # A slice may have been exported twice.
    distinct = {each.uid or each.file: each for each in slices}.values()
    if len(distinct) < 2:
        raise InputError(f"{name} has one slice only: export the whole series")
    if len({each.patient.id for each in slices}) > 1:
        raise InputError(f"{name} has slices of different patients: export the series again")
    if sum(each.pixels for each in distinct) > limits.CT_VOXELS:
        raise InputError(f"{name} is past the limit of {limits.CT_VOXELS:,} voxels: export fewer slices")
    uids = {each.uid for each in slices}
    if drawn and uids & drawn.ct_slice_uids and (lost := len(drawn.ct_slice_uids - uids)):
        raise InputError(
            f"{name} lacks {lost} of the slices that the structures list: export the whole series"
        )
    planes: dict[float, NDArray[np.int16]] = {}
    hashes, seen, first_mm = {}, set(), None
    for each in slices:
        with reading(each.file.name):
            dataset, source = open_dataset(each.file, "ct")
            x_mm, y_mm, z_mm, hu = _plane(dataset)
            first_mm = first_mm or (x_mm, y_mm)
            if not all(map(_is_same_axis, first_mm, (x_mm, y_mm))):
                raise Unusable("its pixels do not lie above the other slices': export a series with no tilt")
            if each.uid and each.uid in seen:
                if z_mm in planes and np.array_equal(hu, planes[z_mm]):
                    continue
                raise Unusable("another slice has its UID, but other content: keep one export of the CT")
            seen.add(each.uid)
            if z_mm in planes:
                raise Unusable(f"two slices of its series lie at z = {z_mm:g} mm: export one phase of the CT")
            planes[z_mm], hashes[z_mm] = hu, source.sha256
    places_mm = np.array(sorted(planes))
    if np.diff(places_mm).min() < SAME_PLANE_MM:
        raise InputError(f"{name} has two slices in one place: export one phase of the CT")
    for gap in np.flatnonzero(skips(places_mm)):
        raise InputError(
            f"{name} lacks slices between z = {places_mm[gap]:g} and {places_mm[gap + 1]:g} mm: "
            "export the whole series"
        )
    digest = hashlib.sha256("".join(hashes[z] for z in places_mm).encode()).hexdigest()
    volume = CtVolume(Voxels(x_mm, y_mm, places_mm), np.stack([planes[z] for z in places_mm]))
    return CtSeries(SourceFile(slices[0].file.name, digest), volume, slices[0].patient)


def _is_same_axis(first_mm: Floats, second_mm: Floats) -> bool:
    return first_mm.shape == second_mm.shape and np.allclose(first_mm, second_mm, rtol=0, atol=0.2)


def _one_series(slices: Sequence[CtSlice], drawn: StructureSet | None) -> list[CtSlice]:
    series: dict[str, list[CtSlice]] = defaultdict(list)
    for each in slices:
        if not each.is_localizer:
            series[each.series_uid].append(each)
    name = slices[0].file.name
    if drawn and drawn.ct_series_uid:
        if drawn.ct_series_uid not in series:
            raise InputError(f"{name} is not of the CT that the structures were drawn on: export that series")
        return series[drawn.ct_series_uid]
    if len(series) != 1:
        raise InputError(f"{name} is among {len(series)} axial CT series: keep only the planning CT")
    return series.popitem()[1]


def _plane(dataset: Dataset) -> tuple[Floats, Floats, float, NDArray[np.int16]]:
    """A slice's places along x and y, ascending in any patient position; its z; and its CT numbers."""
    rows, columns = check_pixels(dataset, limits.CT_SIDE)
    cosines = required(dataset, "ImageOrientationPatient", "the slice's orientation", 6)
    first_mm = within(dataset, "ImagePositionPatient", "its place", -limits.PATIENT_MM, limits.PATIENT_MM, 3)
    pitches_mm = within(dataset, "PixelSpacing", "the pixels' size", 0.01, 20, 2)
    directions = cosines[3:], cosines[:3]
    axes = [axis_of(direction) for direction in directions]
    if set(axes) != {0, 1}:
        raise Unusable("the slice is not axial: export an axial series with no tilt")
    slope = within(dataset, "RescaleSlope", "the CT numbers' scale", 1e-3, 100)[0]
    intercept = required(dataset, "RescaleIntercept", "the CT numbers' scale")[0]
    if text(dataset, "RescaleType").upper() not in ("", "HU", "US"):
        raise Unusable(f"its values are in {text(dataset, 'RescaleType')}, not HU: {EXPORT_AGAIN} in HU")
    hu = stored_pixels(dataset) * np.float32(slope) + np.float32(intercept)
    hu, places_mm = np.clip(hu, _AIR_HU, np.iinfo(np.int16).max).round().astype(np.int16), {}
    for index, (axis, direction, count) in enumerate(zip(axes, directions, (rows, columns), strict=True)):
        sign = np.sign(direction[axis])
        places_mm[axis] = np.sort(first_mm[axis] + sign * pitches_mm[index] * np.arange(count))
        hu = hu if sign > 0 else np.flip(hu, index)
    return places_mm[0], places_mm[1], float(first_mm[2]), hu if axes[0] == 1 else hu.T
