"""Deliveries that a log could make look right, or put down to the wrong cause."""

from dataclasses import replace
from datetime import timedelta
from io import BytesIO

import numpy as np
import pydicom
import pytest
from clinic import answers, objections
from log_samples import DYNALOG, NOON, log_of, plan_of, record_of, saved_log, saved_plan, sliding

from epidverify.api.logs import check_logs
from epidverify.core.plan import LeafLayer
from epidverify.formats.logs import samples, write

BEAMS = [sliding(mu=10), sliding(mu=10, number=2, gantry_deg=90)]


@pytest.mark.parametrize(
    ("hours_of_beams", "missing"),
    [
        (([0], []), [2]),
        (([0], [0.1]), []),
        (([0], [5]), []),  # finished after a repair
        (([11.9], [12.1]), []),  # across midnight
        (([0], [24]), [2, 1]),
        (([0, 6], [0.1]), [2]),  # twice a day
    ],
)
def test_a_fraction_with_a_beam_left_out_does_not_pass(hours_of_beams, missing, tmp_path):
    saved_plan(tmp_path, BEAMS)
    for beam, hours in zip(BEAMS, hours_of_beams, strict=True):
        for seed, hour in enumerate(hours):
            saved_log(tmp_path, beam, seed=seed, started_at=NOON + timedelta(hours=hour))
    against = [result for result in check_logs([tmp_path]) if result.verdict != "pass"]
    assert [result.number for result in against if ("plan", "no_log") in answers(result)] == missing
    assert len(against) == len(missing) and all(result.verdict == "not_evaluated" for result in against)


def test_a_renamed_log_and_a_beam_that_two_plans_share_complete_their_fraction(tmp_path):
    saved_plan(tmp_path, [BEAMS[0], sliding(number=2, travel_mm=-5)], "a.dcm", plan_uid="2.25.1")
    saved_plan(tmp_path, BEAMS, "b.dcm")
    saved_log(tmp_path, BEAMS[0])
    saved_log(tmp_path, BEAMS[1])[0].rename(tmp_path / "log")
    assert [(r.plan.uid, r.verdict) for r in check_logs([tmp_path])] == [("2.25.19", "pass")] * 2


def test_a_repeat_and_a_newer_plan_are_noted_and_a_copy_is_not(tmp_path):
    saved_plan(tmp_path, BEAMS[:1])
    saved_log(tmp_path, BEAMS[0])
    saved_log(tmp_path / "copy", BEAMS[0])
    assert [len(result.notes) for result in check_logs([tmp_path])] == [0]
    saved_log(tmp_path, BEAMS[0], seed=1, started_at=NOON + timedelta(minutes=3))
    assert [len(result.notes) for result in check_logs([tmp_path])] == [1, 1]
    saved_plan(tmp_path, [sliding(mu=10, travel_mm=44)], "newer.dcm", plan_uid="2.25.1")
    assert [len(result.notes) for result in check_logs([tmp_path])] == [2, 2]


def test_another_patients_log_does_not_pass_in_the_place_of_a_plans_own(tmp_path):
    saved_plan(tmp_path, BEAMS[:1])
    saved_log(tmp_path, sliding(travel_mm=-5), recorder=DYNALOG, patient_id="P2", named_for="P2")
    assert objections(check_logs([tmp_path])[0]) == {"log_of_no_beam"}
    saved_log(tmp_path, BEAMS[0])
    assert [result.verdict for result in check_logs([tmp_path])] == ["pass"] * 2


