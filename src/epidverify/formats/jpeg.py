"""Lossless JPEG, decoded in a process of its own.

On a damaged stream GDCM can crash the interpreter, or return wrong pixels and say so only on stderr.
"""

import struct
import subprocess
import sys
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

_DECODE = """
import io, sys, numpy, pydicom
pixels = io.BytesIO()
numpy.save(pixels, pydicom.dcmread(io.BytesIO(sys.stdin.buffer.read()), force=True).pixel_array)
sys.stdout.buffer.write(pixels.getvalue())
"""
_FRAME_HEADER = b"\xff\xc3\x00\x0b"
_PATIENCE_S = 120


def decode(dataset: Dataset) -> NDArray[Any]:
    """Raises ValueError or a subprocess error if the stream is damaged."""
    # The stream's own size is what GDCM allocates, so it must be the size that was checked.
    start = dataset.PixelData.index(_FRAME_HEADER) + len(_FRAME_HEADER) + 1
    if struct.unpack_from(">HH", dataset.PixelData, start) != (dataset.Rows, dataset.Columns):
        raise ValueError("the stream's size is not the image's")
    file = BytesIO()
    dataset.save_as(file)
    command = [sys.executable, "-P", "-c", _DECODE]
    done = subprocess.run(
        command, input=file.getvalue(), capture_output=True, check=True, timeout=_PATIENCE_S
    )
    if b"Corrupt JPEG" in done.stderr:
        raise ValueError("the stream is corrupt")
    pixels: NDArray[Any] = np.load(BytesIO(done.stdout))
    return pixels
