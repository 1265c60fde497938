"""The scatter network and its training. It gives the logarithm of its factor on the physical model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from epidverify.learn.export import onnx_of
from epidverify.learn.scatter.examples import ScatterExample
from epidverify.machine.transit import Spectrum
from epidverify.patient.scatter import ScatterScene, physical_scatter
from epidverify.patient.scatter_network import TRAINED_CELLS, network_inputs

_WIDTHS = (12, 24, 32, 48)
_BATCH, _LEARNING_RATE, _WEIGHT_DECAY = 24, 3e-3, 0.1
# Every tenth body is kept out, to show the progress. Nothing is chosen by it during a training.
_HELD_OUT_EVERY = 10
# The field counts this many times as much as the rest of the panel. Larger errors count linearly.
_FIELD_WEIGHT, _HUBER = 2.0, 0.03
_FIELD_SHARE, _OUTPUT_SCALE = 0.2, 0.3
_WIDTH_FACTORS, _MEDIAN_SD, _MATCHED_MM = (0.85, 1.1), 0.02, 170.0
# The inputs that are one number for the whole scene.
_NUMBERS = slice(8, 14)


def _layer(inputs: int, outputs: int, size: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.SiLU())


class ScatterUNet(nn.Module):
    """Scatter comes from the whole field, so each level also gets a summary of all of it.

    Scatter is smooth, so the way up ends at half the resolution.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        steps = list(pairwise(_WIDTHS))
        self.first = _layer(channels, _WIDTHS[0])
        self.down = nn.ModuleList(
            nn.Sequential(_layer(a, b), _layer(b, b, 1 if a == _WIDTHS[0] else 3)) for a, b in steps
        )
        summarised = 2 * _WIDTHS[1] + _WIDTHS[-1]
        self.summary = nn.Sequential(_layer(summarised, 64, 1), _layer(64, 64, 1))
        self.lift = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in steps[:0:-1])
        self.inform = nn.ModuleList(nn.Conv2d(64, a, 1) for a, _ in steps[:0:-1])
        self.up = nn.ModuleList(_layer(a, a) for a, _ in steps[:0:-1])
        self.head = nn.Conv2d(_WIDTHS[1], 1, 1)
        self.level = nn.Conv2d(64, 1, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        features, levels = self.first(inputs), []
        for down in self.down:
            levels.append(features := down(functional.avg_pool2d(features, 2)))
        source = functional.avg_pool2d(inputs[:, :1], 2)
        at_source = (levels[0] * source).sum((2, 3), keepdim=True) / source.sum((2, 3), keepdim=True)
        means = [level.mean((2, 3), keepdim=True) for level in (levels[0], levels.pop())]
        summary = self.summary(torch.cat([at_source, *means], 1))
        for lift, inform, up in zip(self.lift, self.inform, self.up, strict=True):
            coarse = functional.interpolate(lift(features), scale_factor=2.0, mode="bilinear")
            features = up(coarse + levels.pop() + inform(summary))
        half = self.head(features) + self.level(summary)
        return _OUTPUT_SCALE * functional.interpolate(half, scale_factor=2.0, mode="bilinear")


def _as_fitted(scene: ScatterScene, random: np.random.Generator) -> ScatterScene:
    """With another spectrum that transmits as much, since slabs settle the width only loosely."""
    own, depth_mm = scene.spectrum, np.array(_MATCHED_MM)
    width = own.width * random.uniform(*_WIDTH_FACTORS)
    medians_mev = own.median_mev * np.array([0.7, 0.85, 1.0, 1.2])
    kept = [Spectrum(median_mev=mev, width=width).transmission(depth_mm) for mev in medians_mev]
    median_mev = float(np.interp(own.transmission(depth_mm), kept, medians_mev)) * random.normal(
        1, _MEDIAN_SD
    )
    return replace(scene, spectrum=Spectrum(median_mev=median_mev, width=width))


def _tensors(examples: Sequence[ScatterExample], random: np.random.Generator) -> Tensor:
    """For each example: the inputs, the logarithm of the true factor, the field, and the kind of panel."""
    rows = []
    for each in examples:
        scene = _as_fitted(each.scene, random)
        physical = physical_scatter(scene)
        incident = scene.primary / scene.spectrum.transmission(scene.lit.thickness_mm)
        log_factor = np.log(np.maximum(each.scatter, 1e-3 * physical) / physical)
        truth = (
            log_factor,
            incident > _FIELD_SHARE * incident.max(),
            np.full(physical.shape, each.has_build_up),
        )
        rows.append(np.concatenate([network_inputs(scene, physical), np.array(truth, np.float32)]))
    return torch.from_numpy(np.array(rows))


def _misses(network: nn.Module, build_up: nn.Module, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Where the Monte Carlo is known: the error of the logarithm, and each cell's share of the field.

    `build_up` is a linear term for that kind of panel. It is not shipped: a slab fit takes its place.
    """
    inputs = batch[:, :-3].contiguous(memory_format=torch.channels_last)
    log_factor = network(inputs) + build_up(inputs[:, _NUMBERS, :1, :1]) * batch[:, -1:]
    miss = (log_factor[:, 0] - batch[:, -3])[:, TRAINED_CELLS, TRAINED_CELLS]
    field = batch[:, -2, TRAINED_CELLS, TRAINED_CELLS]
    return miss, field / field.sum((1, 2), keepdim=True).clamp(min=1)


def train_scatter_network(
    examples: Sequence[ScatterExample], steps: int, seed: int, report: Callable[[str], None]
) -> bytes:
    """The network as an ONNX file. The same examples and seed give the same file on one computer."""
    random = np.random.default_rng(seed)
    data = _tensors(examples, random)
    is_held_out = torch.tensor([each.body % _HELD_OUT_EVERY == 0 for each in examples])
    taught, held_out = data[~is_held_out], data[is_held_out]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = ScatterUNet(data.shape[1] - 3).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        build_up = nn.Conv2d(_NUMBERS.stop - _NUMBERS.start, 1, 1)
    for weights in build_up.parameters():
        nn.init.zeros_(weights)
    optimiser = torch.optim.AdamW(
        [*network.parameters(), *build_up.parameters()],
        _LEARNING_RATE,
        weight_decay=_WEIGHT_DECAY,
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, steps, pct_start=0.1)
    for step in range(1, steps + 1):
        batch = torch.rot90(taught[random.integers(len(taught), size=_BATCH)], step % 4, (2, 3))
        miss, field = _misses(network, build_up, batch.flip(3) if step // 4 % 2 else batch)
        loss = functional.smooth_l1_loss(miss, torch.zeros_like(miss), reduction="none", beta=_HUBER)
        optimiser.zero_grad()
        (loss.mean() + _FIELD_WEIGHT * (loss * field).sum((1, 2)).mean()).backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % max(steps // 10, 1) == 0:
            with torch.no_grad():
                taught_percent, held_percent = (
                    100 * float((miss**2 * field).sum((1, 2)).sqrt().mean())
                    for miss, field in (
                        _misses(network, build_up, part) for part in (taught[: len(held_out)], held_out)
                    )
                )
            report(f"step {step}: error in the field {taught_percent:.2f} %, held out {held_percent:.2f} %")
    return onnx_of(network, data.shape[1] - 3)
