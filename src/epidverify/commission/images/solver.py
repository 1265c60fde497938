"""Robust Gauss-Newton over all of a quality's images at once."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize

from epidverify.commission.images.forward import OWN, Expected, jacobians, own_covariance
from epidverify.commission.images.observation import Observation
from epidverify.commission.images.parameters import GAIN, Models, Parameter
from epidverify.commission.images.priors import prior_covariance
from epidverify.core.arrays import Floats
from epidverify.core.progress import Progress
from epidverify.core.threads import thread_pool

_ROUNDS = 12
_FIRST_DAMPING = 10.0
# The derivatives cost most of the time and change little once the fit is near, so these rounds redo them.
_ROUNDS_WITH_NEW_DERIVATIVES = (0, 3, 7)
# Residuals beyond this many times an image's noise lose their pull.
_OUTLYING = 2.0
_LEAST_NOISE = 0.002


@dataclass(frozen=True, eq=False)
class Solution:
    """`own` has a row of OWN for each image. `narrowing` is each parameter's sigma over its prior's.

    `without` gives the models that the other images alone would have led to, by one linear step.
    """

    models: Models
    own: Floats
    narrowing: Floats
    without: Callable[[Collection[int]], Models]


class _Unknowns:
    """The shared parameters and then each image's own, counted in prior sigmas from the prior."""

    def __init__(
        self, observations: Sequence[Observation], parameters: list[Parameter], prior: Models
    ) -> None:
        self.shared, own_count = len(parameters), len(observations) * len(OWN)
        self._prior, self._paths = prior, [parameter.path for parameter in parameters]
        layers = max((observation.beam.layers for observation in observations), key=len)
        covariance = linalg.block_diag(
            prior_covariance(parameters, prior, layers), own_covariance(observations)
        )
        self.scale = np.sqrt(np.diag(covariance))
        self.precision = np.linalg.inv(covariance / np.outer(self.scale, self.scale))
        self._centre = np.concatenate([[prior.value(path) for path in self._paths], np.zeros(own_count)])
        bounds = [(parameter.low, parameter.high) for parameter in parameters] + [
            (-np.inf, np.inf)
        ] * own_count
        self._bounds = np.transpose(bounds)
        self.low, self.high = (self._bounds - self._centre) / self.scale
        own_places = self.shared + np.arange(own_count).reshape(-1, len(OWN))
        self.places = [np.concatenate([np.arange(self.shared), own]) for own in own_places]

    def models(self, point: Floats) -> Models:
        values = np.clip(self._centre + self.scale * point, *self._bounds)
        return self._prior.with_values(zip(self._paths, values, strict=False))

    def own(self, point: Floats) -> Floats:
        return np.asarray((self.scale * point)[self.shared :].reshape(-1, len(OWN)))

    def anchored(self, point: Floats) -> Floats:
        """Moves what the images' own outputs have in common into the gain.

        No image can tell the two apart, so the errors of the derivatives would otherwise settle it.
        """
        trade = np.zeros_like(point)
        trade[self._paths.index(GAIN)] = self.models(point).value(GAIN)
        trade[self.shared + OWN.index("output") :: len(OWN)] = -1
        trade /= self.scale
        return np.asarray(point - trade * (trade @ self.precision @ point) / (trade @ self.precision @ trade))

    def equations(self, point: Floats, images: Sequence["_Linearised"]) -> tuple[Floats, Floats]:
        normal, gradient = self.precision.copy(), -self.precision @ point
        for image in images:
            normal[np.ix_(image.place, image.place)] += image.normal
            gradient[image.place] += image.gradient
        return normal, gradient

    def step(self, point: Floats, images: Sequence["_Linearised"], damping: float) -> Floats:
        normal, gradient = self.equations(point, images)
        root = linalg.cholesky(normal + damping * self.precision)
        target = linalg.solve_triangular(root, gradient, trans="T")
        return np.asarray(
            optimize.lsq_linear(root, target, (self.low - point, self.high - point), method="bvls").x
        )


class _Linearised:
    """One image's part of the normal equations."""

    def __init__(self, expected: Expected, rows: Floats, place: NDArray[np.intp]) -> None:
        self.place, self.noise = place, _noise(expected)
        residual, weights = _residual_and_weights(expected, self.noise)
        weighted = rows * weights
        self.normal, self.gradient = weighted @ weighted.T, weighted @ (residual * weights)


def solve(
    observations: Sequence[Observation],
    parameters: list[Parameter],
    prior: Models,
    progress: Progress,
    task: str,
) -> Solution:
    unknowns = _Unknowns(observations, parameters, prior)
    with thread_pool() as pool:

        def evaluated(point: Floats) -> list[Expected]:
            return list(
                pool.map(Expected.of, observations, repeat(unknowns.models(point)), unknowns.own(point))
            )

        def cost(point: Floats, expected: list[Expected], images: list[_Linearised]) -> float:
            of_images = sum(_cost(each, image.noise) for each, image in zip(expected, images, strict=True))
            return of_images + float(point @ unknowns.precision @ point)

        point, damping = np.clip(0.0, unknowns.low, unknowns.high), _FIRST_DAMPING
        expected = evaluated(point)
        for round_ in range(_ROUNDS):
            progress(task, round_, _ROUNDS)
            if round_ in _ROUNDS_WITH_NEW_DERIVATIVES:
                derivatives = _derivatives(expected, parameters, pool)
                for rows, place in zip(derivatives, unknowns.places, strict=True):
                    rows *= unknowns.scale[place, None]
            images = list(pool.map(_Linearised, expected, derivatives, unknowns.places))
            step = unknowns.step(point, images, damping)
            trial = evaluated(point + step)
            steps = (step[place] for place in unknowns.places)
            list(pool.map(_broyden_update, derivatives, steps, expected, trial))
            if cost(point + step, trial, images) < cost(point, expected, images):
                point, expected, damping = point + step, trial, damping / 3
            else:
                damping = 4 * max(damping, 1)
        images = list(pool.map(_Linearised, expected, derivatives, unknowns.places))

    def without(left_out: Collection[int]) -> Models:
        others = [image for index, image in enumerate(images) if index not in left_out]
        return unknowns.models(unknowns.anchored(point + unknowns.step(point, others, damping=1.0)))

    narrowing = np.sqrt(np.diag(np.linalg.inv(unknowns.equations(point, images)[0])))[: unknowns.shared]
    best = unknowns.anchored(point)
    return Solution(unknowns.models(best), unknowns.own(best), narrowing, without)


def _derivatives(expected: list[Expected], parameters: list[Parameter], pool: Executor) -> list[Floats]:
    groups = defaultdict(list)
    for each in expected:
        groups[each.observation.set_up].append(each)
    rows = chain.from_iterable(pool.map(jacobians, groups.values(), repeat(parameters)))
    of_image = dict(zip(chain.from_iterable(groups.values()), rows, strict=True))
    return [of_image[each] for each in expected]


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


def _broyden_update(rows: Floats, step: Floats, before: Expected, after: Expected) -> None:
    """Correct the derivatives by what a step really did."""
    step = step.astype(np.float32)
    if step.any():
        rows += np.outer(step / (step @ step), after.values - before.values - step @ rows)
