"""A Delta or Iceberg table with one partition of assignments for each run."""

import logging
import random
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from centroidal.data.column_names import find_matching_columns, quote_identifier
from centroidal.errors import InputError
from centroidal.io import catalog
from centroidal.io.errors import explain_failure
from centroidal.io.filesystem import OBJECT_STORE_SCHEMES
from centroidal.io.snapshots import SNAPSHOT_FORMATS

log = logging.getLogger(__name__)

RUN_ID_COLUMN = "run_id"
OWNER_PROPERTY = "centroidal.output"

_VIEW_ADVICE = "Use --view NAME instead, which works in any persistent catalog."
_MAX_COMMIT_ATTEMPTS = 5
_MAX_BACKOFF_SECONDS = 2
_CONFLICT = re.compile(
    r"DELTA_CONCURRENT|DELTA_METADATA_CHANGED|DELTA_PROTOCOL_CHANGED|CommitFailedException"
    r"|TABLE_OR_VIEW_ALREADY_EXISTS|AlreadyExistsException|FIELDS?_ALREADY_EXISTS"
)
_NEEDS_COLUMN_MAPPING = re.compile(r"[ ,;{}()\n\t=]")  # in the name of a Delta column
# Each type holds every value of those before it.
_WIDENING_ORDERS = (
    ("byte", "short", "integer", "long"),
    ("byte", "short", "integer", "double"),
    ("byte", "short", "float", "double"),
)


