"""Compensated sums and column moments that do not depend on the order of the rows.

Each sum is a double-double pair (high, low), where low accumulates the rounding errors of high.
That gives about 106 bits. Rounded to 53 bits, the result is the same for any ordering or
partitioning of the rows. Plain sums differ in the last bit, which changes labels on data with many
ties.
"""

from typing import Any

import numpy as np

from centroidal.kernels.matrix import (
    Array,
    Matrix,
    as_contiguous_array,
    compress_if_sparse,
    flatten_matrix,
    to_dense,
)
from centroidal.kernels.runtime import compile_inline_kernel, compile_kernel
from centroidal.kernels.simd import (
    FLOAT64_LANE_COUNT,
    broadcast_vector,
    fma,
    load_float64_vector,
    load_vector,
    store_vector,
)


@compile_inline_kernel
def two_sum[N: (float, Any)](a: N, b: N) -> tuple[N, N]:
    """Return a + b and its rounding error (Knuth's TwoSum), for floats or SIMD vectors."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


@compile_inline_kernel
def add_product[N: (float, Any)](high: N, low: N, a: N, b: N) -> tuple[N, N]:
    """Return (high, low) + a * b. The product is exact, so a weight of 3 equals three copies."""
    product = a * b
    total, error = two_sum(high, product)
    return total, low + (error + fma(a, b, -product))


@compile_inline_kernel
def _add_vector_product(
    highs: Array, lows: Array, index: np.uint64, weights: Any, values: Any
) -> None:
    high, low = add_product(load_vector(highs, index), load_vector(lows, index), weights, values)
    store_vector(highs, index, high)
    store_vector(lows, index, low)


@compile_kernel
def _add_rows(
    data: Array,
    indptr: Array,
    indices: Array | None,
    labels: Array,
    weights: Array,
    highs: Array,
    lows: Array,
) -> None:
    feature_count = highs.shape[1]
    vectorized_count = feature_count - feature_count % FLOAT64_LANE_COUNT if indices is None else 0
    for i in range(len(labels)):
        start = indptr[i]
        group = np.uint64(labels[i])
        weight = weights[i]
        weight_vector = broadcast_vector((weight,))
        for offset in range(0, vectorized_count, FLOAT64_LANE_COUNT):
            _add_vector_product(
                highs,
                lows,
                labels[i] * feature_count + offset,
                weight_vector,
                load_float64_vector(data, start + offset),
            )
        for offset in range(start + vectorized_count, indptr[i + 1]):
            index = np.uint64(offset)
            feature = np.uint64(offset - start) if indices is None else np.uint64(indices[index])
            highs[group, feature], lows[group, feature] = add_product(
                highs[group, feature], lows[group, feature], weight, np.float64(data[index])
            )


@compile_kernel
def add_totals(
    labels: Array, weights: Array, a: Array, b: Array, counts: Array, highs: Array, lows: Array
) -> None:
    """Add (weight, weight * a, weight * b, count) of each row to the sums of its label.

    `highs` and `lows` have shape (group_count, 4). All other arguments have shape (row_count,).
    """
    for i in range(len(labels)):
        factors = broadcast_vector((weights[i], weights[i], weights[i], counts[i]))
        _add_vector_product(
            highs,
            lows,
            labels[i] * FLOAT64_LANE_COUNT,
            factors,
            broadcast_vector((1.0, a[i], b[i], 1.0)),
        )


@compile_kernel
def _merge_sums(highs: Array, lows: Array, other_highs: Array, other_lows: Array) -> None:
    for i in range(len(highs)):
        highs[i], error = two_sum(highs[i], other_highs[i])
        lows[i] += error + other_lows[i]


@compile_inline_kernel
def divide_compensated(
    high: float, low: float, divisor_high: float, divisor_low: float
) -> tuple[float, float]:
    """Return the double-double quotient (high, low) / (divisor_high, divisor_low)."""
    high, low = two_sum(high, low)
    divisor_high, divisor_low = two_sum(divisor_high, divisor_low)
    quotient = high / divisor_high
    return two_sum(
        quotient, (fma(-quotient, divisor_high, high) + low - quotient * divisor_low) / divisor_high
    )


@compile_kernel
def _divide_sums(
    highs: Array, lows: Array, divisor_highs: Array, divisor_lows: Array, out: Array
) -> None:
    for j in range(highs.shape[0]):
        if divisor_highs[j] != 0:
            for feature in range(highs.shape[1]):
                out[j, feature] = divide_compensated(
                    highs[j, feature], lows[j, feature], divisor_highs[j], divisor_lows[j]
                )[0]


class CompensatedSums:
    """Weighted column sums for each group of rows, shape (group_count, feature_count)."""

    def __init__(self, group_count: int, feature_count: int) -> None:
        self.highs = np.zeros((group_count, feature_count))
        self.lows = np.zeros((group_count, feature_count))

    def __getstate__(self) -> tuple[Matrix, Matrix]:
        return compress_if_sparse(self.highs), compress_if_sparse(self.lows)

    def __setstate__(self, state: tuple[Matrix, Matrix]) -> None:
        self.highs, self.lows = map(to_dense, state)

    def add(self, rows: Matrix, labels: Array, weights: Array) -> CompensatedSums:
        """Add `weights[i] * rows[i]` to group `labels[i]`, and return self."""
        _add_rows(
            *flatten_matrix(rows, keeps_float32=True),
            as_contiguous_array(labels, np.int32),
            as_contiguous_array(weights),
            self.highs,
            self.lows,
        )
        return self

    def merge(self, other: CompensatedSums) -> None:
        """Add the sums of `other` in place."""
        _merge_sums(self.highs.ravel(), self.lows.ravel(), other.highs.ravel(), other.lows.ravel())

    def get_totals(self) -> Array:
        """Return the sums rounded to float64."""
        return self.highs + self.lows

    def divide_by(self, other: CompensatedSums) -> Array:
        """Return each group divided by column 0 of `other`, rounded once, or 0 if that is 0."""
        out = np.zeros(self.highs.shape)
        _divide_sums(self.highs, self.lows, other.highs[:, 0].copy(), other.lows[:, 0].copy(), out)
        return out


# The rows of the sums in `ColumnMoments`.
_MISSING_WEIGHT, _FIRST_MOMENT, _SECOND_MOMENT = range(3)


@compile_kernel
def _accumulate_moments(
    data: Array,
    indptr: Array,
    indices: Array | None,
    weights: Array,
    highs: Array,
    lows: Array,
    bounds: Array,
    stored_counts: Array,
) -> None:
    for i in range(len(weights)):
        weight = weights[i]
        if weight == 0:
            continue
        for offset in range(indptr[i], indptr[i + 1]):
            feature = (
                np.uint64(offset - indptr[i]) if indices is None else np.uint64(indices[offset])
            )
            value = data[offset]
            stored_counts[feature] += 1
            if np.isnan(value):
                highs[_MISSING_WEIGHT, feature], lows[_MISSING_WEIGHT, feature] = add_product(
                    highs[_MISSING_WEIGHT, feature], lows[_MISSING_WEIGHT, feature], weight, 1.0
                )
                continue
            square = value * value
            highs[_FIRST_MOMENT, feature], lows[_FIRST_MOMENT, feature] = add_product(
                highs[_FIRST_MOMENT, feature], lows[_FIRST_MOMENT, feature], weight, value
            )
            highs[_SECOND_MOMENT, feature], low = add_product(
                highs[_SECOND_MOMENT, feature], lows[_SECOND_MOMENT, feature], weight, square
            )
            lows[_SECOND_MOMENT, feature] = low + weight * fma(value, value, -square)
            bounds[0, feature] = min(bounds[0, feature], value)
            bounds[1, feature] = max(bounds[1, feature], value)


@compile_kernel
def _finalize_moments(
    highs: Array, lows: Array, weight_high: float, weight_low: float, out: Array
) -> None:
    """Write the mean and variance of each column to `out`, shape (2, feature_count)."""
    for feature in range(highs.shape[1]):
        observed_high, observed_low = add_product(
            weight_high,
            weight_low - lows[_MISSING_WEIGHT, feature],
            -1.0,
            highs[_MISSING_WEIGHT, feature],
        )
        if observed_high + observed_low <= 0:
            continue
        mean, mean_low = divide_compensated(
            highs[_FIRST_MOMENT, feature], lows[_FIRST_MOMENT, feature], observed_high, observed_low
        )
        # sum((x - mean)^2) = sum(x^2) - mean * sum(x), compensated so that a large offset does not
        # cancel the result.
        deviation_low = (
            lows[_SECOND_MOMENT, feature]
            - mean * lows[_FIRST_MOMENT, feature]
            - mean_low * highs[_FIRST_MOMENT, feature]
        )
        deviation_high, deviation_low = add_product(
            highs[_SECOND_MOMENT, feature], deviation_low, -mean, highs[_FIRST_MOMENT, feature]
        )
        out[0, feature] = mean
        out[1, feature] = max(
            divide_compensated(deviation_high, deviation_low, weight_high, weight_low)[0], 0.0
        )


class ColumnMoments:
    """The weighted mean, variance and range of each column. A NaN counts as the column's mean."""

    def __init__(self, feature_count: int) -> None:
        self._sums = CompensatedSums(3, feature_count)
        self._total_weight = CompensatedSums(1, 1)
        self._bounds = np.repeat([[np.inf], [-np.inf]], feature_count, axis=1)
        self._stored_counts = np.zeros(feature_count, np.int64)
        self._row_count = 0

    def add(self, values: Matrix, weights: Array) -> None:
        """Accumulate `values`, shape (row_count, feature_count). Zero-weight rows are ignored."""
        sums = self._sums
        row_count = len(weights)
        _accumulate_moments(
            *flatten_matrix(values),
            as_contiguous_array(weights),
            sums.highs,
            sums.lows,
            self._bounds,
            self._stored_counts,
        )
        self._total_weight.add(np.ones((row_count, 1)), np.zeros(row_count), weights)
        self._row_count += int(np.count_nonzero(weights))

    def merge(self, other: ColumnMoments) -> None:
        """Accumulate the rows of `other` in place."""
        self._sums.merge(other._sums)
        self._total_weight.merge(other._total_weight)
        np.minimum(self._bounds[0], other._bounds[0], out=self._bounds[0])
        np.maximum(self._bounds[1], other._bounds[1], out=self._bounds[1])
        self._stored_counts += other._stored_counts
        self._row_count += other._row_count

    @property
    def total_weight(self) -> float:
        """The total weight of the accumulated rows."""
        return float(self._total_weight.get_totals()[0, 0])

    def compute_mean_and_variance(self) -> tuple[Array, Array]:
        """Return the mean and the population variance, each of shape (feature_count,)."""
        out = np.zeros_like(self._bounds)
        total_weight = self._total_weight
        _finalize_moments(
            self._sums.highs,
            self._sums.lows,
            total_weight.highs[0, 0],
            total_weight.lows[0, 0],
            out,
        )
        minimum, maximum = self.get_bounds()
        return out[0], np.where(minimum < maximum, out[1], 0.0)

    def get_bounds(self) -> tuple[Array, Array]:
        """Return the minimum and maximum of each column, including implicit sparse zeros."""
        minimum = self._bounds[0]
        maximum = self._bounds[1]
        has_implicit_zero = (self._stored_counts < self._row_count) | (minimum > maximum)
        return np.where(has_implicit_zero, np.minimum(minimum, 0), minimum), np.where(
            has_implicit_zero, np.maximum(maximum, 0), maximum
        )


@compile_kernel
def add_outer_products(points: Array, weights: Array, highs: Array, lows: Array) -> None:
    """Add each row's weighted outer product to the lower triangle of (`highs`, `lows`)."""
    for i in range(len(weights)):
        for a in range(points.shape[1]):
            for b in range(a + 1):
                highs[a, b], lows[a, b] = add_product(
                    highs[a, b], lows[a, b], weights[i], points[i, a] * points[i, b]
                )
