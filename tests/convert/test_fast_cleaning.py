"""The fast routines of cleaning, each against a slow and obvious twin."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from epidverify.convert import bands, toeplitz
from epidverify.convert.bad_pixels import _repair_single_pixels, robust_peak
from epidverify.convert.cleaning import _within_flood_field
from epidverify.core.grid import Grid
from epidverify.core.planes import Signal

seeds = st.integers(0, 2**32)


@given(size=st.integers(1, 40), length=st.floats(0.3, 20), noise=st.floats(1e-4, 10))
def test_a_toeplitz_inverse_is_the_general_one(size, length, noise):
    column = np.exp(-((np.arange(size) / length) ** 2)) + noise * (np.arange(size) == 0)
    matrix, inverse = linalg.toeplitz(column), np.empty((size, size))
    assert toeplitz.invert(column, inverse) == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-7)
    assert inverse @ matrix == pytest.approx(np.eye(size), abs=1e-6)


@given(seed=seeds)
def test_the_bands_are_those_of_the_whole_covariance(seed):
    random = np.random.default_rng(seed)
    first, logarithms = 4 * np.arange(-37, 40), random.uniform(-12, 3, 6)
    profile = random.normal(size=len(first))
    terms = [np.equal.outer(first // width, first // width) for width in (128, 64)] + [np.eye(len(first))]
    terms += [np.exp(-0.5 * (0.3 * (first[:, None] - first) / mm) ** 2) for mm in (1.5, 8, 40)]
    terms = np.exp(logarithms)[:, None, None] * np.array(terms)
    inverse = np.linalg.inv(terms.sum(axis=0))
    pull = inverse @ profile
    unlikeliness, slopes, found = bands._Process(first, 0.3, profile).explain(logarithms)
    assert unlikeliness == pytest.approx(profile @ pull - np.linalg.slogdet(inverse)[1], rel=1e-6)
    expected = [np.sum(term * (inverse - np.outer(pull, pull))) for term in terms]
    assert slopes == pytest.approx(expected, abs=1e-5 * np.abs(expected).max())
    assert found == pytest.approx(terms[:2].sum(axis=0) @ pull, abs=1e-4)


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
