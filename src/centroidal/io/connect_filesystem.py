"""Listing and reading input files through Spark Connect, whose client may not reach them."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from centroidal.errors import InputError
from centroidal.io.filesystem import (
    COMPRESSION_SUFFIXES,
    GLOB_CHARACTERS,
    FileEntry,
    escape_glob,
    split_uri,
)

# The server loads a whole file to return any of its bytes, so a larger one is read by lines.
_MAX_BINARY_READ_BYTES = 4 << 20
_FIRST_LINE_COUNT = 64
_HIDDEN_TABLE_LOGS = "{_delta_log,.hoodie}"
_STREAMING_LOG = "_spark_metadata"


@dataclass(frozen=True)
class _Entry:
    path: str
    size: int | None  # None for a directory

    def is_directory(self) -> bool:
        return self.size is None

    def get_size(self) -> int:
        return self.size or 0


class ConnectFileSystem:
    """The InputFileSystem of `path`, built on Spark's `binaryFile` source.

    That source lists only files that are not hidden, so directories are derived from the paths of
    their files, and the hidden logs of tables are found by globs.
    """

    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark = spark
        self._source = _normalize_uri(path)
        self._sizes: dict[str, int] = {}
        self._children: dict[str, set[str]] = defaultdict(set)

    def qualify_path(self, path: str) -> str:
        path = _normalize_uri(path)
        if split_uri(path)[0]:
            return path
        if path != self._source:
            return f"file:{path}"
        # Only a listing reveals the server's default file system.
        files = self._list_files(escape_glob(path)) or self._list_files(path)
        return (split_uri(files[0])[0] if files else "file:") + path

    def get_status(self, path: str) -> FileEntry | None:
        path = self.qualify_path(path)
        if not self.has_match(escape_glob(path)):
            return None
        self._index_files(escape_glob(path), path)
        if path not in self._sizes and self.has_match(f"{escape_glob(path)}/{_STREAMING_LOG}"):
            self._children[path].add(f"{path}/{_STREAMING_LOG}")
        return self._get_entry(path)

    def expand_glob(self, pattern: str) -> list[FileEntry]:
        pattern = self.qualify_path(pattern)
        base_path = GLOB_CHARACTERS.split(pattern)[0].rpartition("/")[0]
        self._index_files(pattern, base_path)
        paths = {base_path}
        for _ in range(pattern.count("/") - base_path.count("/")):
            paths = {child for path in paths for child in self._children[path]}
        return [self._get_entry(path) for path in sorted(paths)]

    def has_match(self, pattern: str) -> bool:
        return self._load_files(_normalize_uri(pattern)) is not None

    def list_directory(self, directory: FileEntry) -> list[FileEntry]:
        return [self._get_entry(path) for path in sorted(self._children[directory.path])]

    def create_name_filter(self, pattern: str) -> Callable[[FileEntry], bool]:
        if "{" in pattern or "\\" in pattern:
            raise InputError(
                f"Under Spark Connect, pathGlobFilter takes only *, ? and [], got {pattern!r}."
                " Put the pattern in INPUT."
            )
        pattern = pattern.replace("[^", "[!")
        return lambda entry: fnmatchcase(entry.path.rpartition("/")[2], pattern)

    def read_first_bytes(self, path: str, byte_count: int) -> bytes:
        if path.endswith(COMPRESSION_SUFFIXES):
            return self._read_first_lines(path, byte_count)
        if self._sizes[path] > _MAX_BINARY_READ_BYTES:
            return self._read_first_lines(path, min(byte_count, self._sizes[path]))
        return self._read_content(path, byte_count)

    def download_file(self, path: str, local_path: Path) -> None:
        local_path.write_bytes(self._read_content(path, self._sizes[path]))

    def _read_content(self, path: str, byte_count: int) -> bytes:
        frame = self._spark.read.format("binaryFile").load(escape_glob(path))
        return bytes(frame.select(F.substring("content", 1, byte_count)).collect()[0][0])

    def _read_first_lines(self, path: str, byte_count: int) -> bytes:
        """Return the first bytes without a UTF-8 byte order mark. Each line ends in a line feed."""
        lines = self._spark.read.text(escape_glob(path), lineSep="\n").select(
            F.substring(F.col("value").cast("binary"), 1, byte_count)
        )
        line_count = _FIRST_LINE_COUNT
        while True:
            column = lines.limit(line_count).toArrow().column(0)
            data = b"".join(line + b"\n" for line in column.to_pylist())
            if len(data) >= byte_count or len(column) < line_count:
                return data[:byte_count]
            line_count = 2 * line_count * byte_count // len(data)

    def _load_files(self, pattern: str) -> DataFrame | None:
        """Return the files under the matches of `pattern`, or None if nothing matches."""
        reader = self._spark.read.format("binaryFile").option("recursiveFileLookup", True)
        frame = reader.load(pattern)
        try:
            return frame if frame.columns else None  # analysis resolves the path
        except AnalysisException as error:
            if error.getCondition() == "PATH_NOT_FOUND":
                return None
            raise

    def _list_files(self, pattern: str) -> list[str]:
        frame = self._load_files(pattern)
        return [] if frame is None else [_decode_uri(uri) for uri in frame.inputFiles()]

    def _index_files(self, pattern: str, base_path: str) -> None:
        """Record the files under the matches of `pattern`, and their parents up to `base_path`."""
        if (frame := self._load_files(pattern)) is None:
            return
        sizes = dict.fromkeys(map(_decode_uri, frame.inputFiles()), 0)  # a scan omits empty files
        sizes |= {
            _normalize_uri(path): size for path, size in frame.select("path", "length").collect()
        }
        self._sizes |= sizes
        max_depth = max((path.count("/") for path in sizes), default=0) - pattern.count("/")
        log_files = [
            path
            for depth in range(max_depth)
            for path in self._list_files(f"{pattern}{'/*' * depth}/{_HIDDEN_TABLE_LOGS}")
        ]
        for path in [*sizes, *log_files]:
            while len(path) > len(base_path):
                parent = path.rpartition("/")[0]
                self._children[parent].add(path)
                path = parent

    def _get_entry(self, path: str) -> _Entry:
        return _Entry(path, self._sizes.get(path))


def _decode_uri(uri: str) -> str:
    return _normalize_uri(unquote(uri))


def _normalize_uri(uri: str) -> str:
    """Format `uri` as Hadoop does. A relative path starts at the client's working directory."""
    prefix, path = split_uri(uri)
    if not path.startswith("/"):
        prefix = "file:"
    return (prefix + os.path.abspath(path)).rstrip("/")
