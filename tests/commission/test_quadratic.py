from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from epidverify.commission.images import quadratic


@settings(max_examples=100)
@given(seed=st.integers(0, 2**32), size=st.integers(1, 30), rounds=st.sampled_from([1, 20]))
def test_a_bounded_solution_is_that_of_bounded_least_squares(seed, size, rounds):
    random = np.random.default_rng(seed)
    design, wanted = random.normal(size=(size + 2, size)), random.normal(0, 3, size + 2)
    low, high = -random.choice([0, 0.3, np.inf], size), random.choice([0.1, 1, np.inf], size)
    with mock.patch.object(quadratic, "_MOST_ROUNDS", rounds):
        found = quadratic.bounded_solution(design.T @ design, wanted @ design, low, high)
    assert found == pytest.approx(optimize.lsq_linear(design, wanted, (low, high), "bvls").x, abs=1e-6)
