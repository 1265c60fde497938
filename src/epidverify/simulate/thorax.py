"""A thorax phantom with lung and bone, and a planning system's files for it: CT, structures and dose.

The planning system is a plain pencil beam on the virtual linac's own dose in water. It follows the depth
through lung and bone, and blurs a part of the dose wherever it lands in lung. It is no reference for either.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy import ndimage

from epidverify.core.arrays import Floats, Mask
from epidverify.core.beams import between_mu
from epidverify.core.plan import Beam, Plan, Planning
from epidverify.core.structures import Structure, slabs_of
from epidverify.core.volumes import CtVolume, DoseVolume, Voxels
from epidverify.formats.doses.write import write_dose_volume
from epidverify.formats.patients.write import write_ct, write_structures
from epidverify.formats.plans.write import derived_uid
from epidverify.simulate.bodies import VoxelBody, couch_structures
from epidverify.simulate.linac import DEPTHS_MM, VirtualLinac

# The made-up plans for this site have their target at the isocentre, and spare a cord behind it.
SITE = "mediastinum"
FRACTIONS = 25
PLANNING_SYSTEM = "epidverify's virtual planning system"
_TARGET_MM = (24.0, 22.0, 62.0)
_SLICES_MM = np.arange(-130.0, 131, 5)
_CT = Voxels(np.arange(-180.0, 181, 3), np.arange(-120.0, 121, 3), _SLICES_MM)
_DOSE = Voxels(np.arange(-172.0, 173, 4), np.arange(-112.0, 113, 4), np.arange(-120.0, 121, 4))
_AIR_HU = -1000
_SECTOR_DEG = 15.0
# The dose falls about this fast, which is taken out before the depths are interpolated.
_FALL_PER_MM = 0.0035
# What the dose lacks at the skin, and the depth over which it builds up at 6 MV.
_SKIN_LOSS, _BUILD_UP_MM = 0.6, 3.8
# In lung, this share of the dose is spread evenly this far to each side.
_LUNG_SHARE, _LUNG_REACH_MM = 0.45, 15.0


@dataclass(frozen=True)
class _Rod:
    """An elliptical cylinder along the patient. A later one replaces the earlier one that it lies in."""

    name: str
    kind: str
    centre_mm: tuple[float, float]
    radii_mm: tuple[float, float]
    hu: int
    density: float

    def holds(self, x_mm: Floats, y_mm: Floats) -> Mask:
        x, y = ((mm - c) / r for mm, c, r in zip((x_mm, y_mm), self.centre_mm, self.radii_mm, strict=True))
        return np.asarray(x**2 + y**2 <= 1)


_RODS = (
    _Rod("Body", "EXTERNAL", (0, 0), (165, 105), 0, 1.0),
    _Rod("Right lung", "ORGAN", (-97, 0), (42, 60), -740, 0.26),
    _Rod("Left lung", "ORGAN", (97, 0), (42, 60), -740, 0.26),
    _Rod("Spine", "ORGAN", (0, 52), (17, 19), 750, 1.4),
    _Rod("Spinal cord", "ORGAN", (0, 48), (6, 6), 0, 1.0),
)


def on_thorax(plan: Plan) -> Plan:
    """The plan as a course of treatment of the phantom, head first and supine."""
    place = {"isocentre_mm": (0.0, 0.0, 0.0), "couch_deg": 0.0, "patient_position": "HFS"}
    beams = tuple(replace(beam, fractions=FRACTIONS, **place) for beam in plan.beams)  # type: ignore[arg-type]
    frame, structures = (derived_uid(part, plan.uid) for part in ("frame", "structures"))
    return replace(plan, beams=beams, planning=Planning(frame, structures))


def thorax_body() -> VoxelBody:
    """The phantom to take transit images of. Its voxels are finer than those of its CT."""
    voxels = Voxels(np.arange(-166.0, 167, 2), np.arange(-106.0, 107, 2), _SLICES_MM)
    x_mm, y_mm = (np.add.outer(mm, np.arange(-0.8, 1, 0.4)).ravel() for mm in voxels.axes_mm[:2])
    fine = _painted(x_mm, y_mm[:, None], [rod.density for rod in _RODS], 0)
    electrons = fine.reshape(len(voxels.y_mm), 5, -1, 5).mean(axis=(1, 3))
    return VoxelBody(voxels, np.broadcast_to(electrons, voxels.shape))


def write_thorax(folder: Path, plan: Plan, couch: bool = False) -> None:
    """Write the CT and the structures of a plan that is `on_thorax`. A couch is among the structures."""
    (folder / "CT").mkdir(parents=True, exist_ok=True)
    # Each pixel is the mean of nine points, as a scanner's is of all that lies in it.
    x_mm, y_mm = (np.add.outer(mm, [-1, 0, 1]).ravel() for mm in (_CT.x_mm, _CT.y_mm))
    fine = _painted(x_mm, y_mm[:, None], [rod.hu for rod in _RODS], _AIR_HU)
    hu = fine.reshape(len(_CT.y_mm), 3, -1, 3).mean(axis=(1, 3)).round().astype(np.int16)
    write_ct(folder / "CT", CtVolume(_CT, np.broadcast_to(hu, _CT.shape)), plan)
    structures = _structures()
    if couch:
        structures += couch_structures(thorax_body().on_couch(), len(structures) + 1)
    write_structures(folder / "RS.dcm", structures, plan)


def write_planning_dose(folder: Path, plan: Plan, linac: VirtualLinac) -> Plan:
    """Write the plan's dose. Returns the plan with a prescription, which is about its target's mean dose."""
    x_mm, y_mm, z_mm = np.ix_(*_DOSE.axes_mm[::-1])[::-1]
    gy = FRACTIONS * sum(_dose_gy(part, linac) for beam in plan.beams for part in _sectors(beam))
    dose = DoseVolume(_DOSE, np.where(_RODS[0].holds(x_mm, y_mm), gy, 0.0))
    frame = plan.planning.frame_of_reference
    write_dose_volume(folder / "RD.dcm", dose, plan, frame, "Simulated pencil beam", PLANNING_SYSTEM)
    in_target = (
        sum((mm / radius) ** 2 for mm, radius in zip((x_mm, y_mm, z_mm), _TARGET_MM, strict=True)) <= 1
    )
    prescription = "PTV", round(float(dose.gy[in_target].mean()))
    return replace(plan, planning=replace(plan.planning, prescriptions=(prescription,)))


def _painted(x_mm: Floats, y_mm: Floats, values: list[float], outside: float) -> Floats:
    return np.select([rod.holds(x_mm, y_mm) for rod in _RODS[::-1]], np.array(values[::-1], float), outside)


def _structures() -> tuple[Structure, ...]:
    turn = np.linspace(0, 2 * np.pi, 72, endpoint=False)
    circle = np.column_stack([np.cos(turn), np.sin(turn)])
    drawn = {
        (rod.name, rod.kind): [(z, rod.centre_mm + circle * rod.radii_mm) for z in _SLICES_MM]
        for rod in _RODS
    }
    drawn["PTV", "PTV"] = [
        (z, circle * _TARGET_MM[:2] * np.sqrt(1 - (z / _TARGET_MM[2]) ** 2))
        for z in _SLICES_MM[np.abs(_SLICES_MM) < _TARGET_MM[2]]
    ]
    return tuple(
        Structure(number, name, kind, slabs_of(contours, _SLICES_MM))
        for number, ((name, kind), contours) in enumerate(drawn.items(), 1)
    )


def _sectors(beam: Beam) -> list[Beam]:
    count = int(np.ptp(beam.gantry_deg) // _SECTOR_DEG) + 1
    limits_mu = np.linspace(0, beam.meterset_mu, count + 1)
    return [between_mu(beam, *mu) for mu in pairwise(limits_mu)] if beam.is_arc else [beam]


def _dose_gy(beam: Beam, linac: VirtualLinac) -> Floats:
    """One fraction. At gantry 0 the source is in front, at −y, and at 90 on the patient's left, at +x."""
    angle = np.radians(beam.mean_over_mu(beam.gantry_deg))
    sine, cosine, x_mm, y_mm = np.sin(angle), np.cos(angle), _DOSE.x_mm, _DOSE.y_mm[:, None]
    distance_mm = beam.sad_mm - x_mm * sine + y_mm * cosine
    # The phantom is the same in every slice, so one slice's depths serve for all.
    back = (np.arange(0.5, 340) / distance_mm[..., None]).astype(np.float32)
    path_x, path_y = (
        mm[..., None] * (1 - back) + source * back
        for mm, source in ((x_mm, beam.sad_mm * sine), (y_mm, -beam.sad_mm * cosine))
    )
    depth_mm = _painted(path_x, path_y, [rod.density for rod in _RODS], 0).sum(axis=-1)
    closer = beam.sad_mm / distance_mm
    across_mm, along_mm = np.broadcast_arrays(
        (x_mm * cosine + y_mm * sine) * closer, _DOSE.z_mm[:, None, None] * closer
    )
    gy = np.zeros(_DOSE.shape)
    in_lung = _painted(x_mm, y_mm, [_LUNG_SHARE * (rod.density < 0.5) for rod in _RODS], 0)
    for plane_mm, own in zip(DEPTHS_MM, np.eye(len(DEPTHS_MM)), strict=True):
        plane = linac.dose(beam, plane_mm)
        pixels = (
            (along_mm - plane.grid.y0_mm) / plane.grid.dy_mm,
            (across_mm - plane.grid.x0_mm) / plane.grid.dx_mm,
        )
        share = np.interp(depth_mm, DEPTHS_MM, own) * np.exp(-_FALL_PER_MM * (depth_mm - plane_mm))
        blurred = ndimage.uniform_filter(plane.gy, 2 * round(_LUNG_REACH_MM / plane.grid.dx_mm) + 1)
        for values, part in ((plane.gy, 1 - in_lung), (blurred, in_lung)):
            gy += share * part * ndimage.map_coordinates(values, pixels, order=1)

    def built_up(mm: Floats | float) -> Floats:
        return np.asarray(1 - _SKIN_LOSS * np.exp(-mm / (_BUILD_UP_MM * beam.quality.energy_mv / 6)))

    return np.asarray(gy * closer**2 * np.minimum(built_up(depth_mm) / built_up(DEPTHS_MM[0]), 1))
