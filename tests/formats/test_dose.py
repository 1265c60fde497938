import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from builders import make_beam
from dicom_builders import PLAN_UID, edited, instance, l_shape, plan_dataset, save, with_pixels
from hypothesis import example, given
from hypothesis import strategies as st
from pydicom import uid

from epidverify.core.errors import ComparisonError, InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient
from epidverify.core.planes import Dose
from epidverify.formats.doses.read import (
    Cut,
    check_comparable,
    dose_of_one_delivery,
    read_dose,
    read_dose_plane,
    write_dose,
)
from epidverify.formats.plans.read import read_plan

GRID = Grid(-20.25, -11.5, 1.5, 2.0, 70, 60)
DOSE = Dose(GRID, 1.7 * l_shape(GRID.x_mm, GRID.y_mm[:, None]))


def ramp(x, y, z):
    return 5 + 0.01 * x + 0.02 * y + 0.04 * z


def ramp_dataset(cosines, offsets=(0,), **tags):
    along_row, down_column, first = np.array(cosines[:3]), np.array(cosines[3:]), np.array([3.0, -2.0, 1.0])
    frames, rows, columns = np.meshgrid(offsets, 1.5 * np.arange(9), 2.0 * np.arange(7), indexing="ij")
    steps = [np.cross(along_row, down_column), down_column, along_row]
    places = first + np.stack([frames, rows, columns], -1) @ steps
    made = instance(uid.RTDoseStorage, "RTDOSE", DoseUnits="GY", DoseGridScaling=1e-6, PixelSpacing=[1.5, 2])
    with_pixels(made, np.rint(ramp(*np.moveaxis(places, -1, 0)) * 1e6).astype("<u4"))
    edited(made, ImageOrientationPatient=list(cosines), ImagePositionPatient=list(first))
    if len(offsets) > 1:
        edited(made, NumberOfFrames=len(offsets), GridFrameOffsetVector=list(offsets))
    return edited(made, **tags)


def assert_is_the_ramp(plane):
    first, second = plane.dose.grid.x_mm, plane.dose.grid.y_mm[:, None]
    at = plane.cut.position_mm
    place = {"x": (at, first, second), "y": (first, at, second), "z": (first, second, at)}[plane.cut.axis]
    np.testing.assert_allclose(plane.dose.gy, ramp(*place), atol=1e-5)


ORIENTATIONS = [
    (1, 0, 0, 0, 1, 0),
    (-1, 0, 0, 0, 1, 0),
    (-1, 0, 0, 0, -1, 0),
    (0, 1, 0, -1, 0, 0),
    (1, 0, 0, 0, 0, -1),
    (0, 1, 0, 0, 0, -1),
]


@pytest.mark.parametrize("cosines", ORIENTATIONS)
def test_a_plane_in_any_orientation_keeps_its_place(tmp_path, cosines):
    assert_is_the_ramp(read_dose_plane(save(ramp_dataset(cosines), tmp_path / "RD")))


@pytest.mark.parametrize("offsets", [(0, 2.5, 5, 7.5), (0, -2.5, -5, -7.5)])
@pytest.mark.parametrize("cosines", ORIENTATIONS)
def test_a_volume_is_cut_along_any_axis(tmp_path, cosines, offsets):
    path = save(ramp_dataset(cosines, offsets), tmp_path / "RD")
    inward = np.add(cosines[:3], cosines[3:]) + np.sign(offsets[1]) * np.cross(cosines[:3], cosines[3:])
    for axis, position_mm in zip("xyz", np.array([3, -2, 1]) + 3.3 * inward, strict=True):
        assert_is_the_ramp(read_dose_plane(path, Cut(axis, position_mm)))
    with pytest.raises(InputError, match="volume of 4 frames"):
        read_dose(path)
    with pytest.raises(InputError, match="outside the dose"):
        read_dose(path, Cut("y", 500))


def test_frame_offsets_may_be_absolute_but_not_absent(tmp_path):
    volume = ramp_dataset(ORIENTATIONS[0], (0, 2, 4), GridFrameOffsetVector=[1, 3, 5])
    assert_is_the_ramp(read_dose_plane(save(volume, tmp_path / "RD"), Cut("z", 4)))
    with pytest.raises(InputError, match="GridFrameOffsetVector"):
        read_dose(save(edited(volume, GridFrameOffsetVector=...), tmp_path / "RD"), Cut("z", 4))


def test_unlike_planes_are_never_silently_compared(tmp_path):
    def plane(cosines=ORIENTATIONS[0], **tags):
        return read_dose_plane(save(ramp_dataset(cosines, **tags), tmp_path / "RD"))

    assert check_comparable(plane(), plane(ORIENTATIONS[1])) == []
    assert (
        "PLAN and BEAM"
        in check_comparable(plane(DoseSummationType="PLAN"), plane(DoseSummationType="BEAM"))[0]
    )
    with pytest.raises(ComparisonError, match="axial and coronal"):
        check_comparable(plane(), plane(ORIENTATIONS[4]))
    with pytest.raises(ComparisonError, match="GY and RELATIVE"):
        check_comparable(plane(), plane(DoseUnits="RELATIVE"))
    with pytest.raises(InputError, match="RELATIVE"):
        read_dose(tmp_path / "RD")


