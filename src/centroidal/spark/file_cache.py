"""Caching blocks in files on the executors, which the Python workers read without the JVM.

Spark caches only a reference to each partition's file. It therefore schedules a task on the
executor that has the file, and recomputes the partition if that executor is lost. A task that runs
elsewhere reports a miss. Misses are retried, and then Spark's own cache takes over.
"""

import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from threading import Thread
from typing import Any, NamedTuple

from pyspark import TaskContext

from centroidal.data.dataset import (
    Aggregator,
    BlockDataset,
    KeyedTask,
    PartitionTransform,
    aggregate_partition,
    chain_transforms,
    merge_partials,
)
from centroidal.spark.connect_dataset import ConnectDataset
from centroidal.spark.worker import SpillFile, read_spill_files, write_spill_file

logger = logging.getLogger("centroidal")

_MAX_ATTEMPTS = 3  # jobs per pass
_DELETE_TIMEOUT_SECONDS = 10  # a job waits indefinitely for executors


class CacheMissError(Exception):
    """A shuffle's task cannot read its partition's file. Spark retries the task."""


class CacheFile(NamedTuple):
    """The blocks of one partition. `file` is None if the worker has no local directory."""

    partition_index: int
    file: SpillFile | None

    def get_readable_file(self) -> SpillFile | None:
        """Return `file` if this worker can read it."""
        return self.file if self.file and os.access(self.file.path, os.R_OK) else None


