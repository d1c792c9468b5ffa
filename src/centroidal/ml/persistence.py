"""Saving and loading stages through Spark, in the layout of `serialization.stages`.

An overwrite writes a new data directory first, and then replaces the metadata atomically. Spark
Connect can only overwrite directories, so there the previous stage is first copied to PATH/backup,
which is loaded while PATH is incomplete.
"""

import os
import pickle
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
from pyspark.errors import AnalysisException, PySparkException
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame, DataFrameWriter, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

import centroidal
from centroidal.errors import InputError
from centroidal.io.filesystem import HadoopPath, escape_glob
from centroidal.ml.params import ClusterParams
from centroidal.serialization.checksums import dump_metadata, verify_table
from centroidal.serialization.stages import (
    FORMAT_VERSION,
    SerializedStage,
    StageReader,
    translate_read_errors,
)
from centroidal.settings import PARAMS
from centroidal.spark import exchange, shared_values
from centroidal.spark.session import is_connect

_METADATA_FILE = "part-00000"
_ROW_GROUP_BYTES = 32 << 20
_FILE_ERROR_PATTERN = re.compile(
    "FAILED_READ_FILE|CANNOT_READ_FILE_FOOTER|PARQUET|ChecksumException"
)


class PersistableStage(ClusterParams, MLWritable, MLReadable[Any]):
    """A stage that can be saved, alone or in a Pipeline."""

    def write(self) -> MLWriter:
        """Return a writer. `write().overwrite().save(path)` replaces an existing directory."""
        return _StageWriter(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Return a reader for this class."""
        return _StageLoader(cls)

    @classmethod
    def load(cls, path: str) -> Self:
        """Load an instance that `save(path)` wrote, in this or any earlier release.

        Parameters
        ----------
        path : str
            The directory, on any file system that Spark can read. `InputError` is raised if it is
            missing, is corrupt or holds another class.
        """
        return cls.read().load(path)

    def _serialize(self) -> SerializedStage:
        raise NotImplementedError

    def _restore_state(self, serialized: SerializedStage) -> None:
        """Restore everything that `_serialize` wrote, except the Params."""
        raise NotImplementedError

    def _get_explicit_params(self) -> dict[str, Any]:
        """Return the validated values of the Params that are set, by name."""
        return {
            param.name: PARAMS[param.name].validate_value(value) if param.name in PARAMS else value
            for param, value in self._paramMap.items()
        }

    def _build_metadata(self, params: dict[str, Any]) -> dict[str, Any]:
        public_class = next(
            base for base in type(self).__mro__ if base.__name__ in centroidal.__all__
        )
        defaults = {param.name: value for param, value in self._defaultParamMap.items()}
        return {
            "class": f"centroidal.{public_class.__name__}",
            "formatVersion": FORMAT_VERSION,
            "centroidalVersion": centroidal.__version__,
            "sparkVersion": pyspark.__version__,
            "timestamp": round(time.time() * 1000),
            "uid": self.uid,
            "paramMap": params,
            "defaultParamMap": defaults,
        }

    @classmethod
    def _deserialize(cls, serialized: SerializedStage, path: str) -> Self:
        """Return an instance of `cls` or of the saved class, whichever is the subclass."""
        saved_class = getattr(centroidal, serialized.metadata["class"].removeprefix("centroidal."))
        if not issubclass(saved_class, cls) and not issubclass(cls, saved_class):
            raise InputError(f"{path} holds a {saved_class.__name__}, not a {cls.__name__}.")
        stage: Self = (saved_class if issubclass(saved_class, cls) else cls)()
        stage._restore_params(serialized.metadata)
        stage._restore_state(serialized)
        return stage

    def _restore_params(self, metadata: dict[str, Any]) -> None:
        self._resetUid(metadata["uid"])
        self._setDefault(**metadata["defaultParamMap"])
        self.setParams(**metadata["paramMap"])


class _StageWriter(MLWriter):
    def __init__(self, stage: PersistableStage) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        serialized = self._stage._serialize()
        path = os.fspath(path)
        if not is_connect(self.sparkSession):
            self._save_as_files(HadoopPath(self.sparkSession, path), serialized)
        elif self.shouldOverwrite:
            self._overwrite_with_backup(path, serialized)
        else:
            self._save_as_dataframes(path, serialized)

    def _save_as_files(self, root: HadoopPath, serialized: SerializedStage) -> None:
        is_overwrite = root.exists()
        if is_overwrite and not self.shouldOverwrite:
            raise FileExistsError(f"{root} already exists. Use write().overwrite().save(path).")
        data_directory = content = None
        if serialized.table is not None:
            data_directory = f"save={uuid.uuid4().hex}"
            content = _format_parquet(serialized.table)
            (root / "data" / data_directory / "part-00000.parquet").write_bytes(content)
        metadata = serialized.metadata | {"data": data_directory}
        text = dump_metadata(metadata, serialized.table, content)
        (root / "metadata" / _METADATA_FILE).write_bytes(text.encode() + b"\n")
        if is_overwrite:
            _delete_stale_entries(root, data_directory)

    def _overwrite_with_backup(self, path: str, serialized: SerializedStage) -> None:
        previous = None
        with suppress(InputError):  # the path is empty, or an earlier attempt made the backup
            previous = _ConnectReader(self.sparkSession).read_directory(path)
        if previous is not None:
            self._save_as_dataframes(f"{path}/backup", previous)
        self._save_as_dataframes(path, serialized)
        # A partitioned overwrite with no rows deletes the backup.
        empty_frame = self.sparkSession.createDataFrame([], "value string, save string")
        self._create_writer(empty_frame).partitionBy("save").parquet(f"{path}/backup")

    def _save_as_dataframes(self, path: str, serialized: SerializedStage) -> None:
        spark = self.sparkSession
        data_directory = None
        if serialized.table is not None:
            token = uuid.uuid4().hex
            data_frame = _create_frame(spark, serialized.table).withColumn("save", F.lit(token))
            self._create_writer(data_frame).partitionBy("save").parquet(f"{path}/data")
            data_directory = f"save={token}"
        text = dump_metadata(serialized.metadata | {"data": data_directory}, serialized.table)
        metadata_frame = spark.createDataFrame([(text,)], "value string")
        self._create_writer(metadata_frame).option("compression", "none").text(f"{path}/metadata")

    def _create_writer(self, frame: DataFrame) -> DataFrameWriter:
        writer = frame.coalesce(1).write.mode("overwrite" if self.shouldOverwrite else "error")
        return writer.option("partitionOverwriteMode", "static")


def _count_batch_rows(table: pa.Table, batch_bytes: int) -> int:
    return max(1, int(len(table) * batch_bytes // max(1, table.nbytes)))


def _format_parquet(table: pa.Table) -> bytes:
    sink = BytesIO()
    row_count = _count_batch_rows(table, _ROW_GROUP_BYTES)
    pq.write_table(table, sink, row_group_size=row_count, use_dictionary=["array"])
    return sink.getvalue()


def _create_frame(spark: SparkSession, table: pa.Table) -> DataFrame:
    """Return `table` on Spark Connect. One task streams a large table, which no JVM then holds."""
    if table.nbytes <= shared_values.MAX_INLINE_BYTES:
        return spark.createDataFrame(table)
    reference = shared_values.share_payload(spark, pickle.dumps(table, protocol=5))
    row_count = _count_batch_rows(table, _ROW_GROUP_BYTES // 8)
    return spark.range(1, numPartitions=1).mapInArrow(
        lambda _: iter(reference.value.to_batches(row_count)), from_arrow_schema(table.schema)
    )


def _collect_table(frame: DataFrame) -> pa.Table:
    """Return the rows of a saved table, in as many queries as the result limit requires."""
    row_count, value_count = frame.selectExpr("max(row) + 1", "sum(size(values))").collect()[0]
    step = max(1, (row_count or 1) * exchange.MAX_JOB_RESULT_BYTES // (8 * (value_count or 1)))
    return pa.concat_tables(
        frame.where(F.col("row").between(start, start + step - 1)).toArrow()
        for start in range(0, row_count or 1, step)
    )


def _delete_stale_entries(root: HadoopPath, data_directory: str | None) -> None:
    """Delete everything under `root` except the metadata file and `data_directory`."""
    current_names = {"metadata": _METADATA_FILE}
    if data_directory:
        current_names["data"] = data_directory
    for child in root.list_children():
        for entry in child.list_children() if child.name in current_names else [child]:
            if entry.name != current_names.get(child.name):
                entry.delete()


class _StageLoader[S: PersistableStage](MLReader[S]):
    def __init__(self, stage_class: type[S]) -> None:
        super().__init__()
        self._stage_class = stage_class

    def load(self, path: str) -> S:
        return self._stage_class._deserialize(read_stage(self.sparkSession, os.fspath(path)), path)


def read_stage(spark: SparkSession, path: str) -> SerializedStage:
    """Read the stage at `path`, or its backup if an overwrite did not finish."""
    reader = _ConnectReader(spark) if is_connect(spark) else _HadoopReader(spark)
    return reader.read_stage(path)


@dataclass(frozen=True)
class _HadoopReader(StageReader):
    """Reads through the file system, which is much faster than a Spark job."""

    spark: SparkSession

    def read_part_file(self, directory: str) -> tuple[str, bytes]:
        with _translate_spark_errors():
            files = HadoopPath(self.spark, directory).list_children()
            parts = [file for file in files if file.name.startswith("part-")]
            return str(parts[0]), parts[0].read_bytes()


@dataclass(frozen=True)
class _ConnectReader(StageReader):
    """Reads through DataFrames, the only file access of Spark Connect."""

    spark: SparkSession

    def read_part_file(self, directory: str) -> tuple[str, bytes]:
        with _translate_spark_errors():
            lines = self.spark.read.text(escape_glob(directory), wholetext=True)
            name, content = lines.selectExpr("_metadata.file_name", "binary(value)").head(1)[0]
        return f"{directory}/{name}", bytes(content)

    def read_table(self, directory: str, metadata: dict[str, Any]) -> pa.Table:
        with translate_read_errors(directory), _translate_spark_errors():
            frame = self.spark.read.parquet(escape_glob(directory))
            file_name = f"{directory}/{frame.inputFiles()[0].rpartition('/')[2]}"
        with translate_read_errors(file_name), _translate_spark_errors():
            table = _collect_table(frame)
            verify_table(metadata, table)
        return table


@contextmanager
def _translate_spark_errors() -> Iterator[None]:
    """Raise a missing file as FileNotFoundError, and an unreadable one as OSError."""
    try:
        yield
    except (IndexError, AnalysisException) as error:
        raise FileNotFoundError(str(error)) from error
    except PySparkException as error:
        if not _FILE_ERROR_PATTERN.search(str(error)):
            raise
        raise OSError(str(error)) from error
