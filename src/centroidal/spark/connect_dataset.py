"""A `BlockDataset` that uses only the public DataFrame API, with one pickled block per row.

It serves Spark Connect, and classic Spark that does not expose its Arrow conversion. There are no
broadcasts, so the centers travel in the query plan or, if they are large, as an artifact.
"""

import logging
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from centroidal.data.dataset import Aggregator, BlockDataset, KeyedTask, PartitionTransform
from centroidal.spark import exchange, worker
from centroidal.spark.session import count_partitions, get_core_count
from centroidal.spark.shared_values import (
    InlineValue,
    SharedValue,
    requires_artifact,
    share_payload,
)

logger = logging.getLogger("centroidal")

_PAYLOAD_SCHEMA = "payload binary"
_PARTS_PER_QUERY = 4  # each query scans all parts
_MAX_BYTES_PER_BATCH = "spark.sql.execution.arrow.maxBytesPerBatch"
_MAX_RECORDS_PER_BATCH = "spark.sql.execution.arrow.maxRecordsPerBatch"
_CACHE_WRITE_SETTINGS = {
    "spark.sql.inMemoryColumnarStorage.batchSize": 1,
    # Without a byte limit, Spark does not measure the batch again after every row.
    _MAX_BYTES_PER_BATCH: 2**31 - 1,
}
# By default Spark puts dozens of the 1 MB blocks in one batch, which can exhaust a small heap.
_CACHE_READ_SETTINGS = {_MAX_BYTES_PER_BATCH: 2 << 20}


