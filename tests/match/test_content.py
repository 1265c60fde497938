import numpy as np
import pytest
from dicom_builders import l_shape
from scipy.ndimage import gaussian_filter

from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.match import combine
from epidverify.match.content import similarity

GRID = Grid.centred(110, 1)
L = Dose(GRID, gaussian_filter(l_shape(GRID.x_mm, GRID.y_mm[:, None]), 2))


@pytest.mark.parametrize("offset_mm", [(0, 0), (3, 0), (-1.1, 2.6)])
def test_a_panel_offset_hardly_counts(offset_mm):
    assert similarity(L, L.shifted(*offset_mm)) > 0.95


def test_mirrors_and_large_shifts_count():
    assert similarity(L, Dose(GRID, L.gy[::-1])) < 0.1
    assert similarity(L, L.shifted(10, 0)) < 0.65
    assert similarity(L, Dose(GRID, 0 * L.gy)) == 0


def test_amplitude_counts_only_when_absolute():
    weak = Dose(GRID, 0.9 * L.gy)
    assert similarity(L, weak) == pytest.approx(0.9, abs=0.005)
    assert similarity(L, weak, absolute=False) == pytest.approx(1, abs=0.001)


def test_only_what_was_measured_is_compared():
    masked = np.broadcast_to(GRID.y_mm[:, None] > 60, GRID.shape)
    assert similarity(L, Dose(GRID, np.where(masked, 9, L.gy), masked)) > 0.97


def ramp(x0_mm, y0_mm, scale=1.0, masked=None):
    grid = Grid(x0_mm, y0_mm, 1, 1, 100, 80)
    return Dose(grid, scale * (500 + grid.x_mm + 2 * grid.y_mm[:, None]), masked)


def test_parts_add_without_overflow_and_are_known_where_all_are():
    masked = np.zeros((80, 100), bool)
    masked[10, 20] = True
    total = combine([ramp(0.2, 0, 100, masked), ramp(0, 0, 200)], "add")
    assert np.argwhere(total.masked).tolist() == [[10, 20], [10, 21]]
    np.testing.assert_allclose(total.gy[20:, 1:], ramp(0, 0, 300).gy[20:, 1:], rtol=1e-5)


def test_positions_join_in_place_and_the_gaps_are_masked():
    joined = combine([ramp(-60, -30), ramp(0, 0)], "join")
    assert joined.grid == Grid(-60, -30, 1, 1, 160, 110)
    assert joined.masked.sum() == 2 * 60 * 30
    expected = 500 + joined.grid.x_mm + 2 * joined.grid.y_mm[:, None]
    np.testing.assert_allclose(joined.gy[~joined.masked], expected[~joined.masked], rtol=1e-6)


def test_an_overlap_shows_the_latest_and_no_average():
    joined = combine([ramp(-20, 0), ramp(0, 0, 1.04)], "join")
    assert joined.gy[40, 60] == pytest.approx(1.04 * (500 + 40 + 80))
