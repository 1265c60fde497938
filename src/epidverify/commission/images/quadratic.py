"""The minimum of a convex quadratic within bounds."""

import numpy as np
from scipy import linalg, optimize

from epidverify.core.arrays import Floats

_MOST_ROUNDS = 20


def bounded_solution(normal: Floats, target: Floats, low: Floats, high: Floats) -> Floats:
    """The x from `low` to `high` that minimises x·normal·x / 2 − target·x. `normal` is positive definite.

    Each round holds the unknowns that press on a bound and solves for the others, by Cholesky: the
    primal-dual active set method. scipy's BVLS takes twenty times as long, since it solves by SVD. It is
    kept for the rare problem on which the rounds go in a circle.
    """
    at_low, at_high = np.zeros((2, len(target)), bool)
    for _ in range(_MOST_ROUNDS):
        free = ~(at_low | at_high)
        x = np.where(at_low, low, np.where(at_high, high, 0.0))
        if free.any():
            x[free] = linalg.cho_solve(linalg.cho_factor(normal[free][:, free]), (target - normal @ x)[free])
        downhill = target - normal @ x
        below, above = (x < low) | at_low & (downhill < 0), (x > high) | at_high & (downhill > 0)
        if np.array_equal(below, at_low) and np.array_equal(above, at_high):
            return x
        at_low, at_high = below, above
    root = linalg.cholesky(normal)
    scaled = linalg.solve_triangular(root, target, trans="T")
    return np.asarray(optimize.lsq_linear(root, scaled, (low, high), method="bvls").x)
