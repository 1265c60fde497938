"""A damaged file gives the same numbers or a refusal: never a traceback, and never other numbers."""

import copy
from contextlib import suppress
from dataclasses import astuple, replace

import numpy as np
import pydicom
import pytest
from builders import make_beam
from dicom_builders import (
    C_SERIES,
    as_lossless_jpeg,
    elekta_image,
    l_pixels,
    plan_dataset,
    removals,
    save,
    varian_image,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.formats.discovery import discover
from epidverify.formats.doses.read import read_dose, write_dose
from epidverify.formats.images.read import read_image
from epidverify.formats.plans.read import read_plan

L = l_pixels((20, 24), 10)
NARROW = np.array([-10.0, 0, 10])


def plan():
    sweep, steps = np.linspace(-40, 30, 10)[:, None], np.array([[-40], [-40], [10], [10]])
    jaws = np.linspace((-50, 50), (-30, 40), 10)
    return plan_dataset(
        make_beam((sweep, sweep + 10), jaws_y=jaws, gantry=np.linspace(350, 368, 10), boundaries=NARROW),
        make_beam((steps, steps + 10), mu=[0, 30, 30, 90], number=2, boundaries=NARROW),
        make_beam((sweep[::9], sweep[::9] + 10), number=3, collimator=30, boundaries=NARROW),
        make_beam(collimator=[10, 250], number=4),
    )


def undefined_lengths(dataset):
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = True
            for item in element.value:
                item.is_undefined_length_sequence_item = True
    return dataset


IMAGES = {
    "moved": lambda: varian_image(L, 3, 1500, (20, -30), XRayImageReceptorAngle=180),
    "off-centre": lambda: varian_image(L, RTImagePosition=[-40, 7]),
    "mirrored": lambda: varian_image(L, RTImageOrientation=[-1, 0, 0, 0, -1, 0], RTImagePosition=[23, 19]),
    "transposed": lambda: varian_image(L, RTImageOrientation=[0, -1, 0, 1, 0, 0], RTImagePosition=[-19, 23]),
    "negative slope": lambda: varian_image(1 - L, RescaleSlope=-2e-5, RescaleIntercept=1.2),
    "average": lambda: varian_image(
        1 - L, RescaleSlope=1, RescaleIntercept=-60000, RescaleType="US", RTImageDescription=C_SERIES
    ),
    "elekta": lambda: elekta_image(L),
}


def assert_same_signal_or_refused(path, expected, change):
    with suppress(InputError):
        signal = read_image(path).signal
        # The translation is optional, and without it the receptor lies on the axis.
        assert signal.grid == expected.grid or change == "XRayImageReceptorTranslation", change
        assert np.array_equal(signal.values, expected.values), change


def assert_same_beams_or_excluded(path, expected, change):
    def numbers(beam):
        beam = replace(beam, isocentre_mm=None, couch_deg=None, patient_position=None)
        return astuple(replace(beam, name="", machine_name="", quality=beam.quality.energy_mv, fractions=1))

    with suppress(InputError):
        found = read_plan(path)
        excluded = [beam.number for beam in found.excluded if not beam.skipped]
        assert sorted([beam.number for beam in found.beams] + excluded) == sorted(expected), change
        for beam in found.beams:
            np.testing.assert_equal(numbers(beam), numbers(expected[beam.number]), str(change))


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_without_any_one_tag(tmp_path, name):
    image = IMAGES[name]()
    expected = read_image(save(image, tmp_path / "RI")).signal
    for tag in removals(image):
        assert_same_signal_or_refused(save(image, tmp_path / "RI"), expected, tag)


@pytest.mark.parametrize(
    "name", ["shifted-panel/RI", "as1000-open-100", "as500-frame-average", "iviewgt-20x20mm"]
)
def test_a_real_image_without_any_one_tag(real_data, tmp_path, name):
    path = real_data / "images" / f"{name}.dcm"
    expected, image = read_image(path).signal, pydicom.dcmread(path)
    for tag in removals(image):
        assert_same_signal_or_refused(save(image, tmp_path / "RI"), expected, tag)


def test_a_plan_without_any_one_tag_or_item(tmp_path):
    dataset, path = plan(), tmp_path / "RP"
    expected = {beam.number: beam for beam in read_plan(save(dataset, path)).beams}
    assert len(expected) == 4
    for tag in removals(dataset):
        assert_same_beams_or_excluded(save(dataset, path), expected, tag)
    for element in [element for element in dataset.iterall() if element.VR == "SQ"]:
        for index in range(len(element.value)):
            item = element.value.pop(index)
            assert_same_beams_or_excluded(save(dataset, path), expected, (element.keyword, index))
            element.value.insert(index, item)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    made = {"plan": plan(), "plan, open lengths": undefined_lengths(plan())}
    made |= {"image": IMAGES["moved"](), "image, elekta": elekta_image(L)}
    made["image, jpeg"] = as_lossless_jpeg(copy.deepcopy(made["image"]))
    write_dose(folder / "dose", Dose(Grid(0, 0, 1, 1, 24, 20), L), plan_uid="1.2", beam_number=1)
    return {name: save(dataset, folder / name) for name, dataset in made.items()} | {"dose": folder / "dose"}


KINDS = ["plan", "plan, open lengths", "image", "image, elekta", "image, jpeg", "dose"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(share=st.floats(0, 0.99))
def test_a_file_cut_short_is_a_problem_or_loses_nothing_unseen(files, kind, share):
    content, path = files[kind].read_bytes(), files[kind].with_name("cut.dcm")
    path.write_bytes(content[: int(share * len(content))])
    found = discover([path])
    assert not found.ignored and not found.images and not found.doses
    if kind.startswith("plan"):
        expected = {beam.number: beam for beam in read_plan(files[kind]).beams}
        assert_same_beams_or_excluded(path, expected, share)
    elif kind.startswith("image"):
        (problem,) = found.problems
        assert problem.may_be_delivery
        assert problem.plan_uid in (None, "1.2.3.4") and problem.patient_id in (None, "P1")


@pytest.mark.parametrize(("offset", "value"), [(6, 17), (7, 200), (15, 0), (80, 254)])
def test_a_corrupt_jpeg_is_refused_without_a_crash_or_a_sound(files, tmp_path, capfd, offset, value):
    pytest.importorskip("gdcm")
    content = bytearray(files["image, jpeg"].read_bytes())
    content[content.index(b"\xff\xd8\xff") + offset] = value
    (tmp_path / "RI").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_image(tmp_path / "RI")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "jpeg" not in kind])
@settings(max_examples=60)
@given(changes=st.lists(st.tuples(st.floats(0, 0.9999), st.integers(0, 255)), min_size=1, max_size=4))
def test_corrupt_bytes_give_no_traceback(files, kind, changes):
    content, path = bytearray(files[kind].read_bytes()), files[kind].with_name("corrupt.dcm")
    for share, value in changes:
        content[int(share * len(content))] = value
    path.write_bytes(content)
    found = discover([path])
    assert sum(map(len, (found.plans, found.images, found.doses, found.problems, found.ignored))) == 1
    for stored in (*found.images, *found.doses):
        try:
            stored.load()
        except InputError as error:
            assert str(error).startswith(str(path))


def test_a_dose_without_any_one_tag(files, tmp_path):
    expected, dataset = read_dose(files["dose"]), pydicom.dcmread(files["dose"])
    for tag in removals(dataset):
        with suppress(InputError):
            dose = read_dose(save(dataset, tmp_path / "RD"))
            assert dose.grid == expected.grid and np.array_equal(dose.gy, expected.gy), tag
