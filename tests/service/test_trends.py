"""Process limits, drift, and which deliveries are points."""

import csv
import random
from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from service.harness import SQUARE

from epidverify.clinic.store.tables import Case, Series, TrendPoint
from epidverify.clinic.trends.control_chart import MEASURES, limits_from, limits_of, warnings_for
from epidverify.verify import beam

PASS_RATE, _, RATIO, _, _ = MEASURES


def test_the_worked_example():
    limits = limits_from(PASS_RATE, mean=97, sigma=2, moving_range=1.5)
    assert limits.tolerance == (pytest.approx(93.01), None)
    assert limits.action == (pytest.approx(89.18, abs=0.005), None)


@given(st.lists(st.floats(0.9, 1.1), min_size=20, max_size=20))
def test_limits_follow_the_formulas(values):
    mean, reach = np.mean(values), max(2.66 * np.abs(np.diff(values)).mean(), 0.001)
    half = max(3 * np.sqrt(np.var(values, ddof=1) + (mean - 1) ** 2), 0.001)
    limits = limits_of(RATIO, values)
    assert (*limits.tolerance, *limits.action) == pytest.approx(
        (mean - reach, mean + reach, 1 - half, 1 + half)
    )
    assert limits_of(RATIO, values[1:]) is None


def test_drift_is_flagged_and_noise_seldom_is():
    chance = random.Random(0)

    def share_flagged(shift):
        flagged = 0
        for _ in range(200):
            limits = limits_of(RATIO, [chance.gauss(1, 0.005) for _ in range(20)])
            later = [chance.gauss(1 + shift, 0.005) for _ in range(8)]
            flagged += any("drift" in warning for warning in warnings_for(RATIO, limits, later))
        return flagged / 200

    assert share_flagged(0) < 0.02
    assert min(share_flagged(0.015), share_flagged(-0.015)) > 0.95


@pytest.mark.parametrize(("latest", "alarms"), [(99.998, False), (99.91, False), (99.8, True)])
def test_no_alarm_lies_within_a_measures_resolution(latest, alarms):
    limits = limits_of(PASS_RATE, [100.0] * 20)
    assert bool(warnings_for(PASS_RATE, limits, [latest] * 8)) == alarms


def test_the_baseline_stays_put_until_a_later_start_is_stored(desk):
    with desk.store.writing() as session:
        session.add(Series(machine="one", quality="6x", criteria="3/2", simulated=True))
        session.add_all(Case(plan_uid=str(day), patient_key="", status="pass") for day in range(40))
        session.flush()
        for day in range(40):
            ratio, when = 1 + 0.002 * (-1) ** day + 0.01 * (day >= 20), datetime(2025, 1, 1) + timedelta(day)
            point = {"beam": 1, "image_sha256": "", "verdict": "pass", "dose_ratio": ratio}
            session.add(TrendPoint(series_id=1, case_id=day + 1, delivered_at=when, **point))
    chart = desk.get("trends/1")["charts"][2]
    assert len(chart["values"]) == 40 and chart["limits"]["mean"] == pytest.approx(1)
    assert "Drift: the last 8 deliveries are all above" in desk.client.get("/trends?since=").text
    glance = desk.get("trends/1", since="2025-01-21")["charts"][2]
    desk.do("trends/1/baseline", start="2025-01-21")
    trend = desk.get("trends/1")
    assert trend["baseline"] == ["2025-01-21T00:00:00", "2025-02-09T00:00:00"] and len(trend["times"]) == 40
    assert glance["limits"] == trend["charts"][2]["limits"] and glance["limits"]["mean"] == pytest.approx(
        1.01
    )
    assert not trend["charts"][2]["warnings"] and desk.get("trends")[0]["baseline_from"] == "2025-01-21"


def test_a_repeat_on_the_same_day_is_a_point_of_its_own(desk, linac, failed, tmp_path):
    desk.upload(linac.deliver(tmp_path / "again.dcm", failed, SQUARE))
    desk.work()
    trend, beams = desk.get("trends/1"), [desk.result(version).beams[0] for version in (1, 2)]
    assert trend["versions"] == [1, 2] and trend["times"] == [b.images[0].taken_at.isoformat() for b in beams]
    assert trend["charts"][0]["values"] == [each.pass_rate_percent for each in beams]
    rows = list(csv.DictReader(desk.client.get("/api/trends/1/beams.csv").text.splitlines()))
    assert [row["verdict"] for row in rows] == ["fail", "pass"] and rows[0]["delivered_at"] < rows[1][
        "delivered_at"
    ]


@pytest.mark.parametrize("seed", range(4))
def test_trends_depend_only_on_which_deliveries_count(desk, linac, tmp_path, monkeypatch, seed):
    """Files come, are set aside and count again at random, with an analysis now and then."""
    checked, check = {}, beam.check_with_logs

    def check_once(plan, its_beam, delivery, config):
        if (key := delivery.images[-1].acquisition.uid) not in checked:
            checked[key] = check(plan, its_beam, delivery, config)
        return checked[key]

    monkeypatch.setattr(beam, "check_with_logs", check_once)
    plan, chance = linac.plan(tmp_path, [SQUARE]), random.Random(seed)
    ratios = dict(zip("abc", chance.sample([1.15, 1.0, 0.99], 3), strict=True))
    for name, ratio in ratios.items():
        linac.deliver(tmp_path / name, plan, SQUARE, lambda values, _, ratio=ratio: values * ratio)
    # A later image that cannot be read leaves the plan without a verdict.
    cut = linac.deliver(tmp_path / "cut", plan, SQUARE)
    cut.write_bytes(cut.read_bytes()[:-41])
    numbers, counts = {}, set()
    for step in range(12):
        name = chance.choice([*ratios, "cut", "plan.dcm"]) if step or seed % 2 else "plan.dcm"
        if name not in numbers:
            (numbers[name],) = desk.upload(tmp_path / name)
        else:
            desk.post(
                f"files/{numbers[name]}/{'aside' if name in counts else 'reset'}", reason="why"
            ).raise_for_status()
        counts ^= {name}
        if chance.random() < 0.5 or step == 11:
            desk.work()
            shown = desk.get("trends/1")["charts"][2]["values"] if desk.get("trends") else []
            expected = [ratio for name, ratio in ratios.items() if {name, "plan.dcm"} <= counts]
            assert shown == pytest.approx(expected, abs=0.003), (step, counts)
