"""The linear fit that gives each cause its size and its sigma, such as "0.45 ± 0.06 mm".

The weighted difference d of measured and planned dose is modelled as

    d = Σ x_k e_k + noise,      x_k ~ N(0, s_k²),      noise ~ N(0, v) at each point,

where e_k is the effect of one unit of cause k, or of one sigma of an error of the model. The prior sigma s_k
is the machine's spread, and keeps alike causes from trading against each other. A cause that is far from
usual is *freed*: its prior becomes flat. With the effects as the rows of E, the posterior is

    C = (E Eᵀ / v + diag(1 / s²))⁻¹,      m = C E d / v.

A cause is always reported without its own prior. With L_k = 1 − C_kk / s_k², the share of its variance that
the image removed,

    value = m_k / L_k,      sigma² = C_kk / L_k + spread_k².

The variance v is not the pixels' noise. It comes from the residual, in `noise_variance`. One leaf's sigma is
then scaled by the scatter of the other leaves. The block sizes and floors were set by trial, on virtual
linacs and one real TrueBeam. `study sensitivity` measures them together, as the share of values that lie
within two sigma of the truth.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from epidverify.core.arrays import Floats
from epidverify.diagnose.causes import Cause
from epidverify.diagnose.effects import Effects
from epidverify.diagnose.fit_data import FitData
from epidverify.machine.spread import Spread

SPREAD_FIELDS = {
    "output": "output_percent",
    "leaf_gap": "leaf_gap_mm",
    "leaf_offset": "leaf_offset_mm",
    "jaw": "jaw_mm",
    "collimator": "collimator_deg",
    "shift": "shift_mm",
    "leaf": "leaf_mm",
    "pair": "leaf_mm",
}
# The spread of an event: in MU, in control points of lag, and as a share of the jaws' travel.
_EVENT_SIGMAS = {"incomplete": 0.2, "dropped_segment": 0.2, "leaf_lag": 0.02, "jaw_tracking": 0.05}
# A flat prior is this wide, in the cause's own unit, only to keep the equations solvable.
_FLAT_SIGMA = 100.0
# A model's errors repeat from one segment or picket to the next, so they are alike over this distance.
_BLOCK_MM = 30.0
# One leaf is told from its neighbours by finer detail.
_LEAF_BLOCK_MM = 5.0
# Errors that alternate within a block cancel in its sum, yet they mislead the fit of an edge. So the points
# of a block are taken to be correlated at least this much.
_LEAST_CORRELATION = 0.3
# However well it seems to fit, no model is trusted to finer detail than this variance.
_LEAST_NOISE = 0.004
# A typical variance, for the first fit, whose residual gives the true one.
_FIRST_NOISE = 0.01
# The factor on the leaves' sigmas. Without the upper limit, many wrong leaves would hide each other.
_SCATTER_RANGE = (0.4, 1.5)
# Past that limit, a sigma still follows the scatter up to this, at which a leaf that is 1 mm off stays clear.
# Faultless leaves of a step-and-shoot plan scattered by 0.12 mm on a virtual linac with 10 mm leaves.
_SCATTERED_LEAF_MM = 0.15
# The scatter is read at this quantile, so that a fifth of the leaves may be wrong.
_SCATTER_QUANTILE = 0.8
# It needs this many leaves that the image shows, which are those with a sigma under this.
_FEWEST_LEAVES, SEEN_LEAF_SIGMA_MM = 12, 1.0


@dataclass(frozen=True)
class FittedSize:
    value: float
    sigma: float

    @property
    def sigmas_from_zero(self) -> float:
        return abs(self.value) / self.sigma


class Regression:
    """The equations above, where `target` is d with all causes counted from zero, and `noise` is v."""

    def __init__(self, effects: Effects, spreads: dict[Cause, float], target: Floats) -> None:
        self.causes, self.spreads = list(effects.of_causes), spreads
        self._rows = np.array([*effects.of_causes.values(), *effects.model_errors], np.float32)
        self._products = (self._rows @ self._rows.T).astype(float)
        self._target = target.astype(np.float32)
        self._pull = (self._rows @ self._target).astype(float)

    def _prior_sigmas(self, freed: frozenset[Cause]) -> Floats:
        sigmas = np.ones(len(self._rows))
        sigmas[: len(self.causes)] = [_FLAT_SIGMA if c in freed else self.spreads[c] for c in self.causes]
        return sigmas

    def _covariance(self, freed: frozenset[Cause], noise: float) -> Floats:
        priors = self._prior_sigmas(freed)
        scaled = self._products * np.outer(priors, priors) / noise
        # Single precision leaves the products of alike rows slightly short of positive.
        scaled[np.diag_indices_from(scaled)] = 1 + np.diagonal(scaled) * (1 + 2e-6)
        return np.asarray(linalg.inv(scaled) * np.outer(priors, priors))

    def usual_effects(self, freed: Collection[Cause]) -> Floats:
        """One sigma of each way in which a faultless delivery, or the model, differs over the whole field."""
        is_usual = [not (cause in freed or cause.is_of_one_pair) for cause in self.causes]
        rows = np.concatenate([is_usual, np.ones(len(self._rows) - len(is_usual), bool)])
        return np.asarray(self._rows[rows] * self._prior_sigmas(frozenset())[rows, None], np.float32)

    def unexplained(self, less: Floats | float = 0.0) -> Floats:
        """What is left of the target, less a further effect, with every cause free."""
        target, noise = (self._target - less).astype(np.float32), _FIRST_NOISE
        means = self._covariance(frozenset(self.causes), noise) @ (self._rows @ target) / noise
        return np.asarray(target - means.astype(np.float32) @ self._rows)

    def readings(self, freed: frozenset[Cause], noise: float) -> dict[Cause, FittedSize]:
        """Each cause with itself freed. Its sigma includes its usual size, and is infinite if unseen."""
        covariance = self._covariance(freed, noise)
        means, variances = covariance @ self._pull / noise, np.diag(covariance).clip(0)
        learned = 1 - variances / self._prior_sigmas(freed) ** 2
        return {
            cause: FittedSize(float(mean / share), math.sqrt(variance / share + self.spreads[cause] ** 2))
            if share > 1e-6
            else FittedSize(0.0, math.inf)
            for cause, mean, variance, share in zip(self.causes, means, variances, learned, strict=False)
        }

    def tried(
        self, rows: Floats, noise: float, freed: frozenset[Cause] = frozenset()
    ) -> tuple[Floats, Floats]:
        """For further effects: their pull on the residual, and their products, beyond what the causes mimic.

        Adding the effects with amplitudes `a` lowers chi-squared by 2 a·pull − a·products·a.
        """
        overlap = (rows.astype(np.float32) @ self._rows.T).astype(float) / noise
        mimicked = overlap @ self._covariance(freed, noise)
        pull = (rows @ self._target - mimicked @ self._pull) / noise
        return pull, rows.astype(float) @ rows.T / noise - mimicked @ overlap.T


class Evidence:
    """A regression with the noise that its own residual shows."""

    def __init__(self, data: FitData, linear: Effects, spread: Spread, target: Floats) -> None:
        self.regression = Regression(
            linear, {cause: spread_of(cause, spread) for cause in linear.of_causes}, target
        )
        unexplained = self.regression.unexplained()
        self.noise = max(noise_variance(data, unexplained), _LEAST_NOISE)
        self._leaf_noise = noise_variance(data, unexplained, _LEAF_BLOCK_MM)

    @property
    def one_leaf_noise(self) -> float:
        """The most that a single leaf is ever judged with."""
        return max(self._leaf_noise * _SCATTER_RANGE[1] ** 2, _LEAST_NOISE)

    def gain(self, effect: Floats, freed: Collection[Cause], noise: float) -> float:
        """The fall in chi-squared that a further effect of known size would bring."""
        pull, size = self.regression.tried(effect[None], noise, frozenset(freed))
        return float(2 * pull[0] - size[0, 0])

    def strengths(self, freed: Collection[Cause]) -> dict[Cause, float]:
        """The fall in chi-squared that freeing each cause would bring."""
        readings = self.regression.readings(frozenset(freed), self.noise)
        return {cause: reading.sigmas_from_zero**2 for cause, reading in readings.items()}

    def readings(self, freed: Collection[Cause]) -> dict[Cause, FittedSize]:
        """Each cause's value and sigma, as a finding shows them."""
        regression = self.regression
        readings = regression.readings(frozenset(freed), self.noise)
        of_leaves = regression.readings(frozenset(freed), self._leaf_noise)
        for kind in ("leaf", "pair"):
            own = {cause: reading for cause, reading in of_leaves.items() if cause.kind == kind}
            scatter = _scatter([reading for cause, reading in own.items() if cause not in freed])
            factor = min(max(scatter, _SCATTER_RANGE[0]), _SCATTER_RANGE[1])
            for cause, reading in own.items():
                widened_mm = max(factor * reading.sigma, min(scatter * reading.sigma, _SCATTERED_LEAF_MM))
                readings[cause] = FittedSize(reading.value, max(widened_mm, regression.spreads[cause]))
        return readings


