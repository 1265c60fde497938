from dataclasses import replace

import numpy as np
import pydicom
import pytest
from clinic import edit_dicom
from patients import (
    BODY,
    STRUCTURES,
    cylinder_ct,
    plan_in_patient,
    two_beams,
    write_patient,
    write_planning_dose,
)

from epidverify.core.errors import InputError
from epidverify.core.volumes import CtVolume, Voxels
from epidverify.formats.discovery import discover
from epidverify.formats.files import InputFile
from epidverify.formats.patients.ct import read_ct, slices_by_frame
from epidverify.formats.patients.density_table import read_density_table
from epidverify.formats.patients.structures import read_structure_set
from epidverify.formats.patients.write import write_ct
from epidverify.formats.plans.read import read_plan

PLAN = plan_in_patient(two_beams())
VOXELS = Voxels(np.arange(10.0, 17, 2), np.arange(-9.0, 4, 3), np.array([0.0, 2, 4, 9, 14]))
VALUES = np.arange(100).reshape(VOXELS.shape)


def slices_in(folder):
    return discover([folder]).ct_slices


def turned(cosines):
    """An edit that stores the same voxels in another orientation."""

    def change(dataset):
        values, along = dataset.pixel_array.reshape(-1, 5, 4), np.reshape(cosines, (2, 3))
        sign_x, sign_y = along.sum(axis=0)[:2]
        values = values[:, ::sign_y, ::sign_x]
        first = [VOXELS.x_mm[::sign_x][0], VOXELS.y_mm[::sign_y][0], dataset.ImagePositionPatient[2]]
        if along[0, 0] == 0:
            values, dataset.PixelSpacing = values.transpose(0, 2, 1), list(dataset.PixelSpacing)[::-1]
        if "GridFrameOffsetVector" in dataset:
            normal = np.cross(*along)[2]
            dataset.GridFrameOffsetVector = [normal * float(mm) for mm in dataset.GridFrameOffsetVector]
        dataset.ImageOrientationPatient, dataset.ImagePositionPatient = list(cosines), first
        dataset.Rows, dataset.Columns = values.shape[1:]
        dataset.PixelData = np.ascontiguousarray(values).tobytes()

    return change


@pytest.mark.parametrize(
    "cosines",
    [(1, 0, 0, 0, 1, 0), (-1, 0, 0, 0, -1, 0), (-1, 0, 0, 0, 1, 0), (0, 1, 0, -1, 0, 0), (0, 1, 0, 1, 0, 0)],
)
def test_every_orientation_and_uneven_slices_give_the_same_voxels(tmp_path, cosines):
    write_ct(tmp_path, CtVolume(VOXELS, VALUES), PLAN)
    write_planning_dose(tmp_path / "RD.dcm", VALUES, PLAN, VOXELS)
    for file in tmp_path.iterdir():
        edit_dicom(file, turned(cosines))
    found = discover([tmp_path])
    ct, dose = read_ct(found.ct_slices[::-1] * 2).volume, found.doses[0].load_volume()
    assert ct.voxels.is_like(VOXELS) and dose.voxels.is_like(VOXELS)
    assert (ct.hu == VALUES).all() and dose.gy == pytest.approx(VALUES, abs=0.002)
    assert list(slices_by_frame(found.ct_slices)) == [PLAN.planning.frame_of_reference]


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (None, "lacks slices"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.985, 0.174]}, "not axial"),
        ({"ImagePositionPatient": [-60, -58, 0]}, "two slices"),
        ({"ImagePositionPatient": [-50, -58, -16]}, "above the other"),
        ({"SeriesInstanceUID": "1.2.3"}, "2 axial CT series"),
        ({"PatientID": "other"}, "different patients"),
        ({"RescaleSlope": None}, "RescaleSlope"),
        ({"PixelData": b"\0\0"}, "do not fill"),
    ],
)
def test_a_ct_with_one_bad_slice_is_refused(tmp_path, tags, cause):
    write_ct(tmp_path, cylinder_ct(), PLAN)
    if tags:
        edit_dicom(tmp_path / "CT.004.dcm", lambda dataset: dataset.update(tags))
    else:
        (tmp_path / "CT.004.dcm").unlink()
    with pytest.raises(InputError, match=cause):
        read_ct(slices_in(tmp_path))


