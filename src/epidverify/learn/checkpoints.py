"""Training state on disk, without pickle, so that a killed run resumes."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from epidverify.storage import staged_folder


def save_checkpoint(
    path: Path,
    modules: Mapping[str, torch.nn.Module],
    optimiser: torch.optim.Optimizer,
    state: Mapping[str, Any],
) -> None:
    """`state` is whatever else the training loop needs, as JSON values."""
    moments = optimiser.state_dict()
    tensors = {
        f"{owner}/{name}": tensor
        for owner, module in modules.items()
        for name, tensor in module.state_dict().items()
    }
    tensors |= {
        f"optimiser/{index}/{name}": tensor
        for index, own in moments["state"].items()
        for name, tensor in own.items()
    }
    content = save(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()},
        {"state": json.dumps(state), "groups": json.dumps(moments["param_groups"])},
    )
    with staged_folder(path.parent) as stage:
        (stage / path.name).write_bytes(content)


def restore_checkpoint(
    path: Path, modules: Mapping[str, torch.nn.Module], optimiser: torch.optim.Optimizer
) -> dict[str, Any] | None:
    """Load the modules and the optimiser in place, and return the state.

    None if there is no checkpoint, or one that is cut short: the training then starts again.
    """
    if not path.is_file():
        return None
    by_owner: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    try:
        opened = safe_open(path, "pt")
    except SafetensorError:
        return None
    with opened as file:
        metadata = file.metadata()
        for key in file.keys():  # noqa: SIM118  (not a dict)
            owner, _, name = key.rpartition("/")
            by_owner[owner][name] = file.get_tensor(key).clone()
    for owner, module in modules.items():
        module.load_state_dict(by_owner.pop(owner))
    moments = {int(owner.split("/")[1]): own for owner, own in by_owner.items() if "/" in owner}
    # Loaded moments keep their own memory layout, which fused optimisers need to be the parameters'.
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    for index, own in moments.items():
        own |= {name: torch.empty_like(parameters[index]).copy_(t) for name, t in own.items() if t.ndim}
    optimiser.load_state_dict({"state": moments, "param_groups": json.loads(metadata["groups"])})
    state: dict[str, Any] = json.loads(metadata["state"])
    return state
