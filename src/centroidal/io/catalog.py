"""Names and descriptions of catalog tables, through SQL that classic Spark and Connect both run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from pyspark.sql import SparkSession

from centroidal.data.column_names import quote_identifier

SESSION_CATALOG = "spark_catalog"

_NAME_PART = r"`(?:[^`]|``)+`|\w+"
_NAME = re.compile(rf"\s*(?:{_NAME_PART})(?:\s*\.\s*(?:{_NAME_PART}))*\s*")


@dataclass(frozen=True)
class TableDescription:
    """What `DESCRIBE TABLE EXTENDED` reports."""

    provider: str  # in lower case, such as "delta"; empty for a view
    location: str
    partition_columns: list[str]


def parse_table_name(name: str) -> list[str] | None:
    """Return the unquoted parts of a name such as sales.`a b`, or None if it is invalid."""
    if not _NAME.fullmatch(name):
        return None
    return [
        part[1:-1].replace("``", "`") if part.startswith("`") else part
        for part in re.findall(_NAME_PART, name)
    ]


def format_table_name(parts: Sequence[str]) -> str:
    """Return the name as SQL, with every part quoted."""
    return ".".join(map(quote_identifier, parts))


def find_catalog(spark: SparkSession, parts: Sequence[str]) -> str:
    """Return the name of the catalog in which Spark resolves the table name `parts`."""
    has_catalog_prefix = len(parts) > 1 and get_catalog_setting(spark, parts[0])
    return parts[0] if has_catalog_prefix or len(parts) > 2 else spark.catalog.currentCatalog()


def get_catalog_setting(spark: SparkSession, catalog: str, key: str = "") -> str:
    """Return a catalog's setting, or its class without `key`. An unset one is empty."""
    value = spark.conf.get(f"spark.sql.catalog.{catalog}.{key}".rstrip("."), None)
    return "" if value in (None, "builtin") else str(value)


def has_in_memory_metastore(spark: SparkSession) -> bool:
    """Return whether the session catalog's own entries are lost when Spark stops."""
    return spark.conf.get("spark.sql.catalogImplementation") != "hive"


def describe_table(spark: SparkSession, parts: Sequence[str]) -> TableDescription:
    """Describe an existing table or view."""
    rows = spark.sql(f"DESCRIBE TABLE EXTENDED {format_table_name(parts)}").collect()

    def read_section(title: str) -> dict[str, str]:
        section = list(dropwhile(lambda row: row[0] != title, rows))[1:]
        return {row[0]: row[1] for row in takewhile(lambda row: row[0], section)}

    details = read_section("# Detailed Table Information")
    partition_columns = [name for name in read_section("# Partition Information") if name[0] != "#"]
    return TableDescription(
        provider=details.get("Provider", "").lower(),
        location=details.get("Location", ""),
        partition_columns=partition_columns or list(read_section("# Partitioning").values()),
    )
