"""The interface between algorithms and data: map over blocks, then merge the partial results.

`BlockDataset` is implemented in memory by `LocalDataset`, and on Spark in `centroidal.spark`.
`VerifiedDataset` wraps any of them to detect input that changes between passes.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol

from centroidal.data.blocks import Block, PackedBlock
from centroidal.errors import InputError
from centroidal.kernels.matrix import get_stored_values, is_sparse

type PartitionTransform = Callable[[Iterable[Any]], Iterator[Any]]

_MAX_THREAD_POOL_BYTES = 1 << 30  # for the partial results or matrices of all threads
_MAX_THREAD_COUNT = 16
_thread_state = threading.local()


class Aggregator[P](Protocol):
    """One aggregation over all blocks.

    A partial result has an in-place method `merge(other)`. The final result must not depend on the
    order of the merges.
    """

    @property
    def nbytes(self) -> int:
        """The approximate size of one partial result."""

    def start(self) -> P:
        """Return an empty partial result."""

    def add(self, partial: P, block: Any, /) -> None:
        """Accumulate `block` into `partial`."""


class KeyedTask[T](Protocol):
    """A function of all items that have one key."""

    @property
    def input_bytes(self) -> int:
        """The approximate size of the items of all keys."""

    @property
    def nbytes(self) -> int:
        """The approximate size of the results of all keys."""

    def __call__(self, key: int, items: list[Any], /) -> T:
        """Return the result for `key`. It must not depend on the order of `items`."""


class BlockDataset(Protocol):
    """Blocks of rows, in memory or on Spark. `label` is the job description in the Spark UI."""

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str) -> list[P]:
        """Run all `aggregators` in one pass, and return the merged result of each."""

    def map_partitions(self, transform: PartitionTransform) -> BlockDataset:
        """Return a dataset that lazily applies `transform` to each partition."""

    def persist_blocks(self) -> AbstractContextManager[BlockDataset]:
        """Return a context in which the blocks are computed once and cached."""

    def map_items[T](self, task: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
        """Run `task` on each item in parallel, on the workers that process the blocks."""

    def reduce_by_key[T](self, task: KeyedTask[T], label: str) -> dict[int, T]:
        """Move the (key, item) pairs of each key to one worker, and run `task` on them there."""


def chain_transforms(
    transforms: Iterable[PartitionTransform], items: Iterable[Any]
) -> Iterator[Any]:
    """Apply `transforms` in order to the items of one partition."""
    for transform in transforms:
        items = transform(items)
    return iter(items)


def group_by_key(pairs: Iterable[tuple[int, Any]]) -> dict[int, list[Any]]:
    """Return the items of each key."""
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups


def aggregate_partition[P](aggregators: Sequence[Aggregator[P]], blocks: Iterable[Any]) -> list[P]:
    """Return each aggregator's partial result over `blocks`."""
    partials = [aggregator.start() for aggregator in aggregators]
    for block in blocks:
        for aggregator, result in zip(aggregators, partials, strict=True):
            aggregator.add(result, block)
    return partials


def merge_partials(partials: list[Any], others: list[Any]) -> list[Any]:
    """Merge `others` into `partials` element by element, and return `partials`."""
    for result, other in zip(partials, others, strict=True):
        result.merge(other)
    return partials


