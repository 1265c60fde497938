"""What an RT Image's header says about the delivery."""

import re
from datetime import datetime

from pydicom.dataset import Dataset
from pydicom.valuerep import DA, TM

from epidverify.core.image import Acquisition, PanelType
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.control_points import JAWS
from epidverify.formats.dicom import (
    Unusable,
    integer,
    is_fff,
    items,
    number,
    numbers,
    patient_of,
    referenced_plan_uid,
    text,
)
from epidverify.formats.image_geometry import distances_mm
from epidverify.formats.image_scale import Origin
from epidverify.formats.options import ReadOptions

_NOT_MEASURED = {
    "CALCULATED_DOSE": "a predicted image",
    "FLUENCE": "a calculated fluence",
    "DRR": "a reconstructed radiograph",
    "SIMULATOR": "a simulator image",
    "RADIOGRAPH": "a radiograph",
    "BLANK": "a blank image",
}


def image_type(dataset: Dataset) -> list[str]:
    return text(dataset, "ImageType").upper().split("\\")


def other_than_delivery(dataset: Dataset) -> str | None:
    """What the image is, if it cannot be the record of a treatment beam."""
    for value in image_type(dataset):
        if value in _NOT_MEASURED:
            return _NOT_MEASURED[value]
    if text(dataset, "RescaleType").upper().endswith("/MU"):
        return _NOT_MEASURED["CALCULATED_DOSE"]
    # A low KVP on an integrated image would be an energy written in MV.
    if 30 <= (number(_exposure(dataset), "KVP") or 0) <= 500:
        return "a kV image"
    return None


def taken_at(dataset: Dataset) -> datetime | None:
    """AcquisitionTime is no stand-in: on a TrueBeam it is when the day's images were saved."""
    try:
        date, time = DA(text(dataset, "ContentDate")), TM(text(dataset, "ContentTime"))
    except ValueError:
        return None
    return datetime.combine(date, time) if date and time else None


def acquisition_of(
    dataset: Dataset, source: SourceFile, origin: Origin, panel: PanelType, options: ReadOptions
) -> Acquisition:
    exposure = _exposure(dataset)
    reported = text(dataset, "ReportedValuesOrigin")
    # iViewGT writes 0 for every angle, and values copied from the plan say nothing of the delivery.
    actual = reported == "ACTUAL" or (origin == "rescaled" and not reported)
    jaws = _jaws_mm(exposure) if actual else {}

    def angle_deg(keyword: str) -> float | None:
        stated = [value for item in (dataset, exposure) if (value := number(item, keyword)) is not None]
        return stated[0] % 360 if stated and actual and origin != "iview" else None

    meterset_mu = number(exposure, "MetersetExposure") or None
    # A C-series header can hold twice the MU of an arc; TrueBeam and Halcyon write what was delivered.
    exact_meterset = "[MV]" in text(dataset, "RTImageDescription")
    sid_mm, sad_mm = distances_mm(dataset)
    return Acquisition(
        source=source,
        uid=text(dataset, "SOPInstanceUID"),
        panel=panel,
        sid_mm=sid_mm,
        sad_mm=sad_mm,
        patient=patient_of(dataset),
        study_uid=text(dataset, "StudyInstanceUID"),
        machine_name=text(dataset, "RadiationMachineName"),
        taken_at=taken_at(dataset),
        quality=options.settled(_quality(dataset, exposure)),
        plan_uid=referenced_plan_uid(dataset),
        beam_number=integer(dataset, "ReferencedBeamNumber"),
        meterset_mu=meterset_mu,
        meterset_trusted=meterset_mu is not None and actual and exact_meterset,
        gantry_deg=angle_deg("GantryAngle"),
        collimator_deg=angle_deg("BeamLimitingDeviceAngle"),
        jaws_x_mm=jaws.get("X"),
        jaws_y_mm=jaws.get("Y"),
        simulated="SIMULATED" in image_type(dataset),
        label=text(dataset, "RTImageLabel"),
    )


def _exposure(dataset: Dataset) -> Dataset:
    exposures = items(dataset, "ExposureSequence")
    return exposures[0] if len(exposures) == 1 else Dataset()


def _jaws_mm(exposure: Dataset) -> dict[str, tuple[float, float]]:
    jaws = {}
    for device in items(exposure, "BeamLimitingDeviceSequence"):
        axis = JAWS.get(text(device, "RTBeamLimitingDeviceType"))
        if axis and (positions := numbers(device, "LeafJawPositions", 2)) is not None:
            jaws[axis] = (float(positions[0]), float(positions[1]))
    return jaws


def _quality(dataset: Dataset, exposure: Dataset) -> BeamQuality | None:
    """KVP is the same with and without the filter. "6x [MV]" is flattened; "6 MV" does not say."""
    fff = is_fff(dataset)
    described = re.match(
        r"\s*0?([1-9]\d?(?:\.\d+)?) ?(x|MV)[ -]?(FFF)?", text(dataset, "RTImageDescription"), re.IGNORECASE
    )
    if described:
        said = True if described[3] else False if described[2].lower() == "x" else None
        if None not in (said, fff) and said != fff:
            raise Unusable("its description and its fluence mode disagree on FFF: export the original")
        return BeamQuality(float(described[1]), fff if said is None else said)
    kvp = number(exposure, "KVP") or 0
    return BeamQuality(kvp / 1000, fff) if kvp >= 1000 else None
