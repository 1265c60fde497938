"""The `logs` command: matching logs to beams, and the check `log`."""

import json
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from clinic import answers, objections, run
from log_samples import (
    DYNALOG,
    NOON,
    TRAJECTORY,
    TRF,
    log_of,
    plan_of,
    record_of,
    saved_log,
    saved_plan,
    sliding,
)

import epidverify
from epidverify.api.logs import check_logs, judge_inventory
from epidverify.core.beams import between_mu
from epidverify.core.criteria import Criteria, LogLimits
from epidverify.core.plan import Patient
from epidverify.formats.discovery import discover
from epidverify.formats.logs import write

LATER = NOON + timedelta(minutes=5)


def judged(folder, beam, *faults, **more):
    saved_plan(folder, [beam])
    saved_log(folder, beam, *faults, **more)
    (result,) = check_logs([folder])
    return result


@pytest.mark.parametrize(("recorder", "pairs"), [(TRAJECTORY, 10), (DYNALOG, 10), (TRF, 80)])
@pytest.mark.parametrize("arc_deg", [0, -40])
def test_a_faultless_log_passes_and_says_that_no_dose_was_measured(recorder, pairs, arc_deg, tmp_path):
    result = judged(tmp_path, sliding(pairs, arc_deg), recorder=recorder)
    assert (result.verdict, result.number, result.findings, result.holds) == ("pass", 1, (), 0)
    assert result.leaf_rms_mm < 0.15 and ("dose", "not_measured") in answers(result)
    assert ("mu" in result.as_planned, "gantry_motion" in result.as_planned) == (recorder is not DYNALOG,) * 2


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("leaf=1.2,pair=4,side=X2,origin=plan", "leaf_not_as_planned"),
        ("leaf=0.8,pair=4,side=X2,origin=plan", None),
        ("leaf=9,pair=10,side=X2,origin=plan", None),  # behind the Y2 jaw
        ("leaf=9,pair=4,side=X2", None),  # of calibration
        ("replanned=2", "leaf_not_as_planned"),
        ("meterset=1.3", "mu_not_as_planned"),
        ("meterset=-5", "mu_not_as_planned"),
        ("meterset=0.7", None),
        ("gantry=1.3", "gantry_not_as_planned"),
        ("gantry=90", "gantry_not_as_planned"),
        ("leaf_lag=0.3,pair=4,side=X1", "leaf_not_as_expected"),
        ("leaf_lag=0.1", None),
        ("leaf=4,pair=4,side=X2,start=40,end=47", "leaf_not_as_expected"),
        ("stuck_leaf,pair=4,side=X1", "leaf_not_as_expected"),
        ("gantry_lag=1.3,start=40,end=50", "gantry_not_as_expected"),
        ("gantry_lag=0.6", None),
        ("jaw=3,side=Y1,start=10,end=90", "jaw_not_as_expected"),
        ("collimator=1.5,start=10,end=90", "collimator_not_as_expected"),
        ("incomplete=3", "stopped"),
    ],
)
def test_each_limit(fault, code, tmp_path):
    result = judged(tmp_path, sliding(arc_deg=40), fault)
    assert objections(result) == {code} - {None}
    # The beam may have treated a patient.
    assert not any("deliver" in check.next_step for check in result.checks)


def test_a_finding_says_which_leaf_and_when(tmp_path):
    (spell,) = judged(tmp_path / "a", sliding(arc_deg=40), "leaf=-4,pair=3,side=X1,start=50,end=75").findings
    assert (spell.side, spell.leaf_pair, spell.value, spell.lagged) == (
        "X1",
        3,
        pytest.approx(-4, abs=0.1),
        True,
    )
    assert (spell.from_percent, spell.to_percent) == pytest.approx((50, 75), abs=1)
    assert spell.text.endswith("between 10° and 20°")


def test_a_leaf_at_rest_has_the_tighter_limit(tmp_path):
    fault = "leaf=1.5,pair=4,side=X2,start=40,end=60"
    assert judged(tmp_path / "moving", sliding(), fault).verdict == "pass"
    assert objections(judged(tmp_path / "still", sliding(travel_mm=0), fault)) == {"leaf_not_as_expected"}


def test_the_energy_and_the_couch_are_checked_where_recorded(tmp_path):
    assert objections(judged(tmp_path / "4", sliding(), "energy=10", version="4.0")) == {
        "energy_not_as_planned"
    }
    assert "energy" in answers(judged(tmp_path / "3", sliding(), "energy=10"))["log", "not_recorded"]["parts"]
    saved_log(tmp_path / "couch", replace(sliding(), couch_deg=270.0))
    inventory = replace(discover([tmp_path / "couch"]), plans=(plan_of([sliding()]),))
    assert objections(judge_inventory(inventory, Criteria())[0].result) == {"couch_not_as_planned"}


def test_holds_are_counted_and_dose_during_one_is_a_fault(tmp_path):
    log = log_of(sliding())
    held = log.at(np.r_[0:100, [99] * 30, 100 : len(log.meter)])
    rows = np.arange(len(held.meter))
    (tmp_path / "log").write_bytes(
        write.trajectory_log([replace(held, held=held.held | (abs(rows - 114) < 15))])
    )
    assert [(result.holds, result.verdict) for result in check_logs([tmp_path])] == [(1, "pass")]
    assert objections(check_logs([tmp_path], None, Criteria(log=LogLimits(most_holds=0)))[0]) == {
        "many_holds"
    }
    (tmp_path / "log").write_bytes(
        write.trajectory_log([replace(held, held=held.held | (abs(rows - 114) < 40))])
    )
    assert objections(check_logs([tmp_path])[0]) == {"dose_in_hold"}