class LocalDataset:
    """An in-memory `BlockDataset` for small inputs and samples.

    It runs on a thread pool, since the kernels release the GIL.
    """

    def __init__(self, blocks: Iterable[Any], transform: PartitionTransform = iter) -> None:
        self.blocks = list(blocks)
        self.transform = transform

    @staticmethod
    def from_block(block: Block) -> LocalDataset:
        """Split `block` into enough blocks for the thread pool."""
        block_count = max(
            1,
            min(
                len(block) // 4096, get_stored_values(block.points).size >> 15, _get_thread_count()
            ),
        )
        if not is_sparse(block.points):
            # At most 2**15 rows per block, so that temporary arrays fit in the CPU cache.
            block_count *= -(-len(block) // (block_count << 15))
        block_size = max(1, -(-len(block) // max(block_count, 1)))
        return LocalDataset(
            block[start : start + block_size] for start in range(0, len(block), block_size)
        )

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str = "") -> list[P]:
        partial_bytes = sum(aggregator.nbytes for aggregator in aggregators)
        partials = self._map_over_partitions(
            partial(aggregate_partition, aggregators),
            _MAX_THREAD_POOL_BYTES // max(1, partial_bytes),
        )
        return reduce(merge_partials, partials)

    def reduce_by_key[T](self, task: KeyedTask[T], label: str = "") -> dict[int, T]:
        partitions = self._map_over_partitions(list, _MAX_THREAD_COUNT)
        groups = group_by_key(chain.from_iterable(partitions))
        results = self.map_items(lambda key: task(key, groups[key]), list(groups))
        return dict(zip(groups, results, strict=True))

    def map_partitions(self, transform: PartitionTransform) -> BlockDataset:
        return LocalDataset(self.blocks, lambda blocks: transform(self.transform(blocks)))

    def persist_blocks(self) -> AbstractContextManager[BlockDataset]:
        return nullcontext(LocalDataset(self.transform(self.blocks)))

    def map_items[T](
        self, task: Callable[[Any], T], items: Sequence[Any], label: str = ""
    ) -> list[T]:
        thread_count = _get_thread_count()
        task_bytes = getattr(task, "nbytes", 0) * thread_count
        if min(len(items), thread_count) == 1 or task_bytes > _MAX_THREAD_POOL_BYTES:
            return [task(item) for item in items]
        return list(_get_thread_pool().map(task, items))

    def _map_over_partitions[T](self, task: Callable[[Any], T], max_count: int) -> list[T]:
        """Run `task` on the transformed blocks of each of at most `max_count` partitions."""
        block_count = len(self.blocks)
        partition_count = max(1, min(block_count, _get_thread_count(), max_count))
        boundaries = [block_count * i // partition_count for i in range(partition_count + 1)]
        partitions = [self.blocks[start:end] for start, end in pairwise(boundaries)]
        return self.map_items(lambda partition: task(self.transform(partition)), partitions)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Run each `LocalDataset` on the calling thread, which is one of several parallel workers."""
    was_single = getattr(_thread_state, "is_single", False)
    _thread_state.is_single = True
    try:
        yield
    finally:
        _thread_state.is_single = was_single


def _get_thread_count() -> int:
    return 1 if getattr(_thread_state, "is_single", False) else _get_pool_size()


@cache
def _get_pool_size() -> int:
    allowed_cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return min(_MAX_THREAD_COUNT, len(allowed_cpus) if allowed_cpus else os.cpu_count() or 1)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_get_pool_size(), "centroidal")


class _PartitionChecksum(NamedTuple):
    row_count: int
    checksum: int


def _append_checksum(
    transforms: Sequence[PartitionTransform], packed_blocks: Iterable[PackedBlock]
) -> Iterator[Any]:
    """Yield the transformed blocks, and then the `_PartitionChecksum` of `packed_blocks`."""
    row_count = checksum = 0

    def count_rows(packed: PackedBlock) -> PackedBlock:
        nonlocal row_count, checksum
        row_count += packed.values.shape[0] + packed.invalid_rows.skipped_row_count
        checksum += packed.checksum
        return packed

    yield from chain_transforms(transforms, map(count_rows, packed_blocks))
    yield _PartitionChecksum(row_count, checksum)


@dataclass
class _VerifiedPartial:
    partials: list[Any]
    row_count: int = 0
    checksum: int = 0

    def merge(self, other: _VerifiedPartial) -> None:
        merge_partials(self.partials, other.partials)
        self.row_count += other.row_count
        self.checksum += other.checksum


@dataclass(frozen=True)
class _VerifyingAggregator:
    aggregators: Sequence[Aggregator[Any]]

    @property
    def nbytes(self) -> int:
        return sum(aggregator.nbytes for aggregator in self.aggregators)

    def start(self) -> _VerifiedPartial:
        return _VerifiedPartial([aggregator.start() for aggregator in self.aggregators])

    def add(self, result: _VerifiedPartial, item: Any) -> None:
        if isinstance(item, _PartitionChecksum):
            result.row_count += item.row_count
            result.checksum += item.checksum
            return
        for aggregator, partial_result in zip(self.aggregators, result.partials, strict=True):
            aggregator.add(partial_result, item)


@dataclass(frozen=True)
class VerifiedDataset:
    """A dataset of `PackedBlock`s in which each pass must match the first pass's rows.

    Spark recomputes lost blocks from the source. If the source is nondeterministic or was
    overwritten, the passes of one fit would mix different rows. A different row count or checksum
    raises InputError.
    """

    dataset: BlockDataset
    operation: str  # named in the error message
    transforms: tuple[PartitionTransform, ...] = ()
    # Shared with the datasets that `map_partitions` returns.
    first_pass: dict[str, int] = field(default_factory=dict)

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str) -> list[P]:
        items = self.dataset.map_partitions(partial(_append_checksum, self.transforms))
        [result] = items.aggregate_blocks([_VerifyingAggregator(aggregators)], label)
        row_count = self.first_pass.setdefault("row_count", result.row_count)
        checksum = self.first_pass.setdefault("checksum", result.checksum % 2**64)
        if (row_count, checksum) != (result.row_count, result.checksum % 2**64):
            mismatch = "other values" if row_count == result.row_count else f"{result.row_count:,}"
            raise InputError(
                f"The input changed during the {self.operation}: the first pass read {row_count:,}"
                f" rows, and a later pass read {mismatch}. Write the input to a table or checkpoint"
                " it first."
            )
        return result.partials

    def map_partitions(self, transform: PartitionTransform) -> BlockDataset:
        return replace(self, transforms=(*self.transforms, transform))

    def persist_blocks(self) -> AbstractContextManager[BlockDataset]:
        return nullcontext(self)

    def map_items[T](self, task: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
        return self.dataset.map_items(task, items, label)

    def reduce_by_key[T](self, task: KeyedTask[T], label: str) -> dict[int, T]:
        """Run the task without verification. The passes before and after it detect a change."""
        pairs = self.dataset.map_partitions(partial(chain_transforms, self.transforms))
        return pairs.reduce_by_key(task, label)
