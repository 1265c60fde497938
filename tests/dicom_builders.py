"""Made-up DICOM datasets for tests, laid out as each vendor's real exports are."""

import warnings
from datetime import datetime

import numpy as np
from builders import make_beam
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

PLAN_UID = "1.2.3.4"
NOON = datetime(2024, 5, 6, 12)
TRUEBEAM = "6x [MV], 600 [MU/min] \r\nModeId: Dosimetry\r\nAveraging : false\r\nIntegration : true"
C_SERIES = "6 MV, 600 MU/min \r\nScan Mode IDU20-Full-LoX-Integrated \r\nAveraged Frames 100 \r\n"


def dataset(**tags):
    return edited(Dataset(), **tags)


def edited(target, **tags):
    """Set tags by keyword. None leaves a tag empty, and `...` removes it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for keyword, value in tags.items():
            if value is not ...:
                setattr(target, keyword, value)
            elif keyword in target:
                delattr(target, keyword)
    return target


def save(content, path, bare=False):
    """`bare` leaves out the preamble and the file meta."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if bare:
        content.preamble, content.file_meta = None, FileMetaDataset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content.save_as(path, **({"implicit_vr": True} if bare else {}))
    return path


def removals(dataset, inside=None):
    """Take each element out in turn, at every depth, and put it back."""
    holder = dataset if inside is None else inside
    for element in list(holder):
        del holder[element.tag]
        yield element.keyword or element.tag
        holder.add(element)
        if element.VR == "SQ":
            # The inner control points are all alike.
            for item in element.value[:: 3 if len(element.value) > 4 else 1]:
                yield from removals(dataset, item)


def instance(sop_class, modality, **tags):
    made = dataset(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(None), Modality=modality)
    edited(made, PatientID="P1", PatientName="Test^Patient", StudyInstanceUID="1.2.3")
    made.preamble, made.file_meta = bytes(128), FileMetaDataset()
    made.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    made.file_meta.MediaStorageSOPClassUID = sop_class
    return edited(made, **tags)


def _rounded(values):
    return [round(float(value), 6) for value in values]


def beam_item(beam):
    """Every position is stated at every control point."""
    jaws = {"ASYMX": beam.jaws_x_mm, "ASYMY": beam.jaws_y_mm}
    tracks = {kind: track for kind, track in jaws.items() if track is not None}
    devices = [dataset(RTBeamLimitingDeviceType=kind, NumberOfLeafJawPairs=1) for kind in tracks]
    for index, layer in enumerate(beam.layers, 1):
        kind = f"MLC{layer.axis.upper()}{index if len(beam.layers) > 1 else ''}"
        tracks[kind] = np.hstack([layer.bank1_mm, layer.bank2_mm])
        devices.append(dataset(RTBeamLimitingDeviceType=kind, NumberOfLeafJawPairs=layer.pairs))
        devices[-1].LeafPositionBoundaries = _rounded(layer.boundaries_mm)

    def sense(angles, index, rising, falling):
        turn = np.diff(angles, append=angles[-1])[index]
        return "NONE" if turn == 0 else rising if turn > 0 else falling

    points = [
        dataset(
            ControlPointIndex=index,
            NominalBeamEnergy=beam.quality.energy_mv,
            CumulativeMetersetWeight=round(mu / beam.meterset_mu, 10),
            GantryAngle=round(beam.gantry_deg[index] % 360, 6),
            GantryRotationDirection=sense(beam.gantry_deg, index, "CW", "CC"),
            BeamLimitingDeviceAngle=round(beam.collimator_deg[index] % 360, 6),
            BeamLimitingDeviceRotationDirection=sense(beam.collimator_deg, index, "CC", "CW"),
            BeamLimitingDevicePositionSequence=[
                dataset(RTBeamLimitingDeviceType=kind, LeafJawPositions=_rounded(track[index]))
                for kind, track in tracks.items()
            ],
        )
        for index, mu in enumerate(beam.cumulative_mu)
    ]
    moves = any(
        np.ptp(track, axis=0).any() for track in [*tracks.values(), beam.gantry_deg, beam.collimator_deg]
    )
    modes = {
        True: [dataset(FluenceMode="NON_STANDARD", FluenceModeID="FFF")],
        False: [dataset(FluenceMode="STANDARD")],
    }
    return dataset(
        BeamNumber=beam.number,
        BeamName=beam.name,
        BeamType="DYNAMIC" if moves else "STATIC",
        RadiationType="PHOTON",
        TreatmentDeliveryType="TREATMENT",
        TreatmentMachineName=beam.machine_name,
        PrimaryDosimeterUnit="MU",
        PrimaryFluenceModeSequence=modes.get(beam.quality.fff, ...),
        SourceAxisDistance=beam.sad_mm,
        NumberOfWedges=0,
        NumberOfBlocks=0,
        NumberOfCompensators=0,
        BeamLimitingDeviceSequence=devices,
        FinalCumulativeMetersetWeight=1,
        NumberOfControlPoints=len(points),
        ControlPointSequence=points,
    )


