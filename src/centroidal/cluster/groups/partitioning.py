"""Counting the rows of each group, and running a function on each group's rows.

A group that fits in memory is shuffled to one task. Larger groups stay where they are, and their
functions run on the driver with shared passes. Either way a function sees a `BlockDataset` of Arrow
batches, so its result does not depend on the route.
"""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from centroidal.cluster.groups.shared_passes import run_with_shared_passes
from centroidal.data.blocks import BLOCK_BYTES, resize_batches
from centroidal.data.dataset import BlockDataset, LocalDataset
from centroidal.data.groups import GroupColumn, GroupKey, find_group_indices
from centroidal.data.schema import format_as_text
from centroidal.data.vectors import extract_matrices
from centroidal.errors import InputError
from centroidal.kernels.blas import limit_blas_threads
from centroidal.kernels.matrix import Array, split_by_label

MAX_GROUP_COUNT = 20_000
MAX_TASK_GROUP_BYTES = 128 << 20  # a larger group is not shuffled
MAX_SHARED_GROUP_COUNT = 256  # large groups that share their passes; each has a driver thread
_TARGET_TASK_BYTES = 64 << 20
_BUFFER_BYTES = 32 << 20  # batches are split together, so that the pieces are not tiny
_GROUP_OVERHEAD_BYTES = 256 << 10  # the fixed time per group, as an equivalent size

log = logging.getLogger("centroidal")
_is_in_group: ContextVar[bool] = ContextVar("is_in_group", default=False)
log.addFilter(lambda record: not _is_in_group.get())  # thousands of fits would flood the log

type GroupFunction[T] = Callable[[int, BlockDataset], T]


class Shuffler(Protocol):
    """Moves Arrow batches between the partitions of a dataset."""

    def get_task_count(self, partition_count: int) -> int:
        """Return the task count that uses every core, given the input's partition count."""

    def shuffle_batches(self, pairs: BlockDataset, partition_count: int) -> BlockDataset:
        """Return the batches of (index, batch) `pairs`. Those of one index share a partition."""


@dataclass
class GroupCounts:
    """The rows and bytes of each group, and the rows of each vector length."""

    row_counts: Counter[GroupKey] = field(default_factory=Counter)
    byte_counts: Counter[GroupKey] = field(default_factory=Counter)
    vector_lengths: Counter[int] = field(default_factory=Counter)
    unknown_row_count: int = 0  # outside `GroupCounter.known_keys`
    partition_count: int = 1

    def merge(self, other: GroupCounts) -> None:
        """Accumulate the counts of `other` in place."""
        self.row_counts.update(other.row_counts)
        self.byte_counts.update(other.byte_counts)
        self.vector_lengths.update(other.vector_lengths)
        self.unknown_row_count += other.unknown_row_count
        self.partition_count += other.partition_count


@dataclass(frozen=True)
class GroupCounter:
    """An `Aggregator` of `GroupCounts` over batches with the features first and a "group" column.

    It fails as soon as a task has seen more than `MAX_GROUP_COUNT` groups, unless `known_keys`
    limits the groups that are counted.
    """

    group_column: GroupColumn
    known_keys: frozenset[GroupKey] | None = None
    nbytes = 200 * MAX_GROUP_COUNT

    def start(self) -> GroupCounts:
        return GroupCounts()

    def add(self, counts: GroupCounts, batch: pa.RecordBatch) -> None:
        entries = batch["group"].value_counts()
        keys = format_as_text(entries.field("values")).to_pylist()
        value_counts = np.full(len(batch), batch.num_columns)
        if pa.types.is_nested(batch[0].type):
            for row_indices, values in extract_matrices(batch[0]):
                counts.vector_lengths[values.shape[1]] += len(row_indices)
                is_dense = isinstance(values, np.ndarray)
                value_counts[row_indices] += values.shape[1] if is_dense else np.diff(values.indptr)
        # Sizes are estimated from the values alone, so that they do not depend on the batches.
        indices = find_group_indices(batch["group"], pa.array(keys, pa.string()))
        byte_counts = (8 * np.bincount(indices, value_counts, len(keys))).astype(np.int64).tolist()
        for key, row_count, byte_count in zip(
            keys, entries.field("counts").to_pylist(), byte_counts, strict=True
        ):
            if self.known_keys is None or key in self.known_keys:
                counts.row_counts[key] += row_count
                counts.byte_counts[key] += byte_count
            else:
                counts.unknown_row_count += row_count
        self.check_group_count(counts)

    def check_group_count(self, counts: GroupCounts) -> None:
        """Raise InputError if `counts` has too many groups."""
        if len(counts.row_counts) > MAX_GROUP_COUNT:
            raise InputError(
                f"groupCol (--group-by) {self.group_column.name!r} has at least"
                f" {len(counts.row_counts):,} different values, above the limit of"
                f" {MAX_GROUP_COUNT:,} groups. Use a coarser column, or fit in parts."
            )


