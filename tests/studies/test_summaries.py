import numpy as np
import pytest
from clinic import run

from epidverify.simulate.catalogue import virtual_linac
from epidverify.studies.bench import CommissionedLinac
from epidverify.studies.errors import CONDITIONS, NO_ERROR, fault_for
from epidverify.studies.sensitivity import area_under_curve, roc_figure, sensitivity_tables
from epidverify.studies.trials import Trial


def test_the_area_counts_ties_half():
    assert area_under_curve(np.array([0.0, 1]), np.array([2.0, 3])) == 1
    assert area_under_curve(np.array([0.0, 2]), np.array([2.0, 1])) == pytest.approx(2.5 / 4)


def test_the_tables_count_what_each_test_caught():
    def trial(condition, rate, score, miss):
        common = {"linac": "", "technique": "", "beam_seed": 0, "findings": (), "misses": {"output": miss}}
        outcome = {"right_cause_first": score > 1, "verdict": "review" if score > 1 else "pass"}
        return Trial(
            condition=condition, pass_rates_percent=(100, rate), fit_score=score, **common, **outcome
        )

    trials = [trial("none", 100, 0.5, 0), trial("output 2 %", 90, 2, 1), trial("output 2 %", 100, 0.4, 3)]
    tables = sensitivity_tables(trials)
    assert "| output 2 % | 2 | 0.500 | 0.750 | 0.500 | 0 | 50 | 50 | 50 | 50 |" in tables
    assert "| output | 3 | 66.7 |" in tables
    assert len(roc_figure(trials).axes) == 1
    learned = [each.model_copy(update={"converter": "unet"}) for each in trials[:2]]
    assert "| unet | output 2 % | 1 | 0.500 | 1.000 | 0 | 100 |" in sensitivity_tables(trials, learned)
    assert len(roc_figure(trials, learned).axes[0].lines) == 5


def test_an_unknown_converter_is_refused_before_any_work(tmp_path):
    result = run("study", "sensitivity", "--out", tmp_path / "study", "--converter", "u-net")
    assert result.exit_code == 3 and "choose from" in result.stderr
    assert not (tmp_path / "study").exists()


def test_every_error_can_be_made_on_a_step_and_shoot_beam():
    case = CommissionedLinac(virtual_linac("agility", 3), bench=None).beam(0)
    for condition in set(CONDITIONS) - {NO_ERROR}:
        assert (
            fault_for(condition, case.beam, case.technique, np.random.default_rng(0)).kind == condition.kind
        )
