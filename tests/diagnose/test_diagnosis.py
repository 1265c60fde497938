"""Each fault on a made-up linac, from files to findings. The faults are made here, not by the fit's code."""

from dataclasses import replace

import numpy as np
import pytest
from builders import MILLENNIUM, make_beam
from clinic import Clinic, objections
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.diagnose.records import Estimate
from epidverify.simulate.faults import Fault, with_fault
from epidverify.verify.checks.pooling import pooled_checks, pooled_fits


def segments():
    random, centres = np.random.default_rng(4), (MILLENNIUM[:-1] + MILLENNIUM[1:]) / 2
    middle = np.linspace(-25, 25, 5)[:, None] + 8 * np.sin(centres / 17 + random.uniform(0, 6, (5, 1)))
    half = 11 + 4 * np.cos(centres / 11 + random.uniform(0, 6, (5, 1)))
    banks = (np.repeat(middle - half, 2, axis=0), np.repeat(middle + half, 2, axis=0))
    return make_beam(banks, mu=np.repeat([0, 25, 45, 70, 85, 110], 2)[1:-1], jaws_x=(-38, 38), collimator=20)


BEAM = segments()


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    clinic = Clinic(tmp_path_factory.mktemp("linac"))

    def judge(delivered, offset_mm=(0.0, 0.0), planned=BEAM):
        folder, clinic.offset_mm = tmp_path_factory.mktemp("case"), offset_mm
        plan = clinic.plan(folder, [planned])

        def noisy(values, grid):
            return values * np.random.default_rng(0).normal(1, 0.003, values.shape)

        blank = dict.fromkeys(("meterset_mu", "collimator_deg", "jaws_x_mm", "jaws_y_mm"))
        clinic.deliver(folder / "1.dcm", plan, delivered, noisy, **blank)
        return clinic.verify(folder).beams[0]

    judge.machine = clinic.machine
    return judge


def test_a_faultless_beam_has_no_finding_and_says_what_it_would_have_caught(judged):
    beam = judged(BEAM)
    assert (beam.verdict, beam.findings) == ("pass", ())
    assert all(abs(estimate.value) < estimate.sigma for estimate in beam.fit.values())
    assert beam.detectable["leaf_mm"].gamma is None and beam.detectable["leaf_mm"].fit < 1
    for key, faulty in (
        ("output_percent", lambda size: replace(BEAM, cumulative_mu=BEAM.cumulative_mu * (1 + size / 100))),
        ("leaf_gap_mm", lambda size: with_fault(BEAM, Fault(kind="leaf_gap", value=size))),
        ("collimator_deg", lambda size: with_fault(BEAM, Fault(kind="collimator", value=size))),
    ):
        under, over = (judged(faulty(share * beam.detectable[key].gamma)) for share in (0.8, 1.2))
        assert over.pass_rate_percent < 95 <= under.pass_rate_percent, key


@pytest.mark.parametrize(
    ("fault", "value", "within", "words"),
    [
        ("leaf_gap=0.7", 0.7, 0.05, "wider than planned"),
        ("leaf_gap=-2", -2, 0.1, "narrower than planned"),
        ("leaf=-1.5,pair=33,side=X1", -1.5, 0.15, "too far out"),
        ("leaf=-4,pair=27,side=X2", -4, 0.3, "too far in"),
        ("bank=2,side=X2", 2, 0.3, "the X2 bank is"),
        ("jaw=-3,side=Y2", -3, 0.2, "the Y2 jaw is"),
        ("collimator=1.5", 1.5, 0.05, "counter-clockwise"),
        ("collimator=-5", -5, 0.1, "too far clockwise"),
        ("dropped_segment=2", -20, 1, "segment 2 was not delivered"),
        ("incomplete=4", -4.4, 0.5, "stopped"),
        ("incomplete=30", -33, 1, "stopped"),
        ("stuck_leaf,pair=29,side=X1", None, None, "X1 leaf 29 stayed near"),
    ],
)
def test_each_fault_is_named_first_and_does_not_pass(judged, fault, value, within, words):
    fault = Fault.parse(fault)
    beam = judged(with_fault(BEAM, fault))
    first = beam.findings[0]
    assert (first.kind, first.leaf_pair, first.bank) == (fault.kind, fault.pair, fault.side)
    assert value is None or first.value == pytest.approx(value, abs=within)
    assert words in first.text and any(reason.startswith(f"{first.text}: ") for reason in beam.reasons)
    assert beam.verdict != "pass" and beam.explained_percent > 90


