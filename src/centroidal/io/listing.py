"""Listing the input files behind a path, directory, glob or URI."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import unquote

from centroidal.errors import InputError
from centroidal.io.errors import format_path, suppress_denied_access
from centroidal.io.filesystem import COMPRESSION_SUFFIXES, GLOB_CHARACTERS, FileEntry, escape_glob
from centroidal.io.snapshots import SNAPSHOT_FORMATS, TRANSACTION_LOGS
from centroidal.io.storage import open_input_file_system
from centroidal.spark.session import is_connect

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, DataFrameReader, SparkSession

_LOG_DIRECTORIES = {pattern.partition("/")[0] for pattern in TRANSACTION_LOGS.values()}
_HIVE_ACID_DIRECTORY = re.compile(r"(delete_)?delta_\d{7}_\d{7}(_\w+)?")
_LISTING_PARALLELISM_KEY = "spark.sql.sources.parallelPartitionDiscovery.parallelism"


@dataclass(frozen=True)
class InputFile:
    """A data file: its fully qualified path, its stored size in bytes and its partition values."""

    path: str
    size: int
    partition: dict[str, str | None] = field(default_factory=dict)  # from key=value directories

    def __str__(self) -> str:
        return format_path(self.path)

    @property
    def is_compressed(self) -> bool:
        """Whether Hadoop selects a compression codec for the file's suffix."""
        return self.path.endswith(COMPRESSION_SUFFIXES)


