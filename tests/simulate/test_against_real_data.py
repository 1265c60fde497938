import importlib
from pathlib import Path

import pytest


@pytest.fixture
def validation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "tools")
    return importlib.import_module("validate_simulator")


def test_agility_output_in_water(validation, real_data):
    outputs = validation.agility_output(real_data)
    assert (min(outputs), max(outputs)) == (30, 300)
    for real, simulated in outputs.values():
        assert simulated == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize("quality", ["6x", "6fff"])
def test_truebeam_signal_grows_with_the_field_as_it_really_does(validation, real_data, quality):
    real, simulated = validation.truebeam_ratio(real_data, quality)
    assert simulated == pytest.approx(real, rel=0.01)


def test_truebeam_images_of_a_plan_that_was_not_fitted(validation, real_data):
    scores = validation.image_scores(real_data / "truebeam" / "6x" / "verify" / "dose-rate", "6x")
    assert len(scores) == 2
    assert min(pass_rate for _, pass_rate, _ in scores.values()) >= 95
