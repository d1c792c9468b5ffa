"""The disk cache of compiled kernels.

numba invalidates a function's cache entry only when that function's own file changes, although the
machine code includes every kernel that it calls. This cache is keyed on the source of the whole
package instead, and treats any read or write failure as a cache miss.
"""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numba
from numba.core import caching


@cache
def compute_source_digest() -> str:
    """Hash numba's version and every module of this package, which may be inside a zip."""
    digest = hashlib.sha256(numba.__version__.encode())
    for module in sorted(resources.files(__package__).iterdir(), key=lambda entry: entry.name):
        if module.is_file():
            digest.update(module.read_bytes())
    return digest.hexdigest()[:16]


def _list_cache_roots() -> Iterator[Path]:
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(configured, "centroidal")
    # Before the package directory, since Spark unpacks --archives again for each application.
    with suppress(RuntimeError):  # the user has no home directory
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "centroidal")
    yield Path(__file__).parent / "__pycache__"


@cache
def find_cache_directory() -> Path | None:
    """Return the first writable cache directory for this source version, or None."""
    for root in _list_cache_roots():
        directory = root / f"kernels-{compute_source_digest()}"
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    return None


class _CacheLocator(caching._CacheLocator):
    def get_cache_path(self) -> str:
        return str(find_cache_directory())

    def get_source_stamp(self) -> str:
        return compute_source_digest()

    def get_disambiguator(self) -> str:
        return "kernel"

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Self:
        return cls()


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes: list[Any] = [_CacheLocator]  # noqa: RUF012


class _CacheFile(caching.IndexDataCacheFile):
    def _load_index(self) -> Any:
        """Return an empty index for a corrupt file, so that the next save replaces it."""
        with suppress(Exception):
            return super()._load_index()
        return {}

    def _data_name(self, number: int) -> Any:
        """Return a unique name: concurrent workers would give two signatures the same number."""
        return super()._data_name(uuid.uuid4().int >> 64)


class KernelCache(caching.FunctionCache):
    """numba's function cache in `find_cache_directory()`."""

    _impl_class = _CacheImplementation

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFile(
            self.cache_path, self._impl.filename_base, compute_source_digest()
        )

    def _guard_against_spurious_io_errors(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return suppress(Exception)
