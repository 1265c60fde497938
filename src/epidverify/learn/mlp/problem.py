"""The network's errors at the detectors, and their derivatives, as a least-squares problem."""

import math
from dataclasses import dataclass

import numpy as np

from epidverify.convert.mlp import HIDDEN_NODES, Perceptron
from epidverify.convert.mlp_inputs import INPUTS
from epidverify.core.arrays import Floats
from epidverify.learn.mlp.chambers import Chambers

WEIGHTS = HIDDEN_NODES * (INPUTS + 2) + 1
# Small weights keep the nodes near their linear range, and so the network tame on unfamiliar fields.
WEIGHT_DECAY = 2e-7


def network_of(weights: Floats) -> Perceptron:
    hidden, *others = np.split(weights, HIDDEN_NODES * (INPUTS + np.arange(3)))
    return Perceptron(hidden.reshape(HIDDEN_NODES, INPUTS), *others)


def first_weights(random: np.random.Generator) -> Floats:
    """A network whose output is 1 everywhere, with nodes that differ."""
    weights = np.zeros(WEIGHTS)
    weights[: HIDDEN_NODES * INPUTS] = random.normal(0, 0.3, HIDDEN_NODES * INPUTS)
    weights[-1] = 1
    return weights


@dataclass(frozen=True, eq=False)
class DetectorProblem:
    """A detector reads the sum over its cells of `gains` times the network's output.

    `inputs` is indexed by input, cell and detector. `wanted` is a share of each beam's maximum.
    """

    inputs: Floats
    gains: Floats
    wanted: Floats

    @classmethod
    def of(cls, chambers: Chambers, halo_share: float, gy_per_level: float) -> "DetectorProblem":
        inputs, level = chambers.inputs(halo_share)
        gains = level * gy_per_level / chambers.beam_maximum_gy / len(level)
        return cls(inputs, gains, chambers.gy / chambers.beam_maximum_gy)

    def errors(self, weights: Floats) -> Floats:
        return np.asarray((network_of(weights)(self.inputs) * self.gains).sum(axis=0) - self.wanted)

    def mean_squared_error(self, weights: Floats) -> float:
        return float(np.mean(self.errors(weights) ** 2))

    def residuals(self, parameters: Floats) -> Floats:
        """Their squares sum to the mean squared error plus the decay of all weights but the last bias."""
        errors = self.errors(parameters) / math.sqrt(len(self.wanted))
        return np.concatenate([errors, math.sqrt(WEIGHT_DECAY) * parameters[:-1]])

    def jacobian(self, parameters: Floats) -> Floats:
        network, gains = network_of(parameters), self.gains / math.sqrt(len(self.wanted))
        activations = network.activations(self.inputs.reshape(INPUTS, -1)).reshape(-1, *gains.shape)
        by_sum = (1 - activations**2) * gains * network.output[:, None, None]
        by_weight = np.vstack(
            [
                np.einsum("ncd,icd->nid", by_sum, self.inputs).reshape(HIDDEN_NODES * INPUTS, -1),
                by_sum.sum(axis=1),
                np.einsum("ncd,cd->nd", activations, gains),
                gains.sum(axis=0),
            ]
        )
        return np.vstack([by_weight.T, math.sqrt(WEIGHT_DECAY) * np.eye(WEIGHTS - 1, WEIGHTS)])
