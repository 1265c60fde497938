"""The U-net that corrects the physical model's scatter, and the range in which it may.

It sees the predicted primary and the body, and never a measured image. learn/scatter.py trains it.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources

import numpy as np

from epidverify.convert.runtime import Network
from epidverify.core.arrays import Floats
from epidverify.patient.scatter import SCATTER_CELLS, ScatterScene

NETWORK_FILE = "scatter.onnx"
# What the network's examples span: see `conditions`.
RANGES = {
    "sid_mm": (1350.0, 1800.0),
    "gap_mm": (150.0, 850.0),
    "thickness_mm": (0.0, 480.0),
    "attenuation_per_m": (2.8, 7.0),
    "sad_mm": (999.0, 1001.0),
}
# Training varies each example's spectrum, and so reaches the softest unflattened 6 MV beams too.
_USED_RANGES = RANGES | {"attenuation_per_m": (2.8, 7.2)}
# The Monte Carlo reaches 175 mm off axis. Beyond these rows and columns, their factor continues.
TRAINED_CELLS = slice(5, 27)
# Its factor on the physical model stays within this in training. More shows that it has left its range.
_MOST_LOG_FACTOR = 1.3


def conditions(scene: ScatterScene) -> dict[str, float]:
    return {
        "sid_mm": scene.sid_mm,
        "gap_mm": scene.gap_mm,
        "thickness_mm": scene.typical(scene.lit.thickness_mm),
        "attenuation_per_m": 1000 * scene.spectrum.attenuation_per_mm(100),
        "sad_mm": scene.sad_mm,
    }


def is_in_range(scene: ScatterScene, ranges: Mapping[str, tuple[float, float]] = RANGES) -> bool:
    return all(ranges[name][0] <= value <= ranges[name][1] for name, value in conditions(scene).items())


def network_inputs(scene: ScatterScene, physical: Floats) -> Floats:
    """`[channel, y, x]`, of order 1 whatever the MU. A turned or mirrored scene gives the same, turned."""
    source, known = scene.source / scene.source.max(), conditions(scene)
    held = np.minimum(scene.body.thickness_mm / 20, 1)
    maps = [
        source,
        np.sqrt(source),
        np.log(physical / physical.max()) / 2 + 0.5,
        np.sqrt(source) * (scene.lit.thickness_mm - scene.body.thickness_mm) / 50,
        scene.body.thickness_mm / 200,
        held * scene.body.centre_mm / 100,
        held * scene.body.half_length_mm / 100,
        np.hypot(SCATTER_CELLS.x_mm, SCATTER_CELLS.y_mm[:, None]) / 200,
    ]
    numbers = [
        (known["gap_mm"] - 450) / 150,
        (known["sid_mm"] - 1550) / 150,
        (known["thickness_mm"] - 200) / 100,
        known["attenuation_per_m"] - 5,
        scene.spectrum.attenuation_per_mm(0) / scene.spectrum.attenuation_per_mm(250) * 5 - 7,
        np.log(source.sum() / 40) / 2,
    ]
    return np.array([*maps, *(np.full(source.shape, number) for number in numbers)], np.float32)


@dataclass(frozen=True, eq=False)
class ScatterNetwork:
    network: Network

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.network.onnx).hexdigest()

    def corrected(self, scene: ScatterScene, physical: Floats) -> Floats | None:
        """The scatter, or None outside the network's range."""
        if not is_in_range(scene, _USED_RANGES):
            return None
        trained = self.network(network_inputs(scene, physical))[TRAINED_CELLS, TRAINED_CELLS]
        log_factor = np.pad(trained, TRAINED_CELLS.start, "edge")
        return physical * np.exp(log_factor) if (np.abs(log_factor) < _MOST_LOG_FACTOR).all() else None


@cache
def shipped_network() -> ScatterNetwork:
    return ScatterNetwork(Network(resources.files(__package__).joinpath(NETWORK_FILE).read_bytes()))
