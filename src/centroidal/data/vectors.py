"""Converting Arrow list columns and Spark Vector columns to matrices."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from centroidal.data.parsing import parse_numbers
from centroidal.errors import InputError
from centroidal.kernels.matrix import Array, Matrix

MAX_DENSIFIED_FEATURE_COUNT = 1000
"""Up to this feature count, a column is treated as sparse only if all its rows are sparse.

VectorAssembler stores any row with enough zeros as sparse, even in an otherwise dense table.
"""

ASSEMBLER_ERROR = (
    'A VectorAssembler with handleInvalid="error" received a null or NaN. Set handleInvalid to'
    ' "keep" or "skip".'
)

VECTOR_TYPE = pa.struct(
    [
        ("type", pa.int8()),  # 0 for sparse, 1 for dense
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


def to_vector_array(rows: Sequence[Any]) -> pa.Array:
    """Convert numeric sequences, or Spark dense or sparse vectors, to an array of VECTOR_TYPE."""
    return pa.array([_get_vector_fields(row) for row in rows], VECTOR_TYPE)


def _get_vector_fields(row: Any) -> tuple[Any, ...]:
    if hasattr(row, "indices"):
        return 0, row.size, row.indices, row.values
    return 1, None, None, np.asarray(row.toArray() if hasattr(row, "toArray") else row, float)


def assemble_vectors(
    columns: Sequence[pa.Array], keeps_invalid: bool, max_sparse_count: int
) -> pa.Array:
    """Return the rows of MLlib's `VectorAssembler` for float64 `columns`.

    A row with up to `max_sparse_count` nonzero values is sparse. If none is, the result is a list
    array. Null and NaN become NaN if `keeps_invalid`, and are an error otherwise.
    """
    row_count, feature_count = len(columns[0]), len(columns)
    values = np.stack([np.asarray(column) for column in columns], axis=1)
    if not keeps_invalid and np.isnan(values.min(initial=0)):
        raise InputError(ASSEMBLER_ERROR)
    if not values.all():
        values += 0.0  # -0 becomes 0
        is_stored = values != 0
        stored_counts = is_stored.sum(axis=1)
        is_sparse = stored_counts <= max_sparse_count
        if is_sparse.any():
            is_stored |= ~is_sparse[:, None]
            offsets = np.append(0, np.where(is_sparse, stored_counts, feature_count).cumsum())
            fields = [
                pa.array(~is_sparse).cast(pa.int8()),
                pa.array(np.full(row_count, feature_count, np.int32)),
                pa.ListArray.from_arrays(offsets, is_stored.nonzero()[1].astype(np.int32)),
                pa.ListArray.from_arrays(offsets, values[is_stored]),
            ]
            return pa.StructArray.from_arrays(fields, fields=list(VECTOR_TYPE))
    offsets = np.arange(0, values.size + 1, feature_count, dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, values.reshape(-1))


def extract_matrices(array: pa.Array) -> Iterator[tuple[Array, Matrix]]:
    """Yield (row indices, matrix) for each distinct row length. Null and empty rows are omitted."""
    if pa.types.is_null(array.type):
        return
    is_vector = pa.types.is_struct(array.type)
    lists = pc.struct_field(array, "values") if is_vector else array
    feature_counts = _to_integers(pc.list_value_length(lists), 0)
    is_sparse = np.zeros(len(array), bool)
    if is_vector:
        is_sparse = _to_integers(pc.struct_field(array, "type"), 1) == 0
        feature_counts = np.where(
            is_sparse, _to_integers(pc.struct_field(array, "size"), 0), feature_counts
        )
    is_uniform = len(array) and feature_counts.min() == feature_counts.max()
    for feature_count in map(int, feature_counts[:1] if is_uniform else np.unique(feature_counts)):
        if feature_count == 0:
            continue
        row_indices = (
            np.arange(len(array)) if is_uniform else np.flatnonzero(feature_counts == feature_count)
        )
        if is_sparse[row_indices].any():
            vectors = array if is_uniform else array.take(row_indices)
            matrix = _convert_sparse_vectors(vectors, is_sparse[row_indices], feature_count)
            yield row_indices, matrix
        else:
            values = (lists if is_uniform else lists.take(row_indices)).flatten()
            yield row_indices, parse_numbers(values, "number").reshape(-1, feature_count)


def _to_integers(array: pa.Array, null_value: int) -> Array:
    return np.asarray(array.fill_null(null_value) if array.null_count else array)


def _convert_sparse_vectors(vectors: pa.Array, is_sparse: Array, feature_count: int) -> Matrix:
    values = pc.struct_field(vectors, "values")
    lengths = np.asarray(pc.list_value_length(values))
    indices = np.asarray(pc.struct_field(vectors, "indices").filter(is_sparse).flatten())
    if not is_sparse.all():
        has_index = np.repeat(is_sparse, lengths)
        indices = indices.copy()
        all_indices = np.empty(len(has_index), np.int32)
        all_indices[has_index] = indices
        all_indices[~has_index] = np.tile(np.arange(feature_count), int((~is_sparse).sum()))
        indices = all_indices
    indptr = np.append(0, np.cumsum(lengths)).astype(np.int32)
    data = parse_numbers(values.flatten(), "number")
    matrix = sparse.csr_array((data, indices, indptr), (len(vectors), feature_count), copy=True)
    return (
        matrix.toarray()
        if feature_count <= MAX_DENSIFIED_FEATURE_COUNT and not is_sparse.all()
        else matrix
    )
