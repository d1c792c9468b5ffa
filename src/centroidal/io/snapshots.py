"""Reading a Delta or Iceberg table at one snapshot, whatever is committed to it meanwhile."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType

from centroidal.data.column_names import quote_identifier
from centroidal.errors import InputError
from centroidal.io.catalog import describe_table, format_table_name, parse_table_name
from centroidal.io.errors import suppress_denied_access
from centroidal.io.filesystem import InputFileSystem, escape_glob

SNAPSHOT_FORMATS = ("delta", "iceberg")

# For each table format with a transaction log, a glob that matches inside the table's directory.
TRANSACTION_LOGS = {
    "delta": "_delta_log",
    "hudi": ".hoodie",
    "iceberg": "metadata/*.metadata.json*",
}
_ICEBERG_METADATA_FILE = re.compile(r".*\.metadata\.json(\.gz)?")
_ICEBERG_SELECTOR = re.compile(r"(branch|tag|snapshot_id|at_timestamp)_(.+)")
_VERSION_OPTIONS = ("versionasof", "snapshot-id")
_TIME_OPTIONS = ("timestampasof", "as-of-timestamp")
_REFERENCE_OPTIONS = ("branch", "tag")
# These select a range of commits, which Spark does not combine with a version.
_RANGE_OPTIONS = ("readchangefeed", "readchangedata", "start-snapshot-id")


@dataclass(frozen=True)
class PinnedTable:
    """A table's rows, and `snapshot` of summary.json, which is None if they are not pinned."""

    frame: DataFrame
    snapshot: dict[str, Any] | None = None


def detect_table_format(file_system: InputFileSystem, path: str) -> str | None:
    """Return "delta" or "iceberg" if `path` is the directory or metadata file of such a table."""
    if _ICEBERG_METADATA_FILE.fullmatch(path):
        return "iceberg"
    directory = escape_glob(path.rstrip("/"))
    # HDFS denies access to a path below a file. The listing reports any other failure again.
    with suppress_denied_access():
        for table_format in SNAPSHOT_FORMATS:
            if file_system.has_match(f"{directory}/{TRANSACTION_LOGS[table_format]}"):
                return table_format
    return None


def read_named_table(spark: SparkSession, name: str, options: Mapping[str, str]) -> PinnedTable:
    """Open a catalog table or view. `options` are for Spark's reader, with lower-case keys."""
    frame = spark.read.options(**options).table(name)
    # Spark Connect resolves the name only when the columns are requested.
    if not frame.columns or (parts := parse_table_name(name)) is None:
        return PinnedTable(frame)
    provider = describe_table(spark, parts).provider
    if provider == "delta":
        return _pin_delta(
            spark, parts, options, lambda options: spark.read.options(**options).table(name)
        )
    if provider != "iceberg":
        return PinnedTable(frame)
    if len(parts) > 2 and spark.catalog.tableExists(format_table_name(parts[:-1])):
        # The last part selects a version of that table, or one of its metadata tables.
        if (selector := _ICEBERG_SELECTOR.fullmatch(parts[-1])) is None:
            return PinnedTable(frame)
        if selector[1] == "at_timestamp":
            return PinnedTable(frame, {"format": "iceberg", "timestamp": selector[2]})
        options = {**options, "branch" if selector[1] == "branch" else "versionasof": selector[2]}
        parts = parts[:-1]
    return _pin_iceberg(
        spark,
        options,
        lambda options: spark.read.options(**options).table(format_table_name(parts)),
        lambda metadata_table: spark.table(format_table_name([*parts, metadata_table])),
    )


def read_table_path(
    spark: SparkSession, path: str, table_format: str, options: Mapping[str, str]
) -> PinnedTable:
    """Open the table at the fully qualified `path`, in one of SNAPSHOT_FORMATS."""

    def read_rows(options: Mapping[str, str]) -> DataFrame:
        return spark.read.options(**options).load(path, table_format)

    if table_format == "delta":
        _ = read_rows(options).columns  # a missing connector fails here with a clear cause
        return _pin_delta(spark, ["delta", path], options, read_rows)
    return _pin_iceberg(
        spark, options, read_rows, lambda name: spark.read.load(f"{path}#{name}", "iceberg")
    )


