"""Decorators that compile kernels with numba."""

from collections.abc import Callable
from typing import Any, cast

import numba

from centroidal.kernels.cache import KernelCache, find_cache_directory


def _compile[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Compile on first use, with a disk cache if a cache directory is writable."""
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    if find_cache_directory():
        dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile with strict IEEE arithmetic, so that results are bit-identical on every machine."""
    return _compile(function)


def compile_fastmath_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile with reassociation, so that sums vectorize. Use only where no label depends on it."""
    return _compile(function, fastmath={"reassoc", "nsz"})


def compile_inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper that is inlined into each kernel that calls it."""
    return cast(F, numba.njit(inline="always")(function))
