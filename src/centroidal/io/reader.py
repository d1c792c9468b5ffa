"""The entry point for reading input: detects the format and dispatches to its reader."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from centroidal.errors import InputError
from centroidal.io.archives import unpack_archives
from centroidal.io.csv.reader import PartitionFilter, read_delimited
from centroidal.io.errors import explain_failure, is_network_failure
from centroidal.io.filesystem import SparkPath
from centroidal.io.formats import FORMAT_ALIASES, MAGIC_BYTE_COUNT, detect_format
from centroidal.io.listing import FileListing
from centroidal.io.snapshots import (
    SNAPSHOT_FORMATS,
    PinnedTable,
    check_iceberg_directory,
    detect_table_format,
    read_named_table,
    read_table_path,
)
from centroidal.io.storage import open_input_file_system
from centroidal.io.table import InputTable, ReadOptions
from centroidal.io.typed_reader import create_input_table, read_typed
from centroidal.spark.session import unwrap_executor_errors

_BUILT_IN_FORMATS = (None, "csv", "json", "parquet", "orc", "xlsx", "zip")


def read_table(
    spark: SparkSession,
    source: str,
    options: ReadOptions,
    *,
    output_directory: str | None = None,
    staging_directory: SparkPath | None = None,
    partition_filter: PartitionFilter | None = None,
) -> InputTable:
    """Open a file, directory, glob, URI or `table:NAME`.

    Args:
        output_directory: Run output under it is not read, unless `source` points into that output.
        staging_directory: Where archives and workbooks are unpacked. Without it they are rejected.
        partition_filter: Selects the partitions of delimited text to verify and read.

    Raises:
        InputError: If the input is missing, corrupt or ambiguous.
    """
    try:
        with unwrap_executor_errors():
            return _open_table(
                spark,
                source,
                options.normalize(),
                output_directory,
                staging_directory,
                partition_filter,
            )
    except (PySparkException, Py4JJavaError) as error:
        if is_network_failure(error):
            raise
        if input_error := explain_failure(error):
            message = str(input_error).replace("The input ", f"The input {source} ", 1)
            raise InputError(message) from error
        reason = error.java_exception.toString() if isinstance(error, Py4JJavaError) else str(error)
        raise InputError(f"Cannot read {source}: {reason.strip().splitlines()[0][:400]}") from error


def _open_table(
    spark: SparkSession,
    source: str,
    options: ReadOptions,
    output_directory: str | None,
    staging_directory: SparkPath | None,
    partition_filter: PartitionFilter | None,
) -> InputTable:
    explicit_format = FORMAT_ALIASES.get(options.format, options.format) if options.format else None
    if (pinned := _open_pinned_table(spark, source, explicit_format, options)) is not None:
        table = create_input_table(pinned.frame, _describe_snapshot(pinned.snapshot), options)
        return replace(table, snapshot=pinned.snapshot)
    if explicit_format not in _BUILT_IN_FORMATS:
        frame = spark.read.options(**options.options).load(source, explicit_format)
        return create_input_table(frame, str(explicit_format), options)
    spark_options = dict(options.options)
    spark_options.pop("recursivefilelookup", None)  # listing is always recursive
    name_glob = spark_options.pop("pathglobfilter", None)
    listing = FileListing(spark, source, output_directory, name_glob)
    explicit_format = None if explicit_format in ("xlsx", "zip") else explicit_format
    options = replace(options, format=explicit_format, options=spark_options)
    if (file_format := _detect_listing_format(listing, explicit_format)) == "zip":
        if staging_directory is None:
            raise InputError(
                f"{source} is a zip or xlsx file, which only INPUT supports. Save it as CSV."
            )
        if unpack_archives(listing, options.sheet, staging_directory):
            options = replace(
                options, format="csv", sep=",", encoding=None, decimal=None, options={}
            )
        listing = FileListing(spark, str(staging_directory))
        if (file_format := _detect_listing_format(listing, options.format)) == "zip":
            raise InputError(f"{source} contains a zip or xlsx file. Unpack it first.")
    if file_format in ("parquet", "orc") and listing.empty_files and not listing.has_streaming_log:
        raise InputError(
            f"{listing.empty_files[0]} has 0 bytes, so it is not a complete {file_format} file."
            " Write it again, or delete it."
        )
    table = (
        read_delimited(listing, options, partition_filter)
        if file_format == "csv"
        else read_typed(listing, file_format, options)
    )
    if len(listing.files) > 1:
        return replace(table, description=f"{len(listing.files):,} files of {table.description}")
    return table


def _open_pinned_table(
    spark: SparkSession, source: str, explicit_format: str | None, options: ReadOptions
) -> PinnedTable | None:
    """Open a catalog table, or a Delta or Iceberg path. Return None for any other input."""
    if source.startswith("table:"):
        return read_named_table(spark, source.removeprefix("table:"), options.options)
    if explicit_format == "iceberg" and "/" not in source:  # Iceberg takes it for a name
        return read_named_table(spark, source, options.options)
    if not source or explicit_format not in (None, *SNAPSHOT_FORMATS):
        return None
    file_system = open_input_file_system(spark, source)
    if (table_format := explicit_format or detect_table_format(file_system, source)) is None:
        return None
    path = file_system.qualify_path(source)
    if table_format == "iceberg":
        check_iceberg_directory(file_system, path)
    return read_table_path(spark, path, table_format, options.options)


def _describe_snapshot(snapshot: Mapping[str, Any] | None) -> str:
    if snapshot is None:
        return "a table"
    selector = f"version {snapshot['version']}" if "version" in snapshot else snapshot["timestamp"]
    return f"{snapshot['format'].title()} table at {selector}"


def _detect_listing_format(listing: FileListing, explicit_format: str | None) -> str:
    largest_file = max(listing.files, key=lambda file: file.size)
    return detect_format(
        largest_file, listing.read_first_bytes(largest_file, MAGIC_BYTE_COUNT), explicit_format
    )
