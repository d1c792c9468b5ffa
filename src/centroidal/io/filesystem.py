"""The interfaces of file access, and their implementation through Hadoop for classic Spark."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from py4j.java_gateway import is_instance_of

from centroidal.spark.compat import get_gateway, get_hadoop_conf, get_java_class

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# On these, an object appears atomically when its stream closes; a rename is a copy and a delete.
OBJECT_STORE_SCHEMES = frozenset({"s3", "s3a", "s3n", "gs", "oss", "obs", "cos", "cosn"})

MOVE_THREAD_COUNT = 16
# py4j sends bytes as one line of text, so larger content passes through a temporary file.
_MAX_GATEWAY_BYTES = 1 << 20
_PATH_CLASS = "org.apache.hadoop.fs.Path"

GLOB_CHARACTERS = re.compile(r"[*?\[\]{}\\]")
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".deflate", ".lz4", ".snappy", ".zst", ".zstd")
_URI_PREFIX = re.compile(r"([A-Za-z][\w+.-]*:)(?://([^/]*)|(?=/))")


def split_uri(uri: str) -> tuple[str, str]:
    """Return the scheme with any authority, such as `s3a://bucket` or `file:`, and the path."""
    if (match := _URI_PREFIX.match(uri)) is None:
        return "", uri
    return match[0] if match[2] else match[1], uri[match.end() :] or "/"


def escape_glob(path: str) -> str:
    """Escape `path` for Spark's readers, which treat every path as a glob."""
    return GLOB_CHARACTERS.sub(r"\\\g<0>", path)


def _is_not_found(error: Exception) -> bool:
    cause = getattr(error, "java_exception", None)
    return cause is not None and cause.getClass().getName() == "java.io.FileNotFoundException"


class StoragePath(Protocol):
    """The file system operations that the run store requires. `str(path)` is the path or URI."""

    def __truediv__(self, name: str) -> Self: ...

    @property
    def is_object_store(self) -> bool:
        """Whether a write is atomic, and a rename is a copy followed by a delete."""

    def exists(self) -> bool:
        """Return whether the path is a file or a directory."""

    def is_file(self) -> bool:
        """Return whether the path is a file."""

    def list_names(self) -> list[str]:
        """Return the sorted entry names of the directory; empty if it does not exist."""

    def list_files(self) -> list[str]:
        """Return the relative paths of the files in the directory, at any depth."""

    def read_bytes(self) -> bytes:
        """Return the file's content. Raise FileNotFoundError if the path is not a file."""

    def write_bytes(self, data: bytes) -> None:
        """Write the file and create its parents. A reader never sees partial content."""

    def replace(self, target: Self) -> None:
        """Rename this file over `target`. Some file systems delete `target` first."""

    def move_files(self, names: Sequence[str], target: Self) -> None:
        """Move the files at the relative paths `names` into `target`, deleting nothing first."""

    def delete(self) -> None:
        """Delete the file, or the directory recursively. A missing path is not an error."""

    def delete_if_empty(self) -> None:
        """Delete the directory if it has no entries."""


class SparkPath(StoragePath, Protocol):
    """A StoragePath whose text Spark's readers and writers accept."""

    @property
    def name(self) -> str:
        """The last component of the path."""

    @property
    def parent(self) -> Self:
        """The fully qualified parent directory."""

    def absolute(self) -> Self:
        """Return the fully qualified path, with its scheme."""

    def to_glob_literal(self) -> str:
        """Return a glob that matches exactly this path."""

    def to_local_path(self) -> Path | None:
        """Return the equivalent `pathlib.Path`, or None unless the scheme is `file`."""

    def is_dir(self) -> bool:
        """Return whether the path is a directory."""

    def upload_directory(self, local_directory: Path) -> None:
        """Create this directory as a copy of one on the driver's disk."""


class FileEntry(Protocol):
    """A file or a directory of an input."""

    @property
    def path(self) -> str:
        """The fully qualified path."""

    def is_directory(self) -> bool:
        """Return whether the entry is a directory."""

    def get_size(self) -> int:
        """Return the file's size in bytes."""