def test_a_finding_within_tolerance_is_listed_at_its_place_and_passes(judged):
    beam = judged(with_fault(BEAM, Fault.parse("leaf=0.6,pair=36,side=X2")))
    (finding,) = beam.findings
    assert (beam.verdict, finding.past_tolerance) == ("pass", False)
    x_mm, y_mm = finding.place_mm
    assert y_mm * np.cos(np.radians(20)) - x_mm * np.sin(np.radians(20)) == pytest.approx(27.5)


def test_without_jaw_edges_a_shift_may_be_the_leaves_and_their_tolerance_counts(judged):
    hidden_jaws = replace(BEAM, jaws_x_mm=BEAM.jaws_x_mm * 5, collimator_deg=BEAM.collimator_deg * 0)
    beam = judged(hidden_jaws, (1.6, 0.0), hidden_jaws)
    assert beam.verdict == "review" and "cannot tell" in beam.findings[0].text


@settings(max_examples=4)
@given(output=st.floats(-6, 6), gap=st.floats(-1, 1))
def test_output_and_gap_are_told_apart(judged, output, gap):
    faulty = with_fault(BEAM, Fault(kind="leaf_gap", value=gap))
    fit = judged(replace(faulty, cumulative_mu=faulty.cumulative_mu * (1 + output / 100))).fit
    for key, true in (("output_percent", output), ("leaf_gap_mm", gap)):
        assert abs(fit[key].value - true) < 2 * fit[key].sigma


def test_beams_that_are_each_unsure_are_sure_together(judged):
    unsure = judged(BEAM).model_copy(update={"fit": {"output_percent": Estimate(value=2.6, sigma=1.2)}})
    tolerances = judged.machine.criteria.tolerances
    (pooled,) = pooled_fits([unsure] * 6, judged.machine)
    assert (
        judged.machine.qualities["6x"].calibration.spread.output_percent
        < pooled.fit["output_percent"].sigma
        < 0.7
    )
    (check,) = pooled_checks([pooled], [unsure] * 6, tolerances)
    assert (check.outcome, check.code, check.values["value"]) == ("review", "output", pytest.approx(2.6))


def test_a_leaf_that_should_be_behind_its_jaw_does_not_pass_in_the_field(judged):
    planned = make_beam((-75.0, 75.0), jaws_x=(-70, 70), jaws_y=(-70, 70))
    beam = judged(with_fault(planned, Fault.parse("leaf=-40,pair=34,side=X2")), planned=planned)
    assert beam.pass_rate_percent > 95
    assert beam.verdict == "review" and "gamma_fails_locally" in objections(beam)


@pytest.mark.parametrize(
    "error_mm", [np.resize([2.0, -2.0], 60), np.random.default_rng(0).normal(0, 1.5, 60)]
)
def test_many_wrong_leaves_do_not_hide_each_other(judged, error_mm):
    planned, delivered = (make_beam((-60.0, 60 + mm), jaws_x=(-70, 70)) for mm in (0, error_mm))
    assert judged(delivered, planned=planned).verdict != "pass"


def test_a_small_segment_with_twice_its_mu_is_named(judged):
    banks = (np.repeat([[-45.0], [-20], [0]], 2, axis=0), np.repeat([[45.0], [20], [5]], 2, axis=0))
    planned, delivered = (make_beam(banks, mu=[0, 80, 80, 90, 90, last]) for last in (100, 110))
    first = judged(delivered, planned=planned).findings[0]
    assert (first.kind, first.value, first.past_tolerance) == ("segment_mu", pytest.approx(10, abs=1), True)


@pytest.mark.parametrize("error_mm", [3, 20])
def test_a_leaf_of_two_layers_is_found_though_the_other_layer_is_level_with_it(judged, error_mm):
    one = make_beam((-40.0, 40.0))
    planned = replace(one, layers=(*one.layers, replace(one.layers[0], boundaries_mm=MILLENNIUM + 2.5)))
    beam = judged(
        with_fault(planned, Fault(kind="leaf", value=-error_mm, pair=30, side="X2")), planned=planned
    )
    assert beam.verdict == "review" and beam.findings[0].value == pytest.approx(-error_mm, rel=0.15)


def test_a_stuck_leaf_does_not_hide_as_a_small_offset(judged):
    """It is in its place for most of the beam, so that on average it is under 1 mm off."""
    low = np.full((3, 60), -30.0) + np.array([[0], [0], [6]])
    high = np.full((3, 60), 30.0) - np.array([[0], [15], [0]])
    planned = make_beam((low.repeat(2, axis=0), high.repeat(2, axis=0)), mu=[0, 50, 50, 90, 90, 100])
    beam = judged(with_fault(planned, Fault.parse("stuck_leaf,pair=28,side=X1")), planned=planned)
    assert (beam.verdict, beam.findings[0].kind, beam.findings[0].leaf_pair) == ("review", "stuck_leaf", 28)


