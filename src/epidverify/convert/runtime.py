"""Running a network from its ONNX file, without torch."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.threads import thread_count


@dataclass(frozen=True, eq=False)
class Network:
    """One input and one output, each of shape (1, channels, rows, columns)."""

    onnx: bytes

    def __call__(self, channels: Floats) -> Floats:
        """From (channels, rows, columns) to the first output channel."""
        feed = {self._session.get_inputs()[0].name: np.ascontiguousarray(channels[None], np.float32)}
        output: Floats = self._session.run(None, feed)[0][0, 0]
        return output

    @cached_property
    def _session(self) -> Any:
        # The official builds send telemetry unless this is set before the import.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = thread_count(os.environ.get("OMP_NUM_THREADS", "")) or 0
        return onnxruntime.InferenceSession(self.onnx, options, providers=["CPUExecutionProvider"])
