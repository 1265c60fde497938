"""The set-up that a dose must have been calculated or measured in, and the user's word on it."""

from dataclasses import dataclass, replace

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.formats.dicom import (
    Unusable,
    integer,
    items,
    named,
    number,
    numbers,
    open_dataset,
    reading,
    text,
)
from epidverify.formats.doses.read import VIEWS, Cut, StoredDose, dose_of_one_delivery
from epidverify.formats.files import InputFile

DEPTH_MM = 50.0
# This much more water takes about 0.5 % of the dose.
AGREEMENT_MM = 1.5


class UnstatedError(Unusable):
    """The dose may be of use once the user gives its SSD or depth."""


@dataclass(frozen=True)
class StatedSetup:
    """It fills gaps, and never overrides what a file states. `option` starts the options' names."""

    ssd_mm: float | None = None
    depth_mm: float | None = None
    gy_per_unit: float | None = None
    option: str = "--reference"


@dataclass(frozen=True)
class Setup:
    """`from_user` is true where the file left either length to the user."""

    ssd_mm: float
    depth_mm: float
    from_user: bool


def agreed_mm(name: str, of_file_mm: float | None, of_user_mm: float | None, option: str) -> float:
    """The SSD or the depth, from whichever of the two states it."""
    if of_file_mm is None:
        if of_user_mm is None:
            raise UnstatedError(f"it does not state its {name}: give it in mm with {option}-{name.lower()}")
        return of_user_mm
    if of_user_mm is not None and abs(of_file_mm - of_user_mm) > AGREEMENT_MM:
        raise Unusable(
            f"its {name} is {of_file_mm:.0f} mm, and {option}-{name.lower()} says {of_user_mm:g} mm: "
            "correct whichever is wrong"
        )
    return of_file_mm


def settled_setup(ssd_mm: float | None, depth_mm: float | None, stated: StatedSetup) -> Setup:
    """From what a file states, and the user's word for the rest."""
    if {ssd_mm, depth_mm, stated.ssd_mm, stated.depth_mm} == {None}:
        raise UnstatedError(
            f"it states no SSD or depth: give them in mm with {stated.option}-ssd and {stated.option}-depth"
        )
    return Setup(
        agreed_mm("SSD", ssd_mm, stated.ssd_mm, stated.option),
        agreed_mm("depth", depth_mm, stated.depth_mm, stated.option),
        from_user=ssd_mm is None or depth_mm is None,
    )


def check_setup(setup: Setup, sad_mm: float) -> None:
    """Refuse any plane but the one that images are converted to."""
    wanted_mm = sad_mm - DEPTH_MM
    apart_mm = (setup.ssd_mm - wanted_mm, setup.depth_mm - DEPTH_MM, setup.ssd_mm + setup.depth_mm - sad_mm)
    if not all(abs(mm) <= AGREEMENT_MM for mm in apart_mm):
        raise Unusable(
            f"it lies {setup.depth_mm:.0f} mm deep at an SSD of {setup.ssd_mm:.0f} mm: a dose "
            f"{DEPTH_MM:g} mm deep at an SSD of {wanted_mm:g} mm is needed, through the isocentre"
        )


# At gantry and couch 0: the signs that take the patient's x, y and z to the gantry's x, depth and y.
_SIGNS = {"HFS": (1, 1, 1), "FFS": (-1, 1, -1), "HFP": (-1, -1, 1), "FFP": (1, -1, -1)}
_COUCH_ANGLES = ("PatientSupportAngle", "TableTopEccentricAngle", "TableTopPitchAngle", "TableTopRollAngle")
_ZERO_DEG = 0.1
_REPLAN = "calculate each beam on a flat phantom, with gantry and couch at 0° and the collimator as planned"


@dataclass(frozen=True, eq=False)
class Placing:
    isocentre_mm: Floats
    signs: tuple[int, int, int]
    ssd_mm: float | None
    frame_of_reference: str

    def below_isocentre_mm(self, y_mm: Floats) -> Floats:
        return np.asarray(self.signs[1] * (y_mm - self.isocentre_mm[1]))


def is_turned(angles_deg: Floats) -> bool:
    return bool(np.abs((angles_deg + 180) % 360 - 180).max() > _ZERO_DEG)


