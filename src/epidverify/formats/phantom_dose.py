"""A planning system's dose of one beam on a flat phantom, as the plane through the isocentre."""

from dataclasses import replace

import numpy as np

from epidverify.core.plan import Beam, Plan
from epidverify.core.planes import Dose
from epidverify.formats.dicom import Unusable, named
from epidverify.formats.dose import VIEWS, Cut, StoredDose, dose_of_one_delivery
from epidverify.formats.files import InputFile
from epidverify.formats.phantom import Setup, StatedSetup, agreed_mm, check_setup
from epidverify.formats.placing import Placing, placing_of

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
