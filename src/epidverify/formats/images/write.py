"""Writes simulated portal images, with each vendor's own header and storage, and their true doses."""

from pathlib import Path

import numpy as np
from pydicom import dcmread
from pydicom.dataset import Dataset
from pydicom.uid import RTImageStorage, RTPlanStorage

from epidverify.core.arrays import Floats
from epidverify.core.image import Acquisition, PortalImage
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.formats.doses.write import write_dose
from epidverify.formats.plans.write import angle_text, decimals, derived_uid, item, new_instance

_FULL_SCALE = 65535
# Both vendors scale an image so that its field stays well below the top of the 16 bits.
_ELEKTA_PEAK, _VARIAN_PEAK = 40000, 61000


def _number(value: float) -> str:
    return f"{value:.8g}"


def _step(values: Floats, levels: int) -> float:
    """The signal for each stored level, as it will read back from the header."""
    return float(_number((float(values.max()) or 1.0) / levels))


def _store_elekta(dataset: Dataset, values: Floats) -> Floats:
    """iViewGT states no position, plan, beam, jaws or MU, and always a gantry angle of 0."""
    factor = float(_number(1 / _step(values, _ELEKTA_PEAK)))
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "PORTAL", "SIMULATED"]
    dataset.Manufacturer = "ELEKTA"
    dataset.ManufacturerModelName = "Elekta iView Electronic Portal Imaging"
    dataset.RTImageLabel = "iViewPortalImage"
    dataset.ReportedValuesOrigin = "OPERATOR"
    dataset.ConversionType = dataset.RadiationMachineName = dataset.PrimaryDosimeterUnit = ""
    dataset.RTImagePosition = None
    dataset.GantryAngle = "0.00"
    dataset.private_block(0x0021, "Elekta: Portal image", create=True).add_new(0x02, "DS", _number(factor))
    return _FULL_SCALE - values * factor


def _exposure(acquisition: Acquisition) -> Dataset:
    jaws = (("ASYMX", acquisition.jaws_x_mm), ("ASYMY", acquisition.jaws_y_mm))
    exposure = item(
        ReferencedFrameNumber=1,
        NumberOfBlocks=0,
        BeamLimitingDeviceSequence=[
            item(RTBeamLimitingDeviceType=kind, NumberOfLeafJawPairs=1, LeafJawPositions=decimals(mm))
            for kind, mm in jaws
            if mm is not None
        ],
    )
    if acquisition.quality is not None:
        exposure.KVP = f"{1000 * acquisition.quality.energy_mv:g}"
    if acquisition.meterset_mu is not None:
        exposure.MetersetExposure = decimals([acquisition.meterset_mu])[0]
    return exposure


def _describe_varian(dataset: Dataset, image: PortalImage) -> None:
    acquisition, panel = image.acquisition, image.acquisition.panel
    grid, magnification = image.signal.grid, acquisition.sid_mm / acquisition.sad_mm
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "PORTAL", "ACQUIRED_DOSE", "SIMULATED"]
    dataset.Manufacturer = "Varian Medical Systems"
    dataset.RTImageLabel = "Integrated"
    dataset.ConversionType = "DI"
    dataset.ReportedValuesOrigin = "ACTUAL"
    dataset.PrimaryDosimeterUnit = "MU"
    dataset.RescaleType = "CU"
    dataset.RadiationMachineName = acquisition.machine_name
    dataset.RTImageOrientation = [1, 0, 0, 0, -1, 0]
    half_x_mm, half_y_mm = (panel.columns - 1) / 2 * panel.pixel_mm, (panel.rows - 1) / 2 * panel.pixel_mm
    dataset.RTImagePosition = decimals([-half_x_mm, half_y_mm])
    centre_mm = [grid.x_mm.mean() * magnification, grid.y_mm.mean() * magnification]
    dataset.XRayImageReceptorTranslation = decimals([*centre_mm, acquisition.sad_mm - acquisition.sid_mm])
    dataset.ExposureSequence = [_exposure(acquisition)]
    angles = {"GantryAngle": acquisition.gantry_deg, "BeamLimitingDeviceAngle": acquisition.collimator_deg}
    for keyword, angle_deg in angles.items():
        if angle_deg is not None:
            setattr(dataset, keyword, angle_text(angle_deg))
            setattr(dataset.ExposureSequence[0], keyword, angle_text(angle_deg))
    if acquisition.plan_uid:
        dataset.ReferencedRTPlanSequence = [
            item(ReferencedSOPClassUID=RTPlanStorage, ReferencedSOPInstanceUID=acquisition.plan_uid)
        ]
    if acquisition.beam_number is not None:
        dataset.ReferencedBeamNumber = acquisition.beam_number


