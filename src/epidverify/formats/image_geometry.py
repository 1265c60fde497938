"""Where an RT Image's pixels lie in the gantry frame, scaled to the isocentre."""

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats
from epidverify.formats.dicom import EXPORT_AGAIN, Unusable, missing, named, number, numbers, text, within
from epidverify.formats.image_scale import Origin
from epidverify.formats.options import ReadOptions
from epidverify.formats.placement import Placement, axis_of, place

_PLACE = "the panel's position"
_OFF_AXIS_MM = 500.0


def distances_mm(dataset: Dataset) -> tuple[float, float]:
    """From the source to the panel, and to the isocentre."""
    sid = within(dataset, "RTImageSID", "the panel's distance", 500, 3000)
    return float(sid[0]), float(within(dataset, "RadiationMachineSAD", "the magnification", 500, 2000)[0])


def placement_of(dataset: Dataset, origin: Origin, shape: tuple[int, int], options: ReadOptions) -> Placement:
    if text(dataset, "RTImagePlane") == "NON_NORMAL":
        raise Unusable("the panel was not at right angles to the beam, which is not supported")
    if origin == "rescaled":
        # Such panels move, and their exports always have these tags: an absent one was taken out.
        for keyword in ("RTImagePosition", "XRayImageReceptorAngle"):
            if keyword not in dataset:
                raise missing(keyword, _PLACE)
    sid_mm, sad_mm = distances_mm(dataset)
    row_pitch, column_pitch = within(dataset, "ImagePlanePixelSpacing", "the pixels' size", 0.05, 10, 2)
    first_pixel = numbers(dataset, "RTImagePosition", 2)
    along_row, along_column = _directions(dataset)
    steps = np.array([along_row * column_pitch, along_column * row_pitch])
    middle = (np.array(shape[::-1]) - 1) / 2
    turn = _receptor_turn(dataset)
    if origin == "unity":
        centre = turn @ ((middle - _unity_centre(options, shape)) @ steps)
    else:
        centre = np.zeros(2) if first_pixel is None else first_pixel + middle @ steps
        # The usual orientation is assumed only where the first pixel's position bears it out.
        if not text(dataset, "RTImageOrientation") and np.abs(centre).max() > 1.5 * np.abs(steps).max():
            raise missing("RTImageOrientation", "the direction of the rows")
        centre = turn @ centre + _translation(dataset, origin, sad_mm - sid_mm)
    if np.abs(centre).max() > _OFF_AXIS_MM:
        raise Unusable(f"its tags put the panel {np.abs(centre).max():.0f} mm off the axis: {EXPORT_AGAIN}")
    scale = sad_mm / sid_mm
    return place(centre * scale, turn @ steps[0] * scale, turn @ steps[1] * scale, shape)


def _directions(dataset: Dataset) -> tuple[Floats, Floats]:
    """Unit vectors along a row and down a column, in the receptor's frame."""
    cosines = numbers(dataset, "RTImageOrientation", 6)
    if cosines is None:
        return np.array([1.0, 0.0]), np.array([0.0, -1.0])
    if {axis_of(cosines[:3]), axis_of(cosines[3:])} != {0, 1}:
        raise Unusable(
            f"{named('RTImageOrientation')} is oblique, which is not supported: export the original"
        )
    return np.round(cosines[:2]), np.round(cosines[3:5])


def _receptor_turn(dataset: Dataset) -> Floats:
    """The receptor's angle turns it counter-clockwise, seen from the source."""
    angle_deg = number(dataset, "XRayImageReceptorAngle") or 0.0
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    if axis_of(np.array([cos, sin])) is None:
        raise Unusable(
            f"{named('XRayImageReceptorAngle')} is {angle_deg:g}°: only multiples of 90° are supported"
        )
    return np.round([[cos, -sin], [sin, cos]])


def _translation(dataset: Dataset, origin: Origin, expected_z_mm: float) -> Floats:
    translation = numbers(dataset, "XRayImageReceptorTranslation", 3)
    if translation is None:
        if origin == "rescaled":
            raise missing("XRayImageReceptorTranslation", _PLACE)
        return np.zeros(2)
    # Some writers leave the height at 0.
    if abs(translation[2]) > 1 and abs(translation[2] - expected_z_mm) > 5:
        raise Unusable(
            f"{named('RTImageSID')} and {named('XRayImageReceptorTranslation')} disagree on the panel's "
            f"distance by {abs(translation[2] - expected_z_mm):.0f} mm: {EXPORT_AGAIN}"
        )
    return translation[:2]


def _unity_centre(options: ReadOptions, shape: tuple[int, int]) -> Floats:
    if options.unity_centre_pixel is None:
        raise Unusable(
            "a Unity's header does not say where the beam axis meets the panel: "
            "give the centre pixel from the machine's calibration as --unity-centre COLUMN ROW"
        )
    column, row = options.unity_centre_pixel
    if not (0 <= column < shape[1] and 0 <= row < shape[0]):
        raise Unusable(
            f"the centre pixel {column:g}, {row:g} lies outside the image: give --unity-centre COLUMN ROW"
        )
    return np.array([column, row])
