"""Limiting BLAS to one thread.

The work is already parallel over rows, and results must not depend on the number of cores.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import scipy.linalg  # noqa: F401  # loads the BLAS that numba calls, so that it can be limited
from threadpoolctl import threadpool_limits

# Threads may exit in any order, so each one pops the newest limit. The last thread to exit restores
# the original thread count.
_active_limits: list[threadpool_limits] = []
_limits_lock = Lock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside the context. Thread-safe and reentrant."""
    with _limits_lock:
        _active_limits.append(threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _limits_lock:
            _active_limits.pop().restore_original_limits()
