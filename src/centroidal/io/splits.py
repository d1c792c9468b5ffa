"""Reading text files as splits: on the driver, in the Python workers, or through Spark."""

import bz2
import gzip
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote
from zlib import error as ZlibError

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from centroidal.data.dataset import BlockDataset, LocalDataset
from centroidal.errors import InputError
from centroidal.io.errors import DECOMPRESSION_FAILURE
from centroidal.io.listing import FileListing, InputFile
from centroidal.spark.compat import clone_session, get_sql_conf
from centroidal.spark.execution import allows_shortcuts, plan_frame_execution
from centroidal.spark.rdd_dataset import RddDataset
from centroidal.spark.session import is_connect, use_driver_interpreter

MAX_LINE_BYTES = 16 << 20
MAX_DRIVER_BYTES = 2 << 20
CHUNK_BYTES = 1 << 20
MIN_SPLIT_BYTES = 2 << 20
_MAX_SPLIT_BYTES = 256 << 20
_MAX_DRIVER_FILES = 32
_OPEN_COST_BYTES = 1 << 16
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}


class Split(NamedTuple):
    """Consecutive complete lines of one file, decompressed, in chunks that may end anywhere."""

    file: InputFile
    offset: int  # orders the splits of a file; 0 for the first
    chunks: Iterable[bytes]


type SplitParser = Callable[[Iterable[Split]], Iterator[pa.RecordBatch]]


class SplitSource(Protocol):
    """One route by which the bytes of text files reach Python."""

    def open(self) -> AbstractContextManager[BlockDataset]:
        """Return a dataset whose items are the splits."""

    def to_frame(self, parse: SplitParser, schema: StructType) -> DataFrame:
        """Return the parsed rows, in the order of the files."""


def create_split_source(
    listing: FileListing,
    files: Sequence[InputFile],
    unsplittable_paths: Collection[str] = (),
    reader_options: Mapping[str, str] | None = None,
    line_separator: str = "\n",
) -> SplitSource:
    """Choose the fastest permitted route that yields the same bytes as Spark's text source.

    Each file in `unsplittable_paths` becomes one split. `reader_options` and `line_separator` are
    for Spark's text source.
    """
    if allows_shortcuts(listing.spark) and not (reader_options or listing.has_streaming_log):
        if (splits := _read_on_driver(listing, files)) is not None:
            return DriverSource(listing.spark, splits)
        if not is_connect(listing.spark) and all(map(_is_directly_readable, files)):
            core_count = listing.spark.sparkContext.defaultParallelism
            return _MountedSource(listing.spark, _plan_tasks(files, unsplittable_paths, core_count))
    sizes = [file.size for file in files if file.path in unsplittable_paths]
    spark = _get_non_splitting_session(listing.spark, max(sizes, default=0))
    reader = spark.read.format("text").options(**(reader_options or {}), lineSep=line_separator)
    path = F.col("_metadata.file_path") if len(files) > 1 else F.lit("")
    lines = listing.load_files(reader, files, with_partitions=False).select(
        F.col("value").cast("binary"), path.alias("path"), "_metadata.file_block_start"
    )
    files_by_path = {_get_path_key(file.path) if len(files) > 1 else "": file for file in files}
    return _SparkSource(lines, partial(_group_lines, files_by_path, line_separator.encode()))


def iterate_line_blocks(chunks: Iterable[bytes], file: InputFile) -> Iterator[bytes]:
    """Regroup chunks into blocks that end at a line break, and enforce MAX_LINE_BYTES."""
    remainder = b""
    for chunk in chunks:
        data = remainder + chunk
        if len(data) > MAX_LINE_BYTES:
            check_line_length(max(map(len, data.splitlines())), file)
        # A final CR may be the first half of a CRLF.
        end = 1 + data.rfind(b"\n")
        end = max(end, 1 + data.rfind(b"\r", end, -1))
        block, remainder = data[:end], data[end:]
        if block:
            yield block
    if remainder:
        yield remainder + b"\n"


