"""The fast routines of cleaning, each against a slow and obvious twin."""

from itertools import product

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epidverify.convert import bands
from epidverify.convert.bad_pixels import _repair_single_pixels, robust_peak
from epidverify.convert.cleaning import _within_flood_field
from epidverify.core.grid import Grid
from epidverify.core.planes import Signal

seeds = st.integers(0, 2**32)


def covariance_terms(bins, column_mm, logarithms):
    first = 4 * (np.arange(bins) - bins // 2)
    terms = [np.equal.outer(first // width, first // width) for width in (128, 64)] + [np.eye(bins)]
    terms += [np.exp(-0.5 * (column_mm * (first[:, None] - first) / mm) ** 2) for mm in (1.5, 8, 40)]
    return np.exp(logarithms)[:, None, None] * np.array(terms)


@given(seed=seeds)
def test_the_bands_are_those_of_the_whole_covariance(seed):
    random = np.random.default_rng(seed)
    profile, logarithms = random.normal(size=78), random.uniform(-12, 3, 6)
    terms = covariance_terms(len(profile), 0.3, logarithms)
    inverse = np.linalg.inv(terms.sum(axis=0))
    pull = inverse @ profile
    deviance, slopes, found = bands._Process(profile, 0.3).explain(logarithms)
    assert deviance == pytest.approx(profile @ pull - np.linalg.slogdet(inverse)[1], rel=1e-6)
    expected = [np.sum(term * (inverse - np.outer(pull, pull))) for term in terms]
    assert slopes == pytest.approx(expected, abs=1e-5 * np.abs(expected).max())
    assert found == pytest.approx(terms[:2].sum(axis=0) @ pull, abs=1e-4)


@settings(max_examples=6)
@given(seed=seeds, half=st.integers(32, 160), column_mm=st.floats(0.1, 1.5), noise=st.floats(0, 1))
@example(seed=0, half=160, column_mm=0.1, noise=0)
def test_the_bands_are_sound_at_every_corner_of_the_bounds(seed, half, column_mm, noise):
    profile = np.sin(np.arange(2 * half) / 30) + np.random.default_rng(seed).normal(0, noise, 2 * half)
    process = bands._Process(profile, column_mm)
    for corner in map(np.array, product(bands._LOG_VARIANCE_BOUNDS, repeat=6)):
        terms = covariance_terms(len(profile), column_mm, corner)
        pull = np.linalg.solve(terms.sum(axis=0), profile)
        deviance, slopes, found = process.explain(corner)
        expected = profile @ pull + np.linalg.slogdet(terms.sum(axis=0))[1]
        assert deviance == pytest.approx(expected, rel=1e-4, abs=0.01)
        assert found == pytest.approx(terms[:2].sum(axis=0) @ pull, abs=1e-4 * max(1, np.abs(found).max()))
        assert np.isfinite(slopes).all()


@pytest.mark.parametrize("columns", [256, 257, 259, 262, 385])
def test_a_band_is_found_on_a_panel_of_any_width(columns):
    steps = 0.01 * ((np.arange(columns) - columns // 2) // 64 == -1)
    values = steps + np.random.default_rng(0).normal(0, 0.001, (60, columns))
    found = bands.band_offsets(Signal(Grid(0, 0, 0.4, 0.4, columns, 60), values), 1.0)
    assert found == pytest.approx(steps - steps.mean(), abs=5e-4)


@given(seed=seeds, rows=st.integers(1, 12), columns=st.integers(1, 40), share=st.floats(0, 1))
def test_the_peak_and_the_quantiles(seed, rows, columns, share):
    values = np.random.default_rng(seed).normal(1, 1, (rows, columns)).astype(np.float32)
    patches = values[: rows // 3 * 3, : columns // 3 * 3].reshape(rows // 3, 3, columns // 3, 3)
    assert robust_peak(values) == patches.min(axis=(1, 3)).max(initial=0)
    assert bands._quantile_of_rows(values, share) == pytest.approx(np.quantile(values, share, 1), abs=1e-5)


@given(seed=seeds, noise=st.floats(0.01, 0.6))
def test_screening_for_suspects_misses_no_bad_pixel(seed, noise):
    padded = np.random.default_rng(seed).normal(0.5, noise, (16, 30)).astype(np.float32)
    repaired, expected = padded[3:-3, 3:-3].copy(), padded[3:-3, 3:-3].copy()
    _repair_single_pixels(padded, 1.0, repaired)
    for (row, column), value in np.ndenumerate(padded[3:-3, 3:-3]):
        around = padded[row : row + 7, column : column + 7]
        ring, near = around[[3, 3, 0, 6], [0, 6, 3, 3]], around[2:5, 2:5]
        margin = 0.02 + 0.1 * abs(value)
        if value < 0.2 * ring.min() and ring.min() > 0.05:
            expected[row, column] = ring.mean()
        elif max((near < value - margin).sum(), (near > value + margin).sum()) >= 7:
            expected[row, column] = np.median(near)
    assert repaired == pytest.approx(expected, abs=1e-6)


def test_pixels_beyond_the_flood_field_take_their_rows_last_lit_value():
    grid = Grid(-210, -205, 7, 5, 61, 83)
    kept = _within_flood_field(Signal(grid, np.broadcast_to(grid.x_mm, grid.shape)))
    x_mm, reach_mm = kept.grid.x_mm, np.sqrt(238**2 - kept.grid.y_mm[:, None] ** 2)
    assert (x_mm[[0, -1]], kept.grid.y_mm[[0, -1]]) == (
        pytest.approx([-189, 189]),
        pytest.approx([-190, 190]),
    )
    assert kept.values == pytest.approx(7 * np.rint(np.clip(x_mm, -reach_mm, reach_mm) / 7))
    assert np.array_equal(kept.masked, kept.values != x_mm)