def test_the_stop_of_a_sliding_window_does_not_hide_as_a_narrow_gap(judged):
    """Each pair's window closes to 3 mm on its way to the far edge, so the last MU give little dose."""
    share = np.linspace(0, 1, 21)[:, None]
    reach = 40 * np.sqrt(1 - np.minimum((MILLENNIUM[:-1] / 70) ** 2, 0.9))
    middle, half = reach * (2 * share - 1), 1.5 + 12 * np.sin(np.pi * share)
    planned = make_beam((middle - half, middle + half), mu=200 * share[:, 0])
    stopped, narrow = (
        judged(with_fault(planned, Fault.parse(fault)), planned=planned)
        for fault in ("incomplete=3", "leaf_gap=-0.35")
    )
    assert (stopped.verdict, stopped.findings[0].kind) == ("review", "incomplete")
    assert [finding.kind for finding in narrow.findings] == ["leaf_gap"]


def test_a_segment_that_is_most_of_the_beam_is_not_taken_for_output(judged):
    banks = (np.repeat([[-45.0], [-45], [-42]], 2, axis=0), np.repeat([[45.0], [42], [45]], 2, axis=0))
    planned = make_beam(banks, mu=[0, 55, 55, 80, 80, 100])
    first = judged(with_fault(planned, Fault.parse("dropped_segment=1")), planned=planned).findings[0]
    assert (first.kind, first.value) == ("dropped_segment", pytest.approx(-55, abs=2))


def arc():
    """Leaves that sweep to and fro at uneven MU, with jaws that follow them."""
    share, centres = np.linspace(0, 1, 41)[:, None], (MILLENNIUM[:-1] + MILLENNIUM[1:]) / 2
    middle = 22 * np.sin(9 * share + centres / 60)
    half = 10 + 4 * np.cos(14 * share + centres / 9)
    jaws_x = np.column_stack(
        [(middle - half)[:, 22:38].min(axis=1) - 2, (middle + half)[:, 22:38].max(axis=1) + 2]
    )
    mu = np.append(0, np.cumsum(5 + 4 * np.sin(np.arange(40) / 2)))
    jaws_y = np.column_stack([-40 + 15 * share, 25 + 15 * share])
    return make_beam((middle - half, middle + half), mu=mu, jaws_x=jaws_x, jaws_y=jaws_y)


@pytest.mark.parametrize(("fault", "value"), [("leaf_lag=0.5", 0.5), ("leaf_lag=3", 3), ("jaw_tracking", 1)])
def test_a_fault_of_motion_is_named_alone(judged, fault, value):
    beam = judged(with_fault(arc(), Fault.parse(fault)), planned=arc())
    (finding,) = (finding for finding in beam.findings if finding.kind != "unplanned_dose")
    assert (finding.kind, finding.value) == (fault.partition("=")[0], pytest.approx(value, rel=0.1))
    assert beam.verdict != "pass"


@pytest.mark.parametrize(
    "fault", ["frozen_leaves=60", "jaw=12,side=Y1,start=10,end=40", "collimator=15,start=50,end=75"]
)
def test_a_fault_of_an_unknown_kind_is_unexplained_and_does_not_pass(judged, fault):
    beam = judged(with_fault(arc(), Fault.parse(fault)), planned=arc())
    assert {finding.kind for finding in beam.findings} - {"unplanned_dose"} == {"unexplained"}
    assert beam.findings[0].past_tolerance and beam.findings[0].place_mm and not beam.fit
    assert beam.verdict != "pass"


@pytest.mark.parametrize(("mm", "taken_out"), [(1.6, True), (2.6, False)])
def test_the_panels_shift_is_taken_out_up_to_its_tolerance(judged, mm, taken_out):
    beam = judged(BEAM, (0.0, mm))
    assert (beam.findings[0].kind, beam.verdict == "pass") == ("shift", taken_out)
    assert beam.shift_taken_out_mm == (pytest.approx((0, mm), abs=0.1) if taken_out else None)
    assert (beam.mean_gamma < 0.1) == taken_out


def test_leaves_that_moved_without_the_jaws_are_not_aligned(judged):
    moved = with_fault(with_fault(BEAM, Fault.parse("bank=1.6,side=X1")), Fault.parse("bank=1.6,side=X2"))
    beam = judged(moved)
    assert (beam.verdict, beam.findings[0].kind) == ("review", "bank")
    assert beam.shift_taken_out_mm is None
