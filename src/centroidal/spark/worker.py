"""Functions that run in an executor's Python worker: serialization and transforms."""

import gc
import os
import pickle
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from centroidal.data.dataset import PartitionTransform, chain_transforms
from centroidal.spark import compat
from centroidal.spark.shared_values import SharedValue

_MAX_UNFROZEN_OBJECTS = 50_000


class SpillFile(NamedTuple):
    """A local file of consecutive pickles."""

    path: str
    item_count: int


def serialize_items(items: Iterable[Any]) -> Iterator[bytes]:
    """Pickle each item."""
    return (pickle.dumps(item, protocol=5) for item in items)


def deserialize_items(payloads: Iterable[Any]) -> Iterator[Any]:
    """Unpickle each bytes-like payload."""
    return map(pickle.loads, payloads)


def write_spill_file(directory: str, items: Iterable[Any]) -> Iterator[SpillFile]:
    """Write a task's blocks or partial results to one new file, and yield a reference to it."""
    path = os.path.join(directory, uuid.uuid4().hex)
    item_count = 0
    with open(path, "wb") as file:
        for item in items:
            pickle.dump(item, file, protocol=5)
            item_count += 1
    yield SpillFile(path, item_count)


def read_spill_files(spill_files: Iterable[SpillFile]) -> Iterator[Any]:
    """Yield the items that `write_spill_file` wrote."""
    for path, item_count in spill_files:
        with open(path, "rb") as file:
            yield from (pickle.load(file) for _ in range(item_count))


def deserialize_arrow_batches(
    schema: pa.Schema, payloads: Iterable[bytes]
) -> Iterator[pa.RecordBatch]:
    """Decode Arrow IPC record batch messages without copying."""
    return (pa.ipc.read_record_batch(pa.py_buffer(payload), schema) for payload in payloads)


def apply_transforms(
    transforms: Sequence[PartitionTransform], items: Iterable[Any]
) -> Iterator[Any]:
    """Apply `transforms` in order to the items of one partition."""
    compat.enable_tcp_quickack()
    yield from chain_transforms(transforms, items)
    freeze_gc_objects()


def map_numbered_items(task: SharedValue[Any], pairs: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Apply `task` to the item of each (index, item) pair."""
    return ((index, task.value(item)) for index, item in pairs)


def freeze_gc_objects() -> None:
    """Exclude the long-lived objects of numba and pandas from garbage collection.

    Spark runs a full collection after every task, and traversing them takes longer than many tasks.
    """
    if len(gc.get_objects()) > _MAX_UNFROZEN_OBJECTS:
        gc.collect()
        gc.freeze()
