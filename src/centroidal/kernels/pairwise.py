"""Sums of a per-feature term over many pairs of rows.

Every dense kernel is a `PairKernel` with these arguments:

    rows: shape (n, feature_count).
    others: shape (group_count, feature_count, m).
    groups: shape (n,). Row i is paired with the m columns of `others[groups[i]]`.
    out: shape (n, m), overwritten.

A kernel vectorizes over m and adds the features in order, so the value of a pair does not depend on
its position in a block. To add a kernel, write the term as an inline function and pass it to
`_sum_terms`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from centroidal.kernels.matrix import Array
from centroidal.kernels.runtime import compile_inline_kernel, compile_kernel
from centroidal.kernels.summation import add_product

type PairKernel = Callable[[Array, Array, Array, Array], None]


@compile_inline_kernel
def _sum_terms(
    term: Callable[[float, float], float], rows: Array, others: Array, groups: Array, out: Array
) -> None:
    feature_count = rows.shape[1]
    for i in range(rows.shape[0]):
        group = np.uint64(groups[i])
        for j in range(out.shape[1]):
            out[i, j] = 0.0
        # Unrolled by four features to reduce loads and stores of `out`.
        for unrolled_step in range(feature_count // 4):
            f0 = np.uint64(4 * unrolled_step)
            f1 = f0 + np.uint64(1)
            f2 = f0 + np.uint64(2)
            f3 = f0 + np.uint64(3)
            x0, x1, x2, x3 = rows[i, f0], rows[i, f1], rows[i, f2], rows[i, f3]
            for j in range(out.shape[1]):
                total = out[i, j] + term(x0, others[group, f0, j]) + term(x1, others[group, f1, j])
                out[i, j] = total + term(x2, others[group, f2, j]) + term(x3, others[group, f3, j])
        for remaining_feature in range(feature_count - feature_count % 4, feature_count):
            f0 = np.uint64(remaining_feature)
            x0 = rows[i, f0]
            for j in range(out.shape[1]):
                out[i, j] += term(x0, others[group, f0, j])


@compile_inline_kernel
def _multiply(a: float, b: float) -> float:
    return a * b


@compile_inline_kernel
def _square_difference(a: float, b: float) -> float:
    return (a - b) * (a - b)


@compile_inline_kernel
def _compute_absolute_difference(a: float, b: float) -> float:
    return abs(a - b)


@compile_inline_kernel
def _square_relative_difference(a: float, b: float) -> float:
    ratio = (a - b) / max(a + b, 5e-324)
    return ratio * ratio


@compile_inline_kernel
def _compute_union(a: float, b: float) -> float:
    return a * a + b * b - a * b


@compile_inline_kernel
def _indicate_mismatch(a: float, b: float) -> float:
    return 1.0 if a != b else 0.0


@compile_inline_kernel
def _cap_difference(a: float, b: float) -> float:
    difference = abs(a - b)
    return 0.0 if np.isnan(difference) else min(difference, 1.0)


@compile_inline_kernel
def _indicate_both_present(a: float, b: float) -> float:
    return 0.0 if np.isnan(a - b) else 1.0


@compile_kernel
def sum_products(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Compute the sum of a * b."""
    _sum_terms(_multiply, rows, others, groups, out)


@compile_kernel
def sum_squared_differences(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Compute the sum of (a - b)^2."""
    _sum_terms(_square_difference, rows, others, groups, out)


@compile_kernel
def sum_absolute_differences(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Compute the sum of |a - b|."""
    _sum_terms(_compute_absolute_difference, rows, others, groups, out)


@compile_kernel
def sum_relative_squared_differences(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Compute the sum of ((a - b) / (a + b))^2 for non-negative values, with 0 / 0 = 0."""
    _sum_terms(_square_relative_difference, rows, others, groups, out)


@compile_kernel
def sum_unions(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Compute the sum of a^2 + b^2 - a * b, which is the size of the union for binary rows."""
    _sum_terms(_compute_union, rows, others, groups, out)


@compile_kernel
def count_mismatches(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Count the features where a != b."""
    _sum_terms(_indicate_mismatch, rows, others, groups, out)


@compile_kernel
def sum_capped_differences(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Compute the sum of min(|a - b|, 1), skipping features where either value is NaN."""
    _sum_terms(_cap_difference, rows, others, groups, out)


@compile_kernel
def count_shared_features(rows: Array, others: Array, groups: Array, out: Array) -> None:
    """Count the features where neither value is NaN."""
    _sum_terms(_indicate_both_present, rows, others, groups, out)


@compile_kernel
def compute_squared_norm(values: Array) -> tuple[float, float]:
    """Return the squared norm as a compensated (high, low) pair."""
    high = low = 0.0
    for value in values:
        if value != 0:
            high, low = add_product(high, low, value, value)
    return high, low


@compile_kernel
def compute_sparse_squared_distance(
    data: Array, indices: Array, dense_row: Array, squared_norm: tuple[float, float]
) -> float:
    """Return the squared distance from a sparse row to `dense_row`, in time O(len(data)).

    The features outside `indices` contribute `squared_norm`, that of `dense_row`, minus its part
    inside `indices`. The subtraction is compensated, because one large shared feature would
    otherwise cause catastrophic cancellation.
    """
    stored_distance = high = low = 0.0
    for offset in range(len(data)):
        value = dense_row[np.uint64(indices[offset])]
        stored_distance += (data[offset] - value) * (data[offset] - value)
        if value != 0:
            high, low = add_product(high, low, value, value)
    return stored_distance + max((squared_norm[0] - high) + (squared_norm[1] - low), 0.0)


def compute_squared_norms(rows: Array) -> Array:
    """Return the (high, low) squared norm of each dense row, shape (row_count, 2)."""
    return np.array([compute_squared_norm(row) for row in rows])


@compile_kernel
def compute_sparse_to_dense_distances(
    rows: Any, others: Array, squared_norms: Array, groups: Array, out: Array
) -> None:
    """Compute squared distances from `FlatMatrix` rows to their group of dense `others`.

    `out` has shape (n, m), and group g is `others[g * m : (g + 1) * m]`.
    """
    group_size = out.shape[1]
    for i in range(len(groups)):
        row = slice(rows.indptr[i], rows.indptr[i + 1])
        for j in range(group_size):
            other_index = groups[i] * group_size + j
            squared_norm = (squared_norms[other_index, 0], squared_norms[other_index, 1])
            out[i, j] = compute_sparse_squared_distance(
                rows.data[row], rows.indices[row], others[other_index], squared_norm
            )


@compile_kernel
def compute_sparse_to_sparse_distances(
    rows: Any, others: Any, groups: Array, scratch: Array, out: Array
) -> None:
    """Compute squared distances as `compute_sparse_to_dense_distances`, for `FlatMatrix` others.

    Each row is scattered into `scratch`, shape (feature_count,), which must be all zeros.
    """
    group_size = out.shape[1]
    for i in range(len(groups)):
        start = rows.indptr[i]
        end = rows.indptr[i + 1]
        for offset in range(start, end):
            scratch[rows.indices[offset]] = rows.data[offset]
        squared_norm = compute_squared_norm(rows.data[start:end])
        for j in range(group_size):
            other = slice(
                others.indptr[groups[i] * group_size + j],
                others.indptr[groups[i] * group_size + j + 1],
            )
            out[i, j] = compute_sparse_squared_distance(
                others.data[other], others.indices[other], scratch, squared_norm
            )
        for offset in range(start, end):
            scratch[rows.indices[offset]] = 0.0
