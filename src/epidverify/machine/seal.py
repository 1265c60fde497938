"""The seal that shows whether stored values were lost or edited.

It is a hash of the values and not of the bytes, so line ends, comments, order and 3 for 3.0 do not break it.
It guards against accidents: anyone can compute a new one.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from epidverify.core.errors import InputError

SEAL = "seal"


class Damaged(InputError):
    """A stored file is not as it was written. The message says how that shows."""


def seal_of(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(_canonical(values), sort_keys=True).encode()).hexdigest()


def check_seal(values: Mapping[str, Any], seal: object) -> None:
    if seal is None:
        raise Damaged("its seal is missing, so it was cut short or edited")
    if seal != seal_of(values):
        raise Damaged("its values do not match its seal, so some were lost or edited")


def check_last_number(text: str) -> None:
    """For a text that ends with values which no seal covers."""
    if text[-1:].isdigit():
        raise Damaged("its last number may be cut short. If it is whole, add a line break after it")


def dotted_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The full name of every value in a table and in the tables under it."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from dotted_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def _canonical(value: Any) -> object:
    if isinstance(value, Mapping):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, datetime):
        return value.isoformat()
    return value if isinstance(value, int | str) else str(value)
