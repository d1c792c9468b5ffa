"""A `BlockDataset` for classic Spark, backed by an RDD.

Blocks are cached as raw bytes, which reach the Python workers without decoding in the JVM.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pyspark import StorageLevel

from centroidal.data.dataset import Aggregator, BlockDataset, KeyedTask, PartitionTransform
from centroidal.spark import compat, exchange, worker
from centroidal.spark.session import set_job_description
from centroidal.spark.shared_values import SharedValue, share_through_directory

if TYPE_CHECKING:  # pyspark-client has no RDD
    from pyspark import RDD


@dataclass(frozen=True)
class RddDataset:
    """The items that `transforms` produce from each partition of `rdd`.

    Attributes:
        spill_directory: A directory shared by the driver and all tasks, through which
            shared values and results bypass the JVM.
    """

    rdd: RDD[Any]
    transforms: tuple[PartitionTransform, ...]
    spill_directory: str | None = None

    @property
    def partition_count(self) -> int:
        return self.rdd.getNumPartitions()

    @property
    def has_result_limit(self) -> bool:
        return self.spill_directory is None

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str) -> list[P]:
        """Run all `aggregators` in one pass and return their merged results."""
        return exchange.aggregate_blocks(self, aggregators, label)

    def reduce_by_key[T](self, task: KeyedTask[T], label: str) -> dict[int, T]:
        """Shuffle the (key, item) pairs, and run `task` on the items of each key."""
        return exchange.reduce_by_key(self, task, 2 * self.rdd.context.defaultParallelism, label)

    def map_partitions(self, transform: PartitionTransform) -> RddDataset:
        """Return a dataset that lazily applies `transform` to each partition."""
        return replace(self, transforms=(*self.transforms, transform))

    @contextmanager
    def persist_blocks(self) -> Iterator[BlockDataset]:
        """Yield the same blocks, computed once and cached until the context exits."""
        payloads = self._apply_transforms().mapPartitions(worker.serialize_items)
        cached = compat.disable_pickling(payloads)
        # DISK_ONLY relies on the OS page cache. Spark does not account for its readers' buffers,
        # so blocks on a small heap, next to Parquet row groups, run an executor out of memory.
        cached.persist(StorageLevel.DISK_ONLY).setName("centroidal: blocks")
        try:
            yield replace(self, rdd=cached, transforms=(worker.deserialize_items,))
        finally:
            cached.unpersist(blocking=True)

    def map_items[T](self, task: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
        """Run `task` on each item in its own Spark task, and return the results in order."""
        pairs = self.rdd.context.parallelize(enumerate(items), len(items))
        with self.share_value(task) as (_, shared_task):
            results = RddDataset(pairs, (partial(worker.map_numbered_items, shared_task),))
            return [result for _, result in results.collect_items(label)]

    def shuffle_items(self, partition_count: int) -> RddDataset:
        """Return the items of (key, item) pairs, in the partition `key % partition_count`."""
        pairs = self._apply_transforms().partitionBy(partition_count, int)
        return replace(self, rdd=pairs.values(), transforms=())

    def collect_items(self, label: str) -> Iterable[Any]:
        """Return all items, from one job."""
        items = self._apply_transforms()
        if self.spill_directory:
            items = items.mapPartitions(partial(worker.write_spill_file, self.spill_directory))
        with set_job_description(self.rdd.context, label):
            collected = items.collect()
        return _consume_spill_files(collected) if self.spill_directory else collected

    def collect_in_parts(self, part_count: int, label: str) -> Iterator[Any]:
        """Yield the items of (part index, item) pairs, with one job for each part."""
        pairs = self._apply_transforms()
        with set_job_description(self.rdd.context, label):
            collected: Iterable[Any]
            if part_count == 1:
                collected = pairs.collect()
            else:
                collected = pairs.partitionBy(part_count, int).toLocalIterator()
            yield from (item for _, item in collected)

    @contextmanager
    def share_value[T](self, value: T) -> Iterator[tuple[RddDataset, SharedValue[T]]]:
        """Yield this dataset, and a reference through which its tasks can read `value`."""
        if self.spill_directory:
            with share_through_directory(value, self.spill_directory) as reference:
                yield self, reference
            return
        broadcast = self.rdd.context.broadcast(value)
        try:
            yield self, broadcast
        finally:
            compat.clear_pending_broadcasts(self.rdd.context)
            broadcast.destroy()

    def _apply_transforms(self) -> RDD[Any]:
        return self.rdd.mapPartitions(partial(worker.apply_transforms, self.transforms))


def _consume_spill_files(spill_files: Iterable[worker.SpillFile]) -> Iterator[Any]:
    """Yield the items of each file, then delete it."""
    for spill_file in spill_files:
        yield from worker.read_spill_files([spill_file])
        os.remove(spill_file.path)