def fraction_group(metersets, number=1, fractions=1):
    """`metersets` maps beam numbers to MU."""
    return dataset(
        FractionGroupNumber=number,
        NumberOfFractionsPlanned=fractions,
        NumberOfBeams=len(metersets),
        ReferencedBeamSequence=[
            dataset(ReferencedBeamNumber=beam, BeamMeterset=mu) for beam, mu in metersets.items()
        ],
    )


def plan_dataset(*beams, **tags):
    """An RT Plan of core beams; by default one open 100 mm field."""
    beams = beams or (make_beam(),)
    plan = instance(uid.RTPlanStorage, "RTPLAN", SOPInstanceUID=PLAN_UID, RTPlanLabel="Test")
    plan.FractionGroupSequence = [fraction_group({beam.number: round(beam.meterset_mu, 6) for beam in beams})]
    plan.BeamSequence = [beam_item(beam) for beam in beams]
    return edited(plan, **tags)


def with_pixels(target, stored):
    bits = 8 * stored.dtype.itemsize
    edited(target, Rows=stored.shape[-2], Columns=stored.shape[-1], SamplesPerPixel=1)
    edited(target, BitsAllocated=bits, BitsStored=bits, HighBit=bits - 1)
    edited(target, PixelRepresentation=int(stored.dtype.kind == "i"), PhotometricInterpretation="MONOCHROME2")
    target.add_new("PixelData", "OW", stored.tobytes())
    return target


def _portal_image(stored, pixel_mm, sid_mm, taken_at):
    image = instance(uid.RTImageStorage, "RTIMAGE", ImageType=["ORIGINAL", "PRIMARY", "PORTAL"])
    edited(image, ContentDate=f"{taken_at:%Y%m%d}", ContentTime=f"{taken_at:%H%M%S}")
    edited(image, RTImagePlane="NORMAL", XRayImageReceptorAngle=0, RTImagePosition=None)
    edited(image, ImagePlanePixelSpacing=[pixel_mm] * 2, RadiationMachineSAD=1000, RTImageSID=sid_mm)
    return with_pixels(image, np.rint(stored).astype("<u2"))


def varian_image(cu, pixel_mm=2.0, sid_mm=1000, shift_mm=(0, 0), beam=1, mu=100, taken_at=NOON, **tags):
    """A TrueBeam's image. `cu` is in stored order: row 0 lies toward the gantry."""
    slope = float(f"{max(cu.max(), 1e-6) / 50000:.8g}")
    image = _portal_image(cu / slope, pixel_mm, sid_mm, taken_at)
    jaws = [dataset(RTBeamLimitingDeviceType=kind, LeafJawPositions=[-50, 50]) for kind in ("ASYMX", "Y")]
    edited(
        image,
        ImageType=["ORIGINAL", "PRIMARY", "PORTAL", "ACQUIRED_DOSE"],
        Manufacturer="Varian Medical Systems",
        RadiationMachineName="Linac",
        RTImageLabel="MV_0_0a",
        RTImageDescription=TRUEBEAM,
        ReportedValuesOrigin="ACTUAL",
        XRayImageReceptorTranslation=[*shift_mm, 1000 - sid_mm],
        RTImageOrientation=[1, 0, 0, 0, -1, 0],
        RTImagePosition=_rounded([-pixel_mm * (cu.shape[1] - 1) / 2, pixel_mm * (cu.shape[0] - 1) / 2]),
        RescaleSlope=slope,
        RescaleIntercept=0,
        RescaleType="CU",
        GantryAngle=0,
        BeamLimitingDeviceAngle=0,
        ExposureSequence=[dataset(KVP=6000, MetersetExposure=mu, BeamLimitingDeviceSequence=jaws)],
        ReferencedRTPlanSequence=[dataset(ReferencedSOPInstanceUID=PLAN_UID)],
        ReferencedBeamNumber=beam,
    )
    return edited(image, **tags)


def elekta_factor(counts):
    return float(f"{40000 / counts.max():.6g}")


def elekta_image(counts, pixel_mm=3.2, tagged=True, taken_at=NOON, **tags):
    """An iViewGT's image, in stored order: inverted, with no references and a placeholder for the gantry."""
    factor = elekta_factor(counts)
    image = _portal_image(65535 - counts * factor, pixel_mm, 1600, taken_at)
    edited(image, Manufacturer="ELEKTA", ManufacturerModelName="Elekta iView Electronic Portal Imaging")
    edited(image, RTImageLabel="iViewPortalImage", ReportedValuesOrigin="OPERATOR", GantryAngle=0)
    if tagged:
        image.private_block(0x0021, "Elekta: Portal image", create=True).add_new(0x02, "DS", factor)
    return edited(image, **tags)


