"""Reading RT Images: integrated portal images from Varian and Elekta panels."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.image import Acquisition, PanelType, PortalImage, StoredImage
from epidverify.core.planes import Signal
from epidverify.core.source import SourceFile
from epidverify.formats import limits
from epidverify.formats.dicom import (
    ENHANCED_IMAGE_CLASSES,
    Unusable,
    check_pixels,
    integer,
    missing,
    open_dataset,
    reading,
    stored_pixels,
    text,
)
from epidverify.formats.files import InputFile
from epidverify.formats.images.acquisition import acquisition_of, image_type, other_than_delivery
from epidverify.formats.images.geometry import distances_mm, placement_of, straightened
from epidverify.formats.images.pixels import blank_border, check_saturation, check_sign
from epidverify.formats.images.scale import Origin, Scale, origin_of, scale_of
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.formats.pixel_layout import Placement


@dataclass(frozen=True)
class _Header:
    acquisition: Acquisition
    origin: Origin
    scale: Scale
    placement: Placement


def read_image(path: Path, options: ReadOptions = NO_OPTIONS) -> PortalImage:
    return _load(InputFile(path), options)


def stored_image_from(file: InputFile, options: ReadOptions) -> tuple[StoredImage, object]:
    """The image with its pixels left on disk, and a key that two exports of one image share."""
    with reading(file.name):
        dataset, source = open_dataset(file, "image")
        header = _header(dataset, source, options)
        anonymous = replace(header.acquisition, source=SourceFile(""), uid="")
        key = (replace(header, acquisition=anonymous), hashlib.sha256(dataset.PixelData).digest())
        return StoredImage(header.acquisition, partial(_load, file, options, source)), key


def _header(dataset: Dataset, source: SourceFile, options: ReadOptions) -> _Header:
    if other := other_than_delivery(dataset):
        raise Unusable(f"this is {other}, not a measurement of the beam: export the acquired portal image")
    if {text(dataset, "SOPClassUID"), text(dataset.file_meta, "MediaStorageSOPClassUID")} & {
        *ENHANCED_IMAGE_CLASSES
    }:
        raise Unusable("its class is Enhanced RT Image, which is not supported: export it as an RT Image")
    if len(image_type(dataset)) < 3:
        raise missing("ImageType", "whether it was measured or predicted")
    if (frames := integer(dataset, "NumberOfFrames") or 1) != 1:
        raise Unusable(
            f"it has {frames} frames, and the limit is 1: acquire one integrated image, not a cine"
        )
    shape = check_pixels(dataset, limits.IMAGE_SIDE)
    origin = origin_of(dataset)
    scale = scale_of(dataset, origin, source.name, options)
    placement = placement_of(dataset, origin, shape, options)
    grid, (sid_mm, sad_mm) = placement.grid, distances_mm(dataset)
    panel = PanelType(grid.ny, grid.nx, round(grid.dx_mm * sid_mm / sad_mm, 8), scale.unit)
    centre_mm = (float(grid.x_mm.mean()), float(grid.y_mm.mean()))
    acquisition = replace(acquisition_of(dataset, source, origin, panel, options), panel_centre_mm=centre_mm)
    return _Header(acquisition, origin, scale, placement)


def _load(file: InputFile, options: ReadOptions, expected: SourceFile | None = None) -> PortalImage:
    with reading(file.name):
        dataset, source = open_dataset(file, "image")
        if expected not in (None, source):
            raise Unusable("the file changed while it was in use: run again once the export has finished")
        header = _header(dataset, source, options)
        stored = np.ascontiguousarray(header.placement.arranged(stored_pixels(dataset)))
        masked = blank_border(stored, any_width=header.origin == "unity")
        check_saturation(stored, header.scale.gain > 0, dataset.BitsStored, masked)
        values = (stored * header.scale.gain + header.scale.offset).astype(np.float32)
        if masked is not None:
            values[masked] = 0.0
        check_sign(values)
        signal = Signal(header.placement.grid, values, masked)
        return PortalImage(header.acquisition, straightened(signal, header.placement.askew_deg))
