from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares

from epidverify.learn.mlp.levenberg import descend
from epidverify.learn.mlp.problem import WEIGHTS, DetectorProblem, first_weights, network_of


def random_problem(seed, detectors=30, cells=4, noise=0.01):
    """Readings that some network gives, with noise, and that network's weights."""
    random = np.random.default_rng(seed)
    inputs = random.uniform(-1, 1, (9, 1, detectors)) + random.normal(0, 0.1, (9, cells, detectors))
    gains, weights = random.uniform(0.1, 1, (cells, detectors)) / cells, random.normal(0, 0.6, WEIGHTS)
    exact = DetectorProblem(inputs, gains, np.zeros(detectors)).errors(weights)
    return DetectorProblem(inputs, gains, exact + random.normal(0, noise, detectors)), weights


@dataclass
class Rosenbrock:
    def residuals(self, p):
        return np.array([10 * (p[1] - p[0] ** 2), 1 - p[0]])

    def jacobian(self, p):
        return np.array([[-20 * p[0], 10], [-1, 0]])


def test_the_network_is_nine_by_four_by_one():
    network = network_of(np.arange(45.0))
    assert (WEIGHTS, network.hidden.shape, network.output.shape) == (45, (4, 9), (4,))


@given(st.integers(0, 1000))
def test_a_detector_reads_the_mean_of_its_cells(seed):
    problem, weights = random_problem(seed, detectors=5)
    network = network_of(weights)
    for detector, error in enumerate(problem.errors(weights)):
        read = 0.0
        for gain, inputs in zip(problem.gains[:, detector], problem.inputs[..., detector].T, strict=True):
            nodes = [np.tanh(network.hidden[node] @ inputs + network.hidden_bias[node]) for node in range(4)]
            read += gain * (network.output @ nodes + network.output_bias[0])
        assert error == pytest.approx(read - problem.wanted[detector], abs=1e-12)


@given(st.integers(0, 1000), st.sampled_from([1, 9]))
def test_the_jacobian_matches_finite_differences(seed, cells):
    problem, weights = random_problem(seed, cells=cells)
    steps = 1e-5 * np.eye(WEIGHTS)
    differences = [(problem.residuals(weights + h) - problem.residuals(weights - h)) / 2e-5 for h in steps]
    np.testing.assert_allclose(problem.jacobian(weights), np.transpose(differences), atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_the_fit_matches_scipys(seed):
    problem, truth = random_problem(seed, detectors=400, noise=0.003)
    start = truth + np.random.default_rng(seed).normal(0, 0.15, WEIGHTS)
    *_, ours = descend(problem, start, 1e-12)
    # With its own finite differences, so that it shares nothing but the residuals.
    theirs = least_squares(problem.residuals, start, method="lm", ftol=1e-13, xtol=1e-13)
    assert ours.cost < 0.01 * np.sum(problem.residuals(start) ** 2)
    assert ours.cost == pytest.approx(2 * theirs.cost, rel=1e-7)
    np.testing.assert_allclose(ours.parameters, theirs.x, atol=2e-3)


def test_it_finds_the_end_of_rosenbrocks_valley_and_stops_there():
    steps = list(islice(descend(Rosenbrock(), np.array([-1.2, 1.0]), 0.0), 200))
    assert len(steps) < 200
    np.testing.assert_allclose(steps[-1].parameters, 1, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_it_stops_at_the_first_epoch_that_gains_less_than_a_thousandth(seed):
    problem, _ = random_problem(seed, detectors=300)
    costs = [step.cost for step in descend(problem, first_weights(np.random.default_rng(seed)), 1e-3)]
    *earlier, last = (1 - after / before for before, after in pairwise(costs))
    assert min(earlier) >= 1e-3 > last > 0
