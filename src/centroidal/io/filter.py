"""Applying `--where` to tables whose numbers and dates may be stored as strings.

To compare a string column with 30, Spark would cast it to an integer and fail on 30.5. The
condition therefore sees each column as its logical type, unless it uses the column as a string.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto

import pandas as pd
import pyarrow as pa
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf
from pyspark.sql.types import StringType, StructField

from centroidal.data.column_names import (
    format_column_names,
    normalize_column_name,
    quote_identifier,
)
from centroidal.data.parsing import METADATA_KEY, parse_numbers
from centroidal.errors import InputError
from centroidal.io.sql_expression import COLUMN, STRING_LITERAL, Expression, parse_expression
from centroidal.io.table import InputTable, ReadOptions
from centroidal.io.type_inference import check_date_order
from centroidal.io.typed_reader import create_input_table
from centroidal.spark.session import use_driver_interpreter

_ORDERINGS = {"greaterthan", "greaterthanorequal", "lessthan", "lessthanorequal", "between"}
# String functions without a string literal argument. The others are recognized by that literal.
_TEXT_FUNCTIONS = {
    *("substr", "substring", "left", "right", "length", "len", "char_length", "concat", "string"),
    *("trim", "ltrim", "rtrim", "upper", "lower", "lpad", "rpad", "reverse", "md5", "crc32"),
}
_EQUALITIES = {"equalto", "equalnullsafe", "in"}
_ISO_DATE = re.compile(r"\d{4}-\d\d?-\d\d?")


class _Usage(Enum):
    """How a condition uses a column."""

    VALUE = auto()
    TEXT = auto()
    DATE_ORDERING = auto()  # day >= '2024-01-31'
    DATE_EQUALITY = auto()  # day = '2024-01-31'
    ISO_PATTERN = auto()  # day LIKE '2024-%'


def filter_rows(table: InputTable, condition: str) -> DataFrame:
    """Return the rows that satisfy the SQL `condition`, with their values unchanged."""
    try:
        filtered = _apply_condition(table, condition)
        _ = filtered.columns  # Spark Connect analyzes a plan only on demand
        return filtered
    except (AnalysisException, ParseException) as error:
        reason = str(error).strip().splitlines()[0].partition(" SQLSTATE")[0]
        raise InputError(
            f"--where: {reason} The columns are {format_column_names(table.frame.columns)}."
        ) from None


def filter_partitions(condition: str, options: ReadOptions, partitions: DataFrame) -> DataFrame:
    """Apply the terms of an AND condition that use only the columns of `partitions`."""
    names = set(map(normalize_column_name, partitions.columns))
    with suppress(InputError, ParseException):  # filter_rows reports it for the whole table
        terms = [
            f"({term.to_sql()})"
            for term in _split_conjunction(parse_expression(partitions.sparkSession, condition))
            if set() < {name for name, _ in _find_usages(term, _Usage.VALUE)} <= names
        ]
        if terms:
            return filter_rows(
                create_input_table(partitions, "partitions", options), " AND ".join(terms)
            )
    return partitions


def _split_conjunction(node: Expression) -> list[Expression]:
    if node.kind != "and":
        return [node]
    return [term for child in node.children for term in _split_conjunction(child)]


def parse_numeric_column(field: StructField, null_values: Sequence[str] = ()) -> Column:
    """Parse a column to doubles exactly as a fit does; null for missing or invalid values."""
    column = F.col(quote_identifier(field.name))
    if not isinstance(field.dataType, StringType):
        return column.cast("double")
    metadata = field.metadata.get(METADATA_KEY, {})
    logical_type = metadata["kind"] if metadata.get("kind") in ("date", "time") else "number"
    decimal = metadata.get("decimal", ".")
    date_order = metadata.get("date_order", "")

    def parse_series(series: pd.Series) -> pd.Series:
        values = pa.chunked_array([pa.array(series, pa.string())]).combine_chunks()
        return pd.Series(parse_numbers(values, logical_type, decimal, null_values, date_order))

    numbers: Column = pandas_udf(parse_series, "double")(column)  # type: ignore[call-overload]
    return numbers


def _apply_condition(table: InputTable, condition: str) -> DataFrame:
    frame = table.frame
    usages: dict[str, set[_Usage]] = defaultdict(set)
    for name, usage in _find_usages(parse_expression(frame.sparkSession, condition), _Usage.VALUE):
        usages[name].add(usage)
    with use_driver_interpreter(frame.sparkSession):
        typed_columns = {
            field.name: _convert_column(field, table.null_values)
            for field in frame.schema.fields
            if _needs_conversion(field, usages[normalize_column_name(field.name)])
        }
    if not typed_columns:
        return frame.where(condition)
    raw_columns = {name: F.col(quote_identifier(name)) for name in frame.columns}
    condition_columns = [
        typed_columns.get(name, column).alias(name) for name, column in raw_columns.items()
    ]
    filtered = frame.select(
        F.struct(*raw_columns.values()).alias("__row"), *condition_columns
    ).where(condition)
    row = F.col("__row")
    return filtered.select(
        [row[field.name].alias(field.name, metadata=field.metadata) for field in frame.schema]
    )


def _find_usages(node: Expression, usage: _Usage) -> Iterator[tuple[str, _Usage]]:
    """Yield each column name in a parsed expression, and how the column is used there."""
    name = node.kind
    if name == COLUMN:
        yield normalize_column_name(node.text), usage
        return
    literals = [child.text for child in node.children if child.kind == STRING_LITERAL]
    has_dates = bool(literals) and all(_ISO_DATE.match(literal) for literal in literals)
    if name in _ORDERINGS:
        usage = _Usage.DATE_ORDERING if has_dates else _Usage.VALUE
    elif has_dates and name in _EQUALITIES:
        usage = _Usage.DATE_EQUALITY
    elif name == "like" and literals and re.match(r"\d{4}-", literals[0]):
        usage = _Usage.ISO_PATTERN
    else:
        usage = _Usage.TEXT if literals or name in _TEXT_FUNCTIONS else _Usage.VALUE
    for child in node.children:
        yield from _find_usages(child, usage)


def _needs_conversion(field: StructField, usages: set[_Usage]) -> bool:
    """Return whether the condition must see a text column as the type of its values."""
    if not usages or METADATA_KEY not in field.metadata:
        return False
    metadata = field.metadata[METADATA_KEY]
    logical_type = metadata.get("kind", "number")
    is_used_as_text = bool(usages & {_Usage.TEXT, _Usage.ISO_PATTERN})
    if logical_type not in ("date", "time"):
        if logical_type == "category" and _Usage.DATE_ORDERING in usages:
            raise InputError(
                f"--where compares column {field.name!r} with a date, but fewer than four in five"
                " of its values are dates in a supported format. Convert it with to_date()."
            )
        return (
            logical_type != "category"
            and not is_used_as_text
            and _Usage.DATE_EQUALITY not in usages
        )
    if is_used_as_text and usages != {_Usage.TEXT} and metadata.get("is_non_iso"):
        raise InputError(
            f"--where uses column {field.name!r} as text, but its dates are not formatted as"
            " 2024-01-31. Use only date comparisons on it, such as >= '2024-01-31'."
        )
    if not is_used_as_text:
        check_date_order(field)
    return not is_used_as_text


def _convert_column(field: StructField, null_values: Sequence[str]) -> Column:
    metadata = field.metadata[METADATA_KEY]
    logical_type = metadata.get("kind", "number")
    text = F.col(quote_identifier(field.name))
    if null_values:
        text = F.when(~F.trim(text).isin(list(null_values)), text)
    if logical_type == "boolean" or metadata.get("long_integers"):  # doubles would lose digits
        sql_type = "boolean" if logical_type == "boolean" else "decimal(38, 6)"
        return text.try_cast(sql_type)
    if logical_type in ("date", "time") and not metadata.get("is_non_iso"):
        return text.try_cast("date" if logical_type == "date" else "timestamp")
    numbers = parse_numeric_column(field, null_values)
    if logical_type == "date":
        return F.date_from_unix_date(F.floor(numbers).cast("int"))
    if logical_type == "time":  # the wall-clock time as written, in any session time zone
        microseconds = F.round(numbers * 1e6).cast("long")
        return F.timestamp_add("MICROSECOND", microseconds, F.expr("TIMESTAMP_NTZ '1970-01-01'"))
    return numbers
