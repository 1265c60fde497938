"""From stored pixels to signal. Polarity and scale come from tags or from the user, never from the pixels."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from pydicom.dataset import Dataset

from epidverify.core.image import SignalUnit
from epidverify.formats.dicom import EXPORT_AGAIN, Unusable, integer, missing, named, number, required, text
from epidverify.formats.options import ReadOptions, entry_for

# "rescaled" is every image that states its own scale, as Varian's do.
Origin = Literal["rescaled", "iview", "unity", "mosaiq"]

_ELEKTA_CREATOR = "Elekta: Portal image"
_FACTOR_TAG = "Elekta's pixel scale factor (0021,1002)"
_WHITE = 65535


@dataclass(frozen=True)
class Scale:
    """signal = gain × stored + offset"""

    gain: float
    offset: float
    unit: SignalUnit


def origin_of(dataset: Dataset) -> Origin:
    maker = f"{text(dataset, 'Manufacturer')} {text(dataset, 'ManufacturerModelName')}".upper()
    if text(dataset, "RescaleType").upper() == "CU" or "VARIAN" in maker:
        return "rescaled"
    has_elekta_tags = _ELEKTA_CREATOR in dataset.private_creators(0x0021)
    if ("MOSAIQ" in maker or "IMPAC" in maker) and not has_elekta_tags:
        return "mosaiq"
    if "ELEKTA" in maker or "IVIEW" in maker or has_elekta_tags:
        far_source = (number(dataset, "RadiationMachineSAD") or 0) > 1400
        return "unity" if "UNITY" in maker or far_source else "iview"
    return "rescaled"


def scale_of(dataset: Dataset, origin: Origin, name: str, options: ReadOptions) -> Scale:
    return _rescaled(dataset) if origin == "rescaled" else _by_factor(dataset, origin, name, options)


def _rescaled(dataset: Dataset) -> Scale:
    """PixelIntensityRelationshipSign describes the stored values, so the slope already holds it."""
    kind, description = text(dataset, "RescaleType").upper(), text(dataset, "RTImageDescription")
    scan_mode = re.search(r"Scan Mode +(\S+)", description)
    if (scan_mode and "integrated" not in scan_mode[1].lower()) or re.search(
        r"Integration *: *false", description
    ):
        raise Unusable(
            "it was taken in an imaging mode, which does not record the whole beam: "
            "deliver the beam again with an integrated (dosimetry) image"
        )
    if not kind:
        raise missing("RescaleType", "the image's scale")
    slope = float(required(dataset, "RescaleSlope", "the image's scale")[0])
    intercept = float(required(dataset, "RescaleIntercept", "the image's scale")[0])
    if slope == 0:
        raise Unusable(f"{named('RescaleSlope')} is 0: {EXPORT_AGAIN}")
    if kind == "CU":
        return Scale(slope, intercept, "CU")
    if kind != "US":
        raise Unusable(f"{named('RescaleType')} is {kind!r}, not CU or US: export the acquired image")
    frames = re.search(r"Averaged Frames +([1-9]\d{0,6})\s", description + " ")
    if not frames or not scan_mode:
        raise Unusable(
            f"it is uncalibrated, and {named('RTImageDescription')} lacks the scan mode or the count of "
            "averaged frames: export it with its description, or calibrate the panel's dosimetry mode"
        )
    return Scale(-slope * int(frames[1]), -intercept * int(frames[1]), "varian-counts")


def _by_factor(dataset: Dataset, origin: Origin, name: str, options: ReadOptions) -> Scale:
    factor = _factor(dataset, name, options)
    unchanged = (
        number(dataset, "RescaleSlope") in (None, 1)
        and number(dataset, "RescaleIntercept") in (None, 0)
        and (integer(dataset, "BitsStored"), integer(dataset, "PixelRepresentation")) == (16, 0)
        and text(dataset, "PhotometricInterpretation") == "MONOCHROME2"
    )
    if not unchanged:
        raise Unusable(
            "its pixels are not plain 16-bit MONOCHROME2, so the scale factor does not apply to them: "
            "export it from the imaging system"
        )
    elekta_panel = origin != "mosaiq" or dataset.Rows == dataset.Columns <= 1024
    inverted = True if origin != "mosaiq" else options.inverted
    if inverted is None and elekta_panel:
        raise Unusable(
            "this MOSAIQ re-export does not say whether its pixels rise or fall with dose: "
            "give --inverted or --not-inverted, or export it from iViewGT"
        )
    if integer(dataset, "PixelIntensityRelationshipSign") == (1 if inverted else -1):
        raise Unusable(
            f"{named('PixelIntensityRelationshipSign')} contradicts the polarity of such an export: "
            "export it from the imaging system"
        )
    unit: SignalUnit = "elekta-counts" if elekta_panel else "varian-counts"
    return Scale(-1 / factor, _WHITE / factor, unit) if inverted else Scale(1 / factor, 0.0, unit)


def _factor(dataset: Dataset, name: str, options: ReadOptions) -> float:
    tagged = _tagged_factor(dataset)
    entry = entry_for(name, options.scale_factors)
    listed = None if entry is None else options.scale_factors[entry]
    if tagged and listed and not math.isclose(tagged, listed, rel_tol=5e-3):
        raise Unusable(f"{_FACTOR_TAG} is {tagged:g}, but the table says {listed:g}: correct the table")
    factor = next((value for value in (tagged, listed, options.scale_factor) if value is not None), None)
    if factor is None:
        raise Unusable(
            f"it has neither {named('RescaleSlope')} nor {_FACTOR_TAG}, so its scale is unknown: export it "
            "with private tags, give --scale-factor, or list it in a scale-factors.csv beside the images, "
            "with the columns file and scale_factor"
        )
    if not 1e-9 < factor < 1e9:
        raise Unusable(f"its scale factor is {factor:g}: give a positive number")
    return factor


def _tagged_factor(dataset: Dataset) -> float | None:
    try:
        value = dataset.private_block(0x0021, _ELEKTA_CREATOR)[0x02].value
    except KeyError:
        return None
    # In implicit VR a private tag arrives as bytes.
    written = (value.decode("latin-1") if isinstance(value, bytes) else str(value or "")).strip(" \0")
    try:
        return (float(written) or None) if written else None
    except ValueError:
        raise Unusable(
            f"{_FACTOR_TAG} holds {written[:40]!r}, which is not a number: {EXPORT_AGAIN}"
        ) from None
