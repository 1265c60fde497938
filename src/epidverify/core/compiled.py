"""Typed decorators for the loops that numba compiles."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

if TYPE_CHECKING:
    prange = range
else:
    prange = numba.prange


def compiled(function: Function) -> Function:
    return _cached(function, nogil=True)


def inlined(function: Function) -> Function:
    """Compile into each caller, whose loop can then be vectorised, with fused multiply-adds."""
    options = {"forceinline": True, "fastmath": {"contract"}, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))  # type: ignore[call-overload]


def threaded(function: Function) -> Function:
    """Compile with `prange` loops spread over the cores."""
    return _cached(function, parallel=True)


def _cached(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    # numba raises this where no folder is writable. Each run then compiles for itself.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(Function, dispatcher)
