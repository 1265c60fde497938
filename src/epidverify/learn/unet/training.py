"""Fitting the default model to one machine."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from safetensors.numpy import save
from torch import nn

from epidverify.convert.analytic import SPACING_MM, AnalyticConverter
from epidverify.convert.unet import MODULATION_FILE, NETWORK_FILE
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.learn.checkpoints import restore_checkpoint, save_checkpoint
from epidverify.learn.examples import Example, Fitted, TrainingRun
from epidverify.learn.export import onnx_of
from epidverify.learn.unet.model import Model
from epidverify.learn.unet.network import new_corrector
from epidverify.learn.unet.samples import Sample, sample_of
from epidverify.machine.trained import Epoch

_STEPS, _FEWEST_EPOCHS = 600, 5
_TRUNK_RATE, _HEAD_RATE, _MODULATION_RATE = 3e-3, 5e-3, 2e-2
_WARM_UP_SHARE = 0.05


def fit(examples: Sequence[Example], analytic: AnalyticConverter, run: TrainingRun) -> Fitted:
    if run.spacing_mm not in (None, SPACING_MM):
        raise InputError(f"unet works on the analytic converter's {SPACING_MM:g} mm grid: give no spacing")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    samples = []
    for done, example in enumerate(examples):
        run.progress("Preparing beams", done, len(examples))
        samples.append(sample_of(example, analytic, run.seed + done, device))
    model = Model(new_corrector(run.seed)).to(device)
    epochs = epochs_for(len(samples))
    history = optimise(model, samples, min(epochs, run.most_epochs or epochs), run)
    gains = model.gains.detach().cpu().numpy()
    return Fitted(
        {NETWORK_FILE: onnx_of(model.corrector, 1), MODULATION_FILE: save({"gains": gains})}, history
    )


def epochs_for(beams: int) -> int:
    return max(math.ceil(_STEPS / beams), _FEWEST_EPOCHS)


def optimise(model: Model, samples: Sequence[Sample], epochs: int, run: TrainingRun) -> tuple[Epoch, ...]:
    """Adam, a beam at a time."""
    groups = [
        (list(model.corrector.trunk.parameters()), _TRUNK_RATE),
        (list(model.corrector.head.parameters()), _HEAD_RATE),
        ([model.modulation], _MODULATION_RATE),
    ]
    optimiser = torch.optim.Adam([{"params": parameters} for parameters, _ in groups], betas=(0.9, 0.99))
    checkpoint = run.checkpoints and run.checkpoints / "unet.safetensors"
    modules: dict[str, nn.Module] = {"model": model}
    state = restore_checkpoint(checkpoint, modules, optimiser) if checkpoint else None
    history = [Epoch.model_validate(epoch) for epoch in state["history"]] if state else []
    for epoch in range(len(history), epochs):
        run.progress("Training", epoch, epochs)
        random, losses = np.random.default_rng([run.seed, epoch]), []
        for step, index in enumerate(random.permutation(len(samples)), epoch * len(samples)):
            share = _schedule((step + 0.5) / (epochs * len(samples)))
            for group, (_, rate) in zip(optimiser.param_groups, groups, strict=True):
                group["lr"] = share * rate
            loss = model.loss(samples[index], random)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
            losses.append(loss.item())
        if not np.isfinite(losses).all():
            raise EpidVerifyError("the training of unet diverged: try another seed")
        history.append(Epoch(learning_rate=share * _TRUNK_RATE, training_loss=float(np.mean(losses))))
        if checkpoint:
            save_checkpoint(
                checkpoint, modules, optimiser, {"history": [each.model_dump() for each in history]}
            )
    return tuple(history)


def _schedule(done: float) -> float:
    return min(done / _WARM_UP_SHARE, 1.0) * (1 + math.cos(math.pi * done)) / 2
