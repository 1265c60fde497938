"""One learning step of the paper: Adam on the mean squared error, until validation stops improving."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from epidverify.core.errors import EpidVerifyError
from epidverify.learn.checkpoints import restore_checkpoint, save_checkpoint
from epidverify.learn.paper.network import PaperUnet
from epidverify.learn.paper.samples import PaperSample
from epidverify.machine.trained import Epoch

BATCH = 4
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-6
SLOWING_EPOCHS, SLOWING_FACTOR = 4, 0.8
STOPPING_EPOCHS = 5
GAMMA_EPOCHS = 5
# Each batch's gradient is scaled to this length. At its own, that of the deep layers is a thousandth of
# ADAM_EPSILON, so they stand still, and they alone see far enough to learn the effect of field size.
# At 1, the first step was unsteady on the virtual Elekta.
GRADIENT_LENGTH = 0.3
# A beam is shown at a meterset up to this many times higher or lower. The panel is linear, but a network
# with biases is so only at the doses that it has seen, and few clinical beams are as high as the squares.
METERSET_RANGE = 4.0


@dataclass(frozen=True, eq=False)
class Step:
    """`gamma` gives the present mean gamma and pass rate. `progress` is told the epochs done."""

    stage: str
    learning_rate: float
    tdm: torch.Tensor
    training: Sequence[PaperSample]
    validation: Sequence[PaperSample]
    seed: int
    most_epochs: int
    checkpoints: Path | None
    gamma: Callable[[], tuple[float, float]]
    progress: Callable[[int], None]


def epochs_since_best(history: Sequence[Epoch]) -> int:
    return (
        len(history) - 1 - int(np.argmin([each.validation_loss or 0.0 for each in history])) if history else 0
    )


def learn(network: PaperUnet, step: Step) -> list[Epoch]:
    """Leaves the network in the state that had the lowest validation loss.

    An epoch's state is the mean of the weights over its batches. The last batch's alone is so noisy that
    the early stop would fire long before the network has learned.
    """
    device, moving = step.tdm.device.type, copy.deepcopy(network)
    optimiser = torch.optim.Adam(
        moving.parameters(), step.learning_rate, ADAM_BETAS, ADAM_EPSILON, fused=True
    )
    scaler = torch.GradScaler(device, enabled=device == "cuda")
    modules, history = {"moving": moving, "best": copy.deepcopy(network)}, []
    name = f"paper-{_fingerprint(network, step)}-{step.most_epochs}.safetensors"
    path = step.checkpoints and step.checkpoints / name
    if path and (state := restore_checkpoint(path, modules, optimiser)):
        history = [Epoch.model_validate(each) for each in state["history"]]
        if state["scaler"]:
            scaler.load_state_dict(state["scaler"])
    while len(history) < step.most_epochs and epochs_since_best(history) < STOPPING_EPOCHS:
        step.progress(len(history))
        number, rate = len(history) + 1, optimiser.param_groups[0]["lr"]
        training_loss = _train_epoch(moving, network, optimiser, scaler, step, number)
        history.append(_validated(network, step, number, rate, training_loss))
        if not (waited := epochs_since_best(history)):
            modules["best"].load_state_dict(network.state_dict())
        elif waited % SLOWING_EPOCHS == 0:
            optimiser.param_groups[0]["lr"] *= SLOWING_FACTOR
        if path:
            state = {"history": [each.model_dump() for each in history], "scaler": scaler.state_dict()}
            save_checkpoint(path, modules, optimiser, state)
    network.load_state_dict(modules["best"].state_dict())
    return history


def _train_epoch(
    moving: PaperUnet,
    mean: PaperUnet,
    optimiser: torch.optim.Optimizer,
    scaler: torch.GradScaler,
    step: Step,
    number: int,
) -> float:
    # Seeded by the epoch, so that a resumed run draws what an unbroken one would.
    random = np.random.default_rng([step.seed, number, *step.stage.encode()])
    order, training_loss = random.permutation(len(step.training)), 0.0
    for count, batch in enumerate(_batches([step.training[index] for index in order]), 1):
        optimiser.zero_grad()
        factors = step.tdm.new_tensor(METERSET_RANGE ** random.uniform(-1, 1, (len(batch), 1, 1)))
        loss = _errors(moving, batch, step.tdm, factors, half=scaler.is_enabled()).mean()
        torch.autograd.backward(scaler.scale(loss))
        scaler.unscale_(optimiser)
        _rescale([each.grad for each in moving.parameters() if each.grad is not None])
        scaler.step(optimiser)
        scaler.update()
        training_loss += loss.item() * len(batch) / len(order)
        with torch.no_grad():
            for so_far, latest in zip(mean.parameters(), moving.parameters(), strict=True):
                so_far.lerp_(latest, 1 / count)
    return training_loss


def _rescale(gradients: Sequence[torch.Tensor]) -> None:
    length = torch.nn.utils.get_total_norm(gradients).clamp(min=ADAM_EPSILON)
    for gradient in gradients:
        gradient.mul_(GRADIENT_LENGTH / length)


def _validated(network: PaperUnet, step: Step, number: int, rate: float, training_loss: float) -> Epoch:
    with torch.no_grad():
        errors = [_errors(network, batch, step.tdm) for batch in _batches(step.validation)]
    validation_loss = torch.cat(errors).mean().item()
    if not math.isfinite(training_loss + validation_loss):
        raise EpidVerifyError("the training of unet-paper diverged: try another seed")
    mean_gamma, pass_rate_percent = (None, None) if number % GAMMA_EPOCHS else step.gamma()
    return Epoch(
        stage=step.stage,
        learning_rate=rate,
        training_loss=training_loss,
        validation_loss=validation_loss,
        mean_gamma=mean_gamma,
        pass_rate_percent=pass_rate_percent,
    )


def _batches(samples: Sequence[PaperSample]) -> list[Sequence[PaperSample]]:
    return [samples[first : first + BATCH] for first in range(0, len(samples), BATCH)]


def _errors(
    network: PaperUnet,
    batch: Sequence[PaperSample],
    tdm: torch.Tensor,
    factors: torch.Tensor | float = 1.0,
    half: bool = False,
) -> torch.Tensor:
    """The network sees each beam at `factors` times its meterset. The error is taken at the beam's own."""
    images = (torch.stack([sample.image for sample in batch]) * factors)[:, None]
    with torch.autocast(tdm.device.type, torch.float16, enabled=half):
        outputs = network(images)[:, 0] * tdm / factors
    return torch.stack([sample.squared_error(output) for sample, output in zip(batch, outputs, strict=True)])


def _fingerprint(network: PaperUnet, step: Step) -> str:
    """A checkpoint of other data, or from another start, is never taken up."""
    settings = step.stage, step.learning_rate, step.seed, len(step.training), GRADIENT_LENGTH, METERSET_RANGE
    digest = hashlib.sha256(repr(settings).encode())
    samples = (*step.training, *step.validation)
    for tensor in (*network.parameters(), *(t for s in samples for t in (s.image, s.target, s.known))):
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