@pytest.mark.parametrize(("recorder", "pairs"), [(TRAJECTORY, 10), (TRF, 80)])
@pytest.mark.parametrize("travel_mm", [0, 40])
def test_an_interrupted_beam_is_whole_only_with_both_logs(recorder, pairs, travel_mm, tmp_path):
    beam = sliding(pairs, arc_deg=travel_mm, travel_mm=travel_mm)
    saved_plan(tmp_path, [beam])
    (first,) = saved_log(tmp_path, beam, "incomplete=40", recorder=recorder)
    (second,) = saved_log(tmp_path, between_mu(beam, 24, 40), recorder=recorder, started_at=LATER)
    first, second = first.rename(tmp_path / "z"), second.rename(tmp_path / "a")
    (whole,) = check_logs([tmp_path])
    assert (whole.verdict, len(whole.files), whole.delivered_mu) == ("pass", 2, pytest.approx(40, abs=0.1))
    first.unlink()
    assert objections(check_logs([tmp_path])[0]) == {"mu_missing"}


def test_a_stop_is_not_made_up_by_a_repeat_or_by_another_day(tmp_path):
    saved_plan(tmp_path, [beam := sliding()])
    saved_log(tmp_path, beam, "incomplete=40")
    saved_log(tmp_path, beam, started_at=LATER)
    saved_log(tmp_path, between_mu(beam, 24, 40), started_at=NOON + timedelta(days=1))
    assert [objections(result) for result in check_logs([tmp_path])] == [{"stopped"}, set(), {"mu_missing"}]


def test_a_trf_is_split_into_its_beams_and_joined_from_its_segments(tmp_path):
    beams = [sliding(80), sliding(80, number=2, gantry_deg=90)]
    saved_plan(tmp_path, beams)
    pieces = [between_mu(beams[0], 0, 15), between_mu(beams[0], 15, 40), beams[1]]
    (tmp_path / "log").write_bytes(write.trf_log([log_of(piece, recorder=TRF) for piece in pieces]))
    assert [(r.number, r.verdict, r.delivered_mu) for r in check_logs([tmp_path])] == [
        (1, "pass", 40),
        (2, "pass", 40),
    ]


def test_content_outweighs_a_name(tmp_path):
    saved_plan(tmp_path, [sliding(), sliding(number=2, travel_mm=20)])
    saved_log(tmp_path, replace(sliding(travel_mm=20), name="Field_1"))
    assert [(r.number, r.verdict) for r in check_logs([tmp_path])] == [(2, "pass"), (1, "not_evaluated")]


def test_equal_beams_take_their_logs_in_turn(tmp_path):
    saved_plan(tmp_path, [sliding(), sliding(number=2)])
    for seed, time in enumerate((NOON, LATER)):
        saved_log(tmp_path, replace(sliding(), name=""), seed=seed, started_at=time)
    assert [result.number for result in check_logs([tmp_path])] == [1, 2]


def test_a_name_decides_between_equal_plans_and_an_id_rules_one_out(tmp_path):
    for number in (1, 2):
        saved_plan(
            tmp_path, [sliding()], f"{number}.dcm", patient=Patient(f"P{number}"), plan_uid=f"2.25.{number}"
        )
    saved_log(tmp_path, sliding(), named_for="P2")
    saved_log(tmp_path, sliding(), version="4.0", patient_id="P3", started_at=LATER)
    assert [result.plan and result.plan.patient_id for result in check_logs([tmp_path])] == ["P2", None]


def test_a_log_of_no_beam_does_not_pass_beside_its_patients_plan(tmp_path):
    saved_log(tmp_path, replace(sliding(travel_mm=-5), name="Other"))
    (alone,) = check_logs([tmp_path])
    assert alone.verdict == "pass" and ("log", "no_plan") in answers(alone) and alone.as_planned == ()
    saved_plan(tmp_path, [sliding()])
    assert objections(check_logs([tmp_path])[0]) == {"log_of_no_beam"}


@pytest.mark.parametrize("with_leaves", [True, False])
def test_a_treatment_record_is_judged_by_what_it_holds(with_leaves, tmp_path):
    plan = saved_plan(tmp_path, [sliding(arc_deg=30)])
    (tmp_path / "first").write_bytes(record_of(plan, to_mu=20, with_leaves=with_leaves))
    assert objections(check_logs([tmp_path])[0]) == {"stopped"}
    (tmp_path / "rest").write_bytes(record_of(plan, from_mu=20, with_leaves=with_leaves))
    (result,) = check_logs([tmp_path])
    assert (result.verdict, result.leaf_rms_mm, "leaves" in result.as_planned) == ("pass", None, with_leaves)
    assert ("log", "motion_not_recorded") in answers(result)


def test_the_command_and_the_library(tmp_path):
    folder, out = tmp_path / "fraction", tmp_path / "report"
    judged(folder, replace(sliding(arc_deg=30), name="<b>"))
    assert run("logs", folder, "--out", out).exit_code == 0
    page = (out / "logs.html").read_text("utf-8")
    assert "No dose was measured" in page and "data:image/png" in page and "<b>" not in page
    assert (out / "logs.pdf").read_bytes().startswith(b"%PDF") and epidverify.verify_logs(folder).passed

    (folder / "A20250304130000_P1.dlg").write_bytes(b"")
    shown = run("logs", folder, "--json")
    good, damaged = map(json.loads, shown.stdout.splitlines())
    assert (shown.exit_code, damaged["verdict"], good["verdict"]) == (3, "not_evaluated", "pass")
    assert good["delivered_mu"] == 40 and good["leaf_rms_mm"] < good["leaf_max_mm"] < 0.1
    assert not epidverify.verify_logs(folder).passed

    assert run("logs", folder / "plan.dcm", "--out", out).exit_code == 3
    assert list(out.iterdir()) == []
