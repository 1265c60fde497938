"""Knowing a log by its first bytes, and what its file's name may tell."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import PurePosixPath

from epidverify.core.log import LogFormat

TRAJECTORY_MARK = b"VOSTL\0"
# Where a virtual linac signs its logs, so that none is taken for a real one.
SIMULATED = "SIMULATED"
_TRF = re.compile(rb"\x13\d\d[/-]\d\d[/-]\d\d \d\d:\d\d:\d\d Z")
# The version's letter, the patient, the plan, and then the tolerance, the leaves and the scale.
_DYNALOG = re.compile(rb"(\xef\xbb\xbf)?[A-Z] *\r?\n[^\n]*\n[^\n]*\n( *\d+ *\r?\n){3}")
_TRAJECTORY_NAME = re.compile(r"(?P<named_for>.*)_(?P<time>\d{14})\.bin", re.IGNORECASE)
_DYNALOG_NAME = re.compile(r"[AB](?P<time>\d{14})_(?P<named_for>.*)\.dlg", re.IGNORECASE)


def log_format_of(head: bytes) -> LogFormat | None:
    if head.startswith(TRAJECTORY_MARK):
        return "trajectory log"
    return "TRF" if _TRF.match(head) else "Dynalog" if _DYNALOG.match(head) else None


def base_name(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).name


def in_a_name(text: str) -> str:
    """The text without the characters that a file's name cannot hold on Windows."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", text)


def name_hints(name: str) -> tuple[str, datetime | None]:
    """What a Varian linac named the file for, and the time in the name. Both are empty for any other name."""
    for pattern in (_TRAJECTORY_NAME, _DYNALOG_NAME):
        if found := pattern.match(base_name(name)):
            with suppress(ValueError):
                time = datetime.strptime(found["time"], "%Y%m%d%H%M%S")
                if 1990 <= time.year <= 2200:
                    return found["named_for"], time
    return "", None
