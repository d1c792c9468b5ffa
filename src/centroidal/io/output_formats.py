"""The formats in which assignments can be written.

To add a format that Spark has a data source for, add an entry to OUTPUT_FORMATS. This module does
not import pyspark, so the command line can list the formats before Spark starts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class OutputFormat:
    """How to write one format with Spark and read it back."""

    spark_options: Mapping[str, str] = field(default_factory=dict)  # for the writer and the reader
    is_delimited_text: bool = False  # nested values become JSON, and formulas can be escaped
    has_direct_writer: bool = False  # ParquetPartWriter can write it from the Python workers


# Spark's defaults would trim spaces, escape quotes with a backslash, drop null fields and truncate
# timestamps to milliseconds.
_TIMESTAMP_OPTIONS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}
_CSV_OPTIONS = {
    **_TIMESTAMP_OPTIONS,
    "header": "true",
    "escape": '"',
    "multiLine": "true",
    "ignoreLeadingWhiteSpace": "false",
    "ignoreTrailingWhiteSpace": "false",
}

OUTPUT_FORMATS = {
    "parquet": OutputFormat(has_direct_writer=True),
    "csv": OutputFormat(_CSV_OPTIONS, is_delimited_text=True),
    "json": OutputFormat({**_TIMESTAMP_OPTIONS, "ignoreNullFields": "false"}),
    "orc": OutputFormat(),
}
"""By the name of Spark's data source, which is also the value of --output-format."""
