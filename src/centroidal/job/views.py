"""`--view`: one stable name in the catalog for the latest assignments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from centroidal.data.column_names import find_matching_columns, quote_identifier
from centroidal.errors import InputError
from centroidal.io.catalog import (
    SESSION_CATALOG,
    find_catalog,
    format_table_name,
    get_catalog_setting,
    has_in_memory_metastore,
    parse_table_name,
)
from centroidal.io.output_table import OutputTable
from centroidal.job.config import VIEW_FORMATS
from centroidal.job.run_store.runs import Run

_ICEBERG_CATALOG = "org.apache.iceberg.spark.SparkCatalog"
# Iceberg's error has no condition name.
_UNSUPPORTED_STATEMENT = re.compile(r"UNSUPPORTED_FEATURE|ALTER VIEW .* is not supported")


@dataclass(frozen=True)
class View:
    """The view of `--view`, which need not exist yet."""

    name: str
    table: OutputTable | None = None  # what it selects from, if it cannot read the run's files


def open_view(spark: SparkSession, name: str, table: OutputTable | None) -> View:
    """Raise InputError if the view cannot be created or would not outlive the job."""
    parts = _parse_view_name(name)
    catalog = find_catalog(spark, parts)
    if catalog == SESSION_CATALOG and has_in_memory_metastore(spark):
        raise InputError(
            f"The view {name} would be lost when the job ends, since Spark's catalog is in"
            " memory. Add --conf spark.sql.catalogImplementation=hive, or use a persistent catalog."
        )
    if len(parts) > 1 and not spark.catalog.databaseExists(format_table_name(parts[:-1])):
        raise InputError(f"The database of the view {name} does not exist. Create it first.")
    view = format_table_name(parts)
    if spark.catalog.tableExists(view) and spark.catalog.getTable(view).tableType != "VIEW":
        raise InputError(f"{name} is a table, which --view never replaces. Use another name.")
    # Iceberg resolves parquet.`PATH` in a view as a table of its own catalog.
    if get_catalog_setting(spark, catalog) != _ICEBERG_CATALOG:
        return View(name)
    if table is None:
        raise InputError(
            f"A view in the Iceberg catalog {catalog} cannot read files. Add --output-table, from"
            f" which the view then selects, or create the view in {SESSION_CATALOG}."
        )
    return View(name, table)


def check_view_columns(columns: Sequence[str]) -> None:
    """Raise InputError if an input column conflicts with `run_id` of the view or the table."""
    if find_matching_columns("run_id", columns):
        raise InputError(
            "--view and --output-table add a column run_id, and the input has one. Rename it."
        )


def switch_view(spark: SparkSession, view: View, run: Run) -> None:
    """Point the view at the assignments of `run`, and create it if necessary.

    ALTER VIEW is atomic and keeps the view's properties, while CREATE OR REPLACE drops the view.
    """
    _check_typed_format(run)
    name = format_table_name(_parse_view_name(view.name))
    if view.table is None:
        path = (run.directory / "assignments").absolute().to_glob_literal()
        relation = f"{run.summary.output_format}.{quote_identifier(path)}"
        query = f"SELECT *, '{run.id}' AS run_id FROM {relation}"
    else:
        query = f"SELECT * FROM {format_table_name(view.table.parts)} WHERE run_id = '{run.id}'"
    if not spark.catalog.tableExists(name):
        spark.sql(f"CREATE VIEW IF NOT EXISTS {name} AS {query}")
    try:
        spark.sql(f"ALTER VIEW {name} AS {query}")  # also if another job has just created it
    except AnalysisException as error:
        if not _UNSUPPORTED_STATEMENT.search(str(error)):
            raise
        # Catalogs without ALTER VIEW, such as Iceberg's, implement the replacement themselves.
        spark.sql(f"CREATE OR REPLACE VIEW {name} AS {query}")
        _ = spark.table(name).columns  # they may store a query that they cannot resolve


def read_run_assignments(spark: SparkSession, run: Run) -> DataFrame:
    """Return the run's assignments. Raise InputError unless their files store column types."""
    _check_typed_format(run)
    return spark.read.load(
        (run.directory / "assignments").to_glob_literal(), run.summary.output_format
    )


def _check_typed_format(run: Run) -> None:
    if run.summary.output_format not in VIEW_FORMATS:
        raise InputError(
            f"The assignments of the run {run.id} are {run.summary.output_format} files, but a"
            " view or a table requires Parquet or ORC. Write the run again with --force."
        )


def _parse_view_name(name: str) -> list[str]:
    if (parts := parse_table_name(name)) is None:
        raise InputError(f"--view takes a name such as sales.segments, got {name!r}.")
    return parts