def check_line_length(byte_count: int, file: InputFile) -> None:
    """Raise InputError if a line of `byte_count` bytes exceeds MAX_LINE_BYTES."""
    if byte_count > MAX_LINE_BYTES:
        raise InputError(
            f"In {file}, a line or quoted value exceeds the line limit of {MAX_LINE_BYTES >> 20}"
            " MiB. Check the line breaks and the quotes, or save the table as Parquet."
        )


@dataclass(frozen=True)
class DriverSource:
    """Small input in the driver's memory. It needs no Spark job and no Python worker."""

    spark: SparkSession
    splits: list[Split]

    def open(self) -> AbstractContextManager[BlockDataset]:
        return nullcontext(LocalDataset([self.splits], _flatten_splits))

    def to_frame(self, parse: SplitParser, schema: StructType) -> DataFrame:
        table = pa.Table.from_batches(list(parse(self.splits)))
        return self.spark.createDataFrame(table, schema).coalesce(1)


def _flatten_splits(groups: Iterable[list[Split]]) -> Iterator[Split]:
    return (split for group in groups for split in group)


def _read_on_driver(listing: FileListing, files: Sequence[InputFile]) -> list[Split] | None:
    """Return one split per file, or None if the files exceed the driver's limits."""
    remaining_bytes = MAX_DRIVER_BYTES
    if len(files) > _MAX_DRIVER_FILES or sum(file.size for file in files) > remaining_bytes:
        return None
    splits = []
    for file in files:
        data = listing.read_first_bytes(file, remaining_bytes + 1)
        if (remaining_bytes := remaining_bytes - len(data)) < 0:  # after decompression
            return None
        splits.append(Split(file, 0, [data]))
    return splits


class _ByteRange(NamedTuple):
    """The lines that start at an offset in [start, end); all lines if `end` is None."""

    file: InputFile
    start: int
    end: int | None
    chunk_bytes: int


@dataclass(frozen=True)
class _MountedSource:
    """Files on a mounted file system, which the Python workers read without the JVM."""

    spark: SparkSession
    tasks: list[list[_ByteRange]]

    def open(self) -> AbstractContextManager[BlockDataset]:
        rdd = self.spark.sparkContext.parallelize(self.tasks, len(self.tasks))
        return nullcontext(RddDataset(rdd, (_open_ranges,)))

    def to_frame(self, parse: SplitParser, schema: StructType) -> DataFrame:
        tasks = self.tasks

        def read_tasks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            indices = (index for batch in batches for index in batch[0].to_pylist())
            return parse(_open_ranges(tasks[index] for index in indices))

        with use_driver_interpreter(self.spark):
            return self.spark.range(len(tasks), numPartitions=len(tasks)).mapInArrow(
                read_tasks, schema
            )


def _is_directly_readable(file: InputFile) -> bool:
    """Return whether Python can read `file`. Only Hadoop verifies a .crc checksum file."""
    path = Path(str(file))
    has_decompressor = not file.is_compressed or path.suffix in _DECOMPRESSORS
    is_mounted = file.path.startswith("file:")
    return is_mounted and has_decompressor and not path.with_name(f".{path.name}.crc").exists()