class FileListing:
    """The data files of an input. On classic Spark, listing them starts no Spark job.

    Run output under `output_directory` is excluded, and `name_glob` filters the file names.

    Attributes:
        root: The fully qualified `source`.
        base_path: The part of `root` above any glob, where partition directories start.
        files: The non-empty files, sorted by path.
        empty_files: The files of 0 bytes.
        has_streaming_log: Whether a streaming sink's log determines which files are committed.
    """

    def __init__(
        self,
        spark: SparkSession,
        source: str,
        output_directory: str | None = None,
        name_glob: str | None = None,
    ) -> None:
        if not source:
            raise InputError("The input path is empty.")
        self.spark = spark
        self.file_system = file_system = open_input_file_system(spark, source)
        self._name_filter = file_system.create_name_filter(name_glob) if name_glob else None
        self.root = file_system.qualify_path(source)
        self.has_streaming_log = False
        if (root_status := file_system.get_status(source)) is not None:
            roots: Sequence[FileEntry] = [root_status]
            self.base_path = self.root
        else:
            roots = file_system.expand_glob(source)
            self.base_path = GLOB_CHARACTERS.split(self.root)[0].rpartition("/")[0]
        if not roots:
            raise InputError(f"The input {source} does not exist.")
        self._excluded_paths = self._get_excluded_paths(output_directory)
        self._check_ancestors(roots)
        entries = sorted(self._walk_files(roots))
        self.empty_files = [InputFile(path, 0) for path, size in entries if not size]
        self.files = _parse_partitions([entry for entry in entries if entry[1]], self.base_path)
        if not self.files:
            raise InputError(
                f"The input {source} has no data: it is empty, or all its file names start"
                " with '_' or '.', which Spark ignores."
            )

    def read_first_bytes(self, file: InputFile, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from the start of the decompressed file."""
        return self.file_system.read_first_bytes(file.path, byte_count)

    def load_files(
        self, reader: DataFrameReader, files: Sequence[InputFile], with_partitions: bool = True
    ) -> DataFrame:
        """Load exactly `files`, or the committed files if there is a streaming log."""
        if self.has_streaming_log:
            return reader.load(escape_glob(self.root))
        if files[0].partition and with_partitions:
            reader = reader.option("basePath", self.base_path)
        with self._limit_listing_tasks():
            return reader.load([escape_glob(file.path) for file in files])

    @contextmanager
    def _limit_listing_tasks(self) -> Iterator[None]:
        """Limit Spark's parallel listing, which would start one task per path."""
        conf = self.spark.conf
        if is_connect(self.spark) or conf.get(_LISTING_PARALLELISM_KEY, None) is not None:
            yield
            return
        conf.set(_LISTING_PARALLELISM_KEY, 4 * self.spark.sparkContext.defaultParallelism)
        try:
            yield
        finally:
            conf.unset(_LISTING_PARALLELISM_KEY)

    def _get_excluded_paths(self, output_directory: str | None) -> list[str]:
        """Return the paths that runs write, except one that contains the input itself."""
        if not output_directory:
            return []
        qualified = self.file_system.qualify_path(output_directory)
        paths = [f"{qualified}/{name}" for name in ("runs", "LATEST")]
        return [path for path in paths if not _is_within(self.base_path, path)]

    def _walk_files(self, statuses: Iterable[FileEntry]) -> Iterator[tuple[str, int]]:
        """Yield the path and size of each data file, at any depth."""
        for status in statuses:
            path = status.path
            directory, _, name = path.rpartition("/")
            if name in _LOG_DIRECTORIES or _HIVE_ACID_DIRECTORY.fullmatch(name):
                self._check_not_table(directory, name)
            self.has_streaming_log |= path == f"{self.root}/_spark_metadata"
            if any(_is_within(path, excluded) for excluded in self._excluded_paths):
                continue
            if status.is_directory():
                if path == self.root or not is_hidden_name(name):
                    yield from self._walk_files(self.file_system.list_directory(status))
            elif not is_hidden_name(name) and (not self._name_filter or self._name_filter(status)):
                yield path, status.get_size()

    def _check_ancestors(self, roots: Sequence[FileEntry]) -> None:
        """Reject input inside a transactional table: a partition also includes deleted rows."""
        visited = set()
        for root in roots:
            parent, _, name = root.path.rpartition("/")
            # Above the root directory, only "" (file:) or "scheme:/" (with a host) remains.
            while parent and not parent.endswith("/") and parent not in visited:
                visited.add(parent)
                with suppress_denied_access():  # no permission above the input
                    self._check_not_table(parent, name)
                parent, _, name = parent.rpartition("/")

    def _check_not_table(self, directory: str, child_name: str) -> None:
        if _HIVE_ACID_DIRECTORY.fullmatch(child_name):
            raise InputError(
                f"{format_path(directory)} belongs to a transactional Hive table, whose files"
                " include deleted rows. Export the table first."
            )
        for table_format, pattern in TRANSACTION_LOGS.items():
            if self.file_system.has_match(f"{escape_glob(directory)}/{pattern}"):
                flag = "no --format" if table_format in SNAPSHOT_FORMATS else "--format hudi"
                raise InputError(
                    f"{format_path(directory)} is a {table_format} table, whose files include"
                    f" deleted rows. Pass that directory as the input, with {flag}, and select"
                    " partitions with --where."
                )


def _is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def is_hidden_name(name: str) -> bool:
    """Return whether Spark's file sources ignore a file or directory of this name."""
    return (
        name[:1] == "."
        or (name[:1] == "_" and "=" not in name)
        or name.endswith(("._COPYING_", "_$folder$"))
    )


def _parse_partitions(entries: Sequence[tuple[str, int]], base_path: str) -> list[InputFile]:
    """Create an InputFile for each (path, size), and check that the partition keys agree."""
    files = []
    for path, size in entries:
        pairs = [directory.partition("=") for directory in path[len(base_path) :].split("/")[1:-1]]
        values = {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, _, value in pairs
            if value
        }
        files.append(InputFile(path, size, values if len(values) == len(pairs) else {}))
    for file in files:
        if list(file.partition) != list(files[0].partition):
            raise InputError(
                f"{file} and {files[0]} have different key=value partition directories."
                " Select the files of one table with a glob."
            )
    return files
