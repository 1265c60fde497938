"""The Levenberg–Marquardt method for least squares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from epidverify.core.arrays import Floats

_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-3, 1e-12, 1e10
_DAMPING_FACTOR = 10.0


class LeastSquares(Protocol):
    def residuals(self, parameters: Floats) -> Floats: ...

    def jacobian(self, parameters: Floats) -> Floats:
        """A row for each residual, and a column for each parameter."""


@dataclass(frozen=True, eq=False)
class DampedStep:
    """`cost` is the sum of the squared residuals."""

    parameters: Floats
    cost: float


def descend(problem: LeastSquares, start: Floats, least_improvement: float) -> Iterator[DampedStep]:
    """Each step lowers the cost. The last lowers it by less than that share, or no step can lower it."""
    parameters, damping = start, _FIRST_DAMPING
    residuals = problem.residuals(parameters)
    cost = float(residuals @ residuals)
    while True:
        jacobian = problem.jacobian(parameters)
        curvature, directions = np.linalg.eigh(jacobian.T @ jacobian)
        slope, before = directions.T @ (jacobian.T @ residuals), cost
        while True:
            trial = parameters - directions @ (slope / (np.maximum(curvature, 0) + damping))
            residuals = problem.residuals(trial)
            if (cost := float(residuals @ residuals)) < before:
                break
            damping *= _DAMPING_FACTOR
            if damping > _MOST_DAMPING:
                return
        parameters, damping = trial, max(damping / _DAMPING_FACTOR, _LEAST_DAMPING)
        yield DampedStep(parameters, cost)
        if before - cost < least_improvement * before:
            return