@dataclass(frozen=True)
class GroupedDataset:
    """Batches with a "group" column, and the groups that `GroupCounter` found in them."""

    batches: BlockDataset
    shuffler: Shuffler
    keys: Sequence[GroupKey]
    counts: GroupCounts

    def list_large_groups(self) -> list[int]:
        """Return the indices in `keys` of the groups that are too large for one task."""
        sizes = self.counts.byte_counts
        return [index for index, key in enumerate(self.keys) if sizes[key] > MAX_TASK_GROUP_BYTES]

    def map_groups[T](self, function: GroupFunction[T], label: str) -> list[T]:
        """Return `function(index, batches)` for the group at each index of `keys`.

        The batches have no "group" column. `function` must be picklable. It runs with one BLAS
        thread, and its log records are dropped.
        """
        function = partial(_call_without_logging, function)
        key_array = pa.array(self.keys, pa.string())
        large_groups = self.list_large_groups()
        results: dict[int, T] = {}
        task_indices = self._assign_tasks(large_groups)
        if (task_count := int(task_indices.max()) + 1) > 0:
            pairs = self.batches.map_partitions(partial(_split_batches, key_array, task_indices))
            partitions = self.shuffler.shuffle_batches(pairs, task_count)
            groups = partitions.map_partitions(_collect_groups)
            results |= groups.aggregate_blocks([_GroupRunner(function)], label)[0].by_group
        for group_indices in batched(large_groups, MAX_SHARED_GROUP_COUNT, strict=False):
            labels = np.full(len(self.keys) + 1, -1)
            labels[list(group_indices)] = group_indices
            pairs = self.batches.map_partitions(partial(_split_batches, key_array, labels))
            source = pairs.map_partitions(partial(map, _drop_group_column))
            with limit_blas_threads():
                results |= run_with_shared_passes(source, group_indices, function)
        if len(results) < len(self.keys):
            raise self.create_changed_input_error()
        return [results[index] for index in range(len(self.keys))]

    def create_changed_input_error(self) -> InputError:
        """Return the error for groups whose rows differ from those that were counted."""
        return InputError(
            f"The input changed between passes: the first pass read"
            f" {self.counts.row_counts.total():,} rows in {len(self.keys):,} groups, and a later"
            " pass read other rows. Write the input to a table or checkpoint it first."
        )

    def _assign_tasks(self, large_groups: Sequence[int]) -> Array:
        """Return each group's task, or -1 if it is large. The last entry is for unknown groups."""
        sizes = {index: self.counts.byte_counts[key] for index, key in enumerate(self.keys)}
        for index in large_groups:
            del sizes[index]
        task_count = max(
            self.shuffler.get_task_count(self.counts.partition_count),
            -(-sum(sizes.values()) // _TARGET_TASK_BYTES),
        )
        loads = [(0, task_index) for task_index in range(task_count)]
        task_indices = np.full(len(self.keys) + 1, -1)
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            load, task_indices[index] = loads[0]
            heapq.heapreplace(loads, (load + sizes[index] + _GROUP_OVERHEAD_BYTES, loads[0][1]))
        return task_indices


def _call_without_logging[T](function: GroupFunction[T], index: int, batches: BlockDataset) -> T:
    with _is_in_group.set(True):
        return function(index, batches)


def _split_batches(
    keys: pa.Array, labels: Array, batches: Iterable[pa.RecordBatch]
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield (label, batch) pairs, where a row's label is `labels` at the index of its group.

    That index replaces the "group" column. Rows with a negative label are dropped.
    """
    for buffer in batched(resize_batches(batches), _BUFFER_BYTES // BLOCK_BYTES, strict=False):
        batch = pa.concat_batches(buffer)
        group_indices = find_group_indices(batch["group"], keys).astype(np.int32)
        batch = batch.set_column(batch.schema.get_field_index("group"), "group", group_indices)
        chunk_size = max(1, len(batch) * BLOCK_BYTES // max(1, batch.nbytes))
        for label, row_indices in split_by_label(labels[group_indices]):
            for start in range(0, len(row_indices), chunk_size):
                yield label, batch.take(row_indices[start : start + chunk_size])


def _drop_group_column(pair: tuple[int, pa.RecordBatch]) -> tuple[int, pa.RecordBatch]:
    return pair[0], pair[1].drop_columns("group")


def _collect_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the index and all rows of each group in a shuffled partition."""
    if not (batches := list(batches)):
        return
    batch = pa.concat_batches(batches)
    del batches
    rows = batch.drop_columns("group")
    with limit_blas_threads():  # for the consumer; too slow to enter for each group
        for index, row_indices in split_by_label(np.asarray(batch["group"])):
            yield index, rows.take(row_indices)


@dataclass
class _GroupResults:
    by_group: dict[int, Any] = field(default_factory=dict)

    def merge(self, other: _GroupResults) -> None:
        self.by_group |= other.by_group


@dataclass(frozen=True)
class _GroupRunner:
    """An `Aggregator` that calls `function` on each group of `_collect_groups`."""

    function: GroupFunction[Any]
    nbytes = 0  # the results of different tasks are disjoint

    def start(self) -> _GroupResults:
        return _GroupResults()

    def add(self, results: _GroupResults, group: tuple[int, pa.RecordBatch]) -> None:
        index, rows = group
        results.by_group[index] = self.function(index, LocalDataset([rows]))


class LocalShuffler:
    """The `Shuffler` of a dataset in memory."""

    def get_task_count(self, partition_count: int) -> int:
        return 1

    def shuffle_batches(self, pairs: BlockDataset, partition_count: int) -> BlockDataset:
        """Return one partition, so that groups run on the calling thread and not on its pool."""
        assert isinstance(pairs, LocalDataset)
        return LocalDataset(
            [[batch for _, batch in pairs.transform(pairs.blocks)]], chain.from_iterable
        )
