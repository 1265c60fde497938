"""A trained network as an ONNX file."""

import copy
import logging
import warnings
from typing import Any

import torch

from epidverify.convert.runtime import Network
from epidverify.core.errors import EpidVerifyError

_STRIDE = 16
_MOST_DIFFERENCE = 1e-4
# Tracing takes seconds, and each fold of a training has the same layers. So the graphs are kept, by layout.
_graphs: dict[tuple[str, int], Any] = {}


def onnx_of(module: torch.nn.Module, channels: int) -> bytes:
    """For images of any size that is a multiple of 16. The file is checked against torch."""
    module = copy.deepcopy(module).cpu().eval()
    weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    layout = (repr(module), channels)
    if layout in _graphs:
        model = copy.deepcopy(_graphs[layout])
        for stored in model.graph.initializer:
            if stored.name in weights:
                stored.raw_data = weights[stored.name].tobytes()
    else:
        model = _traced(module, channels)
        # The exporter may fold a weight away, and such a graph cannot take other weights.
        if set(weights) <= {stored.name for stored in model.graph.initializer}:
            _graphs[layout] = model
    content: bytes = model.SerializeToString()
    _check(module, Network(content), channels)
    return content


def _traced(module: torch.nn.Module, channels: int) -> Any:
    sizes = {
        axis: _STRIDE * torch.export.Dim(name, min=2, max=256) for axis, name in ((2, "rows"), (3, "columns"))
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        sample = torch.ones(1, channels, 4 * _STRIDE, 6 * _STRIDE)
        program = torch.onnx.export(module, (sample,), dynamic_shapes=(sizes,), dynamo=True, verbose=False)
    if program is None:
        raise EpidVerifyError("torch did not export the network")
    model = program.model_proto
    # The exporter notes the source files that it traced, which would put this computer's paths in the model.
    parts: tuple[Any, ...] = (
        model,
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.value_info,
        *model.graph.initializer,
    )
    for part in parts:
        part.ClearField("metadata_props")
    return model


def _check(module: torch.nn.Module, network: Network, channels: int) -> None:
    image = torch.rand(1, channels, 7 * _STRIDE, 5 * _STRIDE, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = module(image)[0, 0].numpy()
    if not abs(network(image[0].numpy()) - expected).max() <= _MOST_DIFFERENCE * abs(expected).max():
        raise EpidVerifyError("the exported network does not give what the trained one gives")
