"""Real planning systems' doses. benchmarks/patients.py gives the figures of all five."""

import pytest
from clinic import check_of

import epidverify


def test_the_breast_agrees_with_its_planning_system_once_its_lung_has_a_density(real_data):
    body = epidverify.BodyOptions(densities={"Lt Lung": 0.25})
    found = epidverify.recalculate_plan(real_data / "patients" / "breast", body=body)
    assert found.passed and found.result.patient.pass_rate_percent >= 98
    assert found.result.patient.dose_ratio == pytest.approx(1, abs=0.06)


def test_pinnacles_fraction_is_recognised_as_the_whole_course(real_data):
    check = check_of(
        epidverify.recalculate_plan(real_data / "patients" / "lung-pinnacle").result, "planning_dose"
    )
    assert check.code == "no_body" and "tagged FRACTION, but has the level of all 10 fractions" in check.text