def placing_of(file: InputFile, beam: Beam) -> Placing:
    with reading(file.name):
        dataset, _ = open_dataset(file, "plan")
        item = next(b for b in items(dataset, "BeamSequence") if integer(b, "BeamNumber") == beam.number)
        points, own_setup = items(item, "ControlPointSequence"), integer(item, "ReferencedPatientSetupNumber")
        postures = {
            text(setup, "PatientPosition") or "HFS"
            for setup in items(dataset, "PatientSetupSequence")
            if own_setup in (None, integer(setup, "PatientSetupNumber"))
        } or {"HFS"}
        couch_deg = np.array([number(point, angle) or 0 for point in points for angle in _COUCH_ANGLES])
        isocentre_mm = numbers(points[0], "IsocenterPosition", 3)
        ssd_mm = number(points[0], "SourceToSurfaceDistance") or None
        frame = text(dataset, "FrameOfReferenceUID")
    if is_turned(beam.gantry_deg):
        how = "as an arc" if beam.is_arc else f"with the gantry at {beam.gantry_deg[0] % 360:g}°"
        raise Unusable(f"it was calculated {how}: {_REPLAN}")
    if is_turned(couch_deg):
        raise Unusable(f"it was calculated with the couch turned or tilted: {_REPLAN}")
    if len(postures) > 1 or not postures <= _SIGNS.keys():
        raise Unusable(f"its phantom lies as {', '.join(sorted(postures))[:40]}: set it up supine or prone")
    if isocentre_mm is None:
        raise Unusable(f"its plan has no {named('IsocenterPosition')}: export the plan with it")
    return Placing(isocentre_mm, _SIGNS[postures.pop()], ssd_mm, frame)


# Where the dose first reaches half its peak, below the surface, before the voxels' size is allowed for.
_RISE_MM = (-1.0, 6.0)


def phantom_plane(
    stored: StoredDose, plan: Plan, plan_file: InputFile, beam: Beam, stated: StatedSetup
) -> tuple[Dose, Setup]:
    """One fraction, in the gantry frame. `plan` is what it was calculated for. Call this in `reading`."""
    placing, is_volume = placing_of(plan_file, beam), stored.facts.frames > 1
    if len({placing.frame_of_reference, stored.facts.frame_of_reference} - {""}) > 1:
        raise Unusable(f"it and its plan differ in {named('FrameOfReferenceUID')}: export them together")
    plane = None if is_volume else stored.load()
    if plane and plane.cut.axis != "y":
        raise Unusable(f"its plane is {VIEWS[plane.cut.axis]}, along the beam: export the coronal one")
    cut = plane.cut if plane else Cut("y", float(placing.isocentre_mm[1]))
    distance_mm = beam.sad_mm + float(placing.below_isocentre_mm(np.array(cut.position_mm)))
    ssd_mm = agreed_mm("SSD", placing.ssd_mm, stated.ssd_mm, stated.option)
    setup = Setup(ssd_mm, distance_mm - ssd_mm, from_user=placing.ssd_mm is None)
    check_setup(setup, beam.sad_mm)
    agreed_mm("depth", setup.depth_mm, stated.depth_mm, stated.option)
    if is_volume:
        _check_surface(stored, placing, beam.sad_mm, ssd_mm)
    dose = dose_of_one_delivery(plane or stored.load(cut), plan, beam)
    x_mm, _, z_mm = map(float, placing.isocentre_mm)
    return mirrored(dose.shifted(-x_mm, -z_mm), placing.signs[0], placing.signs[2]), setup


def mirrored(dose: Dose, x_sign: int, y_sign: int) -> Dose:
    """Each axis whose sign is −1 is reversed about the beam axis."""
    grid = dose.grid
    x0_mm, y0_mm = float((x_sign * grid.x_mm).min()), float((y_sign * grid.y_mm).min())
    masked = None if dose.masked is None else dose.masked[::y_sign, ::x_sign]
    return Dose(replace(grid, x0_mm=x0_mm, y0_mm=y0_mm), dose.gy[::y_sign, ::x_sign], masked)


def _check_surface(stored: StoredDose, placing: Placing, sad_mm: float, ssd_mm: float) -> None:
    """A volume shows where its phantom begins, whatever the plan or the user says."""
    y_mm, highest = stored.maxima_along("y")
    distances_mm = sad_mm + placing.below_isocentre_mm(y_mm)
    voxel_mm = float(np.abs(np.diff(y_mm)).max(initial=0))
    rise_mm = float(distances_mm[highest >= highest.max() / 2].min())
    # A volume that was cropped inside the phantom only shows that the surface is no lower.
    is_cropped = rise_mm == distances_mm.min() < sad_mm
    too_low = not is_cropped and rise_mm - ssd_mm > _RISE_MM[1] + voxel_mm
    if too_low or rise_mm - ssd_mm < _RISE_MM[0] - voxel_mm:
        raise Unusable(
            f"its dose begins {rise_mm:.0f} mm from the source, so its SSD is not {ssd_mm:.0f} mm: "
            "move the phantom, and calculate it again"
        )