def _plan_tasks(
    files: Sequence[InputFile], unsplittable_paths: Collection[str], core_count: int
) -> list[list[_ByteRange]]:
    """Divide the files, in order, into tasks of about equal size."""
    total_bytes = sum(file.size + _OPEN_COST_BYTES for file in files)
    task_count = core_count * -(-total_bytes // (core_count * _MAX_SPLIT_BYTES))
    task_bytes = max(MIN_SPLIT_BYTES, -(-total_bytes // task_count))
    tasks: dict[int, list[_ByteRange]] = {}
    position = 0
    for file in files:
        is_splittable = not file.is_compressed and file.path not in unsplittable_paths
        start = 0
        while start < file.size:
            task_index, used_bytes = divmod(position + start, task_bytes)
            end = start + task_bytes - used_bytes if is_splittable else None
            tasks.setdefault(task_index, []).append(_ByteRange(file, start, end, CHUNK_BYTES))
            start = end or file.size
        position += file.size + _OPEN_COST_BYTES
    return list(tasks.values())


def _open_ranges(tasks: Iterable[list[_ByteRange]]) -> Iterator[Split]:
    for task in tasks:
        yield from (
            Split(byte_range.file, byte_range.start, _read_range(byte_range)) for byte_range in task
        )


def _read_range(byte_range: _ByteRange) -> Iterator[bytes]:
    file, start, end, chunk_bytes = byte_range
    stream: BufferedIOBase
    with _DECOMPRESSORS.get(Path(str(file)).suffix, open)(str(file), "rb") as stream:
        if end is None:
            try:
                yield from iter(partial(stream.read, chunk_bytes), b"")
            except (EOFError, ZlibError, OSError) as error:
                if getattr(error, "errno", None):  # a failure of the storage, not of the data
                    raise
                raise InputError(f"{file} {DECOMPRESSION_FAILURE}") from None
            return
        if start:  # the previous range reads the line that crosses `start`
            stream.seek(start - 1)
            check_line_length(len(stream.readline(MAX_LINE_BYTES + 1)), file)
        chunk = b"\n"
        while stream.tell() < end and (chunk := stream.read(min(chunk_bytes, end - stream.tell()))):
            yield chunk
        if not chunk.endswith(b"\n"):
            yield stream.readline(MAX_LINE_BYTES + 1)


@dataclass(frozen=True)
class _SparkSource:
    """Files on any Hadoop file system, whose lines Spark's text source reads."""

    lines: DataFrame
    group_lines: Callable[[Iterable[pa.RecordBatch]], Iterator[Split]]

    @contextmanager
    def open(self) -> Iterator[BlockDataset]:
        # A feature count of 64 gives batches of 2,048 lines.
        plan = plan_frame_execution(self.lines, 64, None, in_order=True)
        with plan.open_batches(logging.DEBUG) as dataset:
            yield dataset.map_partitions(self.group_lines)

    def to_frame(self, parse: SplitParser, schema: StructType) -> DataFrame:
        group_lines = self.group_lines
        with use_driver_interpreter(self.lines.sparkSession):
            return self.lines.mapInArrow(lambda batches: parse(group_lines(batches)), schema)


def _get_non_splitting_session(spark: SparkSession, byte_count: int) -> SparkSession:
    """Return `spark`, or a clone of it, that does not split files of up to `byte_count` bytes."""
    if is_connect(spark):
        if not byte_count:
            return spark
        spark = spark.cloneSession()  # type: ignore[attr-defined]
        byte_count = max(byte_count, MIN_SPLIT_BYTES)
    else:
        sql_conf = get_sql_conf(spark)
        if byte_count <= min(sql_conf.filesMaxPartitionBytes(), sql_conf.filesOpenCostInBytes()):
            return spark
        spark = clone_session(spark)
    for name in ("maxPartitionBytes", "openCostInBytes"):
        spark.conf.set(f"spark.sql.files.{name}", byte_count)
    return spark


def _get_path_key(path: str) -> str:
    """Remove the scheme, which Hadoop writes with one or three slashes."""
    return path.partition(":")[2].lstrip("/")


def _group_lines(
    files: Mapping[str, InputFile], line_separator: bytes, batches: Iterable[pa.RecordBatch]
) -> Iterator[Split]:
    """Rebuild the splits from batches of (line, file path, split offset)."""

    def iterate_chunks() -> Iterator[tuple[tuple[str, int], bytes]]:
        for batch in filter(len, batches):
            lines, paths, offsets = batch.columns
            ends = [pc.run_end_encode(column).run_ends.to_pylist() for column in (paths, offsets)]
            start = 0
            for end in sorted({*ends[0], *ends[1]}):
                group = pa.ListArray.from_arrays([start, end], lines.cast(pa.binary()))
                chunk = pc.binary_join(group, line_separator)[0].as_py() + line_separator
                yield (paths[start].as_py(), offsets[start].as_py()), chunk
                start = end

    for (path, offset), group in groupby(iterate_chunks(), key=lambda pair: pair[0]):
        yield Split(files[_get_path_key(unquote(path))], offset, (chunk for _, chunk in group))
