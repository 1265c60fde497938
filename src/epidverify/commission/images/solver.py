"""Robust Gauss-Newton over all of a quality's images at once."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize

from epidverify.commission.images.forward import OWN, Expected, jacobian, own_covariance
from epidverify.commission.images.observation import Observation
from epidverify.commission.images.parameters import Models, Parameter
from epidverify.commission.images.priors import prior_covariance
from epidverify.core.arrays import Floats
from epidverify.core.progress import Progress

_ROUNDS = 12
_FIRST_DAMPING = 10.0
# The derivatives cost most of the time and change little once the fit is near, so these rounds redo them.
_ROUNDS_WITH_NEW_DERIVATIVES = (0, 3, 7)
# Residuals beyond this many times an image's noise lose their pull.
_OUTLYING = 2.0
_LEAST_NOISE = 0.002


@dataclass(frozen=True, eq=False)
class Solution:
    """`own` has a row of OWN for each image. `narrowing` is each parameter's sigma over its prior's."""

    models: Models
    own: Floats
    narrowing: Floats


def solve(
    observations: Sequence[Observation],
    parameters: list[Parameter],
    prior: Models,
    progress: Progress,
    task: str,
) -> Solution:
    shared, paths = len(parameters), [parameter.path for parameter in parameters]
    own_count = len(observations) * len(OWN)
    covariance = linalg.block_diag(prior_covariance(parameters), own_covariance(observations))
    # The unknowns are counted in prior sigmas, which keeps the normal equations well conditioned.
    scale = np.sqrt(np.diag(covariance))
    precision = np.linalg.inv(covariance / np.outer(scale, scale))
    centre = np.concatenate([[prior.value(path) for path in paths], np.zeros(own_count)])
    unbounded = np.full(own_count, np.inf)
    low = (np.concatenate([[parameter.low for parameter in parameters], -unbounded]) - centre) / scale
    high = (np.concatenate([[parameter.high for parameter in parameters], unbounded]) - centre) / scale
    own_places = shared + np.arange(own_count).reshape(-1, len(OWN))
    places = [np.concatenate([np.arange(shared), own]) for own in own_places]

    with ThreadPoolExecutor(2) as pool:

        def evaluated(unknowns: Floats) -> list[Expected]:
            values = centre + scale * unknowns
            models = prior.with_values(zip(paths, values[:shared], strict=True))
            own = values[shared:].reshape(-1, len(OWN))
            return list(pool.map(Expected.of, observations, [models] * len(observations), own))

        def cost(unknowns: Floats, expected: list[Expected], noises: list[float]) -> float:
            return sum(map(_cost, expected, noises)) + float(unknowns @ precision @ unknowns)

        unknowns = np.clip(np.zeros(len(centre)), low, high)
        expected = evaluated(unknowns)
        damping = _FIRST_DAMPING
        for round_ in range(_ROUNDS):
            progress(task, round_, _ROUNDS)
            if round_ in _ROUNDS_WITH_NEW_DERIVATIVES:
                derivatives = list(pool.map(jacobian, expected, [parameters] * len(expected)))
                for rows, place in zip(derivatives, places, strict=True):
                    rows *= scale[place, None]
            normal, gradient = precision.copy(), -precision @ unknowns
            noises = [_noise(each) for each in expected]
            for each, noise, rows, place in zip(expected, noises, derivatives, places, strict=True):
                residual, weights = _residual_and_weights(each, noise)
                weighted = rows * weights
                normal[np.ix_(place, place)] += weighted @ weighted.T
                gradient[place] += weighted @ (residual * weights)
            step = _bounded_step(normal + damping * precision, gradient, low - unknowns, high - unknowns)
            trial = evaluated(unknowns + step)
            for before, after, rows, place in zip(expected, trial, derivatives, places, strict=True):
                _broyden_update(rows, step[place], after.values - before.values)
            if cost(unknowns + step, trial, noises) < cost(unknowns, expected, noises):
                unknowns, expected, damping = unknowns + step, trial, damping / 3
            else:
                damping = 4 * max(damping, 1)
    narrowing = np.sqrt(np.diag(np.linalg.inv(normal)))[:shared]
    own = np.array([each.own for each in expected])
    return Solution(expected[0].models, own, narrowing)


def _residual_and_weights(expected: Expected, noise: float) -> tuple[Floats, Floats]:
    observation = expected.observation
    residual = observation.measured - expected.values
    sigma = noise * observation.peak
    return residual, observation.weights / sigma / (1 + (residual / (_OUTLYING * sigma)) ** 2) ** 0.25


def _noise(expected: Expected) -> float:
    """How closely the model follows an image, as a share of its peak. Each image is weighted by this."""
    observation = expected.observation
    residual = np.abs(observation.measured - expected.values) / observation.peak
    return math.hypot(_LEAST_NOISE, 1.25 * float(np.average(residual, weights=observation.weights**2)))


def _cost(expected: Expected, noise: float) -> float:
    """Quadratic for small residuals and linear for large ones."""
    observation = expected.observation
    outlying = (observation.measured - expected.values).astype(float) / (_OUTLYING * noise * observation.peak)
    return float(np.sum((observation.weights * _OUTLYING) ** 2 * 2 * (np.sqrt(1 + outlying**2) - 1)))


def _broyden_update(rows: Floats, step: Floats, change: Floats) -> None:
    """Correct the derivatives by what a step really did."""
    step = step.astype(np.float32)
    if step.any():
        rows += np.outer(step / (step @ step), change - step @ rows)


def _bounded_step(normal: Floats, gradient: Floats, low: Floats, high: Floats) -> Floats:
    root = linalg.cholesky(normal)
    target = linalg.solve_triangular(root, gradient, trans="T")
    return np.asarray(optimize.lsq_linear(root, target, (low, high), method="bvls").x)
