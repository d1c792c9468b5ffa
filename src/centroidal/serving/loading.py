"""Finding and reading a saved model through `pyarrow.fs`, which needs no Java."""

import os
import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import fs

from centroidal.errors import InputError
from centroidal.serialization.stages import SerializedStage, StageReader


def read_saved_model(path: str | os.PathLike[str], filesystem: Any = None) -> SerializedStage:
    """Read the model in a model directory, a run, or the published run of a fit's output."""
    path = os.fspath(path)
    if filesystem is None:
        filesystem, path = _open_filesystem(path)
    reader = _ArrowReader(filesystem)
    directory = reader.find_model_directory(path.rstrip("/") or "/")
    stage = reader.read_stage(directory)
    if "clustering" not in stage.metadata:
        class_name = stage.metadata["class"].removeprefix("centroidal.")
        raise InputError(f"{directory} holds a {class_name}, not a fitted model.")
    return stage


def _open_filesystem(path: str) -> tuple[fs.FileSystem, str]:
    if path.startswith("file:"):  # as Hadoop reads it, without percent-decoding
        return fs.LocalFileSystem(), re.sub("^file:/+", "/", path)
    if not re.match(r"\w+://", path):
        return fs.LocalFileSystem(), os.path.abspath(path)
    try:
        filesystem, path = fs.FileSystem.from_uri(re.sub("^s3[an]:", "s3:", path))
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"The file system {path.partition(':')[0]!r} cannot be opened without Spark. Copy the"
            " model to a local directory, or pass a pyarrow file system as filesystem."
        ) from error
    return filesystem, path


@dataclass(frozen=True)
class _ArrowReader(StageReader):
    filesystem: fs.FileSystem

    def read_part_file(self, directory: str) -> tuple[str, bytes]:
        files = self.filesystem.get_file_info(fs.FileSelector(directory, allow_not_found=True))
        paths = sorted(file.path for file in files if file.base_name.startswith("part-"))
        if not paths:
            raise FileNotFoundError(directory)
        return paths[0], self._read_bytes(paths[0])

    def find_model_directory(self, path: str) -> str:
        if self._get_type(path) == fs.FileType.NotFound:
            raise InputError(f"There is no model at {path}: the path does not exist.")
        if self._is_directory(f"{path}/runs"):
            if self._get_type(f"{path}/LATEST") != fs.FileType.File:
                raise InputError(f"{path} has no LATEST file. Pass one of its run directories.")
            run_id = self._read_bytes(f"{path}/LATEST").decode("utf-8-sig", "replace").strip()
            if not run_id or not self._is_directory(f"{path}/runs/{run_id}"):
                raise InputError(
                    f"{path}/LATEST names {run_id[:80]!r}, which is not a run. Pass one of its run"
                    " directories."
                )
            path = f"{path}/runs/{run_id}"
        if self._is_directory(f"{path}/model"):
            return f"{path}/model"
        if self._is_directory(f"{path}/assignments"):
            raise InputError(f"{path} contains predictions and no model. Pass the output of a fit.")
        return path

    def _is_directory(self, path: str) -> bool:
        return bool(self._get_type(path) == fs.FileType.Directory)

    def _get_type(self, path: str) -> fs.FileType:
        return self.filesystem.get_file_info(path).type

    def _read_bytes(self, path: str) -> bytes:
        with self.filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())
