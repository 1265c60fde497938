"""Knowing a dose in a text file by its first bytes."""

import re
from typing import Literal

TextKind = Literal["mcc", "mapcheck", "opg", "monaco"]

_MARKS: dict[TextKind, re.Pattern[bytes]] = {
    "mapcheck": re.compile(rb"\A.{0,400}^\s*Sun Nuclear Corporation", re.MULTILINE | re.DOTALL),
    "opg": re.compile(rb"\A\s*<opimrtascii>", re.IGNORECASE),
    "monaco": re.compile(rb"^\W*(?:DosePtsxy|OutputWidLenQAplane)\W", re.MULTILINE | re.IGNORECASE),
}
_ARRAY_NAME = re.compile("OCTAVIUS|ARRAY|SEVEN29|STARCHECK")


def is_array_scan(header: dict[str, str]) -> bool:
    """Tank scans and arrays share the mcc format. The values are in capitals."""
    devices = header.get("DETECTOR", "") + header.get("SCAN_DEVICE", "")
    return header.get("TASK_NAME") == "DOSE" or bool(_ARRAY_NAME.search(devices))


def text_kind_of(head: bytes) -> TextKind | None:
    # Without its zero bytes, UTF-16 is recognised too, so that it is refused and not passed over.
    plain = re.sub(rb"\A(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)", b"", head.replace(b"\0", b""))
    lines = [line.strip() for line in plain.splitlines() if line.strip()]
    if lines and lines[0].startswith(b"BEGIN_SCAN"):
        pairs = (line.decode("latin-1").upper().partition("=") for line in lines)
        return "mcc" if is_array_scan({key.strip(): value.strip() for key, _, value in pairs}) else None
    return next((kind for kind, mark in _MARKS.items() if mark.search(b"\n".join(lines))), None)