@pytest.fixture
def written(tmp_path):
    path, patient = tmp_path / "RD.dcm", Patient("P1", "Müller^Ελένη")
    write_dose(path, DOSE, patient=patient, plan_uid=PLAN_UID, beam_number=1, comment="é\\" * 80)
    return path


def test_a_written_dose_comes_back_in_place(written):
    plane = read_dose_plane(written)
    assert plane.dose.grid == GRID
    np.testing.assert_allclose(plane.dose.gy, DOSE.gy, atol=1.7 / 65535)
    facts = plane.facts
    assert (facts.summation, facts.beam_numbers, facts.patient.name) == ("BEAM_SESSION", (1,), "Müller^Ελένη")


def test_a_written_dose_has_patient_x_as_x_and_patient_z_as_y(written):
    plain = pydicom.dcmread(written)
    assert plain.ImageOrientationPatient == [1, 0, 0, 0, 0, -1]
    assert (plain.ImagePositionPatient, plain.PixelSpacing) == ([-20.25, 0, 106.5], [2, 1.5])
    gy = plain.pixel_array * float(plain.DoseGridScaling)
    # Row 13 is z = 80.5 and row 43 is z = 20.5; column 27 is x = 20.25 and column 53 is x = 59.25.
    assert [gy[13, 27], gy[13, 53], gy[43, 53]] == pytest.approx([1.7, 0.017, 1.7], abs=1e-4)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, from dicom3tools")
def test_a_written_dose_passes_the_validator(written):
    said = subprocess.run(["dciodvfy", written], capture_output=True, text=True, errors="replace").stderr
    assert "RTDose" in said
    assert "Error" not in said, said


def test_a_failed_write_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match="cannot write"):
        write_dose(tmp_path / "folder", DOSE)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_dose_is_scaled_to_one_fraction_only_where_that_is_exact(written, tmp_path):
    plan = read_plan(save(plan_dataset(), tmp_path / "RP"))
    beam, plane = replace(plan.beams[0], fractions=10), read_dose_plane(written)

    def peak(summation, plan=plan, beam=beam):
        summed = replace(plane, facts=replace(plane.facts, summation=summation))
        return dose_of_one_delivery(summed, plan, beam).gy.max()

    assert [peak("BEAM_SESSION"), peak("BEAM"), peak("PLAN")] == pytest.approx([1.7, 0.17, 0.17])
    with pytest.raises(InputError, match="beam 1 alone"):
        peak("PLAN", plan=replace(plan, beams=(beam, make_beam(number=2))))
    with pytest.raises(InputError, match="how many"):
        peak("BEAM", beam=replace(beam, fractions=None))


def test_real_markers_are_masked(real_data):
    dose = read_dose(real_data / "doses/eclipse-plane-with-markers.dcm")
    assert dose.masked.sum() == 6
    assert 1 < dose.gy.max() < 10


@example(steps_mm=[2.5, 2.5, 5.0], sign=1)
@given(steps_mm=st.lists(st.floats(0.5, 8), min_size=2, max_size=6), sign=st.sampled_from([1, -1]))
def test_frames_at_uneven_steps_keep_their_places(tmp_path_factory, steps_mm, sign):
    offsets = sign * np.cumsum([0, *steps_mm]).round(4)
    path = save(ramp_dataset(ORIENTATIONS[0], offsets), tmp_path_factory.getbasetemp() / "uneven.dcm")
    for cut in (Cut("x", 6), Cut("y", 0)):
        dose = read_dose(path, cut)
        assert dose.grid.y_mm[[0, -1]] == pytest.approx(np.sort(1 + offsets[[0, -1]]))
        across, z = dose.grid.x_mm, dose.grid.y_mm[:, None]
        # Frames within 0.05 mm of even steps are taken as even.
        np.testing.assert_allclose(
            dose.gy, ramp(6, across, z) if cut.axis == "x" else ramp(across, 0, z), atol=2.1e-3
        )


def test_uneven_frames_are_all_kept_and_two_in_one_place_are_refused(tmp_path):
    dose = read_dose(save(ramp_dataset(ORIENTATIONS[0], (0, 2, 5, 8)), tmp_path / "RD"), Cut("y", 0))
    assert dose.grid.y_mm.tolist() == list(range(1, 10))
    with pytest.raises(InputError, match="two frames in one place"):
        read_dose(save(ramp_dataset(ORIENTATIONS[0], (0, 2, 2, 4)), tmp_path / "RD"), Cut("y", 0))


def test_real_volumes(real_data):
    phantom = read_dose(real_data / "doses/eclipse-phantom/RD.10x.dcm", Cut("z", 0))
    assert phantom.gy.shape == (101, 100)
    assert phantom.gy[:, 50].argmax() < 20
    feet_first = read_dose(real_data / "doses/feet-first.dcm", Cut("y", 0)).grid
    assert (feet_first.x0_mm, feet_first.y0_mm, feet_first.dy_mm) == pytest.approx(
        (-100.096, -100, 2.5), abs=1e-3
    )
    uneven = read_dose(real_data / "doses/non-square-pixels.dcm", Cut("z", 0)).grid
    assert (uneven.dx_mm, uneven.dy_mm) == pytest.approx((1.007895, 1.03125))
