"""A PNG in a PDF. Both compress pixels in the same way, so they are copied and not encoded again."""

import hashlib
import struct
from io import BytesIO
from typing import Any

import PIL.Image
from reportlab.pdfbase.pdfdoc import PDFDictionary, PDFName, PDFStream
from reportlab.platypus import Flowable, Image

# The end of a PNG's header: 8 bits, RGB, deflated, filtered by row, and not interlaced.
_PLAIN_RGB, _KIND = bytes([8, 2, 0, 0, 0]), slice(24, 29)
_FILTERED_BY_ROW = 15  # PDF's number for PNG's predictors


def picture(png: bytes, width: float, height: float) -> Flowable:
    """`width` and `height` are in points. Raises an error if the PNG is damaged."""
    if png[_KIND] != _PLAIN_RGB:
        return Image(BytesIO(png), width, height)
    PIL.Image.open(BytesIO(png)).verify()
    return _Copied(png, width, height)


class _Copied(Flowable):  # type: ignore[misc]
    def __init__(self, png: bytes, width: float, height: float) -> None:
        super().__init__()
        self._png, self.width, self.height, self.hAlign = png, width, height, "CENTER"

    def draw(self) -> None:
        canvas: Any = self.canv
        name = hashlib.sha256(self._png).hexdigest()[:32]
        if not canvas.hasForm(name):
            canvas._doc.addForm(name, _stream_of(self._png))
        canvas.scale(self.width, self.height)
        canvas.doForm(name)


def _stream_of(png: bytes) -> PDFStream:
    columns, rows = struct.unpack(">II", png[16:24])
    chunks, start, kind = [], 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack(">I4s", png[start : start + 8])
        if kind == b"IDAT":
            chunks.append(png[start + 8 : start + 8 + length])
        start += length + 12
    entries = {
        "Type": PDFName("XObject"),
        "Subtype": PDFName("Image"),
        "Width": columns,
        "Height": rows,
        "ColorSpace": PDFName("DeviceRGB"),
        "BitsPerComponent": 8,
        "Filter": PDFName("FlateDecode"),
        "DecodeParms": PDFDictionary({"Predictor": _FILTERED_BY_ROW, "Colors": 3, "Columns": columns}),
    }
    return PDFStream(PDFDictionary(entries), b"".join(chunks))
