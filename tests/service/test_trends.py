"""Process limits, drift, and setting up machines."""

import random
from datetime import date, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from service.harness import SQUARE, Desk

from epidverify.clinic.store.tables import Case, Series, TrendPoint
from epidverify.clinic.trends.control_chart import MEASURES, limits_from, limits_of, warnings_for

PASS_RATE, _, RATIO, _, _ = MEASURES


def test_the_worked_example():
    limits = limits_from(PASS_RATE, mean=97, sigma=2, moving_range=1.5)
    assert limits.tolerance == (pytest.approx(93.01), None)
    assert limits.action == (pytest.approx(89.18, abs=0.005), None)


@given(st.lists(st.floats(0.9, 1.1), min_size=20, max_size=20))
def test_limits_follow_the_formulas(values):
    mean, reach = np.mean(values), 2.66 * np.abs(np.diff(values)).mean()
    half = 3 * np.sqrt(np.var(values, ddof=1) + (mean - 1) ** 2)
    limits = limits_of(RATIO, values)
    assert (*limits.tolerance, *limits.action) == pytest.approx(
        (mean - reach, mean + reach, 1 - half, 1 + half)
    )
    assert limits_of(RATIO, values[1:]) is None


def test_drift_is_flagged_and_noise_seldom_is():
    chance = random.Random(0)

    def share_flagged(shift):
        flagged = 0
        for _ in range(400):
            limits = limits_of(RATIO, [chance.gauss(1, 0.005) for _ in range(20)])
            later = [chance.gauss(1 + shift, 0.005) for _ in range(8)]
            flagged += any("drift" in warning for warning in warnings_for(RATIO, limits, later))
        return flagged / 400

    assert share_flagged(0) < 0.02
    assert min(share_flagged(0.015), share_flagged(-0.015)) > 0.95


def test_the_baseline_stays_put_until_a_later_start_is_chosen(desk):
    with desk.store.writing() as session:
        session.add(Series(machine="one", quality="6x", criteria="3/2", simulated=True))
        session.add_all(Case(plan_uid=str(day), patient_key="") for day in range(40))
        session.flush()
        for day in range(40):
            for beam, spread in ((1, 0.01), (2, -0.01)):
                ratio = 1 + 0.002 * (-1) ** day + 0.01 * (day >= 20) + spread
                when = datetime(2025, 1, 1) + timedelta(day)
                point = {"beam": beam, "image_sha256": "", "verdict": "pass", "dose_ratio": ratio}
                session.add(TrendPoint(series_id=1, case_id=day + 1, delivered_at=when, **point))
    chart = desk.get("trends/1")["charts"][2]
    assert len(chart["values"]) == 40 and chart["limits"]["mean"] == pytest.approx(1)
    assert "Drift: the last 8 plans are all above" in desk.client.get("/trends?since=").text
    renewed = desk.get("trends/1", since=str(date(2025, 1, 21)))["charts"][2]
    assert renewed["limits"]["mean"] == pytest.approx(1.01) and not renewed["warnings"]
    assert len(desk.client.get("/api/trends/1/beams.csv").text.splitlines()) == 81


def test_a_plan_is_verified_once_its_machine_is_added(linac, tmp_path, no_figures):
    desk = Desk(tmp_path / "data")
    linac.case(tmp_path / "in", [SQUARE])

    def add(key, settings=(linac.folder / "machine.toml").read_bytes()):  # noqa: B008
        return desk.client.post("/api/machines", data={"machine": key}, files={"file": settings}).status_code

    with desk.store:
        desk.upload(tmp_path / "in")
        desk.work()
        assert [add("../up"), add("NUL"), add("one", b"name = 1"), add("one"), add("two")] == [
            400,
            400,
            400,
            200,
            409,
        ]
        desk.work()
        assert desk.state() == ("pass", None, 1)


def test_commissioning_from_uploaded_files(desk, linac, tmp_path):
    def commission(files):
        answer = desk.client.post(
            "/api/commissionings", data={"machine": "new", "reference_gy": ""}, files=files
        )
        desk.work()
        return desk.get(f"jobs/{answer.raise_for_status().json()['job']}")

    failed = commission([("files", ("../notes.txt", b"nothing"))])
    assert failed["status"] == "failed" and "no portal image" in failed["outcome"]["notes"][0]
    linac.case(tmp_path / "in", [SQUARE])
    done = commission([("files", (file.name, file.read_bytes())) for file in (tmp_path / "in").iterdir()])
    assert done["status"] == "done", done
    report = desk.client.get("/api/machines/new/reports/commissioning-6x.html").raise_for_status()
    assert "sandbox" in report.headers["content-security-policy"]
    assert "commissioning-6x.html" in desk.client.get("/machines/new").text


def test_criteria_cannot_be_set_so_that_they_are_lost(desk):
    boss = desk.account("boss", "administrator")
    fractions = {"pass_percent": 0.95, "fail_below_percent": 0.9}
    assert "as in 95" in boss.post("/api/machines/one/criteria", json=fractions).json()["error"]
    assert not desk.get("machines")[0]["problem"]
    # A commissioning ends by saving the criteria that it read at its start.
    desk.client.post("/api/commissionings", data={"machine": "one"}, files={"files": b"x"}).raise_for_status()
    assert boss.post("/api/machines/one/criteria", json={"pass_percent": 97}).status_code == 409
    desk.work()
    assert boss.post("/api/machines/one/criteria", json={"pass_percent": 97}).status_code == 204


def test_a_delivery_leaves_the_trend_only_while_its_image_does_not_count(desk, approved):
    (file,) = [file["id"] for file in desk.get("plans/1")["files"] if file["kind"] == "image"]
    desk.do(f"files/{file}/aside", reason="not meant")
    assert desk.get("trends/1")["plans"] == []
    desk.do(f"files/{file}/reset")
    assert desk.get("trends/1")["plans"] == [1]