def _store_truebeam(dataset: Dataset, acquisition: Acquisition, values: Floats) -> Floats:
    dataset.ManufacturerModelName = "Patient Verification"
    if quality := acquisition.quality:
        dataset.RTImageDescription = (
            f"{quality.energy_mv:g}x{'FFF' if quality.fff else ''} [MV], {1400 if quality.fff else 600} "
            "[MU/min] \r\nModeId: Dosimetry\r\nMode Type : Continuous\r\nAveraging : false\r\n"
            "Integration : true"
        )
    slope = _step(values, _VARIAN_PEAK)
    dataset.RescaleSlope, dataset.RescaleIntercept = _number(slope), "0"
    return values / slope


def _store_c_series(dataset: Dataset, acquisition: Acquisition, values: Floats) -> Floats:
    """The aS1000 stores 14 bits that fall with dose, which its negative slope turns back."""
    dataset.ManufacturerModelName = "On-Board Imager"
    if quality := acquisition.quality:
        dataset.RTImageDescription = (
            f"{quality.energy_mv:g} MV, 600 MU/min \r\nScan Mode IDU20-Full-LoX-Integrated \r\n"
            "Dark Field Correction on\r\nFlood Field Correction on\r\n"
        )
    step = _step(values, 6500)
    dataset.RescaleSlope, dataset.RescaleIntercept = _number(-step), _number(16384 * step)
    return 16384 - values / step


def write_image(path: Path, image: PortalImage) -> None:
    """Write a simulated image, which ImageType marks as one.

    Elekta counts are stored as iViewGT does. CU are stored as a TrueBeam does if the header's MU are to be
    trusted, and otherwise as a C-series linac does.
    """
    acquisition, panel = image.acquisition, image.acquisition.panel
    if not acquisition.simulated or panel.signal_unit == "varian-counts":
        raise ValueError("only simulated images, in CU or Elekta counts, are written")
    dataset = new_instance(
        RTImageStorage, acquisition.uid, "RTIMAGE", acquisition.patient, acquisition.study_uid
    )
    dataset.ImageComments = "Simulated by epidverify. Not a measurement."
    dataset.PatientOrientation = ""
    dataset.RTImagePlane = "NORMAL"
    dataset.XRayImageReceptorAngle = "0"
    dataset.ImagePlanePixelSpacing = decimals([panel.pixel_mm] * 2, 6)
    dataset.RadiationMachineSAD, dataset.RTImageSID = decimals([acquisition.sad_mm, acquisition.sid_mm])
    if acquisition.taken_at is not None:
        dataset.ContentDate = dataset.AcquisitionDate = f"{acquisition.taken_at:%Y%m%d}"
        dataset.ContentTime = dataset.AcquisitionTime = f"{acquisition.taken_at:%H%M%S}"

    values = np.maximum(image.signal.values[::-1], 0.0)  # stored rows start at the gantry's side
    if panel.signal_unit == "elekta-counts":
        stored = _store_elekta(dataset, values)
    else:
        _describe_varian(dataset, image)
        store = _store_truebeam if acquisition.meterset_trusted else _store_c_series
        stored = store(dataset, acquisition, values)
    dataset.set_pixel_data(np.rint(stored).astype(np.uint16), "MONOCHROME2", 16, generate_instance_uid=False)
    dataset.save_as(path, enforce_file_format=True)


def write_true_dose(path: Path, dose: Dose, plan: Plan, beam: Beam, image: Acquisition) -> None:
    """An RT Dose whose UIDs and time follow from its image's, so that a seed gives the same file again."""
    write_dose(
        path,
        dose,
        patient=plan.patient,
        study_uid=plan.study_uid or derived_uid("study", image.uid),
        plan_uid=plan.uid,
        beam_number=beam.number,
        fraction_group=beam.fraction_group,
        comment="SIMULATED true dose in water, 50 mm deep, SSD 950 mm",
    )
    dataset = dcmread(path)
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(dataset, keyword, derived_uid("true dose", keyword, image.uid))
    dataset.ImageType = ["DERIVED", "SECONDARY", "DOSE", "SIMULATED"]
    dataset.ContentDate = f"{image.taken_at:%Y%m%d}" if image.taken_at else ""
    dataset.ContentTime = f"{image.taken_at:%H%M%S}" if image.taken_at else ""
    dataset.save_as(path, enforce_file_format=True)
