"""Archives, and other wrappings: each gives its files, or a problem that names it."""

import gzip
import io
import lzma
import os
import pickle
import tarfile
import zipfile
from itertools import accumulate
from pathlib import Path

import pytest
from dicom_builders import l_pixels, plan_dataset, save, varian_image
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.errors import InputError
from epidverify.formats import limits
from epidverify.formats.discovery import discover
from epidverify.formats.files import drop_unpacked_copies, list_files

L = l_pixels((20, 24), 10)
PROGRAM = b"MZ".ljust(9216, b"\x90")


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def tar_of(files, compression="", links=()):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for name, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return stream.getvalue()


PACKERS = {
    "zip": zip_of,
    "tar": tar_of,
    "tar.gz": lambda files: tar_of(files, "gz"),
    "tar.bz2": lambda files: tar_of(files, "bz2"),
    "tar.xz": lambda files: tar_of(files, "xz"),
    "zip in tar.gz": lambda files: tar_of({"inner": zip_of(files)}, "gz"),
    "tar in zip": lambda files: zip_of({"inner": tar_of(files)}),
    "stored zips": lambda files: zip_of({"inner": zip_of({"RP": files["RP"]})} | files, zipfile.ZIP_STORED),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("archives")


@pytest.fixture(scope="module")
def files(folder):
    made = {"RP": plan_dataset()} | {f"día/{n}.dcm": varian_image(n * L, beam=n) for n in (1, 2, 3)}
    return {name: save(dataset, folder / name).read_bytes() for name, dataset in made.items()}


def search(folder, content, name="export"):
    (folder / name).write_bytes(content)
    drop_unpacked_copies()
    return discover([folder / name])


def levels(found):
    return [round(float(image.load().signal.values.max()), 3) for image in found.images]


@pytest.mark.parametrize("kind", PACKERS)
def test_every_kind_gives_its_files_to_this_process_and_to_a_worker(folder, files, kind):
    found = search(folder, PACKERS[kind](files))
    assert (len(found.plans), levels(found), found.problems) == (1, [1, 2, 3], ())
    inner = "inner/" if " in " in kind else ""
    assert found.images[0].acquisition.source.name == f"{folder / 'export'}/{inner}día/1.dcm"
    drop_unpacked_copies()
    assert levels(pickle.loads(pickle.dumps(found))) == [1, 2, 3]


def test_a_compressed_file_is_read_and_a_compressed_log_is_ignored(folder, files):
    assert levels(search(folder, gzip.compress(files["día/2.dcm"]), "2.dcm.gz")) == [2]
    assert search(folder, gzip.compress(b"a line"), "log.gz").ignored == (str(folder / "log.gz"),)


def test_an_archive_that_is_made_again_is_read_anew(tmp_path, files):
    for count in (2, 4):
        (tmp_path / "a.tgz").write_bytes(tar_of(dict(list(files.items())[:count]), "gz"))
        assert levels(discover([tmp_path])) == [1, 2, 3][: count - 1]


@pytest.mark.parametrize("kind", PACKERS)
@given(share=st.floats(0, 1), whole_blocks=st.booleans())
def test_an_archive_cut_anywhere_loses_no_image_unseen(folder, files, kind, share, whole_blocks):
    content = PACKERS[kind](files)
    kept = int(share * len(content))
    found = search(folder, content[: kept - kept % 512 * whole_blocks], "cut.zip")
    assert any(problem.may_be_delivery for problem in found.problems) or levels(found) == [1, 2, 3]


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "zip in tar.gz"])
@given(share=st.floats(0, 0.999), flip=st.integers(1, 255))
def test_a_corrupt_byte_in_an_archive_with_checksums_changes_no_image_unseen(
    folder, files, kind, share, flip
):
    content = bytearray(PACKERS[kind](files))
    content[int(share * len(content))] ^= flip
    found = search(folder, content, "corrupt.zip")
    assert any(problem.may_be_delivery for problem in found.problems) or levels(found) == [1, 2, 3]


def test_a_member_whose_first_bytes_are_corrupt_is_not_taken_for_a_stray(folder, files):
    content = zip_of({"RI": files["día/1.dcm"] + bytes(20000)}, zipfile.ZIP_STORED)
    (problem,) = search(folder, content.replace(b"DICM", b"DICX")).problems
    assert problem.may_be_delivery and "damaged" in problem.reason


def test_a_damaged_header_is_not_taken_for_the_end_of_a_tar(folder, files):
    content = tar_of({"RP": files["RP"], "later": files["día/1.dcm"]})
    (problem,) = search(folder, content.replace(b"later", b"lXter")).problems
    assert problem.may_be_delivery and "damaged" in problem.reason


def with_password(content):
    flags = content.index(b"PK\x01\x02") + 8
    return content[:flags] + b"\x01" + content[flags + 1 :]


