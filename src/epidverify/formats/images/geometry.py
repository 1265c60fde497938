"""Where an RT Image's pixels lie in the gantry frame, scaled to the isocentre."""

from dataclasses import replace
from functools import partial

import numpy as np
from pydicom.dataset import Dataset

from epidverify.core.arrays import Floats
from epidverify.core.planes import Signal
from epidverify.formats.dicom import EXPORT_AGAIN, Unusable, missing, named, number, numbers, text, within
from epidverify.formats.images.scale import Origin
from epidverify.formats.options import ReadOptions
from epidverify.formats.pixel_layout import Placement, place

_PLACE = "the panel's position"
_OFF_AXIS_MM = 500.0
# The image keeps its grid, so a turn costs its corners: 4 % of a square panel at this angle.
_MOST_ASKEW_DEG = 5.0
# This moves the edge of a panel by 0.02 mm, which is not worth the blur of interpolation.
_STRAIGHT_DEG = 0.005
_ROUNDED_COSINE = 3.5e-3


def distances_mm(dataset: Dataset) -> tuple[float, float]:
    """From the source to the panel, and to the isocentre."""
    sid = within(dataset, "RTImageSID", "the panel's distance", 500, 3000)
    return float(sid[0]), float(within(dataset, "RadiationMachineSAD", "the magnification", 500, 2000)[0])


def placement_of(dataset: Dataset, origin: Origin, shape: tuple[int, int], options: ReadOptions) -> Placement:
    if text(dataset, "RTImagePlane") == "NON_NORMAL":
        raise Unusable("the panel was not at right angles to the beam, which is not supported")
    if origin == "rescaled":
        # Such panels move, and DICOM requires these tags, if only empty: an absent one was taken out.
        for keyword in ("RTImagePosition", "XRayImageReceptorAngle"):
            if keyword not in dataset:
                raise missing(keyword, _PLACE)
    sid_mm, sad_mm = distances_mm(dataset)
    row_pitch, column_pitch = within(dataset, "ImagePlanePixelSpacing", "the pixels' size", 0.05, 10, 2)
    first_pixel = numbers(dataset, "RTImagePosition", 2)
    pitches = np.array([[column_pitch], [row_pitch]])
    directions, middle = _directions(dataset), (np.array(shape[::-1]) - 1) / 2
    steps = directions * pitches
    turn = _turn(number(dataset, "XRayImageReceptorAngle") or 0.0)
    if origin == "unity":
        centre = turn @ ((middle - _unity_centre(options, shape)) @ steps)
    else:
        centre = np.zeros(2) if first_pixel is None else first_pixel + middle @ steps
        if first_pixel is not None and not text(dataset, "RTImageOrientation"):
            _check_default_orientation(first_pixel, middle * pitches[:, 0], float(pitches.max()))
        centre = turn @ centre + _translation(dataset, sad_mm - sid_mm)
    if np.abs(centre).max() > _OFF_AXIS_MM:
        raise Unusable(f"its tags put the panel {np.abs(centre).max():.0f} mm off the axis: {EXPORT_AGAIN}")
    along_row = turn @ directions[0]
    askew_deg = float((np.degrees(np.arctan2(along_row[1], along_row[0])) + 45) % 90 - 45)
    if abs(askew_deg) > _MOST_ASKEW_DEG + _STRAIGHT_DEG:
        raise Unusable(
            f"{named('XRayImageReceptorAngle')} and {named('RTImageOrientation')} turn it by {askew_deg:g}° "
            f"from the gantry's axes: the limit is {_MOST_ASKEW_DEG:g}° from multiples of 90°"
        )
    scale = sad_mm / sid_mm
    to_next_column, to_next_row = np.round(directions @ turn.T) * pitches * scale
    placement = place(centre * scale, to_next_column, to_next_row, shape)
    return replace(placement, askew_deg=askew_deg) if abs(askew_deg) > _STRAIGHT_DEG else placement


def straightened(signal: Signal, askew_deg: float) -> Signal:
    """A turned panel's signal on the gantry's axes, by linear interpolation.

    The pixels really lie `askew_deg` counter-clockwise about the centre of their grid. A new pixel is
    masked if it lies off the panel, or draws on a masked one.
    """
    if not askew_deg:
        return signal
    # Few images need it, and it takes longer to load than the rest of the readers.
    from scipy import ndimage

    grid = signal.grid
    pitches, middle = np.array([grid.dy_mm, grid.dx_mm]), (np.array(grid.shape) - 1) / 2
    # In (row, column) order the same matrix turns the other way: from a new pixel back to the stored ones.
    matrix = _turn(askew_deg) * pitches / pitches[:, None]
    sample = partial(ndimage.affine_transform, matrix=matrix, offset=middle - matrix @ middle)
    masked = sample(np.zeros(grid.shape, np.uint8), order=0, mode="grid-constant", cval=1) > 0
    if signal.masked is not None:
        masked |= sample(signal.masked.astype(np.float32), order=1, mode="nearest") > 0
    values = np.where(masked, 0, sample(signal.values, order=1, mode="nearest"))
    return Signal(grid, values, masked if masked.any() else None)


def _turn(angle_deg: float) -> Floats:
    """Turns (x, y) counter-clockwise, seen from the source. Right angles come out exact."""
    cos, sin = np.round([np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))], 15)
    return np.array([[cos, -sin], [sin, cos]])


def _directions(dataset: Dataset) -> Floats:
    """Unit vectors along a row and down a column, in the receptor's frame (DICOM PS3.3 C.8.8.2.7)."""
    cosines = numbers(dataset, "RTImageOrientation", 6)
    if cosines is None:
        return np.array([[1.0, 0.0], [0.0, -1.0]])
    directions = cosines.reshape(2, 3)
    is_square = np.abs(directions @ directions.T - np.eye(2)).max() <= _ROUNDED_COSINE
    if not is_square or np.abs(directions[:, 2]).max() > _ROUNDED_COSINE:
        raise Unusable(
            f"{named('RTImageOrientation')} is oblique, which is not supported: export the original"
        )
    return np.asarray(directions[:, :2] / np.linalg.norm(directions[:, :2], axis=1, keepdims=True))


def _check_default_orientation(first_pixel_mm: Floats, half_mm: Floats, pitch_mm: float) -> None:
    """A first pixel at another corner of a centred panel shows that a mirrored image has lost its tag."""
    if np.abs(first_pixel_mm - half_mm * [-1, 1]).max() <= 1.5 * pitch_mm:
        return
    if any(
        np.abs(np.abs(first_pixel_mm) - corner_mm).max() <= pitch_mm for corner_mm in (half_mm, half_mm[::-1])
    ):
        raise missing("RTImageOrientation", "the direction of the rows")


def _translation(dataset: Dataset, expected_z_mm: float) -> Floats:
    translation = numbers(dataset, "XRayImageReceptorTranslation", 3)
    if translation is None:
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
