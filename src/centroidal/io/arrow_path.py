"""File access through `pyarrow.fs`, for a Spark Connect client, which has no JVM."""

import os
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import dirname, normpath

import pyarrow as pa
from pyarrow import fs

from centroidal.errors import InputError
from centroidal.io.filesystem import (
    MOVE_THREAD_COUNT,
    OBJECT_STORE_SCHEMES,
    escape_glob,
    split_uri,
)

_ARROW_SCHEMES = {"s3a": "s3", "s3n": "s3"}


@dataclass(frozen=True)
class ArrowPath:
    """A fully qualified path that prints as Hadoop prints it. Implements SparkPath."""

    _file_system: fs.FileSystem  # rooted at `_prefix`
    _prefix: str  # `file:`, or the scheme and the authority
    _path: str  # absolute, and not percent-encoded

    @classmethod
    def from_uri(cls, uri: str) -> ArrowPath:
        """Open `uri` with this process's credentials. A path without a scheme is local."""
        prefix, path = split_uri(uri)
        if prefix in ("", "file:"):
            return cls(fs.LocalFileSystem(), "file:", os.path.abspath(path))
        scheme, _, authority = prefix.partition(":")
        try:
            file_system, root = fs.FileSystem.from_uri(
                f"{_ARROW_SCHEMES.get(scheme, scheme)}:{authority}/"
            )
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"Under Spark Connect this machine must also reach {uri}, and pyarrow cannot open"
                f" it: {error}"
            ) from error
        if root.strip("/"):  # a bucket or a container
            file_system = fs.SubTreeFileSystem(root, file_system)
        return cls(file_system, prefix, normpath(path))

    def __truediv__(self, name: str) -> ArrowPath:
        return replace(self, _path=normpath(f"{self._path.rstrip('/')}/{name}"))

    def __str__(self) -> str:
        return f"{self._prefix}{self._path}"

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def parent(self) -> ArrowPath:
        return replace(self, _path=dirname(self._path))

    @property
    def is_object_store(self) -> bool:
        return self._prefix.partition(":")[0] in OBJECT_STORE_SCHEMES

    def absolute(self) -> ArrowPath:
        return self

    def to_glob_literal(self) -> str:
        return escape_glob(str(self))

    def to_local_path(self) -> Path | None:
        return Path(self._path) if self._prefix == "file:" else None

    def exists(self) -> bool:
        return bool(self._get_type() != fs.FileType.NotFound)

    def is_dir(self) -> bool:
        return bool(self._get_type() == fs.FileType.Directory)

    def is_file(self) -> bool:
        return bool(self._get_type() == fs.FileType.File)

    def list_names(self) -> list[str]:
        return sorted(info.base_name for info in self._list_entries(recursive=False))

    def list_files(self) -> list[str]:
        return [
            info.path.removeprefix(self.key).lstrip("/")
            for info in self._list_entries(recursive=True)
            if info.is_file
        ]

    def read_bytes(self) -> bytes:
        try:
            with self._file_system.open_input_stream(self.key, compression=None) as stream:
                return bytes(stream.read())
        except OSError as error:
            if isinstance(error, FileNotFoundError) or not self.is_file():
                raise FileNotFoundError(f"File {self} does not exist.") from None
            raise

    def write_bytes(self, data: bytes) -> None:
        if self.is_object_store:
            self._write_stream(self.key, data)
            return
        self.parent.create_directory()
        temporary_path = self.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            self._write_stream(temporary_path.key, data)
            temporary_path.replace(self)
        except BaseException:
            temporary_path.delete()
            raise

    def create_directory(self) -> None:
        """Create the directory and its parents, unless directories are implicit."""
        if not self.is_object_store:
            self._file_system.create_dir(self.key)

    def replace(self, target: ArrowPath) -> None:
        self._file_system.move(self.key, target.key)

    def move_files(self, names: Sequence[str], target: ArrowPath) -> None:
        for directory in {dirname(name) for name in names}:
            (target / directory).create_directory()
        with ThreadPoolExecutor(MOVE_THREAD_COUNT) as pool:
            list(pool.map(lambda name: (self / name).replace(target / name), names))

    def upload_directory(self, local_directory: Path) -> None:
        self.create_directory()
        fs.copy_files(str(local_directory), self.key, destination_filesystem=self._file_system)

    def delete(self) -> None:
        try:
            if self.is_dir():
                self._file_system.delete_dir(self.key)
            else:
                self._file_system.delete_file(self.key)
        except OSError:
            if self.exists():
                raise

    def delete_if_empty(self) -> None:
        # pyarrow deletes directories only recursively, which could remove another job's new file.
        if (local_path := self.to_local_path()) is not None:
            with suppress(OSError):
                local_path.rmdir()

    @property
    def key(self) -> str:
        """The path within `_file_system`."""
        is_rooted = isinstance(self._file_system, fs.SubTreeFileSystem)
        return self._path.lstrip("/") if is_rooted else self._path

    def _get_type(self) -> fs.FileType:
        return self._file_system.get_file_info(self.key).type

    def _list_entries(self, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.key, allow_not_found=True, recursive=recursive)
        try:
            return list(self._file_system.get_file_info(selector))
        except NotADirectoryError:
            return []

    def _write_stream(self, key: str, data: bytes) -> None:
        with self._file_system.open_output_stream(key, compression=None) as stream:
            stream.write(data)
        if isinstance(self._file_system, fs.LocalFileSystem):
            with open(key, "rb") as file:
                os.fsync(file.fileno())  # otherwise a power failure could persist only the rename