@dataclass(frozen=True)
class ConnectDataset:
    """The items that `transforms` produce from the Arrow batches of each partition of `frame`.

    Attributes:
        batch_row_count: The Arrow batch size for reading the source.
        partition_count: None until the blocks are cached.
        on_persist_failure: Called if the platform rejects `persist`.
        has_large_items: Whether caching the items needs other settings than the session's. Those
            take a clone of the session, which starts Python workers of its own.
        get_private_frame: Returns `frame` in a session that ends when the blocks are uncached.
    """

    frame: DataFrame
    batch_row_count: int
    transforms: tuple[PartitionTransform, ...] = ()
    partition_count: int | None = None
    on_persist_failure: Callable[[], None] | None = None
    has_large_items: bool = True
    get_private_frame: Callable[[], DataFrame] | None = None
    has_result_limit = True

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str) -> list[P]:
        """Run all `aggregators` in one query and return their merged results."""
        return exchange.aggregate_blocks(self, aggregators, label)

    def reduce_by_key[T](self, task: KeyedTask[T], label: str) -> dict[int, T]:
        """Shuffle the (key, item) pairs, and run `task` on the items of each key."""
        core_count = get_core_count(self.frame.sparkSession)
        return exchange.reduce_by_key(self, task, 2 * core_count, label)

    def map_partitions(self, transform: PartitionTransform) -> ConnectDataset:
        """Return a dataset that lazily applies `transform` to each partition."""
        return replace(self, transforms=(*self.transforms, transform))

    @contextmanager
    def persist_blocks(self) -> Iterator[BlockDataset]:
        """Yield the same blocks, cached until the context exits if the platform allows it."""
        payloads = _map_to_payloads(self.frame, self.transforms)
        session = (
            _use_cloned_session(payloads)
            if self.has_large_items
            else nullcontext((payloads, lambda settings: None))
        )
        with session as (blocks, apply_settings), ExitStack() as stack:

            @cache
            def get_private_frame() -> DataFrame:
                is_private = blocks.sparkSession is not self.frame.sparkSession
                return blocks if is_private else stack.enter_context(_use_cloned_session(blocks))[0]

            apply_settings(_CACHE_WRITE_SETTINGS | {_MAX_RECORDS_PER_BATCH: self.batch_row_count})
            try:
                blocks.persist()
            except Exception as error:  # serverless platforms reject it
                logger.warning("Each pass reads the source again, since persist failed: %s", error)
                if self.on_persist_failure:
                    self.on_persist_failure()
                yield self
                return
            try:
                partition_count = count_partitions(blocks)  # also materializes the cache
                apply_settings(_CACHE_READ_SETTINGS)
                yield ConnectDataset(
                    blocks,
                    self.batch_row_count,
                    (_deserialize_payloads,),
                    partition_count,
                    get_private_frame=get_private_frame,
                )
            finally:
                blocks.unpersist(blocking=True)

    def map_items[T](self, task: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
        """Run `task` on each item on the executors, and return the results in order."""
        table = pa.table({"payload": list(worker.serialize_items(enumerate(items)))})
        with self.share_value(task) as (dataset, shared_task):
            inputs = dataset.frame.sparkSession.createDataFrame(table).repartition(len(items))
            transforms = (_deserialize_payloads, partial(worker.map_numbered_items, shared_task))
            results = _collect_payloads(_map_to_payloads(inputs, transforms))
        return [result for _, result in sorted(results, key=itemgetter(0))]

    def shuffle_items(self, partition_count: int) -> ConnectDataset:
        """Return the items of (key, item) pairs. Those of one key share a partition."""
        frame = self._serialize_pairs()
        if hasattr(type(frame), "repartitionById"):  # Spark 4.1 and later
            frame = frame.repartitionById(partition_count, "key")
        else:
            frame = frame.repartition(partition_count, "key")
        return replace(
            self,
            frame=frame.select("payload"),
            transforms=(_deserialize_payloads,),
            partition_count=partition_count,
            get_private_frame=None,
        )

    def collect_items(self, label: str) -> list[Any]:
        """Return all items, from one query."""
        return _collect_payloads(_map_to_payloads(self.frame, self.transforms))

    def collect_in_parts(self, part_count: int, label: str) -> Iterator[Any]:
        """Yield the items of (part index, item) pairs, with one query for every few parts."""
        pairs = self._serialize_pairs()
        query_count = -(-part_count // _PARTS_PER_QUERY)
        with ExitStack() as stack:
            parts = [pairs]
            if query_count > 1:
                with suppress(Exception):  # serverless platforms reject it
                    stack.callback(pairs.persist(StorageLevel.DISK_ONLY).unpersist, blocking=True)
                    parts = [
                        pairs.where(F.col("key") % query_count == i) for i in range(query_count)
                    ]
            for part in parts:
                yield from _collect_payloads(part.select("payload"))

    @contextmanager
    def share_value[T](self, value: T) -> Iterator[tuple[ConnectDataset, SharedValue[T]]]:
        """Yield an equal dataset, whose tasks can read `value` through the yielded reference."""
        payload = pickle.dumps(value, protocol=5)
        if not requires_artifact(self.frame.sparkSession, payload):
            yield self, InlineValue(payload)
            return
        with ExitStack() as stack:  # an artifact is deleted only with its session
            if self.get_private_frame:
                frame = self.get_private_frame()
            else:
                frame, _ = stack.enter_context(_use_cloned_session(self.frame))
            reference = share_payload(frame.sparkSession, payload)
            del payload
            yield replace(self, frame=frame), reference

    def _serialize_pairs(self) -> DataFrame:
        transforms = self.transforms  # the closure must not capture the DataFrame through `self`

        def map_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for key, item in worker.apply_transforms(transforms, batches):
                payloads = pa.array(list(worker.serialize_items([item])), pa.binary())
                yield pa.record_batch({"key": pa.array([key], pa.int32()), "payload": payloads})

        return self.frame.mapInArrow(map_partition, f"key int, {_PAYLOAD_SCHEMA}")


def _map_to_payloads(frame: DataFrame, transforms: Sequence[PartitionTransform]) -> DataFrame:
    """Apply `transforms` to the batches of each partition, and pickle each item into one row."""

    def map_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for payload in worker.serialize_items(worker.apply_transforms(transforms, batches)):
            yield pa.record_batch([pa.array([payload], pa.binary())], ["payload"])

    return frame.mapInArrow(map_partition, _PAYLOAD_SCHEMA)


def _deserialize_payloads(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    """Unpickle each row of the batches' first column."""
    return worker.deserialize_items(value.as_buffer() for batch in batches for value in batch[0])


def _collect_payloads(frame: DataFrame) -> list[Any]:
    return list(_deserialize_payloads(frame.toArrow().to_batches()))


@contextmanager
def _use_cloned_session(
    frame: DataFrame,
) -> Iterator[tuple[DataFrame, Callable[[Mapping[str, int]], None]]]:
    """Yield `frame` in a clone of its session, and a function that applies settings to the clone.

    If the session cannot be cloned, `frame` is unchanged and the function does nothing.
    """
    spark: Any = frame.sparkSession
    view_name = f"centroidal_{uuid.uuid4().hex}"
    clone = None
    with suppress(Exception):
        # Dropping a view of `frame` itself would uncache it.
        frame.where("true").createTempView(view_name)
        try:
            clone = spark.cloneSession()
            if clone.catalog.tableExists(view_name):  # the clone copies the views on first use
                frame = clone.table(view_name)
        finally:
            spark.catalog.dropTempView(view_name)

    def apply_settings(settings: Mapping[str, int]) -> None:
        if frame.sparkSession is not clone:
            return
        for key, value in settings.items():
            with suppress(Exception):
                frame.sparkSession.conf.set(key, str(value))

    try:
        yield frame, apply_settings
    finally:
        if clone is not None:  # stop() would also stop a local server
            clone.client.release_session()
            clone.client.close()
