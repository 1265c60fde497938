import numpy as np
import pytest
from clinic import run

from epidverify.simulate.catalogue import virtual_linac
from epidverify.simulate.faults import with_fault
from epidverify.studies.errors import CONDITIONS, NO_ERROR, UNMODELLED, faults_for
from epidverify.studies.linacs import CommissionedLinac
from epidverify.studies.real_plans import beams_in
from epidverify.studies.sensitivity import area_under_curve, roc_figure, sensitivity_tables
from epidverify.studies.trials import BeamOutcome, ErrorTrial


def test_the_area_counts_ties_half():
    assert area_under_curve(np.array([0.0, 1]), np.array([2.0, 3])) == 1
    assert area_under_curve(np.array([0.0, 2]), np.array([2.0, 1])) == pytest.approx(2.5 / 4)


def test_the_tables_count_what_each_test_caught():
    def trial(condition, rate, score, miss):
        verdict = "review" if score > 1 else "pass"
        return ErrorTrial(
            linac="",
            technique="",
            beam_seed=0,
            condition=condition,
            pass_rates_percent=(100, rate),
            outcome=BeamOutcome(verdict=verdict, reasons=(), findings=(), is_covered=True),
            faults=(),
            fit_score=score,
            right_cause_first=score > 1,
            has_wrong_cause=False,
            dose_change_percent=2 * miss,
            point_change_percent=2 * miss,
            misses={"output": miss},
        )

    trials = [trial("none", 100, 0.5, 0), trial("output 2 %", 90, 2, 1), trial("output 2 %", 100, 0.4, 3)]
    tables = sensitivity_tables(trials)
    assert "| output 2 % | 2 | 0.500 | 0.750 | 0.500 | 0 | 50 | 50 | 50 | 50 |" in tables
    assert "| output | 3 | 66.7 |" in tables
    assert "| 5 % | 1 | 1 |" in tables
    assert "| absorber | 2 | 2 | 1 | 0 | 0 |" in sensitivity_tables(
        [trial("none", 100, 0.5, 0), trial("absorber", 90, 2, 2), trial("absorber", 99, 0.5, 2)]
    )
    assert len(roc_figure(trials).axes) == 1
    learned = [each.model_copy(update={"converter": "unet"}) for each in trials[:2]]
    assert "| unet | output 2 % | 1 | 0.500 | 1.000 | 0 | 100 |" in sensitivity_tables(trials, learned)
    assert len(roc_figure(trials, learned).axes[0].lines) == 5


def test_an_unknown_converter_is_refused_before_any_work(tmp_path):
    result = run("study", "sensitivity", "--out", tmp_path / "study", "--converter", "u-net")
    assert result.exit_code == 3 and "choose from" in result.stderr
    assert not (tmp_path / "study").exists()


def test_every_error_can_be_made_on_some_beam():
    linac, made = CommissionedLinac(virtual_linac("agility", 3), machine=None), set()
    for case in map(linac.beam, range(3)):
        for condition in {*CONDITIONS, *UNMODELLED} - {NO_ERROR}:
            for fault in faults_for(condition, case, linac.linac.panel, np.random.default_rng(0)):
                assert with_fault(case.beam, fault).meterset_mu > 0
                made.add(condition.kind)
    # These made-up plans have no jaws that track.
    assert made | {"none", "jaw_tracking"} == {condition.kind for condition in (*CONDITIONS, *UNMODELLED)}


def test_each_real_plan_gets_a_linac_with_its_mlc(real_data):
    found = beams_in(real_data / "plans", seed=3, most_of_a_plan=1)
    linacs = {case.name.rsplit("-", 2)[0]: str(linac) for linac, case in found.beams}
    assert len(linacs) == len(found.beams) == 24
    assert (linacs["halcyon-arcs"], linacs["monaco-arc"]) == ("halcyon with Halcyon", "agility with Agility")
    assert [line.split(",")[0] for line in found.left_out] == ["iplan-mlcy"] * 3
