"""Users' text, made fit for a page, a terminal or a file's name."""

import re
import unicodedata

_LONGEST_PART = 32


def printable(text: str) -> str:
    """Without the codes that steer a terminal or turn the direction of writing."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def file_stem(prefix: str, *parts: object) -> str:
    """Safe on every file system. The prefix keeps it clear of names that Windows reserves, such as CON."""
    plain = (unicodedata.normalize("NFKD", str(part)).encode("ascii", "ignore").decode() for part in parts)
    safe = (re.sub(r"[^A-Za-z0-9]+", "-", part)[:_LONGEST_PART].strip("-") for part in plain)
    return "_".join([prefix, *filter(None, safe)])
