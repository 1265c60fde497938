"""Pairing arrays' files and planning systems' doses with the images that a model is trained on."""

from dataclasses import replace

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam
from clinic import Clinic, run
from dose_builders import mcc, phantom_plan, planning_dose, saved
from scipy.interpolate import RegularGridInterpolator

from epidverify.api.train import gather_examples
from epidverify.cli.target_table import show_targets
from epidverify.compare.detectors import as_read_by
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.formats.text_doses.read import read_text_dose
from epidverify.learn.targets import TargetOptions, with_targets
from epidverify.predict.dose import predict_dose

OFFSET_MM = (-2.0, 3.5)
ELL, TURNED = l_shaped_beam(), l_shaped_beam(collimator=200.0, number=2)
SQUARE, TWIN = make_beam(number=3), make_beam(number=4, mu=101)
STATED = TargetOptions(ssd_mm=950, depth_mm=50)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"), offset_mm=OFFSET_MM)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def examples(clinic, images):
    plan = clinic.case(images, [ELL, TURNED, SQUARE, TWIN])
    clinic.deliver(images / "again.dcm", plan, ELL)
    return gather_examples([images], clinic.folder).examples


def measured(clinic, beam, scale=1.0, y_sign=1, **header):
    dose = as_read_by(predict_dose(beam, clinic.beam_model, Grid.centred(140, 2.5)), 5.0)
    at = RegularGridInterpolator((dose.grid.y_mm, dose.grid.x_mm), dose.gy.astype(float))
    read = at(np.stack(np.mgrid[-130:131:10, -130:131:10], axis=-1))
    return mcc(lambda x, y: scale * read[int(y_sign * y) // 10 + 13, int(x) // 10 + 13], **header)


def reasons(rows):
    return " | ".join(row.reason for row in rows if row.file and row.reason)


def test_content_pairs_without_rescaling_or_aligning(clinic, examples, tmp_path, capsys):
    saved(tmp_path / "a", measured(clinic, TURNED))
    file = saved(tmp_path / "b", measured(clinic, ELL, 1.06))
    paired, rows = with_targets(examples, [tmp_path], STATED)
    assert sorted(example.beam.number for example in paired) == [1, 1, 2]
    target, read = next(e.target for e in paired if e.beam.number == 1), read_text_dose(file).readings.dose
    assert np.array_equal(target.dose.gy, read.gy) and target.detector_mm == 5
    assert (target.dose.grid.x0_mm, target.dose.grid.y0_mm) == pytest.approx((-132, -126.5))
    row = next(row for row in rows if row.file == str(file))
    assert (row.method, row.stated_by_user) == ("content", ("SSD 950 mm, depth 50 mm",))
    assert row.likeness == pytest.approx(1 / 1.06, abs=0.015) and row.margin > 0.5
    assert sorted(row.beam_number for row in rows if row.file is None) == [3, 4]
    show_targets(rows)
    assert "On your word: SSD 950 mm" in capsys.readouterr().out


@pytest.mark.parametrize(
    "table", ["file,image\nSquare.mcc,4.dcm", "file;plan;beam\nsquare.mcc;Plan;4", "file,beam\nsquare.mcc,4"]
)
def test_a_tie_is_refused_until_a_table_settles_it(clinic, examples, images, tmp_path, table):
    saved(tmp_path / "square.mcc", measured(clinic, SQUARE))
    paired, rows = with_targets(examples, [tmp_path], STATED)
    assert not paired and "looks like both" in reasons(rows)
    options = replace(STATED, table=saved(tmp_path / "table.csv", table), plans_in=[images])
    (example,), rows = with_targets(examples, [tmp_path], options)
    assert (example.beam.number, rows[0].method) == (4, "table")


@pytest.mark.parametrize(
    ("how", "options", "cause"),
    [
        ({}, TargetOptions(), "--target-ssd and --target-depth"),
        ({"SSD": "1000.00"}, STATED, "its SSD is 1000 mm"),
        ({"GANTRY": "90.00"}, STATED, "gantry at 90°"),
        ({"ENERGY": "10.00"}, STATED, "another energy"),
        ({"MEAS_UNIT": "NC"}, STATED, "--array-factor"),
        ({"MEAS_UNIT": "NC"}, replace(STATED, gy_per_unit=0.01), "times its dose"),
        ({"y_sign": -1}, STATED, "mirrored gun to target"),
    ],
)
def test_a_doubtful_measurement_is_no_target(clinic, examples, tmp_path, how, options, cause):
    saved(tmp_path / "a", measured(clinic, ELL, **how))
    paired, rows = with_targets(examples, [tmp_path], options)
    assert not paired and cause in reasons(rows)


def test_a_slip_in_the_table_is_caught_by_content(clinic, examples, tmp_path):
    saved(tmp_path / "a", measured(clinic, ELL))
    options = replace(STATED, table=saved(tmp_path / "table.csv", "file,image\na,3.dcm"))
    paired, rows = with_targets(examples, [tmp_path], options)
    assert not paired and "does not look like" in reasons(rows)


def test_a_planning_dose_is_paired_through_its_phantom_plan(clinic, examples, tmp_path):
    plan = phantom_plan(
        clinic, tmp_path, [replace(TWIN, number=1)], (10, 20, 30), SourceToSurfaceDistance=950
    )
    dose = predict_dose(TWIN, clinic.beam_model, Grid.centred(70, 2.0))
    planning_dose(tmp_path / "RD", dose.shifted(10, 30), plan, 1, y_mm=20)
    (example,), rows = with_targets(examples, [tmp_path])
    assert (example.beam.number, rows[0].method, rows[0].stated_by_user) == (4, "references", ())
    assert (example.target.dose.grid.x0_mm, example.target.dose.grid.y0_mm) == pytest.approx((-72, -66.5))


def test_no_targets_at_all_is_an_error(examples, images):
    with pytest.raises(InputError, match="no array file or dose"):
        with_targets(examples, [images])


def test_a_simulated_array_reads_the_true_dose_the_right_way_round(clinic, tmp_path):
    clinic.plan(tmp_path, [ELL])
    assert run("simulate", tmp_path / "plan.dcm", "--array", "--out", tmp_path / "out").exit_code == 0
    found = read_text_dose(tmp_path / "out/array/001.mcc")
    assert (found.ssd_mm, found.depth_mm, found.simulated) == (950, 50, True)
    assert (
        run("gamma", tmp_path / "out/array", tmp_path / "out/truth", "--criteria", "1.5/0.2").exit_code == 0
    )
