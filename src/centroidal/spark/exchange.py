"""Merging results on the executors and collecting them, for classic Spark and Spark Connect.

A result may exceed `spark.driver.maxResultSize`, a JVM's heap and Connect's message size. Such a
result travels as small chunks of its pickle, and reaches the driver in several jobs.
"""

import math
import pickle
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

from pyspark import TaskContext

from centroidal.data.dataset import (
    Aggregator,
    KeyedTask,
    PartitionTransform,
    aggregate_partition,
    group_by_key,
    merge_partials,
)
from centroidal.spark.shared_values import SharedValue

MAX_JOB_RESULT_BYTES = 128 << 20
_MAX_REDUCER_INPUT_BYTES = 16 << 30  # a reducer holds two of its inputs at a time
_KEYED_TASK_BYTES = 128 << 20  # a task holds all of its input
_CHUNK_BYTES = 256 << 10  # PySpark's shuffle joins up to 1,000 items into one record
_CHUNKS_PER_RUN = 32  # consecutive chunks that one job collects
_ASSUMED_PARTITION_COUNT = 16


class SparkDataset(Protocol):
    """The operations from which this module builds those of a `BlockDataset`."""

    @property
    def partition_count(self) -> int | None:
        """The number of partitions, or None if it is unknown."""

    @property
    def has_result_limit(self) -> bool:
        """Whether collected items pass through the driver's JVM."""

    def map_partitions(self, transform: PartitionTransform) -> Self:
        """Return a dataset that lazily applies `transform` to each partition."""

    def shuffle_items(self, partition_count: int) -> Self:
        """Return the items of (key, item) pairs. Those of one key share a partition."""

    def collect_items(self, label: str) -> Iterable[Any]:
        """Return all items, from one job."""

    def collect_in_parts(self, part_count: int, label: str) -> Iterator[Any]:
        """Yield the items of (part index, item) pairs, with one job for each part."""

    def share_value[T](self, value: T) -> AbstractContextManager[tuple[Self, SharedValue[T]]]:
        """Yield an equal dataset, whose tasks can read `value` through the yielded reference."""


def aggregate_blocks[P](
    dataset: SparkDataset, aggregators: Sequence[Aggregator[P]], label: str
) -> list[P]:
    """Implement `BlockDataset.aggregate_blocks`."""
    partial_bytes = max(1, sum(aggregator.nbytes for aggregator in aggregators))
    with dataset.share_value(aggregators) as (blocks, shared_aggregators):
        partials = blocks.map_partitions(partial(_aggregate_partition, shared_aggregators))
        if dataset.has_result_limit:
            for reducer_count in list_reducer_counts(partial_bytes, dataset.partition_count):
                chunks = partials.map_partitions(partial(_address_to_reducer, reducer_count))
                partials = chunks.shuffle_items(reducer_count).map_partitions(_merge_chunks)
        results = iter(_collect_results(partials, partial_bytes, label))
        first_result = next(results, None)
        if first_result is None:  # there is no partition
            return aggregate_partition(aggregators, ())
        return reduce(merge_partials, results, first_result)


def reduce_by_key[T](
    pairs: SparkDataset, task: KeyedTask[T], min_task_count: int, label: str
) -> dict[int, T]:
    """Implement `BlockDataset.reduce_by_key`."""
    wave_count = -(-task.input_bytes // (_KEYED_TASK_BYTES * min_task_count))
    shuffled = pairs.map_partitions(_repeat_keys).shuffle_items(max(1, wave_count) * min_task_count)
    results = shuffled.map_partitions(partial(_run_keyed_task, task))
    return dict(_collect_results(results, task.nbytes, label))


def list_reducer_counts(partial_bytes: int, partition_count: int | None) -> list[int]:
    """Return the task count of each level that merges partial results before they are collected."""
    task_count = partition_count or _ASSUMED_PARTITION_COUNT
    max_collected_count = max(1, MAX_JOB_RESULT_BYTES // partial_bytes)
    if partition_count is None:
        max_collected_count = min(max_collected_count, 2)
    max_input_count = max(2, _MAX_REDUCER_INPUT_BYTES // partial_bytes)
    reducer_counts = []
    while task_count > max_collected_count:
        task_count = max(
            min(max_collected_count, math.isqrt(task_count)), -(-task_count // max_input_count)
        )
        reducer_counts.append(task_count)
    return reducer_counts


def _collect_results(dataset: SparkDataset, nbytes: int, label: str) -> Iterable[Any]:
    if not dataset.has_result_limit or nbytes <= MAX_JOB_RESULT_BYTES // 2:
        return dataset.collect_items(label)
    part_count = -(-nbytes // MAX_JOB_RESULT_BYTES)
    chunks = dataset.map_partitions(partial(_address_to_parts, part_count))
    return _join_chunks(chunks.collect_in_parts(part_count, label))


class _Chunk(NamedTuple):
    item_id: int
    offset: int
    item_bytes: int
    content: bytes


def _split_into_chunks(items: Iterable[Any]) -> Iterator[_Chunk]:
    for item in items:
        payload = pickle.dumps(item, protocol=5)
        item_id = uuid.uuid4().int  # a recomputed item may have other bytes
        for offset in range(0, len(payload), _CHUNK_BYTES):
            yield _Chunk(item_id, offset, len(payload), payload[offset : offset + _CHUNK_BYTES])


def _join_chunks(chunks: Iterable[_Chunk]) -> Iterator[Any]:
    """Yield each item when its last chunk has arrived. The chunks may be in any order."""
    payloads: dict[int, bytearray] = {}
    received_bytes: dict[int, int] = defaultdict(int)
    for item_id, offset, item_bytes, content in chunks:
        if item_id not in payloads:
            payloads[item_id] = bytearray(item_bytes)
        payloads[item_id][offset : offset + len(content)] = content
        received_bytes[item_id] += len(content)
        if received_bytes[item_id] == item_bytes:
            yield pickle.loads(payloads.pop(item_id))
    if payloads:
        raise RuntimeError(
            "An executor was lost while its result was collected. Run the job again."
        )


def _get_partition_index() -> int:
    task = TaskContext.get()
    assert task is not None
    return task.partitionId()


def _aggregate_partition(
    aggregators: SharedValue[Sequence[Aggregator[Any]]], blocks: Iterable[Any]
) -> Iterator[Any]:
    yield aggregate_partition(aggregators.value, blocks)


def _address_to_reducer(reducer_count: int, items: Iterable[Any]) -> Iterator[tuple[int, _Chunk]]:
    reducer_index = _get_partition_index() % reducer_count
    return ((reducer_index, chunk) for chunk in _split_into_chunks(items))


def _address_to_parts(part_count: int, items: Iterable[Any]) -> Iterator[tuple[int, _Chunk]]:
    positions = count(_get_partition_index() * _CHUNKS_PER_RUN)
    return (
        (next(positions) // _CHUNKS_PER_RUN % part_count, chunk)
        for chunk in _split_into_chunks(items)
    )


def _merge_chunks(chunks: Iterable[_Chunk]) -> Iterator[Any]:
    """Yield the merged partial results, or nothing for an empty partition."""
    partials = _join_chunks(chunks)
    for first_partial in partials:
        yield reduce(merge_partials, partials, first_partial)


def _repeat_keys(pairs: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    return ((pair[0], pair) for pair in pairs)


def _run_keyed_task(task: KeyedTask[Any], pairs: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    groups = group_by_key(pairs)
    return ((key, task(key, groups.pop(key))) for key in list(groups))
