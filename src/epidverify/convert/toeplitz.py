"""Symmetric matrices that are constant along their diagonals, as an evenly sampled covariance is."""

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.compiled import compiled


@compiled
def invert(column: Floats, inverse: Floats) -> float:
    """Fill `inverse` for the positive definite matrix with this first column, and return log(determinant).

    Durbin's recursion and then Trench's take n² steps, where a factorisation takes n³.
    """
    size = len(column)
    ahead, behind = np.zeros(size), np.zeros(size)  # the prediction filter, and the same from its end
    ahead[0] = behind[size - 1] = 1.0
    error = column[0]
    logarithm = np.log(error)
    for order in range(1, size):
        own, mirrored, lags = ahead[: order + 1], behind[size - 1 - order :], column[: order + 1]
        missed = 0.0
        for index in range(order + 1):
            missed += mirrored[index] * lags[index]
        reflection = -missed / error
        for index in range(order + 1):
            forward, backward = own[index], mirrored[index]
            own[index], mirrored[index] = forward + reflection * backward, backward + reflection * forward
        error *= 1 - reflection * reflection
        logarithm += np.log(error)
    for index in range(size):
        inverse[0, index] = inverse[index, 0] = ahead[index] / error
    later = ahead[1:]
    for row in range(size - 1):
        above, below = inverse[row], inverse[row + 1, 1:]
        gain, loss = later[row] / error, behind[row] / error
        for index in range(size - 1):
            below[index] = above[index] + gain * later[index] - loss * behind[index]
    return float(logarithm)


@compiled
def upper_sums(matrix: Floats) -> Floats:
    """The sum along the main diagonal, and along each one above it."""
    sums = np.zeros(len(matrix))
    for row in range(len(matrix)):
        entries = matrix[row, row:]
        for lag in range(len(entries)):
            sums[lag] += entries[lag]
    return sums
