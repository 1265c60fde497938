"""Typed decorators for the loops that numba compiles."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile at the first call, and keep the code on disk. It runs without the GIL."""
    dispatcher: Any = numba.njit(error_model="numpy", nogil=True)(function)
    # numba raises this where no folder is writable. Each run then compiles for itself.
    with suppress(RuntimeError):
        dispatcher._cache = _QuickCache(function)  # type: ignore[no-untyped-call]
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile into each caller, whose loop can then be vectorised, with fused multiply-adds."""
    options = {"forceinline": True, "fastmath": {"contract"}, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))  # type: ignore[call-overload]


class _QuickCache(FunctionCache):
    """numba loads its whole compiler before it looks in the cache, which takes a fifth of a second.

    Cached code needs only the runtime. Where the code is not cached, compiling loads the rest.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]
        except (AttributeError, TypeError, OSError):  # Another numba, or a file in use: numba's own way.
            return super().load_overload(sig, target_context)  # type: ignore[no-untyped-call]