def test_the_same_numbers_on_another_mlc_are_another_field(tmp_path):
    def on(widths_mm):
        edges_mm, beam = samples.edges_of(widths_mm), sliding(60, mu=10)
        boundaries_mm = np.append(edges_mm[0], edges_mm[1, -1])
        return replace(beam, layers=(replace(beam.layers[0], boundaries_mm=boundaries_mm),))

    saved_plan(tmp_path, [on(samples.HD_120)])
    for widths_mm, codes in ((samples.HD_120, set()), (samples.MILLENNIUM_120, {"mlc_not_as_planned"})):
        saved_log(tmp_path, on(widths_mm))
        assert objections(check_logs([tmp_path])[0]) == codes


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("leaf_gap=1.6,origin=plan", "leaf_gap_not_as_planned"),
        ("leaf_gap=-1.6,start=1,end=99", "leaf_gap_not_as_expected"),
        ("leaf_gap=0.4,origin=plan", None),
    ],
)
def test_leaves_within_their_limit_add_up_to_a_wrong_gap(fault, code, tmp_path):
    saved_plan(tmp_path, [sliding()])
    saved_log(tmp_path, sliding(), fault)
    assert objections(check_logs([tmp_path])[0]) == {code} - {None}


@pytest.mark.parametrize(
    ("rows", "off_mm", "verdict"),
    [(slice(None), 1.4, "pass"), (slice(None), 30, "review"), (slice(9, 10), np.nan, "not_evaluated")],
)
def test_the_couchs_place(rows, off_mm, verdict, tmp_path):
    log = log_of(BEAMS[0])
    couch_mm = np.zeros((len(log.meter), 3))
    moved = replace(log, actual=replace(log.actual, couch_mm=couch_mm))
    couch_mm[rows, 1] = off_mm
    (tmp_path / "log").write_bytes(write.trajectory_log([moved]))
    assert check_logs([tmp_path])[0].verdict == verdict


def test_a_dynalog_does_not_blame_the_plan_for_a_jaw(tmp_path):
    saved_plan(tmp_path, [sliding()])
    saved_log(tmp_path, sliding(), "jaw=4,side=Y1,start=10,end=90", recorder=DYNALOG)
    (result,) = check_logs([tmp_path])
    assert answers(result)["log", "jaw_not_as_planned"]["origin"] is None
    assert ("log", "as_planned") not in answers(result) and "jaws" not in result.as_planned


@pytest.mark.parametrize(
    ("status", "has_plan", "code"),
    [
        ("MACHINE", False, "stopped"),
        ("OPERATOR", True, "stopped"),
        ("NORMAL", False, "mu_not_stated"),
        ("NORMAL", True, "mu_not_as_planned"),
    ],
)
def test_a_record_that_lists_only_what_was_given(status, has_plan, code, tmp_path):
    plan = saved_plan(tmp_path, [sliding()]) if has_plan else plan_of([sliding()])
    record = pydicom.dcmread(BytesIO(record_of(plan, to_mu=20)))
    (beam,) = record.TreatmentSessionBeamSequence
    beam.TreatmentTerminationStatus, beam.NumberOfControlPoints = status, 5
    del beam.SpecifiedPrimaryMeterset, beam.ControlPointDeliverySequence[5:]
    for point in beam.ControlPointDeliverySequence:
        point.SpecifiedMeterset = None
    record.save_as(tmp_path / "record")
    (result,) = check_logs([tmp_path])
    assert ("log", code) in answers(result) and result.verdict != "pass"


@pytest.mark.parametrize(("error_mm", "codes"), [(0, set()), (-4, {"leaf_not_as_planned"})])
def test_a_records_leaf_cannot_hide_between_two_segments(error_mm, codes, tmp_path):
    def segments(error_mm):
        high_mm = np.tile([[10.0], [10], [20], [20], [10], [10]], 10)
        high_mm[2:4, 4] += error_mm
        beam = sliding()
        return replace(
            beam,
            **{n: getattr(beam, n)[:6] for n in ("gantry_deg", "collimator_deg", "jaws_x_mm", "jaws_y_mm")},
            cumulative_mu=np.array([0.0, 10, 10, 30, 30, 40]),
            layers=(LeafLayer("x", beam.layers[0].boundaries_mm, np.full((6, 10), -10.0), high_mm),),
        )

    saved_plan(tmp_path, [segments(0)])
    (tmp_path / "record").write_bytes(record_of(plan_of([segments(error_mm)])))
    (result,) = check_logs([tmp_path])
    assert (objections(result), [f.value for f in result.findings]) == (codes, [error_mm] * len(codes))
