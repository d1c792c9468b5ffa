"""`drift.migration`: the entities of two runs, counted by (previous cluster, new cluster)."""

import json
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from centroidal.data.column_names import find_matching_columns, quote_identifier
from centroidal.io.formulas import escape_formula_column
from centroidal.io.writer import read_assignments
from centroidal.job.run_store.runs import Run
from centroidal.spark.session import describe_jobs

MAX_MATRIX_ENTRIES = (
    10_000  # bounds the driver's memory and summary.json; the totals are always exact
)
_NULL_CLUSTER = -1  # replaces a null cluster, which min and max would ignore
_STATUSES = ("stayed", "moved", "skipped", "arrived", "departed", "ambiguous")


@dataclass(frozen=True)
class Assignments:
    """The written assignments of a run."""

    frame: DataFrame
    id_col: str
    prediction_col: str
    file_format: str
    group_col: str | None = None

    @property
    def id_type(self) -> T.DataType:
        return self.frame.schema[self.id_col].dataType


def open_assignments(spark: SparkSession, run: Run, id_col: str) -> Assignments | None:
    """Return the run's assignments, or None if they are deleted or have no `id_col`."""
    directory = run.directory / "assignments"
    file_format = run.summary.output_format
    if not any(name.startswith("part-") for name in directory.list_names()):
        return None
    prediction_col = run.summary.settings["prediction_col"]
    reader = spark.read.format(file_format)
    if file_format == "json":  # inferring the schema would read every row
        lines = spark.read.text(directory.to_glob_literal()).take(1)
        keys = [key for [line] in lines for key in json.loads(line)]
        schema = T.StructType([T.StructField(key, T.StringType()) for key in keys])
    else:
        reader = reader.options(header=True, multiLine=True, escape='"')
        schema = reader.load(directory.to_glob_literal()).schema
    if not (names := find_matching_columns(id_col, schema.names)):
        return None
    frame = read_assignments(spark, directory, file_format, schema)
    return Assignments(
        frame, names[0], prediction_col, file_format, run.summary.settings.get("group_col") or None
    )


def count_migration(previous: Assignments, current: Assignments) -> dict[str, Any]:
    """Count each distinct id once. An id with several clusters in one run is ambiguous.

    With groups, an entity is a (group, id) pair. Cluster ids differ in meaning between groups, so
    the lists by cluster are empty.
    """
    rows = _select_entities(previous, current, "before").unionByName(
        _select_entities(current, previous, "after"), allowMissingColumns=True
    )
    entities = rows.groupBy("id", "group").agg(
        F.min("before").alias("before"),
        F.min("after").alias("after"),
        ((F.min("before") != F.max("before")) | (F.min("after") != F.max("after"))).alias("split"),
        F.count("after").alias("row_count"),
    )
    previous_cluster = F.col("before")
    current_cluster = F.col("after")
    has_no_id = F.col("id").isNull()
    status = (
        F.when(has_no_id, "rows_without_id")
        .when(F.col("split"), "ambiguous")
        .when(previous_cluster.isNull(), "arrived")
        .when(current_cluster.isNull(), "departed")
        .when((previous_cluster == _NULL_CLUSTER) | (current_cluster == _NULL_CLUSTER), "skipped")
        .when(previous_cluster == current_cluster, "stayed")
        .otherwise("moved")
    )
    counts = (
        entities.select(
            status.alias("status"),
            F.struct(previous_cluster, current_cluster).alias("clusters"),
            F.when(has_no_id, F.col("row_count")).otherwise(1).alias("entities"),
        )
        .rollup("status", "clusters")
        .agg(F.sum("entities").alias("entities"))
        .where(F.col("status").isNotNull())
        .where(F.col("clusters").isNull() | ~F.col("status").isin("ambiguous", "rows_without_id"))
        .orderBy(F.col("clusters").isNotNull(), F.desc("entities"), "clusters")
    )
    if current.group_col:
        counts = counts.where(F.col("clusters").isNull())
    with describe_jobs(rows.sparkSession, "count the migration"):
        return _describe_counts(counts.take(MAX_MATRIX_ENTRIES + len(_STATUSES) + 2))


def _select_entities(assignments: Assignments, other: Assignments, name: str) -> DataFrame:
    cluster = F.col(quote_identifier(assignments.prediction_col)).try_cast("int")
    group = F.lit(None)
    if assignments.group_col and other.group_col:
        group = _normalize_id(
            replace(assignments, id_col=assignments.group_col),
            replace(other, id_col=other.group_col),
        )
    return assignments.frame.select(
        group.alias("group"),
        _normalize_id(assignments, other).alias("id"),
        F.coalesce(cluster, F.lit(_NULL_CLUSTER)).alias(name),
    )


def _normalize_id(assignments: Assignments, other: Assignments) -> Column:
    """Return the id in a form that is independent of the two runs' input and output formats."""
    column = F.col(quote_identifier(assignments.id_col))
    id_type = assignments.id_type
    if isinstance(id_type, T.StringType):
        if "csv" in (assignments.file_format, other.file_format):
            column = escape_formula_column(column)  # changes no value that is already escaped
        column = F.nullif(column, F.lit(""))
        if isinstance(other.id_type, T.BinaryType):
            return F.hex(F.unbase64(column)) if assignments.file_format == "json" else column
        if isinstance(other.id_type, T.NumericType | T.TimestampType | T.TimestampNTZType):
            return F.coalesce(column.try_cast(other.id_type).cast("string"), column)
        return column
    if id_type == other.id_type or (
        isinstance(id_type, T.NumericType) and isinstance(other.id_type, T.NumericType)
    ):
        return column  # the union widens numeric types
    return F.hex(column) if isinstance(id_type, T.BinaryType) else column.cast("string")


def _describe_counts(rows: list[Any]) -> dict[str, Any]:
    totals = dict.fromkeys((*_STATUSES, "rows_without_id"), 0)
    totals |= {row.status: row.entities for row in rows if row.clusters is None}
    entries = [row for row in rows if row.clusters is not None]
    entries_by_list: dict[str, list[Any]] = {"transitions": [], "arrivals": [], "departures": []}
    for row in entries[:MAX_MATRIX_ENTRIES]:
        name = {"arrived": "arrivals", "departed": "departures"}.get(row.status, "transitions")
        clusters = {
            key: None if cluster == _NULL_CLUSTER else cluster
            for key, cluster in zip(("from", "to"), row.clusters, strict=True)
            if cluster is not None
        }
        entries_by_list[name].append(clusters | {"count": row.entities})
    return totals | entries_by_list | {"truncated": len(entries) > MAX_MATRIX_ENTRIES}
