"""Writing the input rows with their cluster assignments, and reading them back."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from centroidal.data.column_names import quote_identifier
from centroidal.io.csv.reader import CsvFrame
from centroidal.io.filesystem import SparkPath
from centroidal.io.formulas import escape_formula, escape_formula_column
from centroidal.io.output_formats import OUTPUT_FORMATS
from centroidal.io.parquet_writer import ParquetPartWriter, has_default_parquet_settings
from centroidal.io.table import InputTable
from centroidal.serving.batch import BatchPredictor
from centroidal.spark.execution import allows_shortcuts
from centroidal.spark.session import describe_jobs, use_driver_interpreter

log = logging.getLogger(__name__)


class ClusteringModel(Protocol):
    """What the writer requires of a fitted model. The models of `centroidal.ml` implement it."""

    def transform(self, frame: DataFrame, /) -> DataFrame:
        """Return `frame` with the prediction columns appended."""

    def create_batch_predictor(self, frame: DataFrame, /) -> BatchPredictor:
        """Return a predictor for Arrow batches of `frame`."""


def write_assignments(
    table: InputTable,
    model: ClusteringModel,
    directory: SparkPath,
    output_format: str,
    escape_formulas: bool = True,
) -> T.StructType:
    """Write the table's rows with their predictions, and return the written schema."""
    log.info("Writing the assignments.")
    frame = table.frame
    labeled = model.transform(frame)
    if isinstance(frame, CsvFrame):  # parse and label in one Python call
        predictor = model.create_batch_predictor(frame)
        append_labels = partial(_append_labels, predictor, labeled.columns)
        if local_directory := _get_direct_write_path(frame.sparkSession, directory, output_format):
            writer = ParquetPartWriter(local_directory, labeled.schema.json())
            _write_from_workers(frame, append_labels, writer, directory)
            return labeled.schema
        labeled = frame.map_batches(append_labels, labeled.schema)
    return write_frame(labeled, directory, output_format, escape_formulas)


def _get_direct_write_path(
    spark: SparkSession, directory: SparkPath, output_format: str
) -> Path | None:
    """Return `directory` as a local path if the Python workers may write it, else None."""
    if not (OUTPUT_FORMATS[output_format].has_direct_writer and allows_shortcuts(spark)):
        return None
    local_directory = directory.to_local_path()
    return local_directory if local_directory and has_default_parquet_settings(spark) else None


def _write_from_workers(
    frame: CsvFrame,
    append_labels: Callable[[pa.RecordBatch], pa.RecordBatch],
    writer: ParquetPartWriter,
    directory: SparkPath,
) -> None:
    with (
        use_driver_interpreter(frame.sparkSession),
        frame.open_batches({name: name for name in frame.columns}) as batches,
    ):
        labeled_batches = batches.map_partitions(partial(map, append_labels))
        labeled_batches.map_partitions(writer).aggregate_blocks([], "write the assignments")
    (directory / "_temporary").delete()
    (directory / "_SUCCESS").write_bytes(b"")


def _append_labels(
    predictor: BatchPredictor, names: list[str], batch: pa.RecordBatch
) -> pa.RecordBatch:
    labels = predictor.predict_columns([batch[column.name] for column in predictor.input_columns])
    return pa.record_batch([*batch.columns, *labels], names)


def write_frame(
    frame: DataFrame, directory: SparkPath, output_format: str, escape_formulas: bool = True
) -> T.StructType:
    """Write `frame` with Spark's writer, and return its schema before formula escaping."""
    definition = OUTPUT_FORMATS[output_format]
    if definition.is_delimited_text:
        frame = frame.select([_to_csv_column(field).alias(field.name) for field in frame.schema])
    schema = frame.schema
    if definition.is_delimited_text and escape_formulas:
        frame = frame.select([_escape_field(field) for field in schema])
    with describe_jobs(frame.sparkSession, "write the assignments"):
        frame.write.format(output_format).options(**definition.spark_options).save(str(directory))
    return schema


def _escape_field(field: T.StructField) -> Column:
    column = F.col(quote_identifier(field.name))
    is_text = isinstance(field.dataType, T.StringType)
    return (escape_formula_column(column) if is_text else column).alias(escape_formula(field.name))


def read_assignments(
    spark: SparkSession, directory: SparkPath, output_format: str, schema: T.StructType
) -> DataFrame:
    """Read what `write_assignments` wrote, given the `schema` that it returned."""
    options = OUTPUT_FORMATS[output_format].spark_options
    reader = spark.read.format(output_format).schema(schema).options(**options)
    return reader.load(directory.to_glob_literal())


def _to_csv_column(field: T.StructField) -> Column:
    """Convert a column to a type that CSV supports: nested values to JSON, binary to hex."""
    column = F.col(quote_identifier(field.name))
    if isinstance(field.dataType, T.UserDefinedType):
        return F.to_json(F.unwrap_udt(column))
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        return F.to_json(column)
    if isinstance(field.dataType, T.BinaryType):
        return F.hex(column)
    return column.cast("string") if isinstance(field.dataType, T.NullType) else column