def spread_of(cause: Cause, spread: Spread) -> float:
    """How far this cause strays from zero in a faultless delivery, as one sigma."""
    field = SPREAD_FIELDS.get(cause.kind)
    return float(getattr(spread, field)) if field else _EVENT_SIGMAS[cause.kind]


def noise_variance(data: FitData, residual: Floats, block_mm: float = _BLOCK_MM) -> float:
    """The variance of independent points that would err as much, over blocks, as these correlated ones do."""
    x_block, y_block = (np.floor(mm / block_mm).astype(int) for mm in data.places_mm)
    block = np.unique(x_block * 1000 + y_block, return_inverse=True)[1]
    over_blocks = float(np.sum(np.bincount(block, residual) ** 2)) / len(residual)
    per_point = float(np.mean(residual**2))
    return max(over_blocks, _LEAST_CORRELATION * per_point * len(residual) / (block.max() + 1), 1e-6)


def _scatter(readings: list[FittedSize]) -> float:
    """Most leaves are right, so the scatter of the others shows how far the fit of one can be trusted."""
    seen = [reading.sigmas_from_zero for reading in readings if reading.sigma < SEEN_LEAF_SIGMA_MM]
    if len(seen) < _FEWEST_LEAVES:
        return _SCATTER_RANGE[1]
    if_normal = special.ndtri((1 + _SCATTER_QUANTILE) / 2)
    return float(np.quantile(seen, _SCATTER_QUANTILE) / if_normal) * (1 + 1 / math.sqrt(len(seen)))
