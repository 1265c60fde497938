"""Keeping the details of an unexpected error, so that its message can be one line."""

import os
import tempfile
from datetime import datetime

from platformdirs import user_log_path

from epidverify import __version__


def log_crash(details: str) -> str:
    """Write a traceback to a new file that only the user can read, and return the words that say where."""
    try:
        folder = user_log_path("epidverify", appauthor=False, ensure_exists=True)
        descriptor, file = tempfile.mkstemp(".log", f"crash-{datetime.now():%Y%m%d-%H%M%S}-", folder)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(f"epidverify {__version__}\n{details}")
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home folder.
        return f"the details could not be saved ({error})"
    return f"the details are in {file}"
