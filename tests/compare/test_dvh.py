import json

import numpy as np
import pydicom
import pytest
import solids
from clinic import edit_dicom, run
from matplotlib.path import Path as Polygon
from patients import (
    DOSE_VOXELS,
    box,
    circle,
    plan_in_patient,
    prism,
    two_beams,
    write_patient,
    write_planning_dose,
)

import epidverify
from epidverify.compare.dvh import StructureSamples
from epidverify.core.structures import Structure, slabs_of


@pytest.mark.parametrize("case", solids.CASES, ids="-".join)
def test_small_solids_have_their_analytic_histograms(case):
    is_lying_cylinder = case[:2] == ("cylinder", "y")
    found = solids.measured(*case, solids.BETWEEN_MM if is_lying_cylinder else solids.SLICES_MM)
    assert found == pytest.approx(solids.analytic(*case), rel=0.02)


def test_a_lying_cylinder_lacks_only_the_slabs_whose_slices_touch_it():
    """Those contours have no area, so the same ones describe a cylinder that is cut flat at ±11 mm."""
    cut = solids.analytic("cylinder", "y", "z", within_mm=11)
    assert solids.measured("cylinder", "y", "z") == pytest.approx(cut, rel=0.02)


SQUARE = box((0, 10), (0, 10))


def volume_cc(z_mm, slices_mm, contours=(SQUARE,)):
    slabs = slabs_of([(z, each) for z in z_mm for each in contours], np.array(slices_mm, float))
    return StructureSamples.of(Structure(1, "", "", slabs)).cc.sum()


@pytest.mark.parametrize(
    ("z_mm", "slices_mm", "length_mm"),
    [
        ([0, 2, 4, 12, 14], range(-20, 21, 2), 10),  # two parts
        ([0, 6], range(-21, 22, 3), 6),  # two lone slices
        ([3], range(-21, 22, 3), 3),
        ([0, 2, 4, 9, 14], [-4, -2, 0, 2, 4, 9, 14, 19], 17.5),  # the spacing changes
        ([0, 2, 4, 6], range(-20, 21), 8),  # beside a structure on finer slices
        ([0, 2, 4, 30, 32], [0, 2, 4, 30, 32], 10),  # the only structure of its set
        ([4, 0.004, 2, 0], [0, 2, 4], 6),  # in any order, rounded, and one exported twice
    ],
)
def test_a_structure_fills_half_of_each_step_beside_its_slices(z_mm, slices_mm, length_mm):
    assert volume_cc(z_mm, list(slices_mm)) == pytest.approx(length_mm / 10, rel=1e-3)


def test_holes_and_islands_count_by_how_many_contours_surround_them():
    nested = box((0, 30), (0, 30)), box((5, 25), (5, 25)), box((10, 20), (10, 20)), box((40, 50), (0, 10))
    assert volume_cc([0, 5], [0, 5], nested) == pytest.approx(9 - 4 + 1 + 1, rel=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_a_contours_cover_equals_a_count_of_points(seed):
    random = np.random.default_rng(seed)
    contour = circle(1, points=15) * random.uniform(3, 14, (15, 1))
    edges_x, edges_y = np.linspace(-10, 12, 12), np.linspace(-9, 15, 9)
    x, y = (e[0] + (np.arange(20 * (len(e) - 1)) + 0.5) * (e[1] - e[0]) / 20 for e in (edges_x, edges_y))
    inside = Polygon(contour).contains_points(np.stack(np.meshgrid(x, y), -1).reshape(-1, 2))
    cover = prism("", "", [contour]).slabs[0].cover(edges_x, edges_y)
    assert cover == pytest.approx(inside.reshape(8, 20, 11, 20).mean(axis=(1, 3)), abs=1 / 8)


def test_the_command_gives_each_structure_and_refuses_another_frame(tmp_path):
    plan = plan_in_patient(two_beams())
    structures, dose = write_patient(tmp_path, plan) / "RS.dcm", tmp_path / "RD.dcm"
    write_planning_dose(dose, np.broadcast_to(10 + 0.1 * DOSE_VOXELS.y_mm[:, None], DOSE_VOXELS.shape), plan)
    done = run("dvh", structures, dose, "--json", "--out", tmp_path / "plot")
    found = {each["name"]: each for each in json.loads(done.stdout)["structures"]}
    assert (found["PTV"]["mean_gy"], found["Cord"]["mean_gy"]) == pytest.approx((10, 13), abs=0.01)
    assert found["Body"]["covered_percent"] == pytest.approx(100 * 76 / 88, abs=2)
    assert (tmp_path / "plot" / "dvh.png").is_file()
    assert run("dvh", dose, structures).exit_code == 3
    edit_dicom(dose, lambda dataset: setattr(dataset, "FrameOfReferenceUID", "1.2.3"))
    with pytest.raises(epidverify.InputError, match="frames of reference"):
        epidverify.dvh(structures, dose)


def test_the_breasts_histograms_agree_with_its_planning_systems(real_data):
    """Eclipse ends a structure at its last slice, so the thin ones differ in volume, and are left out."""
    folder = real_data / "patients" / "breast"
    ours = {each.name: each for each in epidverify.dvh(folder / "RS.dcm", folder / "RD.dcm").structures}
    names = {4: "Breast", 5: "Heart", 6: "Lt Lung", 9: "Tumor Bed", 10: "Tumor Bed Block"}
    stored = pydicom.dcmread(folder / "RD.dcm").DVHSequence
    theirs = {each.DVHReferencedROISequence[0].ReferencedROINumber: each for each in stored}
    for number, name in names.items():
        widths_gy, cc = np.array(theirs[number].DVHData, float).reshape(-1, 2).T
        gy = np.r_[0, np.cumsum(widths_gy)[:-1]]
        expected = [np.trapezoid(cc, gy) / cc[0], *np.interp([-0.95, -0.05], -cc / cc[0], gy)]
        assert [ours[name].mean_gy, ours[name].d95_gy, ours[name].d5_gy] == pytest.approx(expected, abs=0.14)
        assert ours[name].volume_cc == pytest.approx(cc[0], rel=0.03)
