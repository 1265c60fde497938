"""The converter of Mahdavi et al.: nine inputs, four hidden nodes and one output, for each pixel."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import Field, PositiveFloat
from safetensors import SafetensorError

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.convert.converter import checked_gy
from epidverify.convert.mlp_inputs import INPUTS, Intensities, network_inputs
from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.errors import MachineError
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose
from epidverify.machine.panel import PanelModel

HIDDEN_NODES = 4
WEIGHTS_FILE, SETTINGS_FILE = "mlp.safetensors", "mlp.json"


@dataclass(frozen=True, eq=False)
class Perceptron:
    """`hidden` has a row for each node, and a column for each input."""

    hidden: Floats
    hidden_bias: Floats
    output: Floats
    output_bias: Floats

    def __post_init__(self) -> None:
        shapes = (HIDDEN_NODES, INPUTS), (HIDDEN_NODES,), (HIDDEN_NODES,), (1,)
        for (name, values), shape in zip(vars(self).items(), shapes, strict=True):
            if values.shape != shape or not np.isfinite(values).all():
                raise ValueError(f"{name} must hold {shape} finite values")

    def activations(self, inputs: Floats) -> Floats:
        """From (inputs, points) to (nodes, points)."""
        sums: Floats = self.hidden.astype(inputs.dtype) @ inputs
        sums += self.hidden_bias[:, None].astype(inputs.dtype)
        return np.tanh(sums, out=sums)

    def __call__(self, inputs: Floats) -> Floats:
        """The inputs lie along the first axis."""
        flat = self.output.astype(inputs.dtype) @ self.activations(inputs.reshape(INPUTS, -1))
        return np.reshape(flat + float(self.output_bias[0]), inputs.shape[1:])


class MlpSettings(Record):
    """`halo_share` of each pixel is blurred. Training saw detectors within `x_mm` and `y_mm`."""

    format_version: Literal[1]
    spacing_mm: float = Field(ge=0.25, le=2)
    gy_per_level: PositiveFloat
    halo_share: float = Field(ge=-1, le=1)
    x_mm: tuple[float, float]
    y_mm: tuple[float, float]


@dataclass(frozen=True, eq=False)
class MlpConverter:
    """Of the machine it uses the panel's geometry and dark level. Its scale to Gy is its targets'."""

    network: Perceptron
    settings: MlpSettings
    panel: PanelModel
    name: str = "mlp"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], analytic: AnalyticConverter) -> Self:
        try:
            network = Perceptron(**safetensors.numpy.load(files[WEIGHTS_FILE]))
            return cls(network, MlpSettings.model_validate_json(files[SETTINGS_FILE]), analytic.panel)
        except (KeyError, TypeError, ValueError, SafetensorError) as error:
            raise MachineError(
                f"{WEIGHTS_FILE} or {SETTINGS_FILE} is missing, damaged or from a later version: "
                "train the mlp again"
            ) from error

    def files(self) -> dict[str, bytes]:
        return {
            WEIGHTS_FILE: safetensors.numpy.save(asdict(self.network)),
            SETTINGS_FILE: self.settings.model_dump_json(indent=2).encode(),
        }

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        settings = self.settings
        image = Intensities.of(cleaned, acquisition, self.panel, settings.spacing_mm)
        grid = image.grid
        pixel = image.sharp + settings.halo_share * (image.halo() - image.sharp)
        # Where no detector has been, the network has learnt nothing: the nearest known place stands in.
        x_mm, y_mm = np.clip(grid.x_mm, *settings.x_mm), np.clip(grid.y_mm, *settings.y_mm)
        inputs, level = network_inputs(x_mm, y_mm[:, None], pixel, image.neighbours(grid))
        gy = np.maximum(self.network(inputs), 0) * level * settings.gy_per_level
        return Dose(grid, checked_gy(gy, self.name), image.masked)
