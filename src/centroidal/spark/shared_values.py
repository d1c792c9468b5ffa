"""References to values that every task reads, where a broadcast is unavailable or slower."""

import hashlib
import os
import pickle
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from pyspark.sql import SparkSession

from centroidal.spark.session import is_connect

MAX_INLINE_BYTES = 16 << 20  # Spark Connect limits a plan to 128 MiB, and its server caches plans
# The last file that this worker loaded. Later tasks reuse the value, and the state derived from it.
_loaded_values: dict[str, Any] = {}


class SharedValue[T](Protocol):
    """A small, picklable reference. A `Broadcast` is one."""

    @property
    def value(self) -> T:
        """The value, in a task."""


@dataclass(frozen=True)
class InlineValue:
    """A pickle that travels with the task's function."""

    payload: bytes

    @cached_property
    def value(self) -> Any:
        return pickle.loads(self.payload)


@dataclass(frozen=True)
class FileValue:
    """A pickle file, at an absolute path or at one relative to the session's artifacts."""

    path: str

    @cached_property
    def value(self) -> Any:
        from pyspark import SparkFiles  # pyspark-client does not have it

        if self.path not in _loaded_values:
            _loaded_values.clear()
            with open(SparkFiles.get(self.path), "rb") as file:
                _loaded_values[self.path] = pickle.load(file)
        return _loaded_values[self.path]


@contextmanager
def share_through_directory(value: Any, directory: str) -> Iterator[FileValue]:
    """Yield a reference to a file in `directory`, which the driver and all tasks can read."""
    path = Path(directory, uuid.uuid4().hex).absolute()
    try:
        with path.open("wb") as file:
            pickle.dump(value, file, protocol=5)
        yield FileValue(str(path))
    finally:
        path.unlink(missing_ok=True)


def requires_artifact(spark: SparkSession, payload: bytes) -> bool:
    """Return whether a function cannot hold `payload`. Classic Spark broadcasts a large one."""
    return is_connect(spark) and len(payload) > MAX_INLINE_BYTES


def share_payload(spark: SparkSession, payload: bytes) -> InlineValue | FileValue:
    """Return a reference to the pickle `payload`. A large one is kept until `spark` ends."""
    if not requires_artifact(spark, payload):
        return InlineValue(payload)
    name = f"centroidal-{hashlib.sha256(payload).hexdigest()}"  # an equal value is stored once
    with tempfile.TemporaryDirectory() as directory:
        Path(path := os.path.join(directory, name)).write_bytes(payload)
        spark.addArtifact(path, file=True)
    return FileValue(name)
