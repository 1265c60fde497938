"""Typed decorators for the loops that numba compiles."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

if TYPE_CHECKING:
    prange = range
else:
    prange = numba.prange


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """Compile into each caller, whose loop can then be vectorised, with fused multiply-adds."""
    options = {"forceinline": True, "fastmath": {"contract"}, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))  # type: ignore[call-overload]


def threaded(function: Function) -> Function:
    """Compile with `prange` loops spread over the cores."""
    return cast(Function, numba.njit(cache=True, parallel=True, error_model="numpy")(function))
