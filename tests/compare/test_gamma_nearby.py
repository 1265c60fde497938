from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epidverify.compare import gamma_search
from epidverify.compare.gamma import gamma
from epidverify.core.criteria import GammaCriteria
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    local=st.booleans(),
    aligned=st.booleans(),
    roughness=st.sampled_from([0.01, 0.1, 1.0]),
    scale=st.sampled_from([1, 1.03, 1.2]),
    stretch=st.sampled_from([1, 1, 1.00004, 0.998, 0.985, 1.015]),
    cap=st.sampled_from([1.5, np.inf]),
)
def test_equals_the_quadtree(seed, local, aligned, roughness, scale, stretch, cap):
    """The quadtree is itself held to brute force, on grids too small for the nearby search."""
    random = np.random.default_rng(seed)
    spacing = random.uniform(0.3, 1.5, 2)

    def random_dose(origin, spacing, factor):
        grid = Grid(*origin, *spacing, *random.integers(60, 90, 2))
        smooth = 1.1 + np.sin(grid.x_mm / 5) * np.cos(grid.y_mm / 7)[:, None]
        gy = factor * smooth * (1 - roughness * random.random(grid.shape))
        return Dose(grid, gy, random.random(grid.shape) < 0.0004)

    cells = random.integers(-12, 12, 2) + (0 if aligned else random.random(2))
    doses = random_dose(spacing * cells, spacing * stretch, 1), random_dose((0, 0), spacing, scale)
    criteria = GammaCriteria(dose_percent=random.uniform(1, 5), distance_mm=random.uniform(1, 3), local=local)
    with mock.patch.object(gamma_search, "nearby_cells", return_value=None):
        expected = gamma(*doses, criteria, cap=cap).values
    np.testing.assert_allclose(gamma(*doses, criteria, cap=cap).values, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stretch", [1, 1.00004])
def test_a_good_beam_needs_no_quadtree(stretch):
    grid = Grid.centred(40, 0.5)
    gy = np.exp(-(grid.x_mm**2 + grid.y_mm[:, None] ** 2) / 200)
    with mock.patch.object(gamma_search, "_quadtree", side_effect=AssertionError):
        assert (
            0.1
            < np.nanmax(gamma(Dose(grid, gy), Dose(grid.scaled(stretch), 1.01 * gy), GammaCriteria()).values)
            < 0.34
        )