def l_shape(x_mm, y_mm):
    """1 in a foot at x 10..70, y 10..30 and a stem at x 10..30, y 30..90; else 0.01."""
    foot = (abs(x_mm - 40) < 30) & (abs(y_mm - 20) < 10)
    stem = (abs(x_mm - 20) < 10) & (abs(y_mm - 59) < 31)
    return np.where(foot | stem, 1.0, 0.01)


def l_pixels(shape=(100, 120), pixel_mm=2.0, centre_mm=(0, 0)):
    """The L in stored order. `pixel_mm` and `centre_mm` are at the isocentre."""
    rows, columns = (pixel_mm * (np.arange(size) - (size - 1) / 2) for size in shape)
    return l_shape(centre_mm[0] + columns, centre_mm[1] - rows[:, None])


def ct_slice(size=16):
    return with_pixels(instance(uid.CTImageStorage, "CT"), np.zeros((size, size), "<u2"))


def as_lossless_jpeg(image):
    """Pack 16-bit pixels as JPEG process 14 with the left neighbour as predictor (ITU-T T.81, annex H)."""
    pixels = np.frombuffer(image.PixelData, "<u2").reshape(image.Rows, image.Columns).astype(int)
    predicted = np.roll(pixels, 1, axis=1)
    predicted[:, 0] = [2**15, *pixels[:-1, 0]]
    bits = []
    for difference in ((pixels - predicted + 32767) % 65536 - 32767).ravel().tolist():
        size = abs(difference).bit_length()
        extra = difference if difference > 0 else difference + 2**size - 1
        bits.append(f"{size:05b}" + (f"{extra:0{size}b}" if 0 < size < 16 else ""))
    stream = "".join(bits)
    stream += "1" * (-len(stream) % 8)
    scan = int(stream, 2).to_bytes(len(stream) // 8).replace(b"\xff", b"\xff\x00")

    def segment(marker, body):
        return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body

    frame = segment(0xC3, b"\x10" + image.Rows.to_bytes(2) + image.Columns.to_bytes(2) + b"\x01\x01\x11\x00")
    codes = segment(0xC4, bytes([0, 0, 0, 0, 0, 17, *[0] * 11, *range(17)]))
    start = segment(0xDA, bytes([1, 1, 0, 1, 0, 0]))
    image.add_new("PixelData", "OB", encapsulate([b"\xff\xd8" + frame + codes + start + scan + b"\xff\xd9"]))
    image.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    return image


def with_enhanced_devices(plan, offset_mm=(0.0, 0.0)):
    """The plan with enhanced devices, in reverse order. `offset_mm` moves each MLC's frame."""

    def code(value):
        return [dataset(CodeValue=value, CodingSchemeDesignator="DCM")]

    for beam in plan.BeamSequence:
        beam.EnhancedRTBeamLimitingDeviceDefinitionFlag = "YES"
        beam.EnhancedRTBeamLimitingDeviceSequence, indices = [], {}
        for index, classic in enumerate(reversed(beam.BeamLimitingDeviceSequence), 1):
            kind = classic.RTBeamLimitingDeviceType
            indices[kind], along_y, has_leaves = index, "Y" in kind.removeprefix("ASYM"), "MLC" in kind
            device = dataset(DeviceIndex=index, BeamModifierOrientationAngle=90.0 * along_y)
            device.DeviceTypeCodeSequence = code("130331" if has_leaves else "130330")
            if has_leaves:
                delimiters = dataset(
                    NumberOfParallelRTBeamDelimiters=int(classic.NumberOfLeafJawPairs),
                    ParallelRTBeamDelimiterDeviceOrientationLabelCodeSequence=code(f"13033{4 + along_y}"),
                    ParallelRTBeamDelimiterOpeningMode="VARIABLE",
                    ParallelRTBeamDelimiterBoundaries=[
                        mm - offset_mm[1] for mm in classic.LeafPositionBoundaries
                    ],
                )
                device.ParallelRTBeamDelimiterDeviceSequence = [delimiters]
            beam.EnhancedRTBeamLimitingDeviceSequence.append(device)
        del beam.BeamLimitingDeviceSequence
        for point in beam.ControlPointSequence:
            point.EnhancedRTBeamLimitingOpeningSequence = []
            for classic in point.get("BeamLimitingDevicePositionSequence", ()):
                moved_mm = offset_mm if "MLC" in classic.RTBeamLimitingDeviceType else (0.0, 0.0)
                opening = dataset(
                    ReferencedDeviceIndex=indices[classic.RTBeamLimitingDeviceType],
                    RTBeamLimitingDeviceOffset=list(moved_mm) if point.ControlPointIndex == 0 else ...,
                    ParallelRTBeamDelimiterPositions=[mm - moved_mm[0] for mm in classic.LeafJawPositions],
                )
                point.EnhancedRTBeamLimitingOpeningSequence.append(opening)
            edited(point, BeamLimitingDevicePositionSequence=...)
    return plan
