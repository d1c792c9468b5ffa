"""Converting rows in memory to the Arrow arrays of a model's input columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from centroidal.data.column_names import (
    format_column_names,
    make_missing_column_error,
    resolve_path,
)
from centroidal.data.schema import FeatureColumn, format_as_text
from centroidal.data.vectors import VECTOR_TYPE, to_vector_array
from centroidal.errors import InputError

type ArrowColumn = pa.Array | pa.ChunkedArray


def convert_rows(rows: Any, columns: Sequence[FeatureColumn]) -> list[ArrowColumn]:
    """Return the values of each of `columns`: by name, or by position if `rows` has no names."""
    if isinstance(rows, np.ndarray) and rows.dtype.names:
        rows = {name: rows[name] for name in rows.dtype.names}
    if isinstance(rows, Mapping) or hasattr(rows, "iloc"):  # columns by name, or pandas
        if getattr(rows, "ndim", 2) == 2:
            return _select_columns([(str(name), rows[name]) for name in rows], columns)
        rows = rows.tolist()
    if isinstance(rows, np.ndarray) or sparse.issparse(rows):
        return _convert_matrix(rows, columns)
    if hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "__arrow_c_array__"):
        table = pa.table(rows)
        return _select_columns(list(zip(table.column_names, table.columns, strict=True)), columns)
    if isinstance(rows, str | bytes) or not isinstance(rows, Sequence):
        raise InputError(
            "rows must be a NumPy array, a pandas DataFrame, an Arrow table or a list of dicts, got"
            f" a {type(rows).__name__}."
        )
    if any(isinstance(row, Mapping) or hasattr(row, "__fields__") for row in rows[:1]):
        return _convert_records(rows, columns)
    return _convert_sequences(rows, columns)


def convert_matrix_to_array(matrix: Any) -> pa.Array:
    """Return the rows of a dense or sparse matrix as vectors. Dense floats are not copied."""
    row_count, feature_count = matrix.shape
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
        matrix.sum_duplicates()
        offsets = matrix.indptr.astype(np.int32)
        fields = [
            np.zeros(row_count, np.int8),
            np.full(row_count, feature_count, np.int32),
            pa.ListArray.from_arrays(offsets, matrix.indices.astype(np.int32)),
            pa.ListArray.from_arrays(offsets, matrix.data),
        ]
        return pa.StructArray.from_arrays(fields, fields=list(VECTOR_TYPE))
    try:
        values = np.ascontiguousarray(matrix, np.float32 if matrix.dtype == np.float32 else float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The array cannot be read as numbers: {error}") from None
    return pa.LargeListArray.from_arrays(np.arange(row_count + 1) * feature_count, values.ravel())


def get_row_value(row: Any, name: str) -> Any:
    """Return a column or nested field of a dict or Row. The fields of a null struct are null."""

    def list_fields(value: Any) -> list[tuple[str, Any]]:
        if value is None:
            return [(part, None) for part in dict.fromkeys(name.split("."))]
        value = value.asDict() if hasattr(value, "__fields__") else value
        return list(value.items()) if isinstance(value, Mapping) else []

    fields = list_fields(row)
    resolved = resolve_path(name, fields, list_fields)
    if resolved is None:
        raise make_missing_column_error(name, [field_name for field_name, _ in fields])
    return resolved[1]


def _convert_records(rows: Sequence[Any], columns: Sequence[FeatureColumn]) -> list[ArrowColumn]:
    """A key that only some rows have is null in the others, as in JSON lines."""
    arrays = []
    for column in columns:
        values, errors = [], []
        for row in rows:
            try:
                is_exact = isinstance(row, dict) and column.name in row
                values.append(row[column.name] if is_exact else get_row_value(row, column.name))
            except InputError as error:
                values.append(None)
                errors.append(error)
        if len(errors) == len(rows):
            raise errors[0]
        arrays.append(_convert_values(values, column))
    return arrays


def _convert_sequences(rows: Sequence[Any], columns: Sequence[FeatureColumn]) -> list[ArrowColumn]:
    if len(columns) == 1 and columns[0].logical_type == "vector":
        return [_convert_values(rows, columns[0])]
    for row in rows:
        if isinstance(row, str) or not hasattr(row, "__len__") or len(row) != len(columns):
            raise _create_shape_error(f"one row is {row!r:.60}", columns)
    return [
        _convert_values([row[index] for row in rows], column)
        for index, column in enumerate(columns)
    ]


def _convert_matrix(matrix: Any, columns: Sequence[FeatureColumn]) -> list[ArrowColumn]:
    if matrix.ndim == 1 and matrix.dtype == object:
        return _convert_sequences(matrix.tolist(), columns)
    is_vector = len(columns) == 1 and columns[0].logical_type == "vector"
    if matrix.ndim != 2 or not (is_vector or matrix.shape[1] == len(columns)):
        raise _create_shape_error(f"the array has shape {matrix.shape}", columns)
    if is_vector:
        return [convert_matrix_to_array(matrix)]
    matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
    return [_convert_values(matrix[:, index], column) for index, column in enumerate(columns)]


def _create_shape_error(problem: str, columns: Sequence[FeatureColumn]) -> InputError:
    names = format_column_names([column.name for column in columns])
    return InputError(f"Pass a 2-D array or a list of rows with the values of {names}: {problem}.")


def _select_columns(
    fields: Sequence[tuple[str, Any]], columns: Sequence[FeatureColumn]
) -> list[ArrowColumn]:
    def list_struct_fields(values: Any) -> list[tuple[str, Any]]:
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = _convert_values(values, FeatureColumn("", "number"))
        if not pa.types.is_struct(values.type):
            return []
        return [
            (item.name, pc.struct_field(values, [index])) for index, item in enumerate(values.type)
        ]

    arrays = []
    for column in columns:
        resolved = resolve_path(column.name, fields, list_struct_fields)
        if resolved is None:
            raise make_missing_column_error(column.name, [name for name, _ in fields])
        arrays.append(_convert_values(resolved[1], column))
    if len({len(array) for array in arrays}) > 1:
        raise InputError(f"The columns have different lengths: {[len(array) for array in arrays]}.")
    return arrays


def _convert_values(values: Any, column: FeatureColumn) -> ArrowColumn:
    """Return one column as Arrow, in a type that the parsers accept."""
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise InputError(
            f"The column {column.name!r} must be a sequence of values, got {values!r:.60}. Put a"
            " single row in a list."
        )
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _convert_python_values(values, column)
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_string_view(values.type):
        values = values.cast(pa.string())
    return values


def _convert_python_values(values: Any, column: FeatureColumn) -> ArrowColumn:
    try:
        if column.logical_type == "vector":
            return _convert_vectors(values)
        if getattr(values, "dtype", object) != object:  # noqa: E721  # a dtype equals the type
            return pa.array(values, from_pandas=True)
        try:
            return column.to_arrow(values)
        except pa.ArrowException, OverflowError:  # mixed types, which are parsed as text
            return pa.concat_arrays([format_as_text(column.to_arrow([value])) for value in values])
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise InputError(f"The column {column.name!r} cannot be read: {error}") from None


def _convert_vectors(values: Any) -> ArrowColumn:
    if getattr(values, "ndim", 1) == 2:
        return convert_matrix_to_array(values)
    if any(hasattr(value, "toArray") for value in values):  # pyspark's Vectors
        is_null = np.array([value is None for value in values])
        vectors = to_vector_array([[] if value is None else value for value in values])
        return vectors.take(pa.array(np.arange(len(vectors)), mask=is_null))
    return pa.array(list(values), from_pandas=True)
