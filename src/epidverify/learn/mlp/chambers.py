"""Bringing an image's pixels to the detectors of its target."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy import sparse

from epidverify.convert.mlp_inputs import Intensities, network_inputs
from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.readings import Readings
from epidverify.core.resample import apply_separably
from epidverify.learn.examples import Example
from epidverify.machine.panel import PanelModel

THRESHOLD_PERCENT = 5.0
_CELLS_A_SIDE = 3
# A calculated dose has far more points than 45 weights need, so it gives as many as a full 27×27 array.
_MOST_IN_A_BEAM = 729


@dataclass(frozen=True, eq=False)
class Chambers:
    """Detectors lie along each last axis. `sharp` and `halo` have a row for each cell of a detector."""

    x_mm: Floats
    y_mm: Floats
    sharp: Floats
    halo: Floats
    neighbours: Floats
    gy: Floats
    beam_maximum_gy: Floats

    @classmethod
    def joined(cls, parts: Sequence["Chambers"]) -> "Chambers":
        names = (field.name for field in fields(cls))
        return cls(*(np.concatenate([getattr(part, n) for part in parts], -1, dtype=float) for n in names))

    def inputs(self, halo_share: float) -> tuple[Floats, Floats]:
        """The network's inputs and the level, for each cell."""
        pixel = self.sharp + halo_share * (self.halo - self.sharp)
        return network_inputs(self.x_mm, self.y_mm, pixel, self.neighbours[:, None])

    def best_halo_share(self) -> float:
        """From the linear filter that fits best, since the network cannot blur or sharpen its own pixel."""
        sharp, halo = self.sharp.mean(axis=0), self.halo.mean(axis=0)
        columns = np.vstack([sharp, halo - sharp, self.neighbours]) / self.beam_maximum_gy
        whole, blurred, *_ = np.linalg.lstsq(columns.T, self.gy / self.beam_maximum_gy)[0]
        return float(np.clip(blurred / whole, -0.5, 1)) if whole > 0 else 0.0


def chambers_of(
    example: Example, panel: PanelModel, spacing_mm: float, random: np.random.Generator
) -> Chambers:
    """The detectors that lie on sound pixels and read more than 5 % of the beam's maximum."""
    target, points = example.target, example.target.dose.grid
    image = Intensities.of(example.image, example.acquisition, panel, spacing_mm)
    gy, masked = target.dose.gy, target.dose.masked
    maximum_gy = float(gy.max(initial=0, where=True if masked is None else ~masked))
    used = target.within(image.grid) & (gy > maximum_gy * THRESHOLD_PERCENT / 100)
    if image.masked is not None:
        used &= target.read(image.masked.astype(np.float32), image.grid) < 1e-3
    if not used.any():
        raise InputError(
            f"{example.name}: no reading of its target above {THRESHOLD_PERCENT:g} % lies on the image: "
            "check that the two are of the same beam, and centred on the beam axis"
        )
    chosen = np.flatnonzero(used)
    if len(chosen) > _MOST_IN_A_BEAM:
        chosen = random.choice(chosen, _MOST_IN_A_BEAM, replace=False)
    rows, columns = np.divmod(chosen, points.nx)
    sharp, halo = (
        cells[:, rows, :, columns].reshape(len(chosen), -1).T for cells in _cell_means(target, image)
    )
    return Chambers(
        x_mm=points.x_mm[columns],
        y_mm=points.y_mm[rows],
        sharp=sharp,
        halo=halo,
        neighbours=image.neighbours(points)[:, rows, columns],
        gy=gy[rows, columns],
        beam_maximum_gy=np.full(len(chosen), maximum_gy),
    )


def _cell_means(target: Readings, image: Intensities) -> list[Floats]:
    """Of the sharp signal and its halo, indexed by cell row, detector row, cell column, detector column."""
    cell = replace(target, detector_mm=target.detector_mm / _CELLS_A_SIDE)
    offsets_mm = cell.detector_mm * (np.arange(_CELLS_A_SIDE) - (_CELLS_A_SIDE - 1) / 2)
    matrices = [cell.shifted(mm, mm).averaging(image.grid) for mm in offsets_mm]
    along_y, along_x = (sparse.vstack(along, "csr") for along in zip(*matrices, strict=True))
    shape = (_CELLS_A_SIDE, target.dose.grid.ny, _CELLS_A_SIDE, target.dose.grid.nx)
    return [
        apply_separably(along_y, values, along_x).reshape(shape) for values in (image.sharp, image.halo())
    ]