@dataclass(frozen=True)
class OutputTable:
    """The table of `--output-table`, which need not exist yet."""

    spark: SparkSession
    name: str  # as the user wrote it
    parts: Sequence[str]
    provider: str  # one of SNAPSHOT_FORMATS
    owner: str  # the output directory, within which run ids are unique

    @classmethod
    def open(cls, spark: SparkSession, name: str, owner: str) -> Self:
        """Raise InputError unless the runs of `owner` can be committed atomically to the table."""
        if (parts := catalog.parse_table_name(name)) is None:
            raise InputError(f"--output-table takes a name such as sales.segments, got {name!r}.")
        try:
            table = cls(spark, name, parts, _find_provider(spark, name, parts), owner)
            if table._exists() and (stored_owner := table._read_owner()) not in (None, owner):
                raise InputError(
                    f"{name} holds the runs of {stored_owner}, whose run ids may repeat those of"
                    f" {owner}. Use another table or, if the directory has moved, set the table"
                    f" property {OWNER_PROPERTY} to its new path."
                )
        except Exception as error:
            raise explain_failure(error) or error from None
        return table

    def check_columns(self, schema: T.StructType) -> None:
        """Raise InputError if the table has one of these columns with a type that loses values."""
        if not self._exists():
            return
        stored_schema = self.spark.table(self._sql_name).schema
        for field in schema:
            for name in find_matching_columns(field.name, stored_schema.names):
                stored_type = stored_schema[name].dataType
                if not _can_store(field.dataType, stored_type):
                    raise InputError(
                        f"Column {field.name!r} has type {field.dataType.simpleString()}, but"
                        f" {stored_type.simpleString()} in {self.name}. Cast it in the input, or"
                        " change its type in the table."
                    )

    def replace_run(self, run_id: str, assignments: DataFrame) -> None:
        """Make `assignments` the rows of `run_id`, in one commit.

        The table is created if it is missing, and gains the columns that it lacks.
        """
        columns = [self._convert_column(field) for field in assignments.schema]
        rows = assignments.select(*columns, F.lit(run_id).alias(RUN_ID_COLUMN))
        self._retry_conflicts(
            lambda: self._overwrite(rows, run_id) if self._exists() else self._create(rows)
        )

    def delete_runs(self, run_ids: Collection[str]) -> None:
        """Delete the rows of these runs, in one commit."""
        condition = f"{RUN_ID_COLUMN} IN ({', '.join(map(_quote_string, run_ids))})"
        self._retry_conflicts(
            lambda: self.spark.sql(f"DELETE FROM {self._sql_name} WHERE {condition}")
        )

    def _retry_conflicts(self, commit: Callable[[], object]) -> None:
        for attempt_number in range(1, _MAX_COMMIT_ATTEMPTS + 1):
            try:
                commit()
                return
            except Exception as error:
                if attempt_number == _MAX_COMMIT_ATTEMPTS or not _CONFLICT.search(str(error)):
                    raise
                log.info("Another job has changed %s. Committing again.", self.name)
                time.sleep(random.uniform(0, _MAX_BACKOFF_SECONDS))

    @property
    def _sql_name(self) -> str:
        return catalog.format_table_name(self.parts)

    def _exists(self) -> bool:
        return _table_exists(self.spark, self.parts)

    def _read_owner(self) -> str | None:
        properties = self.spark.sql(f"SHOW TBLPROPERTIES {self._sql_name}").collect()
        return next((row.value for row in properties if row.key == OWNER_PROPERTY), None)

    def _convert_column(self, field: T.StructField) -> Column:
        column = F.col(quote_identifier(field.name))
        if isinstance(field.dataType, T.UserDefinedType):
            column = F.unwrap_udt(column)  # SQL has no name for the type of a Vector
        return column.alias(field.name, metadata={})

    def _create(self, rows: DataFrame) -> None:
        writer = rows.writeTo(self._sql_name).using(self.provider)
        if self.provider == "delta" and any(map(_NEEDS_COLUMN_MAPPING.search, rows.columns)):
            writer = writer.tableProperty("delta.columnMapping.mode", "name")
        writer.tableProperty(OWNER_PROPERTY, self.owner).partitionedBy(
            F.col(RUN_ID_COLUMN)
        ).create()

    def _overwrite(self, rows: DataFrame, run_id: str) -> None:
        self.spark.catalog.refreshTable(self._sql_name)  # a catalog may cache another job's table
        self.check_columns(rows.schema)
        if self._read_owner() is None:
            self._alter(f"SET TBLPROPERTIES ('{OWNER_PROPERTY}' = {_quote_string(self.owner)})")
        stored_names = self.spark.table(self._sql_name).columns
        if new_columns := [
            f"{quote_identifier(field.name)} {_format_type(field.dataType)}"
            for field in rows.schema
            if not find_matching_columns(field.name, stored_names)
        ]:
            self._alter(f"ADD COLUMNS ({', '.join(new_columns)})")
        columns = []
        for field in self.spark.table(self._sql_name).schema:
            names = find_matching_columns(field.name, rows.columns)
            column = (
                F.col(quote_identifier(names[0])) if names else F.lit(None).cast(field.dataType)
            )
            columns.append(column.alias(field.name))
        rows.select(columns).writeTo(self._sql_name).overwrite(F.col(RUN_ID_COLUMN) == run_id)

    def _alter(self, action: str) -> None:
        self.spark.sql(f"ALTER TABLE {self._sql_name} {action}")


def _table_exists(spark: SparkSession, parts: Sequence[str]) -> bool:
    try:
        return spark.catalog.tableExists(catalog.format_table_name(parts))
    except AnalysisException as error:
        if error.getCondition() == "DELTA_MISSING_DELTA_TABLE":  # for a name delta.`PATH`
            return False
        raise