@dataclass(frozen=True)
class FileCachingDataset:
    """`dataset`, whose `persist_blocks` writes files and lets Spark cache only their references.

    Attributes:
        core_count: The number of tasks that run at once, or an estimate.
        on_fallback: Called when Spark's cache takes over.
    """

    dataset: BlockDataset
    core_count: int
    on_fallback: Callable[[], None]

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str) -> list[P]:
        return self.dataset.aggregate_blocks(aggregators, label)

    def map_partitions(self, transform: PartitionTransform) -> BlockDataset:
        return replace(self, dataset=self.dataset.map_partitions(transform))

    def map_items[T](self, task: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
        return self.dataset.map_items(task, items, label)

    def reduce_by_key[T](self, task: KeyedTask[T], label: str) -> dict[int, T]:
        return self.dataset.reduce_by_key(task, label)

    @contextmanager
    def persist_blocks(self) -> Iterator[BlockDataset]:
        """Yield the same blocks, computed once and cached until the context exits."""
        directory_name = f"centroidal-{uuid.uuid4().hex}"
        references = self.dataset.map_partitions(partial(_write_cache_file, directory_name))
        if isinstance(references, ConnectDataset):
            references = replace(references, has_large_items=False)
        with ExitStack() as stack:
            files = stack.enter_context(references.persist_blocks())
            if files is references:  # the platform does not support persist
                yield self.dataset
                return
            cache = _FileCache(self, files, directory_name, stack)
            try:
                yield _CachedDataset(cache)
            finally:
                thread = Thread(target=cache.delete_files, daemon=True)
                thread.start()
                thread.join(_DELETE_TIMEOUT_SECONDS)


@dataclass
class _FileCache:
    source: FileCachingDataset
    files: BlockDataset  # of `CacheFile`s
    directory_name: str
    exit_stack: ExitStack
    is_materialized: bool = False
    directories: set[str] | None = None  # of all files; None unless the last job succeeded
    fallback: BlockDataset | None = None

    def aggregate_files(self, aggregator: _FileAggregator, label: str) -> list[Any] | None:
        """Return the merged results, or None if a file remains unreachable."""
        results = []
        for _ in range(_MAX_ATTEMPTS):
            directories, self.directories = self.directories or set(), None
            result = self.files.aggregate_blocks([aggregator], label)[0]
            self.directories = directories | result.directories
            self.is_materialized = True
            results += result.partials
            if not result.missed_partitions:
                return reduce(merge_partials, results or [aggregator.start_partials()])
            aggregator = replace(aggregator, partitions=frozenset(result.missed_partitions))
        return None

    def get_fallback(self) -> BlockDataset:
        """Return the blocks in Spark's own cache, which any executor can read."""
        if self.fallback is None:
            logger.info("Cache files remain unreachable, so Spark's block cache replaces them")
            self.source.on_fallback()
            self.fallback = self.exit_stack.enter_context(self.source.dataset.persist_blocks())
        return self.fallback

    def delete_files(self) -> None:
        """Delete the files. Spark deletes any that remain with the executor's local directory."""
        delete = partial(_delete_cache_directories, self.directory_name)
        with suppress(Exception):
            if not self.is_materialized:  # a job on the references would compute the missing ones
                self.files.map_items(delete, range(2 * self.source.core_count), "delete the cache")
            elif self.directories is not None and all(map(os.path.isdir, self.directories)):
                for directory in self.directories:
                    shutil.rmtree(directory)
            else:
                self.files.map_partitions(delete).aggregate_blocks([], "delete the cache")


@dataclass(frozen=True)
class _CachedDataset:
    cache: _FileCache
    transforms: tuple[PartitionTransform, ...] = ()

    def aggregate_blocks[P](self, aggregators: Sequence[Aggregator[P]], label: str) -> list[P]:
        if self.cache.fallback is None:
            aggregator = _FileAggregator(aggregators, self.transforms)
            if (results := self.cache.aggregate_files(aggregator, label)) is not None:
                return results
        return self._apply_transforms(self.cache.get_fallback()).aggregate_blocks(
            aggregators, label
        )

    def reduce_by_key[T](self, task: KeyedTask[T], label: str) -> dict[int, T]:
        if self.cache.fallback is None:
            blocks = self.cache.files.map_partitions(_read_cache_files)
            try:
                return self._apply_transforms(blocks).reduce_by_key(task, label)
            except Exception as error:  # Spark transfers only the text of a worker's exception
                if CacheMissError.__name__ not in str(error):
                    raise
        return self._apply_transforms(self.cache.get_fallback()).reduce_by_key(task, label)

    def map_partitions(self, transform: PartitionTransform) -> BlockDataset:
        return replace(self, transforms=(*self.transforms, transform))

    def persist_blocks(self) -> AbstractContextManager[BlockDataset]:
        return nullcontext(self)

    def map_items[T](self, task: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
        return self.cache.files.map_items(task, items, label)

    def _apply_transforms(self, blocks: BlockDataset) -> BlockDataset:
        return blocks.map_partitions(partial(chain_transforms, self.transforms))


@dataclass
class _FilePartial:
    partials: list[list[Any]] = field(default_factory=list)  # empty until a file is read
    missed_partitions: set[int] = field(default_factory=set)
    directories: set[str] = field(default_factory=set)

    def merge(self, other: _FilePartial) -> None:
        if partials := self.partials + other.partials:
            self.partials = [reduce(merge_partials, partials)]
        self.missed_partitions |= other.missed_partitions
        self.directories |= other.directories


@dataclass(frozen=True)
class _FileAggregator:
    """Runs `aggregators` on the blocks of the files of `partitions`, or of all if it is None."""

    aggregators: Sequence[Aggregator[Any]]
    transforms: tuple[PartitionTransform, ...]
    partitions: frozenset[int] | None = None

    @property
    def nbytes(self) -> int:
        return sum(aggregator.nbytes for aggregator in self.aggregators)

    def start_partials(self) -> list[Any]:
        return aggregate_partition(self.aggregators, ())

    def start(self) -> _FilePartial:
        return _FilePartial()

    def add(self, result: _FilePartial, cache_file: CacheFile) -> None:
        if self.partitions is not None and cache_file.partition_index not in self.partitions:
            return
        if (file := cache_file.get_readable_file()) is None:
            result.missed_partitions.add(cache_file.partition_index)
            return
        blocks = chain_transforms(self.transforms, read_spill_files([file]))
        partials = aggregate_partition(self.aggregators, blocks)
        result.merge(_FilePartial([partials], directories={os.path.dirname(file.path)}))


def _read_cache_files(cache_files: Iterable[CacheFile]) -> Iterator[Any]:
    for cache_file in cache_files:
        if (file := cache_file.get_readable_file()) is None:
            raise CacheMissError(f"Partition {cache_file.partition_index} is cached elsewhere.")
        yield from read_spill_files([file])


def _list_local_directories() -> list[str]:
    """Return the executor's block manager directories, which Spark passes to its workers."""
    return [path for path in os.environ.get("SPARK_LOCAL_DIRS", "").split(",") if path]


def _write_cache_file(directory_name: str, items: Iterable[Any]) -> Iterator[CacheFile]:
    task = TaskContext.get()
    assert task is not None
    partition_index = task.partitionId()
    directory = None
    if local_directories := _list_local_directories():
        parent_directory = local_directories[partition_index % len(local_directories)]
        with suppress(OSError):  # a sandboxed worker
            os.makedirs(path := os.path.join(parent_directory, directory_name), 0o700, True)
            directory = path
    file = next(write_spill_file(directory, items)) if directory else None
    yield CacheFile(partition_index, file)


def _delete_cache_directories(directory_name: str, items: Any) -> Iterator[Any]:
    for parent_directory in _list_local_directories():
        shutil.rmtree(os.path.join(parent_directory, directory_name), ignore_errors=True)
    return iter(())
