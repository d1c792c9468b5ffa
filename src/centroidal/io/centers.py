"""Reading a small table of initial centers."""

import math
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.types import StringType, StructField

from centroidal.data.parsing import METADATA_KEY, parse_numbers
from centroidal.errors import InputError
from centroidal.io.formulas import unescape_formula
from centroidal.io.reader import read_table
from centroidal.io.table import InputTable, ReadOptions

_MAX_CENTER_COUNT = 1_000_000


def read_centers(
    spark: SparkSession, path: str, options: ReadOptions
) -> tuple[list[str] | None, list[list[Any]]]:
    """Return the column names, or None if the file has none, and each center's values.

    A value is a float or a category. A run's centers.csv is accepted as it is.
    """
    table = _read_centers_table(spark, path, options)
    fields = table.frame.schema.fields
    if table.is_fully_sampled and all(isinstance(field.dataType, StringType) for field in fields):
        columns = [column.to_pylist() for column in table.sample.columns]
    else:
        rows = table.frame.take(_MAX_CENTER_COUNT + 1)
        if not 0 < len(rows) <= _MAX_CENTER_COUNT:
            raise InputError(f"{path} must contain 1 to {_MAX_CENTER_COUNT:,} centers.")
        columns = [list(column) for column in zip(*rows, strict=True)]
    names = [unescape_formula(field.name) for field in fields]
    skipped_column_count = 0
    if names[:2] == ["cluster", "size"]:  # the centers.csv of a run
        skipped_column_count = 3 if names[2:3] == ["medoid_id"] else 2
    values = [
        _parse_column(path, *pair)
        for pair in list(zip(fields, columns, strict=True))[skipped_column_count:]
    ]
    centers = [list(row) for row in zip(*values, strict=True)]
    if len(values) == 1 and hasattr(values[0][0], "__len__") and not isinstance(values[0][0], str):
        return None, [[float(value) for value in vector] for vector in values[0]]
    has_generated_names = names == [f"c{index + 1}" for index in range(len(names))]
    return None if has_generated_names else names[skipped_column_count:], centers


def _read_centers_table(spark: SparkSession, path: str, options: ReadOptions) -> InputTable:
    """Read with detected options, and fall back on `options`, which describe the main input."""
    detected_options = ReadOptions(keep_order=True, date_format=options.date_format)
    inherited_options = replace(
        detected_options, encoding=options.encoding, decimal=options.decimal
    )
    errors = []
    for candidate_options in (
        detected_options,
        inherited_options,
        replace(inherited_options, header=False),
    ):
        try:
            return read_table(spark, path, candidate_options)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _parse_column(path: str, field: StructField, values: list[Any]) -> list[Any]:
    if not isinstance(field.dataType, StringType):
        return values
    metadata = field.metadata[METADATA_KEY]
    if metadata.get("kind", "category") == "category":
        return [value and unescape_formula(value) for value in values]
    numbers = parse_numbers(
        pa.array(values, pa.string()),
        metadata["kind"],
        metadata["decimal"],
        date_order=metadata.get("date_order", ""),
    ).tolist()
    for row_number, (value, number) in enumerate(zip(values, numbers, strict=True), 1):
        if value is not None and math.isnan(number):
            raise InputError(
                f"In {path}, center {row_number} has invalid value {value!r} for {field.name!r}."
            )
    return list(numbers)
