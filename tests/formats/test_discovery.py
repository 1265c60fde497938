import hashlib
import os
import shutil
import zipfile

import numpy as np
import pytest
from builders import make_beam
from dicom_builders import (
    NOON,
    PLAN_UID,
    as_lossless_jpeg,
    ct_slice,
    edited,
    elekta_image,
    l_pixels,
    plan_dataset,
    save,
    varian_image,
)
from pydicom import uid

from epidverify.core.errors import InputError
from epidverify.formats import limits
from epidverify.formats.discovery import ReadOptions, discover
from epidverify.formats.images.read import read_image

L = l_pixels()


@pytest.fixture
def export(tmp_path):
    folder = tmp_path / "export"
    save(plan_dataset(), folder / "deep/er/picture.jpg", bare=True)
    save(varian_image(L), folder / "µ <b>.txt")
    save(ct_slice(), folder / "RP.dcm")
    (folder / "notes.txt").write_text("not DICOM at all")
    (folder / "empty.txt").touch()
    return folder


def zipped(folder, target):
    return type(target)(shutil.make_archive(target, "zip", folder))


def counts(found):
    return len(found.plans), len(found.images), len(found.problems), len(found.ignored)


def test_files_are_known_by_content(export):
    found = discover([export])
    assert counts(found) == (1, 1, 0, 3)
    assert [stray.path.name for stray in found.strays] == ["empty.txt", "notes.txt"]
    source = found.images[0].acquisition.source
    assert source.sha256 == hashlib.sha256((export / "µ <b>.txt").read_bytes()).hexdigest()


def test_nested_zips_are_read_in_place(export, tmp_path):
    outer = zipped(zipped(export, tmp_path / "inner/a").parent, tmp_path / "b")
    found = discover([outer])
    assert counts(found) == (1, 1, 0, 3)
    assert found.images[0].acquisition.source.name == f"{outer}/a.zip/µ <b>.txt"
    assert found.images[0].load().signal.values.max() == pytest.approx(1)


def test_copies_and_second_exports_count_once_but_changes_do_not(export, tmp_path):
    save(varian_image(L, InstanceCreationTime="130000"), export / "again")
    save(plan_dataset(InstanceCreationTime="130000"), export / "plan again")
    found = discover([export, export / "again", zipped(export, tmp_path / "copy")])
    assert counts(found)[:3] == (1, 1, 0)
    save(varian_image(L * 1.01), export / "other image")
    save(plan_dataset(make_beam(mu=101)), export / "other plan")
    assert counts(discover([export]))[:3] == (2, 2, 0)


def test_a_cut_image_keeps_its_identity(tmp_path):
    path = save(varian_image(L, beam=3), tmp_path / "RI")
    path.write_bytes(path.read_bytes()[:-100])
    (problem,) = discover([path]).problems
    assert (problem.kind, problem.patient_id, problem.plan_uid) == ("image", "P1", PLAN_UID)
    assert (problem.beam_number, problem.taken_at, problem.may_be_delivery) == (3, NOON, True)
    assert "cut short" in problem.reason


def test_what_may_hide_a_delivery_is_a_problem(export, tmp_path):
    (export / "failed.dcm").touch()
    (export / "broken.zip").write_bytes(b"PK\x03\x04" + bytes(50))
    save(varian_image(L, RescaleType="Gy/MU"), export / "predicted")
    with zipfile.ZipFile(export / "lzma.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("RI", "anything")
    assert [problem.may_be_delivery for problem in discover([export]).problems] == [True] * 3 + [False]


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(InputError, match="nowhere: there is no such"):
        discover([tmp_path / "nowhere"])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs POSIX")
def test_links_and_pipes_do_not_hang(export):
    (export / "deep/loop").symlink_to(export)
    os.mkfifo(export / "pipe")
    assert counts(discover([export])) == (1, 1, 0, 3)


@pytest.mark.parametrize(("limit", "zip_it"), [("FILES", False), ("FILES", True), ("ZIP_BYTES", True)])
def test_limits_on_a_search(export, tmp_path, monkeypatch, limit, zip_it):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(InputError, match="limit"):
        discover([zipped(export, tmp_path / "a") if zip_it else export])


def test_an_oversized_file_is_a_problem(export, monkeypatch):
    monkeypatch.setitem(limits.FILE_BYTES, "image", 1000)
    assert "past the limit" in discover([export]).problems[0].reason


def test_a_file_that_changes_after_the_search_is_refused(export):
    (image,) = discover([export]).images
    save(varian_image(2 * L), export / "µ <b>.txt")
    with pytest.raises(InputError, match="changed"):
        image.load()


def test_a_scale_factor_must_name_one_file(tmp_path):
    save(elekta_image(L, tagged=False), tmp_path / "a/1.dcm")
    save(elekta_image(L[::-1], tagged=False), tmp_path / "b/1.dcm")
    with pytest.raises(InputError, match="add its folder"):
        discover([tmp_path], ReadOptions(scale_factors={"1.dcm": 2}))
    assert len(discover([tmp_path], ReadOptions(scale_factors={"a/1.dcm": 2, "b\\1.dcm": 3})).images) == 2


def test_odd_values_raise_no_warning(tmp_path, recwarn):
    save(edited(plan_dataset(), SOPInstanceUID="01.02.x", RTPlanLabel="x" * 99), tmp_path / "RP")
    recwarn.clear()
    assert discover([tmp_path]).plans[0].uid == "01.02.x"
    assert not recwarn.list


def test_lossless_jpeg_gives_the_same_signal(tmp_path):
    pytest.importorskip("gdcm")
    plain = save(varian_image(L), tmp_path / "plain")
    packed = save(as_lossless_jpeg(varian_image(L)), tmp_path / "packed")
    assert packed.stat().st_size < plain.stat().st_size / 2
    np.testing.assert_array_equal(read_image(packed).signal.values, read_image(plain).signal.values)


def test_a_slice_is_passed_over_however_it_is_packed_but_a_mislabelled_image_is_found(tmp_path):
    deflated, image = ct_slice(), varian_image(l_pixels())
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    image.file_meta.MediaStorageSOPClassUID = uid.CTImageStorage
    save(deflated, tmp_path / "slice")
    assert uid.CTImageStorage.encode() in save(image, tmp_path / "image").read_bytes()
    found = discover([tmp_path])
    assert (len(found.images), found.ignored, found.problems) == (1, (str(tmp_path / "slice"),), ())
