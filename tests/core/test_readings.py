import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.core.readings import Readings


@given(st.integers(1, 12), st.integers(1, 4), st.integers(0, 99))
def test_a_detector_reads_the_mean_over_its_square(pitch, half, seed):
    grid = Grid(-29.5, -24.5, 1, 1, 60, 50)
    values = np.random.default_rng(seed).random(grid.shape).astype(np.float32)
    points = Grid(-14, -3, pitch, pitch, 4, 3)
    readings = Readings(Dose(points, np.zeros(points.shape)), 2.0 * half)
    read, within = readings.read(values, grid), readings.within(grid)
    for (row, column), inside in np.ndenumerate(within):
        under = values[np.abs(grid.y_mm - points.y_mm[row]) < half][
            :, np.abs(grid.x_mm - points.x_mm[column]) < half
        ]
        assert inside == (under.size == 4 * half**2)
        if inside:
            assert read[row, column] == pytest.approx(under.mean(), abs=1e-5)
