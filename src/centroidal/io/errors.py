"""Translating Spark exceptions that invalid input causes into short error messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import pyspark
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from centroidal.errors import InputError
from centroidal.spark.compat import get_jvm_stack_trace

ENCODING_ADVICE = "Set its encoding with --encoding, such as windows-1252 or utf-16."
DECOMPRESSION_FAILURE = "cannot be decompressed: it is corrupt or truncated. Copy it again."

_FILE_PATH_PATTERN = re.compile(
    r"(?:reading file|footer for file:?|in file|path=) ?(\w+:/[^\s;]+?)\.?(?:[\s;]|$)"
)
_MESSAGES_BY_PATTERN = {
    r"MALFORMED_CHARACTER_CODING|Invalid UTF-8 (start|middle)": (
        f"contains text that cannot be decoded. {ENCODING_ADVICE}"
    ),
    r"MALFORMED_RECORD_IN_PARSING|Malformed records are detected|INVALID_JSON_RECORD_TYPE"
    r"|Failed to infer a common schema|JsonParseException|JsonEOFException": (
        "has a line that is not a complete JSON object. Fix it, or, if objects span several"
        " lines, save one object per line."
    ),
    r"Illegal Parquet type: INT64 \(TIMESTAMP\(NANOS|PARQUET_TYPE_ILLEGAL.*NANOS": (
        "has timestamps in nanoseconds, which Spark cannot read. Save them as microseconds"
        " (in pandas, to_parquet(coerce_timestamps='us'))."
    ),
    r"CANNOT_MERGE_SCHEMAS|Failed merging schema|Parquet column cannot be converted"
    r"|PARQUET_COLUMN_DATA_TYPE_MISMATCH": (
        "has a column whose type differs between files. Save the files with one schema."
    ),
    r"is not a Parquet file|CANNOT_READ_FILE_FOOTER|Could not read footer|ParquetDecodingException"
    r"|can not read class org\.apache\.parquet|Malformed ORC|orc\.FileFormatException": (
        "is corrupt, truncated or in a different format than the others. Export or copy it again."
    ),
    r"ZipException|not a gzip file|Unexpected end of input stream|incorrect (header|data) check"
    r"|invalid (distance|block type|stored block|code lengths|literal)|gzip stream (CRC|size)"
    r"|BZip2|ZstdIOException": DECOMPRESSION_FAILURE,
    r"fs\.ChecksumException": (
        "does not match its hidden .crc checksum file. If it was edited, delete that .crc file."
    ),
    # Corrupt pages fail with arbitrary exceptions, so this matches all but storage failures.
    r"(?s)\A(?!.*(java\.net\.|awssdk|fs\.s3a\.|hadoop\.ipc\.|hadoop\.hdfs\."
    r"|OutOfMemory|Permission denied))"
    r".*FAILED_READ_FILE\.NO_HINT": "cannot be decoded, so it is probably corrupt. Copy it again.",
}
_SPARK_SUFFIX = ".".join(pyspark.__version__.split(".")[:2]) + "_2.13"
DELTA_SETTINGS = (
    "spark.sql.extensions=io.delta.sql.DeltaSparkSessionExtension and"
    " spark.sql.catalog.spark_catalog=org.apache.spark.sql.delta.catalog.DeltaCatalog"
)
_MISSING_CLASS = r"(?:Cannot find catalog plugin class|ClassNotFoundException|storage handler).*"
_CONNECTOR_MESSAGES = {
    rf"(?i)Failed to find the data source: delta\b|{_MISSING_CLASS}sql\.delta\.": (
        "A Delta table needs Delta's Spark connector, which is not on Spark's class path. Add the"
        f" package io.delta:delta-spark_{_SPARK_SUFFIX}:VERSION to spark.jars.packages, and set"
        f" {DELTA_SETTINGS}."
    ),
    r"DELTA_CONFIGURE_SPARK_SESSION_WITH_EXTENSION_AND_CATALOG": (
        f"A Delta table needs the Spark settings {DELTA_SETTINGS}."
    ),
    rf"(?i)Failed to find the data source: iceberg\b|{_MISSING_CLASS}org\.apache\.iceberg\.": (
        "An Iceberg table needs Iceberg's Spark runtime, which is not on Spark's class path. Add"
        f" the package org.apache.iceberg:iceberg-spark-runtime-{_SPARK_SUFFIX}:VERSION to"
        " spark.jars.packages, and configure the table's catalog."
    ),
}


_NETWORK_FAILURE = re.compile(
    r"(Connect|ConnectTimeout|Socket|SocketTimeout|NoHttpResponse|NoRouteToHost|BlockMissing"
    r"|Standby|AWSServiceThrottled|AWSStatus500|AWSApiCallTimeout|HttpChannelEOF)Exception"
    r"|Failed on local exception|End of File Exception between|Connection reset|RETRIES_EXCEEDED"
    r"|Unable to execute HTTP request(?!.*UnknownHost)"
)


def is_network_failure(error: BaseException) -> bool:
    """Return whether a store or server was unreachable, so that a retry of the job may succeed."""
    return bool(_NETWORK_FAILURE.search(_collect_messages(error)))


@contextmanager
def suppress_denied_access() -> Iterator[None]:
    """Exit the block on any error of Spark or Hadoop, except a network failure."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        if is_network_failure(error):
            raise


def explain_failure(error: Exception) -> InputError | None:
    """Return an InputError if the cause of `error` is in the input, else None."""
    if isinstance(error, InputError):
        return error
    if is_network_failure(error):
        return None
    text = _collect_messages(error)
    for pattern, message in _CONNECTOR_MESSAGES.items():
        if re.search(pattern, text):
            return InputError(message)
    for pattern, message in _MESSAGES_BY_PATTERN.items():
        if re.search(pattern, text):
            path_match = _FILE_PATH_PATTERN.search(text)
            return InputError(
                f"{format_path(unquote(path_match[1])) if path_match else 'The input'} {message}"
            )
    return None


def format_path(path: str) -> str:
    """Format a path for messages: a local path loses its `file:` scheme."""
    return re.sub(r"^file:/+", "/", path)


def _collect_messages(error: BaseException | None) -> str:
    """Return the messages of `error` and its causes, in Python and in the JVM."""
    parts = []
    while error is not None:
        parts.append(str(error))
        parts.append(get_jvm_stack_trace(error))
        error = error.__cause__
    return "\n".join(line for line in "\n".join(parts).splitlines() if not line.startswith("\tat "))
