"""Turning what a script passes into the types of the stages, or refusing it with the reason."""

import math
from collections.abc import Iterable
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TypeVar

from epidverify.core.errors import InputError

StrPath = str | PathLike[str]
T = TypeVar("T")


def is_many(value: object) -> bool:
    """Whether this is a list, or the like. A string is one path."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def as_path(value: object, name: str, others: str = "") -> Path:
    """`others` names what else the argument may be, for the message."""
    if not isinstance(value, str | PathLike):
        raise TypeError(f"{name} must be {others}a path, not {type(value).__name__}")
    if value == "":
        # It would stand for the working folder, and all that lies under it.
        raise InputError(f"{name} is an empty path: name a file or a folder")
    return Path(value).expanduser()


def checked(value: T | None, kind: type[T], name: str) -> T | None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def positive(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}: give a positive number")
    return float(value)