class InputFileSystem(Protocol):
    """Read access to the files of an input. Methods take only the entries that it has returned."""

    def qualify_path(self, path: str) -> str:
        """Return `path`, on any file system, with its scheme and without a trailing slash."""

    def get_status(self, path: str) -> FileEntry | None:
        """Return the entry at the literal `path`, or None if it does not exist."""

    def expand_glob(self, pattern: str) -> Sequence[FileEntry]:
        """Return the files and directories that match `pattern`."""

    def has_match(self, pattern: str) -> bool:
        """Return whether a file or directory, hidden or not, matches `pattern`."""

    def list_directory(self, directory: Any) -> Sequence[FileEntry]:
        """Return the entries of `directory`."""

    def create_name_filter(self, pattern: str) -> Callable[[Any], bool]:
        """Return a predicate that matches an entry's name against a Hadoop glob."""

    def read_first_bytes(self, path: str, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from the start of the decompressed file."""

    def download_file(self, path: str, local_path: Path) -> None:
        """Copy a file to the driver's disk."""


def read_hadoop_file(jvm: Any, uri: str, hadoop_conf: Any) -> bytes:
    """Return the content of the file at the percent-encoded `uri`, without a Spark session."""
    path = jvm.org.apache.hadoop.fs.Path(jvm.java.net.URI(uri))
    stream = path.getFileSystem(hadoop_conf).open(path)
    try:
        return bytes(jvm.org.apache.commons.io.IOUtils.toByteArray(stream))
    finally:
        stream.close()


class HadoopPath:
    """A path or URI with an interface like `pathlib.Path`. Implements SparkPath.

    Requires classic Spark.
    """

    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark = spark
        self.java_path = get_java_class(self._spark, _PATH_CLASS)(path)

    def __truediv__(self, name: str) -> HadoopPath:
        child = HadoopPath(self._spark, f"{str(self).rstrip('/')}/{name}")
        # A second file system lookup would copy the whole Hadoop configuration.
        vars(child).update({key: value for key, value in vars(self).items() if key != "java_path"})
        return child

    def __str__(self) -> str:
        return str(self.java_path.toString())

    def __repr__(self) -> str:
        return f"HadoopPath({str(self)!r})"

    @property
    def name(self) -> str:
        """The last component of the path."""
        return str(self.java_path.getName())

    @property
    def parent(self) -> HadoopPath:
        """The fully qualified parent directory."""
        return HadoopPath(
            self._spark, self._file_system.makeQualified(self.java_path).getParent().toString()
        )

    @property
    def is_object_store(self) -> bool:
        """Whether a write is atomic, and a rename is a copy followed by a delete."""
        return self._scheme in OBJECT_STORE_SCHEMES

    def absolute(self) -> HadoopPath:
        """Return the fully qualified path, with its scheme."""
        return HadoopPath(self._spark, self._file_system.makeQualified(self.java_path).toString())

    def to_glob_literal(self) -> str:
        """Return a glob that matches exactly this path."""
        return escape_glob(str(self))

    def to_local_path(self) -> Path | None:
        """Return the equivalent `pathlib.Path`, or None unless the scheme is `file`."""
        uri = self._file_system.makeQualified(self.java_path).toUri()
        return Path(uri.getPath()) if uri.getScheme() == "file" else None

    def exists(self) -> bool:
        """Return whether the path is a file or a directory."""
        return bool(self._file_system.exists(self.java_path))

    def is_dir(self) -> bool:
        """Return whether the path is a directory."""
        return bool(self._file_system.isDirectory(self.java_path))

    def is_file(self) -> bool:
        """Return whether the path is a file."""
        return bool(self._file_system.isFile(self.java_path))

    def list_children(self) -> list[HadoopPath]:
        """Return the directory's entries, sorted by name; empty if it does not exist."""
        return [self / name for name in self.list_names()]

    def list_names(self) -> list[str]:
        """Return the sorted entry names of the directory; empty if it does not exist."""
        return sorted(status.getPath().getName() for status in self._list_statuses())

    def list_files(self) -> list[str]:
        """Return the relative paths of the files in a directory, at any depth."""
        files = []
        for status in self._list_statuses():
            name = status.getPath().getName()
            if status.isDirectory():
                files += [f"{name}/{nested_path}" for nested_path in (self / name).list_files()]
            else:
                files.append(name)
        return files

    def move_files(self, names: Sequence[str], target: HadoopPath) -> None:
        """Move the files at these relative paths into `target`. Never deletes a target first."""

        def move_file(name: str) -> None:
            if not self._file_system.rename((self / name).java_path, (target / name).java_path):
                raise OSError(f"Could not move {self / name} to {target / name}.")

        for directory in {name.rpartition("/")[0] for name in names}:
            self._file_system.mkdirs((target / directory).java_path)
        if self._scheme == "file":
            for name in names:
                move_file(name)
            return
        with ThreadPoolExecutor(MOVE_THREAD_COUNT) as pool:
            list(pool.map(move_file, names))

    def upload_directory(self, local_directory: Path) -> None:
        """Create this directory as a copy of one on the driver's disk."""
        if (local_target := self.to_local_path()) is not None:
            shutil.copytree(local_directory, local_target)
            return
        source = get_java_class(self._spark, _PATH_CLASS)(f"file:{local_directory}")
        self._file_system.copyFromLocalFile(source, self.java_path)

    def replace(self, target: HadoopPath) -> None:
        """Rename this file over `target`. Some file systems, such as ABFS, delete it first."""
        self._rename_over(self.java_path, target)

    def read_bytes(self) -> bytes:
        """Return the file's content. Raise FileNotFoundError if the path is not a file."""
        try:
            return self._read_stream()
        except Exception as error:
            if _is_not_found(error) or not self.is_file():
                raise FileNotFoundError(f"File {self} does not exist.") from None
            raise

    def _list_statuses(self) -> list[Any]:
        try:
            return list(self._file_system.listStatus(self.java_path)) if self.is_dir() else []
        except Exception as error:
            if _is_not_found(error):
                return []
            raise

    def _read_stream(self) -> bytes:
        stream = self._raw_file_system.open(self.java_path)
        try:
            head = bytes(stream.readNBytes(_MAX_GATEWAY_BYTES))
            if len(head) < _MAX_GATEWAY_BYTES:
                return head
            with tempfile.NamedTemporaryFile() as file:
                file.write(head)
                file.flush()
                with self._open_local_stream("FileOutputStream", file.name, True) as target:
                    stream.transferTo(target)
                return Path(file.name).read_bytes()
        finally:
            stream.close()

    def write_bytes(self, data: bytes) -> None:
        """Write the file and create its parents. A reader never sees partial content."""
        if self.is_object_store:
            self._write_stream(self.java_path, data)
            return
        temporary_path = get_java_class(self._spark, _PATH_CLASS)(
            self.java_path.getParent(), f".{uuid.uuid4().hex}.tmp"
        )
        try:
            self._write_stream(temporary_path, data)
            self._rename_over(temporary_path, self)
        except BaseException:
            self._raw_file_system.delete(temporary_path, False)
            raise

    def delete(self) -> None:
        """Delete the file, or the directory recursively. A missing path is not an error."""
        if not self._file_system.delete(self.java_path, True) and self.exists():
            raise OSError(f"Could not delete {self}.")

    def delete_if_empty(self) -> None:
        """Delete the directory if it has no entries."""
        if self.is_dir() and not self.list_children():
            self._file_system.delete(self.java_path, False)  # fails if an entry was created since

    def _write_stream(self, path: Any, data: bytes) -> None:
        stream = self._raw_file_system.create(path, True)
        try:
            if len(data) <= _MAX_GATEWAY_BYTES:
                stream.write(data)
            else:
                with tempfile.NamedTemporaryFile() as file:
                    file.write(data)
                    file.flush()
                    with self._open_local_stream("FileInputStream", file.name) as source:
                        source.transferTo(stream)
            if not self.is_object_store:
                stream.hsync()  # otherwise a power failure could persist only the rename
        finally:
            stream.close()

    def _open_local_stream(self, class_name: str, *arguments: Any) -> closing[Any]:
        return closing(get_java_class(self._spark, f"java.io.{class_name}")(*arguments))

    def _rename_over(self, source: Any, target: HadoopPath) -> None:
        """Rename the Java path `source` over `target`, both on this path's file system."""
        if target.is_dir():
            raise IsADirectoryError(f"Cannot write file {target}: it is a directory.")
        if self._has_checksum_files:
            self._raw_file_system.delete(self._file_system.getChecksumFile(target.java_path), False)
        if self._raw_file_system.rename(source, target.java_path):
            return
        # HDFS renames over an existing file, atomically, only through FileContext.
        rename_enum = get_java_class(self._spark, "org.apache.hadoop.fs.Options$Rename")
        rename_options = get_gateway(self._spark).new_array(rename_enum, 1)
        rename_options[0] = rename_enum.OVERWRITE
        context_class = get_java_class(self._spark, "org.apache.hadoop.fs.FileContext")
        context = context_class.getFileContext(
            self._file_system.getUri(), self._file_system.getConf()
        )
        context.rename(source, target.java_path, rename_options)

    @cached_property
    def _file_system(self) -> Any:
        # The session's configuration includes credentials from spark.conf.set, as for Spark's I/O.
        return self.java_path.getFileSystem(get_hadoop_conf(self._spark))

    @cached_property
    def _scheme(self) -> str:
        return str(self._file_system.getUri().getScheme())

    @cached_property
    def _has_checksum_files(self) -> bool:
        class_name = "org.apache.hadoop.fs.ChecksumFileSystem"
        return bool(is_instance_of(get_gateway(self._spark), self._file_system, class_name))

    @property
    def _raw_file_system(self) -> Any:
        """Bypasses `.crc` files: a file and its checksum cannot be replaced atomically."""
        return (
            self._file_system.getRawFileSystem() if self._has_checksum_files else self._file_system
        )


class FileStatus:
    """A directory entry. Each method is one JVM call, so callers fetch only what they need."""

    def __init__(self, java_status: Any) -> None:
        self._java_status = java_status
        self.java_path = java_status.getPath()
        self.path: str = self.java_path.toString()

    def is_directory(self) -> bool:
        """Return whether the entry is a directory."""
        return bool(self._java_status.isDirectory())

    def get_size(self) -> int:
        """Return the file's size in bytes."""
        return int(self._java_status.getLen())


class HadoopFileSystem:
    """The InputFileSystem of `path`, with one copy of the Hadoop configuration.

    Paths are strings, because a HadoopPath for each input file would cost several JVM calls.
    """

    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark = spark
        self._create_path = get_java_class(spark, _PATH_CLASS)
        self._open_decompressed = get_java_class(
            spark, "org.apache.spark.sql.execution.datasources.CodecStreams"
        ).createInputStream
        self._conf = get_hadoop_conf(spark)
        self._file_system = self._create_path(path).getFileSystem(self._conf)

    def qualify_path(self, path: str) -> str:
        """Return `path`, on any file system, with its scheme and without a trailing slash."""
        java_path = self._create_path(path)
        qualified = java_path.getFileSystem(self._conf).makeQualified(java_path)
        return str(qualified.toString()).rstrip("/")

    def get_status(self, path: str) -> FileStatus | None:
        """Return the status of the literal `path`, or None if it does not exist."""
        java_path = self._create_path(path)
        if not self._file_system.exists(java_path):
            return None
        return FileStatus(self._file_system.getFileStatus(java_path))

    def expand_glob(self, pattern: str) -> list[FileStatus]:
        """Return the files and directories that match `pattern`."""
        statuses = self._file_system.globStatus(self._create_path(pattern))
        return [FileStatus(status) for status in statuses or ()]

    def has_match(self, pattern: str) -> bool:
        """Return whether a file or directory matches `pattern`."""
        return bool(self._file_system.globStatus(self._create_path(pattern)))

    def list_directory(self, directory: FileStatus) -> list[FileStatus]:
        """Return the entries of `directory`."""
        return [FileStatus(status) for status in self._file_system.listStatus(directory.java_path)]

    def create_name_filter(self, pattern: str) -> Callable[[FileStatus], bool]:
        """Return a predicate that matches an entry's name against a Hadoop glob."""
        glob_filter = get_java_class(self._spark, "org.apache.hadoop.fs.GlobFilter")(pattern)
        return lambda status: bool(glob_filter.accept(status.java_path))

    def read_first_bytes(self, path: str, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from the start of the decompressed file."""
        stream = self._open_decompressed(self._conf, self._create_path(path))
        try:
            return bytes(stream.readNBytes(byte_count))
        finally:
            stream.close()

    def download_file(self, path: str, local_path: Path) -> None:
        """Copy a file to the driver's disk, without a `.crc` file."""
        self._file_system.copyToLocalFile(
            False, self._create_path(path), self._create_path(f"file:{local_path}"), True
        )
