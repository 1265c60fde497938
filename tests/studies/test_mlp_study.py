import json
from dataclasses import replace

import numpy as np
import pytest
from clinic import Clinic, run
from mlp_samples import array_readings, sliding_window, true_dose

from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.progress import silent
from epidverify.formats.doses.write import write_dose
from epidverify.formats.text_doses.mcc_writer import write_array
from epidverify.studies.mlp import models
from epidverify.studies.mlp.data import DataSet, beams_of
from epidverify.studies.mlp.published import CRITERIA, GRIDS_MM
from epidverify.studies.mlp.scores import exposure_of, pass_percent, point_pairs, rates_of
from epidverify.studies.mlp.study import run_study

GRID = Grid.centred(60, 1.0)
PLATEAU = Dose(GRID, np.exp(-((np.hypot(GRID.x_mm, GRID.y_mm[:, None]) / 45) ** 12)))


def times(dose, factor):
    return replace(dose, gy=dose.gy * factor)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four plans of one beam, with arrays, true doses and doses whose gap is 1 mm too wide."""
    folder = tmp_path_factory.mktemp("data")
    clinic = Clinic(folder / "machine", offset_mm=(1.5, -2.0))
    for name in ("arrays", "true", "faulty"):
        (folder / name).mkdir()
    for seed in range(4):
        beam = sliding_window(seed)
        plan = clinic.case(folder / "prostate" / str(seed), [beam], label=f"Plan {seed}")
        write_array(folder / "arrays" / f"{seed}.mcc", array_readings(true_dose(clinic, beam)).dose, 950, 50)
        for name, calculated in (("true", beam), ("faulty", sliding_window(seed, gap_mm=1.0))):
            facts = {"patient": plan.patient, "plan_uid": plan.uid, "beam_number": beam.number}
            dose = true_dose(clinic, calculated)
            write_dose(folder / name / f"{seed}.dcm", dose, comment="In water, 50 mm deep", **facts)
    return folder


@pytest.fixture(scope="module")
def beams(folder):
    doses = ([folder / name] for name in ("arrays", "true", "faulty"))
    return beams_of(DataSet(folder / "machine", {"prostate": [folder / "prostate"]}, *doses), 0, silent)


def test_scaling_to_the_maximum_hides_an_output_error():
    rates = rates_of(PLATEAU, times(PLATEAU, 1.05), "site", "image", "converter")
    assert {row.grid_mm for row in rates} == set(GRIDS_MM)
    for row in rates:
        assert min(row.pass_percent) == 100 if row.form == "scaled" else max(row.pass_percent) < 70


def test_points_that_the_converted_dose_misses_fail():
    half = replace(PLATEAU, masked=np.broadcast_to(GRID.x_mm > 0, GRID.shape))
    assert pass_percent(PLATEAU, half, CRITERIA[0]) == pytest.approx(50, abs=1.5)


def test_the_bland_altman_points_are_the_arrays_above_five_percent():
    pairs = point_pairs(times(PLATEAU, 2), times(PLATEAU, 2.04))
    assert len(pairs.reference) == np.count_nonzero(PLATEAU.gy[::10, ::10] > 0.05)
    assert pairs.converted.max() == pytest.approx(102)


@pytest.mark.parametrize(("factor", "shown"), [(1.0, 100), (1.03, 25), (1.04, 0)])
def test_the_share_of_a_planning_error_that_is_shown(factor, shown):
    found = exposure_of(PLATEAU, times(PLATEAU, 1.04), times(PLATEAU, factor), "site", "image", "converter")
    assert found.shown_percent == pytest.approx(shown, abs=0.01)
    assert found.difference_percent == pytest.approx(100 * (factor / 1.04 - 1), abs=0.01)


def test_no_plan_is_both_trained_on_and_tested(beams):
    (tested,) = beams.held_out
    for training in (beams.on_arrays, beams.on_faulty_doses):
        assert len(training) == 3
        assert tested.example.plan not in {example.plan for example in training}


def test_the_array_exposes_a_gap_that_the_planning_dose_hides(beams, tmp_path, monkeypatch):
    text = run_study(beams, "the true dose", ["mlp"], 0, tmp_path, silent)
    scores = json.loads((tmp_path / "mlp.json").read_text())
    difference = {row["converter"]: row["difference_percent"] for row in scores["exposures"]}
    assert difference["true dose"] < -2
    assert difference["mlp trained on the array"] == pytest.approx(difference["true dose"], abs=0.5)
    assert abs(difference["mlp trained on the faulty dose"]) < 1
    assert text.startswith("Simulated images")
    assert len(list(tmp_path.glob("*.png"))) == 3

    def no_training(name):
        raise LookupError

    monkeypatch.setattr(models, "trainer_of", no_training)
    assert models.trained("mlp", beams.on_arrays, beams.analytic, 0, tmp_path, silent).history
    with pytest.raises(LookupError):
        models.trained("mlp", beams.on_arrays[:2], beams.analytic, 0, tmp_path, silent)


def test_the_command_takes_a_clinics_own_files(folder, tmp_path):
    words = ("study", "mlp", "--no-unet", "--machine", folder / "machine", "--out", tmp_path)
    done = run(*words, folder / "prostate", "--targets", folder / "arrays")
    assert done.exit_code == 0, done.output
    text = (tmp_path / "mlp.md").read_text(encoding="utf-8")
    assert (
        "3 beams to train. 1 prostate beams of other plans to test, against the machine's predicted" in text
    )
    assert "| prostate | published, real | scaled to its maximum | 96.2 | 94.4 | 86.4 |" in text
    assert "| prostate | mlp | absolute | 100.0 ± 0.0 |" in text

    assert run(*words, folder / "prostate").exit_code == run(*words).exit_code == 2
    refused = run(*words, folder / "prostate" / "0", "--targets", folder / "arrays")
    assert refused.exit_code == 3
    assert "needs two plans or more" in refused.output
