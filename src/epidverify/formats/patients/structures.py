"""Reading RT Structure Sets."""

import hashlib
from collections import Counter
from dataclasses import replace

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats
from epidverify.core.source import SourceFile
from epidverify.core.structures import DENSEST, SAME_PLANE_MM, Structure, StructureSet, planes_of, slabs_of
from epidverify.formats import limits
from epidverify.formats.dicom import (
    EXPORT_AGAIN,
    Unusable,
    integer,
    items,
    missing,
    number,
    numbers,
    open_dataset,
    parsed,
    patient_of,
    reading,
    text,
)
from epidverify.formats.files import InputFile

_ROI_CONTOUR_SEQUENCE = 0x30060039
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
# Electron density against mass density, both relative to water: soft tissue, cortical bone (ICRU 44),
# titanium, iron and gold.
_MASS_DENSITIES, _ELECTRON_DENSITIES = (0, 1.1, 1.92, 4.54, 7.87, 19.3), (0, 1.1, 1.78, 3.76, 6.6, 13.9)

Contours = list[tuple[float, Floats]]


def structure_set_header(file: InputFile) -> StructureSet:
    """Whose set a file holds, without its structures, which take long to read."""
    with reading(file.name):
        content = file.read(limit := limits.file_bytes("structures"))
        source = SourceFile(file.name, hashlib.sha256(content).hexdigest())
        return _header(parsed(content, limit, _ROI_CONTOUR_SEQUENCE), source)


def read_structure_set(file: InputFile) -> StructureSet:
    """Points and open lines are passed over. One bad structure leaves the others readable."""
    with reading(file.name):
        dataset, source = open_dataset(file, "structures")
        header, described = _header(dataset, source), items(dataset, "StructureSetROISequence")
        if len(described) > limits.STRUCTURES:
            raise Unusable(f"{len(described):,} structures are past the limit of {limits.STRUCTURES:,}")
        # The observations come last in the file, so a file that is cut short lacks them.
        for keyword in ("ROIContourSequence", "RTROIObservationsSequence"):
            if keyword not in dataset:
                raise missing(keyword, "what the structures are")
        drawn, observed = (
            {integer(each, "ReferencedROINumber"): each for each in items(dataset, keyword)}
            for keyword in ("ROIContourSequence", "RTROIObservationsSequence")
        )
        found, unread, points = list[tuple[Structure, Contours]](), list[tuple[str, str]](), 0
        names = Counter(text(roi, "ROIName") for roi in described)
        for roi in described:
            roi_number, name = integer(roi, "ROINumber") or 0, text(roi, "ROIName")
            # Results know a structure by its name, which DICOM lets two of them share.
            name = name if names[name] == 1 and name else f"{name} (number {roi_number})".strip()
            observation = observed.get(roi_number, Dataset())
            try:
                if text(roi, "ReferencedFrameOfReferenceUID") not in ("", header.frame_of_reference):
                    raise Unusable("it is in another frame of reference than the first structure")
                contours, density = _contours(drawn.get(roi_number, Dataset())), _density(observation)
            except Unusable as error:
                unread.append((name, str(error)))
                continue
            if (points := points + sum(len(mm) for _, mm in contours)) > limits.CONTOUR_POINTS:
                raise Unusable(f"its contours are past the limit of {limits.CONTOUR_POINTS:,} points")
            if contours:
                kind = text(observation, "RTROIInterpretedType").upper()
                found.append((Structure(roi_number, name, kind, (), density), contours))
        planes = (planes_of(np.array([z for z, _ in contours])) for _, contours in found)
        slices_mm = max(planes, key=len, default=np.zeros(0))
        structures = tuple(replace(each, slabs=slabs_of(contours, slices_mm)) for each, contours in found)
        return replace(header, structures=structures, unread=tuple(unread))


def _header(dataset: Dataset, source: SourceFile) -> StructureSet:
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    stated = [text(roi, "ReferencedFrameOfReferenceUID") for roi in items(dataset, "StructureSetROISequence")]
    frame = next(filter(None, [*stated, *(text(each, "FrameOfReferenceUID") for each in frames)]), "")
    series = [
        each
        for referenced in frames
        if text(referenced, "FrameOfReferenceUID") == frame
        for study in items(referenced, "RTReferencedStudySequence")
        for each in items(study, "RTReferencedSeriesSequence")
    ]
    ct = series[0] if len(series) == 1 else Dataset()
    return StructureSet(
        source,
        text(dataset, "SOPInstanceUID"),
        patient_of(dataset),
        frame,
        ct_series_uid=text(ct, "SeriesInstanceUID"),
        ct_slice_uids=frozenset(
            text(i, "ReferencedSOPInstanceUID") for i in items(ct, "ContourImageSequence")
        ),
    )


def _contours(roi: Dataset) -> Contours:
    contours = []
    for contour in items(roi, "ContourSequence"):
        if text(contour, "ContourGeometricType").upper() not in _CLOSED:
            continue
        values, stated = numbers(contour, "ContourData"), integer(contour, "NumberOfContourPoints")
        if values is None or len(values) % 3 or stated not in (None, len(values) // 3):
            raise Unusable(f"a contour lacks some of its points: {EXPORT_AGAIN}")
        if np.abs(values).max() > limits.PATIENT_MM:
            raise Unusable(f"a contour lies past the limit of {limits.PATIENT_MM:,} mm from the origin")
        points_mm = values.reshape(-1, 3)
        if np.ptp(points_mm[:, 2]) > 2 * SAME_PLANE_MM:
            raise Unusable("its contours are not axial: export those drawn on an axial CT with no tilt")
        if len(points_mm) > 2:
            contours.append((float(points_mm[0, 2]), points_mm[:, :2]))
    return contours


def _density(observation: Dataset) -> float | None:
    stated = {
        text(each, "ROIPhysicalProperty").upper(): number(each, "ROIPhysicalPropertyValue")
        for each in items(observation, "ROIPhysicalPropertiesSequence")
    }
    electron, mass = stated.get("REL_ELEC_DENSITY"), stated.get("REL_MASS_DENSITY")
    if (density := mass if electron is None else electron) is None:
        return None
    if not 0 <= density <= DENSEST:
        raise Unusable(f"its density is {density:g} times that of water: {EXPORT_AGAIN}")
    return float(np.interp(density, _MASS_DENSITIES, _ELECTRON_DENSITIES)) if electron is None else electron
