"""Stored `unet` models whose correction is a chosen filter, so that a test knows what they do."""

import hashlib
from datetime import UTC, datetime

import numpy as np
from builders import SIX_MV
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save

from epidverify.convert.unet import MODULATION_FILE, MODULATION_GRID, NETWORK_FILE
from epidverify.machine.models import save_model
from epidverify.machine.trained import TrainedModel, commissioning_sha256


def filter_files(kernel=((0.0,),), gain=1.0):
    """The dose becomes (dose + dose ⊗ kernel) × gain."""
    weights = numpy_helper.from_array(np.array(kernel, np.float32)[None, None], "weights")
    ends = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, "y", "x"]) for name in ("in", "out")
    ]
    node = helper.make_node("Conv", ["in", "weights"], ["out"], auto_pad="SAME_UPPER")
    graph = helper.make_graph([node], "filter", ends[:1], ends[1:], [weights])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    gains = np.full(MODULATION_GRID.shape, gain, np.float32)
    return {NETWORK_FILE: model.SerializeToString(), MODULATION_FILE: save({"gains": gains})}


def smoothing(rows):
    """A correction that averages the dose over this many rows, and so hides a single leaf."""
    kernel = np.full((rows, 1), 1 / rows)
    kernel[rows // 2] -= 1
    return kernel


def install(clinic, files, valid=(), **changes):
    score = {"mean_gamma": 0.1, "pass_rate_percent": 100}
    spans = {"distance_mm": (980, 1020), "area_cm2": (1, 900)}
    spans |= dict.fromkeys(("panel_x_mm", "panel_y_mm", "field_x_mm", "field_y_mm"), (-120, 120))
    record = {
        "format_version": 1,
        "name": "unet",
        "trained_at": datetime(2025, 2, 1, tzinfo=UTC),
        "software_version": "0",
        "seed": 0,
        "commissioning_sha256": commissioning_sha256(clinic.machine.qualities["6x"]),
        "targets": "predicted",
        "simulated": True,
        "accepted": True,
        "beats_analytic": True,
        "held_out_beams": 1,
        "held_out": score,
        "held_out_analytic": score,
        "transfers": (),
        "valid": spans | dict(valid),
        "most_disagreement": {"rms_percent": 1.5, "peak_percent": 2.0},
        "file_sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "image_sha256": (),
    }
    save_model(clinic.folder, SIX_MV, TrainedModel.model_validate(record | changes), files, "")
