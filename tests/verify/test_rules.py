from dataclasses import replace
from typing import get_args

import pytest
from builders import make_beam
from hypothesis import given
from hypothesis import strategies as st

from epidverify.compare.statistics import GammaStatistics
from epidverify.core.checks import IMAGE, Check, CheckKind, Outcome
from epidverify.core.criteria import Criteria, DoseLimit, Tolerances, Verdict
from epidverify.core.image import Acquisition, PanelType, Setting
from epidverify.core.source import SourceFile
from epidverify.diagnose.records import Finding, FitFindingKind
from epidverify.match.header_check import check_headers
from epidverify.verify.checks.dose import dose_check, rate_text, statistics_checks
from epidverify.verify.checks.findings import NEXT_STEPS, finding_checks
from epidverify.verify.verdict import decide

BARE = Acquisition(SourceFile("image"), "1", PanelType(10, 10, 1.0, "CU"), 1000.0)


def judged(rate, coverage=100.0, **criteria):
    statistics = GammaStatistics(
        pass_rate_percent=rate,
        mean_gamma=0.3,
        max_gamma=2,
        above_1_5_percent=0,
        points=1000,
        coverage_percent=coverage,
        dose_ratio=1,
    )
    return decide(statistics_checks(statistics, Criteria(**criteria)))


def header_objections(beam, *parts):
    checks = check_headers(beam, [[replace(BARE, **part) for part in parts]], Tolerances())
    assert all(check.outcome != Outcome.FAILED for check in checks)
    return [check for check in checks if check.is_objection]


@pytest.mark.parametrize(
    ("rate", "coverage", "verdict"),
    [
        (95.0, 99.0, "pass"),
        (94.999, 100, "review"),
        (90.0, 100, "review"),
        (89.999, 100, "fail"),
        (100, 98.999, "review"),
        (50, 50, "fail"),
    ],
)
def test_pass_rate_and_coverage(rate, coverage, verdict):
    found, reasons = judged(rate, coverage)
    assert found == verdict
    assert bool(reasons) == (verdict != "pass")


def test_a_machine_sets_its_own_limits():
    assert judged(97, pass_percent=98)[0] == "review"
    assert judged(94, pass_percent=98, fail_below_percent=95)[0] == "fail"


def test_a_near_miss_never_reads_as_the_limit():
    assert judged(94.96)[1][0].startswith("94.9 %")


@given(st.floats(0, 100))
def test_a_rate_is_never_shown_higher_than_it_is(rate):
    assert rate - 0.1001 < float(rate_text(rate)) <= rate + 1e-9


ANSWERS = {
    Verdict.PASS: CheckKind("a").passed("code", "pass"),
    Verdict.REVIEW: CheckKind("b").review("code", "review", ""),
    Verdict.NOT_EVALUATED: IMAGE.not_checked("code", "not_evaluated"),
    Verdict.FAIL: CheckKind("c").failed("code", "fail", ""),
}


@given(st.lists(st.sampled_from(list(Verdict)), min_size=1))
def test_the_worst_check_decides_and_comes_first(verdicts):
    verdict, reasons = decide(ANSWERS[verdict] for verdict in verdicts)
    assert verdict == Verdict.worst(verdicts)
    assert reasons[:1] == (() if verdict == Verdict.PASS else (verdict,))


@pytest.mark.parametrize("checks", [[], [CheckKind("energy").not_checked("not_in_header", "")]])
def test_nothing_checked_is_no_pass(checks):
    assert decide(checks)[0] == "not_evaluated"
    assert decide([*checks, ANSWERS[Verdict.PASS]]) == ("pass", ())


@given(st.text(), st.sampled_from(list(Outcome)))
def test_no_verdict_depends_on_words(text, outcome):
    plain = Check(name="gamma", outcome=outcome, code="code", text="")
    assert decide([plain.model_copy(update={"text": text})])[0] == decide([plain])[0]


@given(st.floats(0.8, 1.2), st.floats(0, 50))
def test_the_limit_on_the_dose_lies_between_three_and_five_percent(ratio, gap_effect_percent):
    check = dose_check((ratio, 1.0), DoseLimit(), gap_effect_percent)
    assert 3 <= check.values["limit_percent"] <= min(5, 3 + gap_effect_percent) + 1e-9
    assert check.is_objection == (abs(100 * (ratio - 1)) > check.values["limit_percent"])


def test_every_cause_has_a_next_step():
    assert set(get_args(FitFindingKind)) - set(NEXT_STEPS) == {"unplanned_dose"}


@pytest.mark.parametrize(("past", "verdict"), [(True, "review"), (False, "pass")])
def test_only_a_finding_past_its_tolerance_counts(past, verdict):
    finding = Finding(kind="leaf_gap", value=0.6, sigma=0.1, unit="mm", text="wide", past_tolerance=past)
    assert decide(finding_checks([finding]))[0] == verdict


@pytest.mark.parametrize(
    ("planned", "stated", "differs"),
    [(200, 198.1, False), (200, 198, True), (200, 202.5, True), (20, 20.9, False), (20, 21.1, True)],
)
def test_mu_must_differ_by_both_a_percent_and_one_mu(planned, stated, differs):
    found = header_objections(make_beam(mu=planned), {"meterset_mu": stated, "meterset_trusted": True})
    assert [check.code for check in found] == ["mu_differ"] * differs


def test_what_a_header_lacks_is_not_checked():
    checks = check_headers(make_beam(mu=120), [[replace(BARE, meterset_mu=286)]], Tolerances())
    assert {(check.name, check.outcome, check.code) for check in checks} == {
        (name, "not_checked", "not_in_header") for name in ("mu", "jaws", "collimator")
    }


@pytest.mark.parametrize("wrong", [{"collimator_deg": 10}, {"jaws_x_mm": (-50, 40)}])
def test_every_exposure_is_checked(wrong):
    assert header_objections(make_beam(), {"collimator_deg": 0, "earlier_settings": (Setting(**wrong),)})


def test_the_mu_of_an_interrupted_beam_are_added():
    first, second = ({"meterset_mu": mu, "meterset_trusted": True} for mu in (60, 40))
    assert not header_objections(make_beam(mu=100), first, second)
    assert header_objections(make_beam(mu=100), first, first)


def test_a_jaw_is_named():
    assert not header_objections(make_beam(), {"jaws_x_mm": (-51.9, 48.1), "jaws_y_mm": (-50, 50)})
    (check,) = header_objections(make_beam(), {"jaws_x_mm": (-50, 50), "jaws_y_mm": (-50, 52.0)})
    assert (check.code, check.values) == ("jaw_differs", {"jaw": "Y2", "planned_mm": 50, "delivered_mm": 52})
    assert "Y2" in check.reason


def test_a_moving_jaw_may_be_anywhere_on_its_way():
    tracking = make_beam(jaws_x=[(-50, 10), (-20, 50)])
    assert not header_objections(tracking, {"jaws_x_mm": (-35, 50)})
    (check,) = header_objections(tracking, {"jaws_x_mm": (-17, 50)})
    assert check.values == {"jaw": "X1", "planned_mm": -20, "delivered_mm": -17}


@pytest.mark.parametrize(
    ("planned", "stated", "differs"),
    [
        (0, 359.5, False),
        (359.8, 0.3, False),
        (0, 358.5, True),
        (30, 330, True),
        (0, 180, True),
        ([350, 370], 5, False),
        ([350, 370], 12, True),
    ],
)
def test_the_collimator_wraps_round(planned, stated, differs):
    assert bool(header_objections(make_beam(collimator=planned), {"collimator_deg": stated})) == differs
