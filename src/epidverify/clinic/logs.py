"""The service's technical log, which holds no patient data.

Libraries quote what they are given: pydicom a bad value, pynetdicom a data set, uvicorn a search. So only
the service's own messages are written. Of any other record, and of any exception, only the place is kept.
"""

import logging
import threading
import traceback
from logging.handlers import RotatingFileHandler
from pathlib import Path

log = logging.getLogger("epidverify.clinic")


class PrivateFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        place = f"{record.name} at {record.filename}:{record.lineno} (its text is withheld)"
        line = f"{self.formatTime(record)} {record.levelname} "
        line += record.getMessage() if record.name == log.name else place
        error = record.exc_info[1] if record.exc_info else None
        return f"{line}\n{without_message(error)}" if error else line


def without_message(error: BaseException) -> str:
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def keep_logs_private(file: Path | None = None) -> None:
    """For a whole process: log to standard error and, if given, a file."""
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if file:
        handlers.append(RotatingFileHandler(file, maxBytes=5_000_000, backupCount=5, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(PrivateFormatter())
    logging.basicConfig(handlers=handlers, level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    # A handler that fails, as on a full disk, would print the record's own text.
    logging.raiseExceptions = False
    log.setLevel(logging.INFO)
    threading.excepthook = lambda failure: log.error("a thread stopped", exc_info=failure.exc_value)
