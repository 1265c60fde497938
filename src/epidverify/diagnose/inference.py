"""A linear model in which every cause is at first held near its usual size.

Holding them keeps alike causes from trading against each other. A cause's own estimate always frees it, and
one that is far from usual is then released for good.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from epidverify.core.arrays import Floats
from epidverify.diagnose.causes import Cause
from epidverify.diagnose.effects import Effects

# A released cause is held this loosely, in its own unit, only to keep the equations solvable.
_RELEASED_SIGMA = 100.0


@dataclass(frozen=True)
class FittedSize:
    value: float
    sigma: float

    @property
    def sigmas_from_zero(self) -> float:
        return abs(self.value) / self.sigma


class Regression:
    """`target` is the weighted residual that the causes, all counted from zero, have to explain.

    `noise` is always the variance that each of its points is taken to have.
    """

    def __init__(self, effects: Effects, usual: dict[Cause, float], target: Floats) -> None:
        self.causes, self.usual = list(effects.of_causes), usual
        self._rows = np.array([*effects.of_causes.values(), *effects.model_errors], np.float32)
        self._products = (self._rows @ self._rows.T).astype(float)
        self._target = target.astype(np.float32)
        self._pull = (self._rows @ self._target).astype(float)

    def _held(self, released: frozenset[Cause]) -> Floats:
        sigmas = np.ones(len(self._rows))
        sigmas[: len(self.causes)] = [
            _RELEASED_SIGMA if c in released else self.usual[c] for c in self.causes
        ]
        return sigmas

    def _covariance(self, released: frozenset[Cause], noise: float) -> Floats:
        held = self._held(released)
        scaled = self._products * np.outer(held, held) / noise
        # Single precision leaves the products of alike rows slightly short of positive.
        scaled[np.diag_indices_from(scaled)] = 1 + np.diagonal(scaled) * (1 + 2e-6)
        return np.asarray(linalg.inv(scaled) * np.outer(held, held))

    def usual_effects(self, released: Collection[Cause]) -> Floats:
        """One sigma of each way in which a faultless delivery, or the model, differs over the whole field."""
        held = [not (cause in released or cause.is_of_one_pair) for cause in self.causes]
        rows = np.concatenate([held, np.ones(len(self._rows) - len(held), bool)])
        return np.asarray(self._rows[rows] * self._held(frozenset())[rows, None], np.float32)

    def unexplained(self, less: Floats | float = 0.0) -> Floats:
        """What is left of the target, less a further effect, with every cause free."""
        target, noise = (self._target - less).astype(np.float32), 0.01
        means = self._covariance(frozenset(self.causes), noise) @ (self._rows @ target) / noise
        return np.asarray(target - means.astype(np.float32) @ self._rows)

    def readings(self, released: frozenset[Cause], noise: float) -> dict[Cause, FittedSize]:
        """Each cause with itself freed. Its sigma includes its usual size, and is infinite if unseen."""
        covariance = self._covariance(released, noise)
        means, variances = covariance @ self._pull / noise, np.diag(covariance).clip(0)
        learned = 1 - variances / self._held(released) ** 2
        return {
            cause: FittedSize(float(mean / share), math.sqrt(variance / share + self.usual[cause] ** 2))
            if share > 1e-6
            else FittedSize(0.0, math.inf)
            for cause, mean, variance, share in zip(self.causes, means, variances, learned, strict=False)
        }

    def tried(
        self, rows: Floats, noise: float, released: frozenset[Cause] = frozenset()
    ) -> tuple[Floats, Floats]:
        """For further effects: their pull on the residual, and their products, beyond what the causes mimic.

        Adding the effects with amplitudes `a` lowers chi-squared by 2 a·pull − a·products·a.
        """
        overlap = (rows.astype(np.float32) @ self._rows.T).astype(float) / noise
        mimicked = overlap @ self._covariance(released, noise)
        pull = (rows @ self._target - mimicked @ self._pull) / noise
        return pull, rows.astype(float) @ rows.T / noise - mimicked @ overlap.T