def test_the_structures_choose_their_series_and_miss_its_last_slice(tmp_path):
    write_patient(tmp_path, PLAN, ct=cylinder_ct())
    drawn, files = read_structure_set(InputFile(tmp_path / "RS.dcm")), slices_in(tmp_path)
    headers = [pydicom.dcmread(file.path) for file in files]
    drawn = replace(
        drawn,
        ct_series_uid=headers[0].SeriesInstanceUID,
        ct_slice_uids=frozenset(h.SOPInstanceUID for h in headers),
    )
    edit_dicom(files[-1].path, lambda dataset: dataset.update({"SeriesInstanceUID": "1.2.3"}))
    with pytest.raises(InputError, match="lacks 1 of the slices"):
        read_ct(files, drawn)
    with pytest.raises(InputError, match="not of the CT"):
        read_ct(files[-1:], drawn)


def test_one_bad_structure_leaves_the_others_and_a_cut_file_none(tmp_path):
    path = (
        write_patient(tmp_path, PLAN, (*STRUCTURES, replace(BODY, number=4, name="Bone", density=1.0)))
        / "RS.dcm"
    )

    def change(dataset):
        dataset.ROIContourSequence[1].ContourSequence[0].NumberOfContourPoints = 7
        properties = dataset.RTROIObservationsSequence[3].ROIPhysicalPropertiesSequence[0]
        properties.ROIPhysicalProperty, properties.ROIPhysicalPropertyValue = "REL_MASS_DENSITY", 1.92

    edit_dicom(path, change)
    drawn = read_structure_set(InputFile(path))
    assert {each.name: each.density for each in drawn.structures} == {
        "Body": None,
        "Cord": None,
        "Bone": 1.78,
    }
    assert [name for name, _ in drawn.unread] == ["PTV"]
    content = path.read_bytes()
    for length in (len(content) // 2, content.index(b"\x06\x30\x80\x00"), len(content) - 30):
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            read_structure_set(InputFile(path))


def test_structures_of_one_name_are_told_apart(tmp_path):
    path = write_patient(tmp_path, PLAN, (*STRUCTURES, replace(STRUCTURES[1], number=7))) / "RS.dcm"
    names = [each.name for each in read_structure_set(InputFile(path)).structures]
    assert names == ["Body", "PTV (number 2)", "Cord", "PTV (number 7)"]


def test_a_plan_keeps_what_ties_it_to_its_patient(tmp_path):
    plan = read_plan(write_patient(tmp_path, PLAN) / "RP.dcm")
    assert replace(plan.planning, beams={}) == PLAN.planning and plan.beams[0].fractions == 10


@pytest.mark.parametrize(
    ("text", "at_500"),
    [
        ("HU;Density\n1000;1,5\n-1000;0\n0;1\n", 1.25),
        ("hu,density\n0,0\n1000,1\n2000,1.5\n", None),  # stored values, which are HU + 1000
        ("hu,density\n-1000,0\n0,1000\n1000,1500\n", None),  # kg/m³
        ("hu,density\n-1000,0\n0,1\n", None),  # no bone
        ("hu,density\n-1000,0\n0,1\n0,1.02\n900,1.5\n", None),
    ],
)
def test_a_table_of_densities_is_read_or_refused(tmp_path, text, at_500):
    (path := tmp_path / "table.csv").write_text(text)
    if at_500:
        assert read_density_table(path).at(500) == at_500
    else:
        with pytest.raises(InputError):
            read_density_table(path)
