"""A common view of dense and sparse matrices, so that each kernel is written once for both."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

type Array = NDArray[Any]
type Matrix = Any  # a C-ordered 2-D array, or a scipy csr_array with sorted indices

_LEADING_SORT_COLUMNS = 4  # the other columns are compared only between rows that tie on these


class FlatMatrix(NamedTuple):
    """A matrix in CSR layout: row i is `data[indptr[i]:indptr[i + 1]]`.

    `indices` is None for a dense matrix. numba removes the test `indices is None` at compile time.
    """

    data: Array
    indptr: Array
    indices: Array | None


def is_sparse(matrix: Matrix) -> bool:
    """Return whether `matrix` is a scipy sparse array."""
    return not isinstance(matrix, np.ndarray)


def as_contiguous_array(values: Array, dtype: DTypeLike = np.float64) -> Array:
    """Return a C-contiguous, writable array. numba recompiles a kernel for any other layout."""
    array = np.asarray(values, dtype, "C")
    return array if array.flags.writeable else array.copy()


def flatten_matrix(matrix: Matrix, keeps_float32: bool = False) -> FlatMatrix:
    """Return `matrix` in the layout that kernels accept, with the dtype of `to_dense`."""
    if is_sparse(matrix):
        indptr = as_contiguous_array(matrix.indptr, np.int64)
        indices = as_contiguous_array(matrix.indices, np.int32)
        return FlatMatrix(as_contiguous_array(matrix.data), indptr, indices)
    row_count, feature_count = matrix.shape
    data = to_dense(matrix, keeps_float32).reshape(-1)
    return FlatMatrix(data, np.arange(row_count + 1) * feature_count, None)


def to_dense(matrix: Matrix, keeps_float32: bool = False) -> Array:
    """Return `matrix` as a C-contiguous float64 array, unless `keeps_float32` applies to it."""
    dtype = np.float32 if keeps_float32 and matrix.dtype == np.float32 else np.float64
    return as_contiguous_array(matrix.toarray() if is_sparse(matrix) else matrix, dtype)


def compress_if_sparse(matrix: Matrix) -> Matrix:
    """Convert a large, mostly zero array to CSR for serialization, such as sums of sparse rows."""
    if is_sparse(matrix) or matrix.size < 1 << 20:
        return matrix
    values = matrix.reshape(-1)
    row_count, feature_count = matrix.shape
    is_nonzero = values != 0
    if np.count_nonzero(is_nonzero) > matrix.size // 3:
        return matrix
    flat_indices = np.flatnonzero(is_nonzero)
    indptr = flat_indices.searchsorted(np.arange(row_count + 1) * feature_count).astype(np.int32)
    return sparse.csr_array(
        (values[flat_indices], flat_indices.astype(np.int32) % feature_count, indptr), matrix.shape
    )


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate matrices vertically. The result is sparse if any input is."""
    if any(map(is_sparse, matrices)):
        return sparse.vstack([sparse.csr_array(matrix) for matrix in matrices], format="csr")
    return np.concatenate(matrices)


def get_stored_values(matrix: Matrix) -> Array:
    """Return a view of the stored values: the whole array if dense, `data` if sparse."""
    values: Array = matrix.data if is_sparse(matrix) else matrix
    return values


def replace_stored_values(matrix: Matrix, values: Array) -> Matrix:
    """Return a matrix with the shape and sparsity pattern of `matrix` that stores `values`."""
    if is_sparse(matrix):
        return sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)
    return values


def broadcast_by_column(matrix: Matrix, values: Array) -> Array:
    """Align one value per column with `get_stored_values(matrix)`."""
    return values[matrix.indices] if is_sparse(matrix) else values


def broadcast_by_row(matrix: Matrix, values: Array) -> Array:
    """Align one value per row with `get_stored_values(matrix)`."""
    return np.repeat(values, np.diff(matrix.indptr)) if is_sparse(matrix) else values[:, None]


def reduce_rows(ufunc: np.ufunc, matrix: Matrix, values: Array) -> Array:
    """Reduce `values`, aligned with `get_stored_values(matrix)`, per row. An empty row gives 0."""
    if not is_sparse(matrix):
        return np.asarray(ufunc.reduce(values, axis=1))
    result: Array = np.zeros(matrix.shape[0], values.dtype)
    nonempty_rows = np.flatnonzero(np.diff(matrix.indptr))
    result[nonempty_rows] = ufunc.reduceat(values, matrix.indptr[nonempty_rows])
    return result


def argsort_rows(matrix: Matrix) -> Array:
    """Return the indices that sort the rows lexicographically. NaN sorts last."""
    values = to_dense(matrix)
    order, keys = _argsort_as_bytes(values[:, :_LEADING_SORT_COLUMNS])
    equals_next = keys[order[:-1]] == keys[order[1:]]
    if values.shape[1] > _LEADING_SORT_COLUMNS and equals_next.any():
        is_tied = np.append(equals_next, False) | np.append(False, equals_next)
        tied_rows = order[is_tied]
        order[is_tied] = tied_rows[_argsort_as_bytes(values[tied_rows])[0]]
    return order


def _argsort_as_bytes(values: Array) -> tuple[Array, Array]:
    """Return the stable order of the rows, and a byte string for each that sorts as it does."""
    # After this bit flip, floats sort as big-endian byte strings.
    bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.int64)
    bits ^= (bits >> 63) | np.int64(-(2**63))
    keys = bits.astype(">i8").view(f"S{8 * bits.shape[1]}")[:, 0]
    return np.argsort(keys, kind="stable"), keys


def split_by_label(labels: Array) -> Iterator[tuple[int, Array]]:
    """Yield each non-negative label in ascending order, with the indices at which it occurs."""
    if len(labels) == 0:
        return
    # NumPy sorts 16-bit integers in linear time.
    order = np.argsort(labels.astype(np.int16) if labels.max() < 2**15 else labels, kind="stable")
    sorted_labels = labels[order]
    starts = np.flatnonzero(sorted_labels[1:] != sorted_labels[:-1]) + 1
    for start, end in pairwise([0, *starts.tolist(), len(order)]):
        if sorted_labels[start] >= 0:
            yield int(sorted_labels[start]), order[start:end]


def rank_within_groups(groups: Array) -> Array:
    """Return the zero-based rank of each element within its group. `groups` must be sorted."""
    return np.arange(len(groups)) - groups.searchsorted(groups)
