"""A small patient for tests: a cylinder of water with a target, and its files."""

from dataclasses import replace

import numpy as np
from builders import make_beam
from clinic import PATIENT, new_uid

from epidverify.core.plan import Plan, Planning
from epidverify.core.source import SourceFile
from epidverify.core.structures import Structure, StructureSet, slabs_of
from epidverify.core.volumes import CtVolume, DoseVolume, Voxels
from epidverify.formats.doses.write import write_dose_volume
from epidverify.formats.patients.write import write_ct, write_structures
from epidverify.formats.plans.write import write_plan

SLICES_MM = np.arange(-40.0, 41, 8)
DOSE_VOXELS = Voxels.covering(np.array([-52, -52, -36]), np.array([52, 52, 36]), 4.0)


def circle(radius_mm, centre_mm=(0, 0), points=48):
    turn = np.linspace(0, 2 * np.pi, points, endpoint=False)
    return centre_mm + radius_mm * np.column_stack([np.cos(turn), np.sin(turn)])


def box(x_mm, y_mm):
    return np.array([(x_mm[0], y_mm[0]), (x_mm[1], y_mm[0]), (x_mm[1], y_mm[1]), (x_mm[0], y_mm[1])], float)


def prism(name, kind, contours, z_mm=SLICES_MM, number=1, density=None):
    slabs = slabs_of([(z, contour) for z in z_mm for contour in contours], np.asarray(z_mm))
    return Structure(number, name, kind, slabs, density)


def numbered(*structures):
    return tuple(replace(each, number=number) for number, each in enumerate(structures, 1))


def structure_set(*structures):
    return StructureSet(SourceFile("RS"), "1.2", PATIENT, "1.3", numbered(*structures))


BODY = prism("Body", "EXTERNAL", [circle(50)])
STRUCTURES = numbered(
    BODY, prism("PTV", "PTV", [circle(12)], SLICES_MM[4:7]), prism("Cord", "ORGAN", [circle(4, (0, 30))])
)


def placed(beam, **changes):
    usual = {"isocentre_mm": (0.0, 0.0, 0.0), "couch_deg": 0.0, "patient_position": "HFS", "fractions": 10}
    return replace(beam, **usual | changes)


def two_beams():
    return [
        placed(make_beam((-20, 20), jaws_x=(-25, 25), jaws_y=(-20, 20), gantry=gantry, number=number))
        for number, gantry in ((1, 0.0), (2, 90.0))
    ]


def plan_in_patient(beams):
    planning = Planning(new_uid(), new_uid(), (("PTV", 18.0),))
    return Plan(SourceFile("RP.dcm"), new_uid(), "Plan", PATIENT, new_uid(), tuple(beams), planning=planning)


def cylinder_ct(z_mm=SLICES_MM):
    voxels = Voxels(np.arange(-60.0, 61, 2), np.arange(-58.0, 59, 2), z_mm)
    inside = np.clip((50 - np.hypot(voxels.x_mm, voxels.y_mm[:, None])) / 2 + 0.5, 0, 1)
    return CtVolume(voxels, np.broadcast_to((1000 * inside - 1000).astype(np.int16), voxels.shape))


def write_planning_dose(path, gy, plan, voxels=DOSE_VOXELS):
    write_dose_volume(path, DoseVolume(voxels, gy), plan, plan.planning.frame_of_reference, "", "A vendor")
    return path


def write_patient(folder, plan, structures=STRUCTURES, ct=None):
    """The plan as RP.dcm, the structures as RS.dcm, and any CT as CT.001.dcm and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    write_plan(folder / "RP.dcm", plan)
    write_structures(folder / "RS.dcm", structures, plan)
    if ct:
        write_ct(folder, ct, plan)
    return folder