def _find_provider(spark: SparkSession, name: str, parts: Sequence[str]) -> str:
    """Return the format of the table, or that in which its catalog would create it."""
    is_delta_path = len(parts) == 2 and parts[0].lower() == "delta" and "/" in parts[1]
    catalog_name = catalog.find_catalog(spark, parts)
    catalog_class = catalog.get_catalog_setting(spark, catalog_name).lower()
    if _table_exists(spark, parts):
        description = catalog.describe_table(spark, parts)
        provider = description.provider
        if provider in SNAPSHOT_FORMATS and RUN_ID_COLUMN not in description.partition_columns:
            raise InputError(
                f"{name} is not partitioned by {RUN_ID_COLUMN}, so it is not a table of runs. Use"
                " a new name for --output-table."
            )
    else:
        default_source = str(spark.conf.get("spark.sql.sources.default")).lower()
        hints = f"{catalog_class.replace('unitycatalog', 'delta')} {default_source}"
        provider = next(iter(re.findall("|".join(SNAPSHOT_FORMATS), hints)), "")
    if provider not in SNAPSHOT_FORMATS:
        raise InputError(
            f"--output-table needs a Delta or Iceberg table, and {name} in the catalog"
            f" {catalog_name} is neither, so a write to it would not be atomic. {_VIEW_ADVICE}"
        )
    if provider == "iceberg":
        _check_iceberg_catalog(spark, catalog_name)
    if is_delta_path:
        return provider
    is_in_metastore = provider == "delta" and catalog_name == catalog.SESSION_CATALOG
    if (
        is_in_metastore
        and "deltacatalog" in catalog_class
        and catalog.has_in_memory_metastore(spark)
    ):
        raise InputError(
            f"The name {name} would be lost when the job ends, since Spark's catalog is in memory."
            " Add --conf spark.sql.catalogImplementation=hive, or give the table as delta.`PATH`."
        )
    namespace = catalog.format_table_name(parts[:-1])
    if namespace and not spark.catalog.databaseExists(namespace):
        raise InputError(f"The database of the table {name} does not exist. Create it first.")
    return provider


def _check_iceberg_catalog(spark: SparkSession, name: str) -> None:
    """Iceberg's Hadoop catalog commits by a rename, which can overwrite on an object store."""
    kind, implementation, warehouse, lock = (
        catalog.get_catalog_setting(spark, name, key)
        for key in ("type", "catalog-impl", "warehouse", "lock-impl")
    )
    is_hadoop_catalog = kind.lower() == "hadoop" or implementation.endswith(".HadoopCatalog")
    if is_hadoop_catalog and warehouse.partition(":")[0] in OBJECT_STORE_SCHEMES and not lock:
        raise InputError(
            f"The catalog {name} is Iceberg's Hadoop catalog on an object store, where its commits"
            f" are not atomic. {_VIEW_ADVICE} Or use a REST, JDBC, Hive or Glue catalog."
        )


def _can_store(source: T.DataType, target: T.DataType) -> bool:
    """Return whether a column of type `target` holds every value of type `source` unchanged."""
    match source, target:
        case T.UserDefinedType(), T.StructType():
            return _can_store(source.sqlType(), target)
        case T.ArrayType(), T.ArrayType():
            return _can_store(source.elementType, target.elementType)
        case T.MapType(), T.MapType():
            return _can_store(source.keyType, target.keyType) and _can_store(
                source.valueType, target.valueType
            )
        case T.StructType(), T.StructType():
            return source.names == target.names and all(
                _can_store(field.dataType, target[field.name].dataType) for field in source
            )
        case T.DecimalType(), T.DecimalType():
            integer_digits = [item.precision - item.scale for item in (source, target)]
            return source.scale <= target.scale and integer_digits[0] <= integer_digits[1]
    names = source.typeName(), target.typeName()
    return source.simpleString() in (target.simpleString(), "void") or any(
        set(names) <= set(order) and order.index(names[0]) < order.index(names[1])
        for order in _WIDENING_ORDERS
    )


def _format_type(data_type: T.DataType) -> str:
    """Return the type as SQL, with quoted field names."""
    match data_type:
        case T.ArrayType():
            return f"array<{_format_type(data_type.elementType)}>"
        case T.MapType():
            return f"map<{_format_type(data_type.keyType)}, {_format_type(data_type.valueType)}>"
        case T.StructType():
            fields = (f"{quote_identifier(f.name)}: {_format_type(f.dataType)}" for f in data_type)
            return f"struct<{', '.join(fields)}>"
    return data_type.simpleString()


def _quote_string(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
