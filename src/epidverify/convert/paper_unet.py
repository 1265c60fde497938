"""The U-net with True Dose Modulation (TDM) of Dal Bosco et al. 2023. docs/unet-paper.md has the method."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field
from safetensors import SafetensorError
from safetensors.numpy import load, save

from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import CleanImage
from epidverify.convert.converter import checked_gy
from epidverify.convert.runtime import Network
from epidverify.core.arrays import Floats
from epidverify.core.criteria import Record
from epidverify.core.errors import InputError, MachineError
from epidverify.core.grid import Box, Grid
from epidverify.core.image import Acquisition
from epidverify.core.planes import Dose, Signal
from epidverify.core.resample import area_average, rotation_matrix, sample_mapped
from epidverify.machine.panel import PanelModel

NETWORK_FILE, SETTINGS_FILE, TDM_FILE = "network.onnx", "settings.json", "tdm.safetensors"


class Frame(Record):
    """The network's pixels, fixed to the beam axis. `kept` is the training's panel less `crop_mm`.

    Signals are scaled to `sid_mm` by the inverse square.
    """

    grid: Grid
    kept: Box
    crop_mm: float = Field(ge=0)
    sid_mm: float = Field(gt=0)

    def cropped_signal(self, cleaned: CleanImage, acquisition: Acquisition, panel: PanelModel) -> Signal:
        """On those of the network's pixels that the crop leaves, with the panel's turn and size undone."""
        own = cleaned.signal.grid.scaled(1 / panel.enlargement)
        part = part_within(self.grid, self.kept, cleaned.signal.grid.box.grown(-self.crop_mm))
        if part is None:
            raise InputError(f"{acquisition.source.name}: the panel is not where unet-paper was trained")
        upright = sample_mapped(cleaned.signal.values, own, rotation_matrix(panel.rotation_deg), own)
        values = area_average(upright, own, part) * (acquisition.sid_mm / self.sid_mm) ** 2
        if cleaned.signal.masked is None:
            return Signal(part, values)
        return Signal(part, values, area_average(cleaned.signal.masked.astype(np.float32), own, part) > 0.25)

    def filled(self, values: Floats, part: Grid) -> Floats:
        """From a part of the network's pixels to all of them, by the nearest neighbour."""
        rows, columns = self.grid.place_of(part)
        margins = (rows.start, self.grid.ny - rows.stop), (columns.start, self.grid.nx - columns.stop)
        return np.pad(values, margins, mode="edge")


class PaperSettings(Record):
    """The network's units are the signal and the dose at the centre of the normalising square."""

    format: Literal[1] = 1
    frame: Frame
    unit_signal: float = Field(gt=0)
    unit_gy: float = Field(gt=0)


@dataclass(frozen=True, eq=False)
class PaperUnetConverter:
    """`network` takes (1, rows, columns) to (rows, columns). The dose ends where the crop begins."""

    network: Callable[[Floats], Floats]
    tdm: Floats
    settings: PaperSettings
    panel: PanelModel
    name: str = "unet-paper"

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], analytic: AnalyticConverter) -> Self:
        try:
            settings = PaperSettings.model_validate_json(files[SETTINGS_FILE])
            tdm = load(files[TDM_FILE])["tdm"].reshape(settings.frame.grid.shape)
            return cls(Network(files[NETWORK_FILE]), tdm, settings, analytic.panel)
        except (KeyError, ValueError, SafetensorError) as error:
            raise MachineError(
                "the files of unet-paper are damaged, or from a newer epidverify: train it again"
            ) from error

    def files(self, onnx: bytes) -> dict[str, bytes]:
        return {
            NETWORK_FILE: onnx,
            SETTINGS_FILE: self.settings.model_dump_json(indent=1).encode(),
            TDM_FILE: save({"tdm": np.ascontiguousarray(self.tdm, np.float32)}),
        }

    def dose_of(self, cleaned: CleanImage, acquisition: Acquisition) -> Dose:
        frame = self.settings.frame
        signal = frame.cropped_signal(cleaned, acquisition, self.panel)
        output = self.network(frame.filled(signal.values / self.settings.unit_signal, signal.grid)[None])
        gy = (output * self.tdm)[frame.grid.place_of(signal.grid)] * self.settings.unit_gy
        return Dose(signal.grid, checked_gy(gy, self.name), signal.masked)


def part_within(grid: Grid, *boxes: Box) -> Grid | None:
    """The pixels whose centres lie in every box."""

    def span(low_mm: float, high_mm: float, first_mm: float, step_mm: float, count: int) -> range:
        first = math.ceil((low_mm - first_mm) / step_mm - 1e-6)
        return range(max(first, 0), min(math.floor((high_mm - first_mm) / step_mm + 1e-6) + 1, count))

    x_mm = max(box.x_min_mm for box in boxes), min(box.x_max_mm for box in boxes)
    y_mm = max(box.y_min_mm for box in boxes), min(box.y_max_mm for box in boxes)
    columns, rows = span(*x_mm, grid.x0_mm, grid.dx_mm, grid.nx), span(*y_mm, grid.y0_mm, grid.dy_mm, grid.ny)
    if not columns or not rows:
        return None
    x0_mm, y0_mm = float(grid.x_mm[columns[0]]), float(grid.y_mm[rows[0]])
    return Grid(x0_mm, y0_mm, grid.dx_mm, grid.dy_mm, len(columns), len(rows))
