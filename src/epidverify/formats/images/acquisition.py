"""What an RT Image's header says about the delivery."""

import re
from datetime import datetime

from pydicom.dataset import Dataset
from pydicom.valuerep import DA, TM

from epidverify.core.image import Acquisition, PanelType, Setting
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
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
from epidverify.formats.images.geometry import distances_mm
from epidverify.formats.images.scale import Origin
from epidverify.formats.options import ReadOptions
from epidverify.formats.plans.control_points import JAWS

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
    if all(30 <= (number(exposure, "KVP") or 0) <= 500 for exposure in _exposures(dataset)):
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
    exposures = _exposures(dataset)
    reported = text(dataset, "ReportedValuesOrigin")
    # iViewGT writes 0 for every angle, and values copied from the plan say nothing of the delivery.
    actual = reported == "ACTUAL" or (origin == "rescaled" and not reported)
    *earlier, last = (
        _setting(dataset, each, origin, each is exposures[-1]) if actual else Setting() for each in exposures
    )
    meterset_mu, quality = _meterset_mu(dataset, exposures), _quality(dataset, exposures)
    # A C-series header can hold twice the MU of an arc; TrueBeam and Halcyon write what was delivered.
    exact_meterset = "[MV]" in text(dataset, "RTImageDescription")
    exposures_mu = tuple(number(exposure, "MetersetExposure") for exposure in exposures)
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
        quality=options.settled(quality),
        plan_uid=referenced_plan_uid(dataset),
        beam_number=integer(dataset, "ReferencedBeamNumber"),
        meterset_mu=meterset_mu,
        meterset_trusted=meterset_mu is not None and actual and exact_meterset,
        gantry_deg=last.gantry_deg,
        collimator_deg=last.collimator_deg,
        jaws_x_mm=last.jaws_x_mm,
        jaws_y_mm=last.jaws_y_mm,
        simulated="SIMULATED" in image_type(dataset),
        label=text(dataset, "RTImageLabel"),
        earlier_settings=tuple(earlier),
        exposures_mu=exposures_mu if earlier and actual and exact_meterset else (),
        energy_from_user=quality is None and options.quality is not None,
    )


def _exposures(dataset: Dataset) -> list[Dataset]:
    return items(dataset, "ExposureSequence") or [Dataset()]


def _setting(dataset: Dataset, exposure: Dataset, origin: Origin, is_last: bool) -> Setting:
    """The exposure's own angles come before the image's, whose gantry angle is only the last exposure's."""

    def angle_deg(keyword: str, *holders: Dataset) -> float | None:
        stated = [value for item in holders if (value := number(item, keyword)) is not None]
        return stated[0] % 360 if stated and origin != "iview" else None

    jaws = _jaws_mm(exposure)
    return Setting(
        angle_deg("GantryAngle", exposure, dataset if is_last else exposure),
        angle_deg("BeamLimitingDeviceAngle", exposure, dataset),
        jaws.get("X"),
        jaws.get("Y"),
    )


def _meterset_mu(dataset: Dataset, exposures: list[Dataset]) -> float | None:
    stated = [mu for exposure in exposures if (mu := number(exposure, "MetersetExposure")) is not None]
    if len(stated) == len(exposures) and any(stated):
        return sum(stated)
    return number(dataset, "MetersetExposure") or None


def _jaws_mm(exposure: Dataset) -> dict[str, tuple[float, float]]:
    jaws = {}
    for device in items(exposure, "BeamLimitingDeviceSequence"):
        axis = JAWS.get(text(device, "RTBeamLimitingDeviceType"))
        if axis and (positions := numbers(device, "LeafJawPositions", 2)) is not None:
            jaws[axis] = (float(positions[0]), float(positions[1]))
    return jaws


def _quality(dataset: Dataset, exposures: list[Dataset]) -> BeamQuality | None:
    """KVP is the same with and without the filter. "6x [MV]" is flattened; "6 MV" does not say."""
    fff = is_fff(dataset)
    energies_mv = {kvp / 1000 for exposure in exposures if (kvp := number(exposure, "KVP") or 0) >= 1000}
    described = re.match(
        r"\s*0?([1-9]\d?(?:\.\d+)?) ?(x|MV)[ -]?(FFF)?", text(dataset, "RTImageDescription"), re.IGNORECASE
    )
    if described:
        said = True if described[3] else False if described[2].lower() == "x" else None
        if None not in (said, fff) and said != fff:
            raise Unusable("its description and its fluence mode disagree on FFF: export the original")
        energies_mv.add(float(described[1]))
        fff = fff if said is None else said
    if len(energies_mv) > 1:
        stated = " and ".join(f"{mv:g}" for mv in sorted(energies_mv))
        raise Unusable(f"its header states both {stated} MV: deliver the beam again, with one image for it")
    return BeamQuality(energies_mv.pop(), fff) if energies_mv else None
