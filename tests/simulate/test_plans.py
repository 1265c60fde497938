from dataclasses import replace

import numpy as np
import pytest
from builders import l_shaped_beam, make_beam, real_plan
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.complexity import plan_complexity
from epidverify.core.quality import BeamQuality
from epidverify.formats.plans.read import read_plan
from epidverify.formats.plans.write import write_plan
from epidverify.simulate import paper_plans, sequencing
from epidverify.simulate.anatomy import SITES
from epidverify.simulate.catalogue import LINACS, virtual_linac
from epidverify.simulate.plans import TECHNIQUES, make_plan, plan_of


def assert_reads_back(plan, folder):
    write_plan(folder / "RP.dcm", plan)
    read = read_plan(folder / "RP.dcm")
    assert (read.uid, read.patient, read.excluded) == (plan.uid, plan.patient, ())
    for ours, theirs in zip(plan.beams, read.beams, strict=True):
        for name in ("number", "name", "machine_name", "quality", "fraction_group"):
            assert getattr(ours, name) == getattr(theirs, name)
        for name in ("cumulative_mu", "gantry_deg", "collimator_deg", "jaws_x_mm", "jaws_y_mm"):
            if getattr(ours, name) is None:
                assert getattr(theirs, name) is None
            else:
                np.testing.assert_allclose(getattr(theirs, name), getattr(ours, name), atol=1e-3)
        for layer, other in zip(ours.layers, theirs.layers, strict=True):
            assert layer.axis == other.axis
            for name in ("boundaries_mm", "bank1_mm", "bank2_mm"):
                np.testing.assert_allclose(getattr(other, name), getattr(layer, name), atol=1e-3)


def test_written_plans_read_back(tmp_path):
    turning = make_beam(gantry=[350, 370], collimator=[10, -20], quality=BeamQuality(10, True))
    beams = [l_shaped_beam(), turning, replace(make_beam(), name="Schädel", fraction_group=2)]
    assert_reads_back(plan_of(beams, "test"), tmp_path)


@pytest.mark.parametrize("name", ["halcyon-arcs", "iplan-mlcy", "pinnacle-agility-step-shoot", "monaco-arc"])
def test_real_plans_read_back_and_are_delivered(real_data, tmp_path, name):
    plan = real_plan(real_data / "plans" / f"{name}.dcm")
    beam = plan.beams[0]
    assert_reads_back(replace(plan, beams=(beam,)), tmp_path)
    assert 0.001 < virtual_linac("agility").dose(beam).gy.max() / beam.meterset_mu < 0.011


@pytest.mark.parametrize("technique", TECHNIQUES)
@pytest.mark.parametrize("model", LINACS)
def test_made_plans_can_be_delivered_by_their_linac(model, technique, tmp_path):
    linac = virtual_linac(model)
    plan = make_plan(linac, "head-and-neck", technique, 3, beams=2 if model == "agility" else 1)
    assert_reads_back(plan, tmp_path)
    for beam in plan.beams:
        layer = beam.layers[0]
        assert len(beam.layers) == 1 + (model == "halcyon")
        assert all((each.bank1_mm <= each.bank2_mm).all() for each in beam.layers)
        assert (beam.jaws_x_mm is None) == (model == "agility")
        assert beam.is_arc == (technique == "arc")
        travel_mm = np.abs(np.diff([layer.bank1_mm, layer.bank2_mm], axis=1)).max(axis=(0, 2))
        if technique == "step-and-shoot":
            assert not travel_mm[beam.step_mu > 0].any()
        else:
            assert travel_mm.max() < (11 if technique == "arc" else 3.75 * beam.step_mu.max() + 1.7)


@pytest.mark.parametrize("site", SITES)
def test_a_seed_sets_the_patient(site):
    linac = virtual_linac("clinac")
    first, again, other = (make_plan(linac, site, "sliding-window", seed) for seed in (1, 1, 2))
    assert first.uid == again.uid != other.uid


def test_plans_follow_the_papers_appendix():
    assert [sum(row[4] for row in rows) for rows in (paper_plans.TRAINING, paper_plans.CONTROL)] == [186, 29]
    plans = paper_plans.control_plans(virtual_linac("agility"), used_only=False)
    for (_, beams, segments, score, _), plan in zip(paper_plans.CONTROL[:4], plans, strict=False):
        assert [np.count_nonzero(beam.step_mu) for beam in plan.beams] == [segments] * beams
        assert score is None or plan_complexity(plan.beams) == pytest.approx(score, abs=0.05)


def fluence_of(leaves, instants=2000):
    mu = (np.arange(instants) + 0.5) / instants * leaves.cumulative_mu[-1]
    bank1, bank2 = (
        np.interp(mu, leaves.cumulative_mu, b[:, 0])[:, None] for b in (leaves.bank1_mm, leaves.bank2_mm)
    )
    return ((bank1 < sequencing.X_MM) & (bank2 > sequencing.X_MM)).mean(axis=0) * leaves.cumulative_mu[-1]


@given(st.lists(st.floats(5, 40), min_size=2, max_size=6))
def test_a_sliding_window_delivers_its_fluence(levels):
    wanted = np.zeros((1, len(sequencing.X_MM)))
    wanted[0, 40:90] = np.interp(np.linspace(0, len(levels) - 1, 50), range(len(levels)), levels)
    got = fluence_of(sequencing.sliding_window(wanted, 400))
    np.testing.assert_allclose(got, wanted[0], atol=0.5)


@given(st.lists(st.floats(-5, 5), min_size=3, max_size=12))
def test_the_best_run_is_the_best_of_all_runs(gains):
    best, run = sequencing._best_runs(np.array([gains]), 3)
    sums = [
        sum(gains[start:stop]) for start in range(len(gains)) for stop in range(start + 3, len(gains) + 1)
    ]
    assert best[0] == pytest.approx(max(sums), abs=1e-9)
    assert np.array(gains)[run[0]].sum() == pytest.approx(max(sums), abs=1e-9)