def check_iceberg_directory(file_system: InputFileSystem, path: str) -> None:
    """Raise InputError if only a catalog can tell which metadata file under `path` is current."""
    metadata = f"{escape_glob(path)}/metadata"
    if file_system.has_match(f"{metadata}/[0-9]*.metadata.json*") and not file_system.has_match(
        f"{metadata}/v[0-9]*.metadata.json*"
    ):
        raise InputError(
            f"{path} is an Iceberg table whose current version only its catalog knows. Read it as"
            " table:NAME, or pass the path of one of its metadata.json files."
        )


def _pin_delta(
    spark: SparkSession,
    parts: Sequence[str],
    options: Mapping[str, str],
    read_rows: Callable[[Mapping[str, str]], DataFrame],
) -> PinnedTable:
    if selector := re.search(r"@(?:[vV](\d+)|(\d{17}))$", parts[-1]):
        version = {"version": int(selector[1])} if selector[1] else {"timestamp": selector[2]}
        return PinnedTable(read_rows(options), {"format": "delta"} | version)
    if (pinned := _read_explicit_version("delta", options, read_rows)) is not None:
        return pinned
    [commit] = spark.sql(f"DESCRIBE HISTORY {format_table_name(parts)} LIMIT 1").collect()
    frame = read_rows({**options, "versionasof": str(commit.version)})
    return PinnedTable(frame, {"format": "delta", "version": commit.version})


def _pin_iceberg(
    spark: SparkSession,
    options: Mapping[str, str],
    read_rows: Callable[[Mapping[str, str]], DataFrame],
    read_metadata_table: Callable[[str], DataFrame],
) -> PinnedTable:
    if (pinned := _read_explicit_version("iceberg", options, read_rows)) is not None:
        return pinned
    current_frame = read_rows(options)
    reference_keys = [key for key in (*_REFERENCE_OPTIONS, "versionasof") if key in options]
    names = [*(options[key] for key in reference_keys), spark.conf.get("spark.wap.branch", None)]
    snapshot_ids = {row.name: row.snapshot_id for row in read_metadata_table("refs").collect()}
    snapshot_id = next(
        (snapshot_ids[name] for name in [*names, "main"] if name in snapshot_ids), None
    )
    if snapshot_id is None:  # nothing has been committed
        return PinnedTable(current_frame.limit(0))
    other_options = {key: value for key, value in options.items() if key not in reference_keys}
    frame = read_rows(other_options | {"versionasof": str(snapshot_id)})
    if frame.schema != current_frame.schema:
        [entry] = read_metadata_table("metadata_log_entries").orderBy("timestamp").tail(1)
        [[text]] = spark.read.text(escape_glob(entry.file), wholetext=True).collect()
        frame = _apply_current_schema(frame, current_frame, json.loads(text), snapshot_id)
    # As text, since a snapshot id exceeds the integers that many JSON parsers keep exact.
    return PinnedTable(frame, {"format": "iceberg", "version": str(snapshot_id)})


def _read_explicit_version(
    table_format: str,
    options: Mapping[str, str],
    read_rows: Callable[[Mapping[str, str]], DataFrame],
) -> PinnedTable | None:
    """Return the table if `options` already select a version, a time or a range of commits."""
    for key, value in options.items():
        if key in _VERSION_OPTIONS and value.isdecimal():
            version = int(value) if table_format == "delta" else value
            return PinnedTable(read_rows(options), {"format": table_format, "version": version})
        if key in _TIME_OPTIONS:
            return PinnedTable(read_rows(options), {"format": table_format, "timestamp": value})
        if key in _RANGE_OPTIONS and value.lower() != "false":
            return PinnedTable(read_rows(options))
    return None


def _apply_current_schema(
    frame: DataFrame, current_frame: DataFrame, metadata: Mapping[str, Any], snapshot_id: int
) -> DataFrame:
    """Give a snapshot's rows the columns of `current_frame`, matched by Iceberg's field ids.

    Time travel uses the schema of the snapshot, which lacks the changes since the last write.
    """
    fields = {schema["schema-id"]: schema["fields"] for schema in metadata["schemas"]}
    [snapshot] = [item for item in metadata["snapshots"] if item["snapshot-id"] == snapshot_id]
    old_names = {field["id"]: field["name"] for field in fields[snapshot["schema-id"]]}
    columns = []
    for field in fields[metadata["current-schema-id"]]:
        data_type = current_frame.schema[field["name"]].dataType
        if field["id"] not in old_names:
            column = F.lit(field.get("initial-default")).cast(data_type)
        else:
            column = F.col(quote_identifier(old_names[field["id"]]))
            column = column.cast(data_type) if isinstance(data_type, AtomicType) else column
        columns.append(column.alias(field["name"]))
    return frame.select(columns)
