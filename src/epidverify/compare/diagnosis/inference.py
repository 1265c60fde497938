"""Which causes the residual needs, in a linear model where every cause is at first held near its usual size.

Holding them keeps alike causes from trading against each other. A cause's own estimate always frees it, and
one that is far from usual is then released for good, the best explanation first.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from epidverify.compare.diagnosis.causes import Cause
from epidverify.compare.diagnosis.effects import Effects
from epidverify.core.arrays import Floats

# A released cause is held this loosely, in its own unit, only to keep the equations solvable.
_RELEASED_SIGMA = 100.0


@dataclass(frozen=True)
class Reading:
    value: float
    sigma: float

    @property
    def sigmas_from_zero(self) -> float:
        return abs(self.value) / self.sigma


class Regression:
    """`target` is the weighted residual that the causes, all counted from zero, have to explain."""

    def __init__(self, effects: Effects, usual: dict[Cause, float], target: Floats) -> None:
        self.causes = list(effects.of_causes)
        self._rows = np.array([*effects.of_causes.values(), *effects.model_errors], np.float32)
        self._usual = np.array([*(usual[cause] for cause in self.causes), *[1.0] * len(effects.model_errors)])
        self._products = (self._rows @ self._rows.T).astype(float)
        self._target, self._pull = target, self._rows.astype(float) @ target
        self.noise_variance = 1.0
        self.sigma_factors: dict[str, float] = {}

    def _held(self, released: frozenset[Cause]) -> Floats:
        sigmas = self._usual.copy()
        sigmas[[index for index, cause in enumerate(self.causes) if cause in released]] = _RELEASED_SIGMA
        return sigmas

    def _covariance(self, released: frozenset[Cause]) -> Floats:
        held = self._held(released)
        scaled = self._products * np.outer(held, held) / self.noise_variance
        # Single precision leaves the products of alike rows slightly short of positive.
        scaled[np.diag_indices_from(scaled)] = 1 + np.diagonal(scaled) * (1 + 2e-6)
        return np.asarray(linalg.inv(scaled) * np.outer(held, held))

    def unexplained(self, less: Floats | float = 0.0) -> Floats:
        """What is left of the target, less a further effect, with every cause free."""
        target = (self._target - less).astype(np.float32)
        means = self._covariance(frozenset(self.causes)) @ (self._rows @ target) / self.noise_variance
        return np.asarray(target - means.astype(np.float32) @ self._rows)

    def readings(self, released: frozenset[Cause]) -> dict[Cause, Reading]:
        """Each cause with itself freed. Its sigma includes its usual size, and is infinite if unseen."""
        covariance, held = self._covariance(released), self._held(released)
        means = covariance @ self._pull / self.noise_variance
        learned = 1 - np.diag(covariance) / held**2
        readings = dict.fromkeys(self.causes, Reading(0.0, math.inf))
        for cause, mean, variance, share, usual in zip(
            self.causes, means, np.diag(covariance), learned, self._usual, strict=False
        ):
            if share > 1e-6:
                sigma = math.sqrt(max(variance, 0) / share + usual**2) * self.sigma_factors.get(cause.kind, 1)
                readings[cause] = Reading(float(mean / share), max(sigma, float(usual)))
        return readings

    def strength(self, cause: Cause, reading: Reading) -> float:
        """The fall in chi-squared that releasing a cause brings, on one scale for every kind."""
        return (reading.sigmas_from_zero * self.sigma_factors.get(cause.kind, 1)) ** 2

    def tried(self, rows: Floats) -> tuple[Floats, Floats]:
        """For further effects: their pull on the residual, and their products, beyond what the causes mimic.

        Adding the effects with amplitudes `a` lowers chi-squared by 2 a·pull − a·products·a.
        """
        overlap = (rows.astype(np.float32) @ self._rows.T).astype(float) / self.noise_variance
        mimicked = overlap @ self._covariance(frozenset())
        pull = (rows @ self._target - mimicked @ self._pull) / self.noise_variance
        return pull, rows.astype(float) @ rows.T / self.noise_variance - mimicked @ overlap.T