@pytest.mark.parametrize(
    ("name", "content", "cause", "blocks"),
    [
        ("export", b"7z\xbc\xaf\x27\x1c" + bytes(40), "7z archives are not read", True),
        ("export", b"Rar!\x1a\x07\x01\x00", "RAR archives are not read", True),
        ("export", with_password(zip_of({"RI": b"secret"})), "password", True),
        ("export", tar_of({}, links=[("RI", "/elsewhere/RI")]), "link to a file outside", True),
        ("export.ZIP", b"", "damaged", True),
        ("export.tar.gz", gzip.compress(b"<html>Not found</html>"), "damaged", True),
        ("disc.iso", bytes(40000), "not read", True),
        ("RI.dcm", bytes(range(256)), "not DICOM", True),
        ("RI.1.2.3", b"", "not DICOM", True),
        ("RI.1.2.3", bytes(range(256)), "not DICOM", True),
        ("IM0001", bytes(40000), "not DICOM", True),
        ("image.dcm.part", b"", "not DICOM", True),
        ("export.tbz2", b"", "damaged", True),
        ("export", lzma.compress(b"image", lzma.FORMAT_ALONE), "LZMA archives are not read", True),
        ("export.exe", PROGRAM + b"7z\xbc\xaf\x27\x1c", "self-extracting 7z", True),
        ("export.exe", PROGRAM + zip_of({"RI": b"image"})[:-10], "damaged", True),
        ("export", zip_of({}), "holds no files", False),
        ("export.zip", zip_of({"folder/": b""}), "holds no files", False),
        ("RI.DCM", "Export für Patient failed\r\n".encode(), "holds text", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_opened_is_listed_with_its_cause(folder, name, content, cause, blocks):
    found = search(folder, content, name)
    (problem,) = found.problems
    assert problem.name.startswith(str(folder / name)) and cause in problem.reason
    assert (problem.may_be_delivery, found.ignored) == (blocks, ())


def test_a_self_extracting_zip_is_read(folder, files):
    assert levels(search(folder, PROGRAM + b"settings" + zip_of(files), "export.exe")) == [1, 2, 3]


def test_a_viewer_and_files_that_are_empty_on_purpose_are_no_problem(folder):
    strays = dict.fromkeys([".gitkeep", "LOCKFILE", "errors.log"], b"") | {"viewer.exe": PROGRAM}
    found = search(folder, zip_of(strays | {"RI.1.2.3.png": b"\x89PNG\r\n\x1a\n"}))
    assert (found.problems, len(found.ignored)) == ((), 5)


def test_a_macs_attribute_files_and_links_inside_a_tar_are_no_problem(folder, files):
    attributes = dict.fromkeys(["._1.dcm", "._old.zip"], b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X")
    found = search(folder, tar_of(files | attributes, links=[("día/latest", "3.dcm")]))
    assert (levels(found), found.problems, len(found.ignored)) == ([1, 2, 3], (), 2)


def test_limits_hold_inside_compressed_files(folder, files, monkeypatch):
    nested = files["RP"]
    for _ in range(limits.ZIP_DEPTH):
        nested = tar_of({"inner": nested}, "gz")
    assert len(search(folder, nested).plans) == 1
    with pytest.raises(InputError, match="nested archives"):
        search(folder, zip_of({"inner": nested}))
    monkeypatch.setitem(limits.FILE_BYTES, "image", 1000)
    assert "past the limit" in search(folder, gzip.compress(files["día/1.dcm"])).problems[0].reason
    monkeypatch.setattr(limits, "ZIP_BYTES", 3000)
    with pytest.raises(InputError, match="unpacks to more"):
        search(folder, tar_of(files, "gz"))


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "zip in tar.gz"])
def test_an_archive_is_opened_no_more_often_for_more_images(folder, files, monkeypatch, kind):
    def opens(count):
        content, opened = PACKERS[kind]({f"{n}.dcm": files["día/1.dcm"] for n in range(count)}), []
        with monkeypatch.context() as patch:
            for reader in (zipfile.ZipFile, tarfile.TarFile, gzip.GzipFile):
                patch.setattr(
                    reader, "__init__", lambda *a, _own=reader.__init__, **k: opened.append(_own(*a, **k))
                )
            found = search(folder, content)
            assert (levels(found), len(found.duplicates)) == ([1], count - 1)
        return len(opened)

    assert 0 < opens(2) == opens(20)


@pytest.mark.skipif(os.name != "posix", reason="Windows limits a path's length")
def test_a_folder_1100_levels_deep(tmp_path, files):
    folders = list(accumulate("d" * 1099, Path.joinpath, initial=tmp_path / "d"))
    for folder in folders:
        folder.mkdir()
    (folders[-1] / "RI").write_bytes(files["día/2.dcm"])
    try:
        assert levels(discover([tmp_path])) == [2]
    finally:
        # pytest's own cleaning recurses.
        (folders[-1] / "RI").unlink()
        for folder in reversed(folders):
            folder.rmdir()


def test_files_come_depth_first_in_order_of_name(tmp_path):
    names = ["z", "a/y", "a/b/x", "c/w"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_files([tmp_path]) == [tmp_path / name for name in names]
