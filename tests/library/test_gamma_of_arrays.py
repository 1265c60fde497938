"""Gamma of two plain arrays never flatters."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epidverify as ev

FIELD = np.pad(np.ones((30, 40)), 10)
HOLED = np.where(np.arange(60) < 25, np.nan, FIELD)


@given(st.integers(0, 99), st.floats(1.04, 3), st.integers(-8, 10), st.floats(0.5, 3), st.floats(0.5, 3))
def test_a_wrong_level_never_passes_in_any_unit(seed, factor, exponent, dy_mm, dx_mm):
    planned = FIELD * np.random.default_rng(seed).uniform(0.8, 1, FIELD.shape)
    unit, spacing_mm = 10.0**exponent, (dy_mm, dx_mm)
    plain = ev.gamma_index(planned, factor * planned, spacing_mm=spacing_mm)
    other = ev.gamma_index(unit * planned, unit * factor * planned, spacing_mm=spacing_mm)
    assert not plain.passed and not other.passed
    assert other.result.dose_ratio == pytest.approx(factor, rel=1e-5)
    np.testing.assert_allclose(other.map.values, plain.map.values, rtol=1e-3, atol=1e-3)


def test_the_spacing_is_that_of_rows_and_then_of_columns():
    moved = np.roll(FIELD, 2, axis=1)
    assert ev.gamma_index(FIELD, moved, spacing_mm=(3, 0.5)).pass_rate_percent == 100
    assert ev.gamma_index(FIELD, moved, spacing_mm=np.array([0.5, 3])).pass_rate_percent < 96


def test_whole_numbers_and_lists_are_arrays_too():
    counts = (1000 * FIELD).astype(np.uint16)
    assert ev.gamma_index(counts, counts.tolist(), spacing_mm=1).passed
    assert ev.gamma_index(counts, counts // 2, spacing_mm=1).verdict == "fail"


@pytest.mark.parametrize("order", [1, -1])
def test_masked_points_count_against_coverage(order):
    found = ev.gamma_index(*[FIELD, np.ma.masked_invalid(HOLED)][::order], spacing_mm=1)
    assert found.result.coverage_percent < 70 and found.map.uncovered.any() and not found.passed
    with pytest.raises(TypeError):
        bool(found)


def test_dose_where_none_was_planned_does_not_pass():
    leaking = FIELD.copy()
    leaking[:4, :4] = 0.5
    assert not ev.gamma_index(FIELD, leaking, spacing_mm=1).passed


@pytest.mark.parametrize(
    ("reference", "evaluated", "spacing_mm", "cause"),
    [
        (FIELD, HOLED, 1, "NaN"),
        (np.where(FIELD, np.inf, 0), FIELD, 1, "infinite"),
        (FIELD, FIELD.T, 1, "shapes"),
        (FIELD[20], FIELD[20], 1, "plane"),
        (FIELD[None], FIELD[None], 1, "plane"),
        ([[1, 2], [1]], FIELD, 1, "differ in length"),
        (FIELD, FIELD, None, "give spacing_mm"),
        (FIELD, FIELD, 0.001, "in mm"),
        *((FIELD, FIELD, bad, "positive") for bad in (0, -1, np.nan, (1, np.inf), True, "1")),
        (FIELD, FIELD, (1, 1, 1), "two"),
        (FIELD, 0 * FIELD, 1, "zero"),
        (1e-16 * FIELD, 2e-16 * FIELD, 1, "another unit"),
        (FIELD, 1e60 * FIELD, 1, "another unit"),
        (ev.Dose(ev.Grid(0, 0, 1, 1, 60, 50), FIELD), FIELD, 1, "no place"),
        (*[ev.Dose(ev.Grid(0, 0, 1, 1, 60, 50), FIELD)] * 2, 1, "leave out"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(reference, evaluated, spacing_mm, cause):
    with pytest.raises(ev.EpidVerifyError, match=cause):
        ev.gamma_index(reference, evaluated, spacing_mm=spacing_mm)


@pytest.mark.parametrize("evaluated", [FIELD > 0, FIELD + 0j, None])
def test_only_real_numbers_are_a_dose(evaluated):
    with pytest.raises(TypeError):
        ev.gamma_index(FIELD, evaluated, spacing_mm=1)
