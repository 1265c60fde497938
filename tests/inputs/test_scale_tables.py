"""A row of a table of scale factors names an image, or is an error."""

import shutil
from pathlib import Path

import pytest
from builders import make_beam
from clinic import Clinic
from dicom_builders import elekta_image, l_pixels, save

from epidverify.core.errors import InputError
from epidverify.formats.inputs import find_further_inputs, find_inputs
from epidverify.formats.options import ReadOptions

L = l_pixels((20, 24), 10)


@pytest.fixture
def folder(tmp_path):
    for name, pixels in (("A.dcm", L), ("copy.dcm", L), ("day2/B.dcm", L[::-1])):
        save(elekta_image(pixels, tagged=False), tmp_path / "export" / name)
    return tmp_path / "export"


def levels(found):
    return [round(float(image.load().signal.values.max())) for image in found[0].images]


def write_table(folder, *more):
    rows = ["file,scale_factor", "a.DCM,400", "copy.dcm,400", "day2\\B.dcm,200", *more]
    (folder / "scale-factors.csv").write_text("\n".join(rows))


@pytest.mark.parametrize("given", ["folder", "one image", "zip"])
def test_a_table_beside_the_images(folder, given):
    def find():
        zipped = Path(shutil.make_archive(folder, "zip", folder))
        path = {"folder": folder, "one image": folder / "A.dcm", "zip": zipped}[given]
        return find_inputs([path], ReadOptions(scale_factor=1))

    write_table(folder)
    assert levels(find()) == ([100] if given == "one image" else [100, 200])
    write_table(folder, "AA.dcm,300")
    with pytest.raises(InputError, match=r"scale-factors.csv: .*aa.dcm names no image"):
        find()


def test_the_users_table_may_also_name_the_reference_images(folder, tmp_path):
    reference = save(elekta_image(L[:, ::-1], tagged=False), tmp_path / "daily/open.dcm").parent
    options = ReadOptions(scale_factor=400, scale_factors={"b.dcm": 200, "open.dcm": 100})
    assert levels(find_inputs([folder], options, sharing_table=[reference])) == [100, 200]
    assert levels(find_further_inputs([reference], options)) == [400]
    with pytest.raises(InputError, match=r"open.dcm names no image"):
        find_inputs([folder], options)


def test_verify_takes_one_table_for_deliveries_and_references(tmp_path):
    clinic, beam = Clinic(tmp_path / "linac"), make_beam()
    clinic.case(tmp_path / "export", [beam])
    reference = clinic.deliver(tmp_path / "daily/open.dcm", None, beam)
    read = ReadOptions(scale_factors={"1.dcm": 1, "open.dcm": 1})
    assert clinic.verify(tmp_path / "export", read=read, reference_images=[reference]).verdict == "pass"
